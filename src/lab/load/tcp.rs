//! Drives one TCP connection on a non-blocking socket.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use mio::net::TcpStream;
use rustix::io::Errno;
use rustls::{ClientConnection, HandshakeKind};
use socket2::{Domain, Socket, Type};

use super::connection::{Connection, MAX_BATCHES_PER_POLL, Progress};
use super::failure::Failure;
use super::http1::Http1;
use super::http2::Http2;
use super::plan::HttpVersion;
use super::request::{BATCH, Ended, Protocol, Request};

pub struct TcpConnection {
    socket: TcpStream,
    tls: Option<ClientConnection>,
    /// The protocol is chosen when the handshake has ended.
    protocol: Option<Box<dyn Protocol>>,
    /// The protocol has produced these bytes, and neither TLS nor the socket has taken them yet.
    unsent: Vec<u8>,
    due: Vec<Duration>,
    bytes_read: u64,
}

impl TcpConnection {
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
        let socket = TcpStream::from_std(socket.into());
        Ok(Self { socket, tls, protocol: None, unsent: Vec::new(), due: Vec::new(), bytes_read: 0 })
    }

    fn choose_protocol(&mut self, request: &Request) -> Result<(), Failure> {
        if self.protocol.is_some() || self.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
            return Ok(());
        }
        let needs_http2 = request.http == HttpVersion::Http2;
        let is_http2 = self.tls.as_ref().map_or(needs_http2, |tls| tls.alpn_protocol() == Some(b"h2"));
        if needs_http2 && !is_http2 {
            return Err(Failure::Http("the server did not agree to HTTP/2".into()));
        }
        let protocol = self.protocol.insert(if is_http2 { Box::new(Http2::new()) } else { Box::<Http1>::default() });
        self.due.iter().try_for_each(|due| protocol.start(request, *due))
    }

    fn write_unsent(&mut self) -> io::Result<()> {
        loop {
            let taken = match &mut self.tls {
                _ if self.unsent.is_empty() => 0,
                Some(tls) => tls.writer().write(&self.unsent)?,
                None => self.socket.write(&self.unsent)?,
            };
            self.unsent.drain(..taken);
            match &mut self.tls {
                Some(tls) if tls.wants_write() => drop(tls.write_tls(&mut self.socket)?),
                _ if taken == 0 => return Ok(()),
                _ => {}
            }
        }
    }

    /// Returns `false` once the server has sent close_notify.
    fn receive(&mut self, mut bytes: &[u8], request: &Request) -> Result<bool, Failure> {
        self.bytes_read += bytes.len() as u64;
        while let Some(tls) = self.tls.as_mut().filter(|_| !bytes.is_empty()) {
            tls.read_tls(&mut bytes)?;
            let state = tls.process_new_packets().map_err(Failure::Tls)?;
            // An HTTP/2 server can send its settings together with the end of the handshake.
            self.choose_protocol(request)?;
            if let (Some(tls), Some(protocol)) = (&mut self.tls, &mut self.protocol) {
                let mut reader = tls.reader();
                while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                    let length = plain.len();
                    protocol.receive(plain)?;
                    reader.consume(length);
                }
            }
            if state.peer_has_closed() {
                return Ok(false);
            }
        }
        if let (None, Some(protocol)) = (&self.tls, &mut self.protocol) {
            protocol.receive(bytes)?;
        }
        Ok(true)
    }
}

impl Connection for TcpConnection {
    fn due(&mut self) -> &mut Vec<Duration> {
        &mut self.due
    }

    fn start_request(&mut self, request: &Request, due: Duration) -> Result<(), Failure> {
        self.due.push(due);
        self.protocol.as_mut().map_or(Ok(()), |protocol| protocol.start(request, due))
    }

    fn advance(&mut self, scratch: &mut [u8], request: &Request, ended: &mut Ended) -> Result<Progress, Failure> {
        for _ in 0..MAX_BATCHES_PER_POLL {
            let is_open = match self.socket.read(scratch) {
                Ok(length) => length > 0 && self.receive(&scratch[..length], request)?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return self.flush(request, ended),
                Err(error) => return Err(error.into()),
            };
            if !is_open {
                if let Some(protocol) = &mut self.protocol {
                    protocol.receive_end()?;
                    protocol.poll(request, &mut self.unsent, ended)?;
                }
                return Err(Failure::closed());
            }
            let progress = self.flush(request, ended)?;
            // Once the only request has ended, a further read would find nothing.
            if progress == Progress::Paused || ended.last().is_some_and(|(due, _)| self.due == [*due]) {
                return Ok(progress);
            }
        }
        Ok(Progress::Paused)
    }

    fn flush(&mut self, request: &Request, ended: &mut Ended) -> Result<Progress, Failure> {
        self.choose_protocol(request)?;
        for _ in 0..MAX_BATCHES_PER_POLL {
            if let Some(protocol) = &mut self.protocol {
                protocol.poll(request, &mut self.unsent, ended)?;
            }
            let has_more = self.unsent.len() >= BATCH;
            match self.write_unsent() {
                Ok(()) if has_more => {}
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
                _ => return Ok(Progress::Waiting),
            }
        }
        Ok(Progress::Paused)
    }

    fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    fn is_last(&self) -> bool {
        self.protocol.as_ref().is_some_and(|protocol| protocol.is_last())
    }

    fn protocol_name(&self) -> Option<&'static str> {
        self.protocol.as_ref().map(|protocol| protocol.name())
    }

    fn has_resumed(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.handshake_kind() == Some(HandshakeKind::Resumed))
    }

    fn negotiated(&self) -> Option<String> {
        let tls = self.tls.as_ref()?;
        let version = tls.protocol_version()?;
        let suite = tls.negotiated_cipher_suite()?.suite();
        // A resumed TLS 1.2 session has no group.
        let group = tls.negotiated_key_exchange_group().map_or(String::new(), |group| format!(" {:?}", group.name()));
        Some(format!("{} {suite:?}{group}", format!("{version:?}").replace('_', ".")))
    }

    fn drop_state(&mut self) {
        self.tls = None;
        self.protocol = None;
        self.unsent = Vec::new();
    }

    /// OpenSSL forgets a session whose connection ends without close_notify.
    fn send_close(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
        }
        let _ = self.write_unsent();
    }

    /// Reads before closing, because an unread close_notify would turn the close into a reset.
    fn close(mut self: Box<Self>) {
        let _ = self.socket.read(&mut [0; 512]);
    }
}

impl AsFd for TcpConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
