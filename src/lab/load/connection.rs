//! One client connection on a non-blocking socket. The caller polls the socket, and enforces timeouts.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};

use mio::net::TcpStream;
use rustix::io::Errno;
use rustls::{ClientConnection, HandshakeKind};
use socket2::{Domain, Socket, Type};

use super::failure::Failure;
use super::reply::Reply;

/// This limit keeps an endless response from starving the thread's other clients.
const MAX_READS_PER_POLL: usize = 16;

pub struct Connection {
    pub socket: TcpStream,
    tls: Option<ClientConnection>,
    /// Without TLS, these bytes of the request are still to be written.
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

impl Connection {
    /// `small_window` keeps the kernel's buffers small at both ends, as a slow network does.
    pub fn open(
        address: SocketAddr,
        source: Option<IpAddr>,
        small_window: bool,
        tls: Option<ClientConnection>,
    ) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        if small_window {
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

    pub fn send_request(&mut self, request: &[u8]) -> Result<(), Failure> {
        self.reply = Reply::default();
        match &mut self.tls {
            Some(tls) => tls.writer().write_all(request)?,
            None => self.unsent.extend_from_slice(request),
        }
        self.flush()
    }

    /// Moves bytes both ways until the reply, or with `head_only` its head, is there.
    pub fn advance(&mut self, scratch: &mut [u8], head_only: bool) -> Result<Progress, Failure> {
        for _ in 0..MAX_READS_PER_POLL {
            self.flush()?;
            match self.socket.read(scratch) {
                Ok(0) => self.reply.end().map_err(Failure::Http)?,
                Ok(length) => self.receive(&scratch[..length])?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Progress::Waiting),
                Err(error) => return Err(error.into()),
            }
            if self.reply.is_done() || (head_only && self.reply.has_head()) {
                return Ok(Progress::Done);
            }
        }
        Ok(Progress::Paused)
    }

    fn flush(&mut self) -> Result<(), Failure> {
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
                other => other?,
            }
        }
    }

    fn receive(&mut self, mut bytes: &[u8]) -> Result<(), Failure> {
        let Some(tls) = &mut self.tls else { return self.reply.feed(bytes).map_err(Failure::Http) };
        while !bytes.is_empty() {
            tls.read_tls(&mut bytes)?;
            let state = tls.process_new_packets().map_err(Failure::Tls)?;
            let mut reader = tls.reader();
            while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                let length = plain.len();
                self.reply.feed(plain).map_err(Failure::Http)?;
                reader.consume(length);
            }
            if state.peer_has_closed() {
                return self.reply.end().map_err(Failure::Http);
            }
        }
        Ok(())
    }

    pub fn has_resumed(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.handshake_kind() == Some(HandshakeKind::Resumed))
    }

    /// Returns the negotiated version, suite and group.
    pub fn negotiated(&self) -> Option<String> {
        let tls = self.tls.as_ref()?;
        let version = tls.protocol_version()?;
        let suite = tls.negotiated_cipher_suite()?.suite();
        // A resumed TLS 1.2 session has no group.
        let group = tls.negotiated_key_exchange_group().map_or(String::new(), |group| format!(" {:?}", group.name()));
        Some(format!("{} {suite:?}{group}", format!("{version:?}").replace('_', ".")))
    }

    /// Frees the TLS state of a connection that will only be kept open.
    pub fn drop_tls(&mut self) {
        self.tls = None;
    }

    /// OpenSSL forgets a session whose connection ends without close_notify.
    pub fn send_close_notify(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
        }
        let _ = self.flush();
    }

    /// Reads before closing, because an unread close_notify would turn the close into a reset.
    pub fn close(mut self) {
        let _ = self.socket.read(&mut [0; 512]);
    }
}
