//! One client connection, on a non-blocking socket.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};

use mio::net::TcpStream;
use rustix::io::Errno;
use rustls::{ClientConnection, HandshakeKind};
use socket2::{Domain, Socket, Type};

use super::reply::Reply;

/// Reads in one turn, so that an endless reply cannot keep a thread from its other clients.
const READS_IN_A_TURN: usize = 16;

pub struct Link {
    pub socket: TcpStream,
    tls: Option<ClientConnection>,
    /// Of a request without TLS.
    unsent: Vec<u8>,
    pub reply: Reply,
}

#[derive(PartialEq)]
pub enum Progress {
    /// Nothing more can happen until the socket is ready again.
    Waiting,
    /// There may be more to read at once.
    Paused,
    Done,
}

impl Link {
    /// A `narrow` link keeps the kernel's buffers small at both ends, as a slow network does.
    pub fn open(
        address: SocketAddr,
        source: Option<IpAddr>,
        narrow: bool,
        tls: Option<ClientConnection>,
    ) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        if narrow {
            socket.set_recv_buffer_size(4096)?;
            socket.set_tcp_mss(536)?;
        }
        if let Some(source) = source {
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        match socket.connect(&address.into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
            _ => {}
        }
        Ok(Self { socket: TcpStream::from_std(socket.into()), tls, unsent: Vec::new(), reply: Reply::default() })
    }

    pub fn ask(&mut self, request: &[u8]) -> Result<(), String> {
        self.reply = Reply::default();
        match &mut self.tls {
            Some(tls) => tls.writer().write_all(request).map_err(describe)?,
            None => self.unsent.extend_from_slice(request),
        }
        self.flush()
    }

    /// Moves bytes both ways until the reply, or with `head_only` its head, is there.
    pub fn advance(&mut self, scratch: &mut [u8], head_only: bool) -> Result<Progress, String> {
        for _ in 0..READS_IN_A_TURN {
            self.flush()?;
            match self.socket.read(scratch) {
                Ok(0) => self.reply.end()?,
                Ok(length) => self.receive(&scratch[..length])?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Progress::Waiting),
                Err(error) => return Err(describe(error)),
            }
            if self.reply.is_done() || (head_only && self.reply.has_head()) {
                return Ok(Progress::Done);
            }
        }
        Ok(Progress::Paused)
    }

    fn flush(&mut self) -> Result<(), String> {
        loop {
            let written = match &mut self.tls {
                Some(tls) if tls.wants_write() => tls.write_tls(&mut self.socket).map(drop),
                None if !self.unsent.is_empty() => {
                    self.socket.write(&self.unsent).map(|n| drop(self.unsent.drain(..n)))
                }
                _ => return Ok(()),
            };
            match written {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                other => other.map_err(describe)?,
            }
        }
    }

    fn receive(&mut self, mut bytes: &[u8]) -> Result<(), String> {
        let Some(tls) = &mut self.tls else { return self.reply.feed(bytes) };
        while !bytes.is_empty() {
            tls.read_tls(&mut bytes).map_err(describe)?;
            let state = tls.process_new_packets().map_err(|error| format!("TLS: {error}"))?;
            let mut reader = tls.reader();
            while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                let length = plain.len();
                self.reply.feed(plain)?;
                reader.consume(length);
            }
            if state.peer_has_closed() {
                return self.reply.end();
            }
        }
        Ok(())
    }

    pub fn has_resumed(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.handshake_kind() == Some(HandshakeKind::Resumed))
    }

    /// The version, suite and group that were agreed.
    pub fn negotiated(&self) -> Option<String> {
        let tls = self.tls.as_ref()?;
        let (version, suite) = (tls.protocol_version()?, tls.negotiated_cipher_suite()?.suite());
        // A resumed TLS 1.2 session has none.
        let group = tls.negotiated_key_exchange_group().map_or(String::new(), |group| format!(" {:?}", group.name()));
        Some(format!("{} {suite:?}{group}", format!("{version:?}").replace('_', ".")))
    }

    /// Frees the memory of a link that will only be kept open.
    pub fn retire(&mut self) {
        self.tls = None;
    }

    /// OpenSSL forgets a session whose connection ends without close_notify.
    pub fn say_goodbye(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
        }
        let _ = self.flush();
    }

    /// Closing with the server's close_notify unread would be a reset.
    pub fn close(mut self) {
        let _ = self.socket.read(&mut [0; 512]);
    }
}

pub fn describe(error: io::Error) -> String {
    match Errno::from_io_error(&error) {
        Some(Errno::MFILE | Errno::NFILE) => "the client ran out of descriptors (raise `ulimit -n`)".into(),
        Some(Errno::ADDRNOTAVAIL | Errno::ADDRINUSE) => {
            "the client ran out of ports, or its source address is not this host's (see --source)".into()
        }
        Some(Errno::CONNREFUSED) => "connection refused".into(),
        Some(Errno::CONNRESET | Errno::PIPE) => "connection reset".into(),
        _ => error.to_string(),
    }
}
