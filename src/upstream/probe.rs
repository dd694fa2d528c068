//! One attempt of a health check, on a non-blocking socket. It speaks PROXY and TLS as clients' connections do.
//!
//! The caller calls [`Probe::advance`] on every readiness event, and enforces the timeout.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use mio::event::Source;
use mio::net::{TcpStream, UnixStream};
use mio::{Interest, Registry, Token};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection};
use socket2::{SockRef, Socket, Type};

use super::endpoint::Endpoint;
use crate::config::{HealthCheck, SendProxy};
use crate::http::http1::{self, Head, ResponseHead};
use crate::http::{Request, StatusCode};
use crate::proxy_protocol::outgoing;

/// A probe reads no more than this, handshake included.
const MAX_RECEIVED: usize = 128 << 10;
/// Interim replies and the final status line must fit in this.
const MAX_HEAD: usize = 8 << 10;

/// What the probes of one pool send.
pub struct ProbeSpec {
    proxy_header: Vec<u8>,
    tls: Option<Arc<ClientConfig>>,
    path: Option<String>,
    /// It is empty if connecting is enough.
    request: Vec<u8>,
}

impl ProbeSpec {
    pub fn new(check: &HealthCheck, send_proxy: Option<SendProxy>, mut tls: Option<Arc<ClientConfig>>) -> Self {
        let mut request = Vec::new();
        if let Some(path) = &check.path {
            let authority = check.host.as_deref().unwrap_or("localhost").to_owned();
            let fields = [("User-Agent", "ringbolt")].into_iter().collect();
            http1::write_request(
                &Request { target: path.clone(), authority, fields, ..Request::default() },
                false,
                &mut request,
            );
            // The request is HTTP/1.1, whatever clients speak.
            if let Some(config) = tls.as_mut().filter(|config| config.alpn_protocols.iter().any(|name| name == b"h2")) {
                let protocols = &mut Arc::make_mut(config).alpn_protocols;
                protocols.retain(|name| name != b"h2" && name != b"http/1.1");
                protocols.insert(0, b"http/1.1".to_vec());
            }
        }
        let proxy_header = send_proxy.map(outgoing::local_header).unwrap_or_default();
        Self { proxy_header, tls, path: check.path.clone(), request }
    }

    /// Whether a probe passes only with an HTTP reply.
    pub fn gets_reply(&self) -> bool {
        self.path.is_some()
    }
}

trait Stream: Read + Write + Source + AsFd + Send {}

impl Stream for TcpStream {}
impl Stream for UnixStream {}

pub struct Probe {
    spec: Arc<ProbeSpec>,
    endpoint: Arc<Endpoint>,
    server_name: Option<ServerName<'static>>,
    socket: Box<dyn Stream>,
    is_connected: bool,
    /// These bytes go out before, and outside of, any TLS.
    unsent: Vec<u8>,
    tls: Option<Box<ClientConnection>>,
    received: usize,
    head: Vec<u8>,
    status: Option<StatusCode>,
}

impl Probe {
    /// Starts to connect. A Unix socket whose queue is full gives `WouldBlock`.
    pub fn start(
        endpoint: &Arc<Endpoint>,
        spec: Arc<ProbeSpec>,
        server_name: Option<ServerName<'static>>,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Self> {
        let address = &endpoint.address;
        let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
        match socket.connect(address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let mut socket: Box<dyn Stream> = if address.is_unix() {
            Box::new(UnixStream::from_std(socket.into()))
        } else {
            socket.set_tcp_nodelay(true)?;
            Box::new(TcpStream::from_std(socket.into()))
        };
        registry.register(&mut *socket, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self {
            unsent: spec.proxy_header.clone(),
            spec,
            endpoint: endpoint.clone(),
            server_name,
            socket,
            is_connected: false,
            tls: None,
            received: 0,
            head: Vec::new(),
            status: None,
        })
    }

    /// Does all that can be done without waiting. Returns the result once there is one.
    pub fn advance(&mut self) -> Option<io::Result<()>> {
        match self.exchange() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            result => Some(self.finish(result)),
        }
    }

    /// Ends the probe. A status code that has come decides the result, whatever happened to the rest of the reply.
    pub fn finish(&mut self, result: io::Result<()>) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            // Backends log an end without close_notify as an error.
            tls.send_close_notify();
            let _ = tls.write_tls(&mut self.socket);
        }
        match (self.status.map(|status| status.as_u16()), &self.spec.path) {
            (Some(200..400), _) => Ok(()),
            (Some(status), Some(path)) => Err(io::Error::other(format!("GET {path} got status {status}"))),
            _ => result,
        }
    }

    fn exchange(&mut self) -> io::Result<()> {
        if !self.is_connected {
            self.complete_connect()?;
        }
        while !self.unsent.is_empty() {
            let count = self.socket.write(&self.unsent)?;
            self.unsent.drain(..count);
        }
        let mut buffer = [0; 4096];
        // The whole reply is read, because closing with bytes unread is a reset, which backends log as an error.
        while self.received < MAX_RECEIVED {
            if let Some(tls) = &mut self.tls {
                while tls.wants_write() {
                    tls.write_tls(&mut self.socket)?;
                }
            }
            if self.spec.path.is_none() && self.tls.as_ref().is_none_or(|tls| !tls.is_handshaking()) {
                return Ok(());
            }
            let count = self.read(&mut buffer)?;
            if self.status.is_none() && count > 0 {
                self.head.extend_from_slice(&buffer[..count]);
                if let Some(head) = final_status_line(&self.head)? {
                    self.endpoint.note_reply(head.version, head.response.status);
                    self.status = Some(head.response.status);
                }
            }
        }
        Err(io::Error::other("it sent too much without an answer"))
    }

    fn complete_connect(&mut self) -> io::Result<()> {
        let descriptor = self.socket.as_fd();
        let socket = SockRef::from(&descriptor);
        if let Some(error) = socket.take_error()? {
            return Err(error);
        }
        // An event can be spurious.
        socket.peer_addr().map_err(|_| ErrorKind::WouldBlock)?;
        self.is_connected = true;
        match self.spec.tls.clone().zip(self.server_name.take()) {
            Some((config, name)) => {
                let mut tls = ClientConnection::new(config, name).map_err(io::Error::other)?;
                // rustls holds the request back until the handshake is complete.
                tls.writer().write_all(&self.spec.request)?;
                self.tls = Some(Box::new(tls));
            }
            None => self.unsent.extend_from_slice(&self.spec.request),
        }
        Ok(())
    }

    /// Returns the number of plaintext bytes, which is zero if only TLS has made progress. The end is an error.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let not_at_end = |count| match count {
            0 => Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection without an answer")),
            count => Ok(count),
        };
        let Some(tls) = &mut self.tls else {
            let count = not_at_end(self.socket.read(buffer)?)?;
            self.received += count;
            return Ok(count);
        };
        match tls.reader().read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return not_at_end(result?),
        }
        self.received += not_at_end(tls.read_tls(&mut self.socket)?)?;
        tls.process_new_packets().map_err(io::Error::other)?;
        Ok(0)
    }
}

/// Returns the status line that follows any interim replies, or `None` if more bytes are needed.
///
/// Nothing after the final status code matters, so a script that prints only that much passes.
fn final_status_line(received: &[u8]) -> io::Result<Option<ResponseHead>> {
    let mut rest = received;
    loop {
        let not_http = || {
            io::Error::other(format!("its reply is not HTTP/1.1: \"{}\"", rest[..rest.len().min(16)].escape_ascii()))
        };
        let parse = |bytes: &[u8]| ResponseHead::parse(bytes).map_err(|_| not_http());
        if let Some(start) =
            rest.get(.."HTTP/1.1 200 ".len()).filter(|start| start.last().is_some_and(u8::is_ascii_whitespace))
            && let Ok(Some((head, _))) = parse(&[start.trim_ascii_end(), b"\r\n\r\n"].concat())
            && !matches!(head.response.status.as_u16(), 100 | 102..200)
        {
            return Ok(Some(head));
        }
        match parse(rest)? {
            Some((head, _)) if !matches!(head.response.status.as_u16(), 100 | 102..200) => return Ok(Some(head)),
            Some((_, length)) => rest = &rest[length..],
            None if received.len() < MAX_HEAD => return Ok(None),
            None => return Err(not_http()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::sys::testing::seeded;

    fn final_status(received: &[u8]) -> io::Result<Option<u16>> {
        Ok(final_status_line(received)?.map(|head| head.response.status.as_u16()))
    }

    #[test]
    fn the_status_is_that_of_the_final_reply() {
        let status = |reply: &str| final_status(reply.as_bytes()).ok();
        assert_eq!(status("HTTP/1.1 20"), Some(None));
        assert_eq!(status("HTTP/1.0 204\r\n"), Some(Some(204)));
        assert_eq!(status("HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\nHTTP/1.1 503 Busy\n"), Some(Some(503)));
        assert_eq!(status(&format!("HTTP/1.1 200 OK\r\n{}", "A: b\r\n".repeat(99))), Some(Some(200)));
        for bad in ["HTTP/1.1 2000 OK\r\n", "HTTP/1.1 2xx", "SSH-2.0", &"\r\n".repeat(MAX_HEAD)] {
            assert_eq!(status(bad), None, "{bad}");
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_reply_cut_anywhere_gives_its_status_or_asks_for_more(status in 200..600u16, cut in 0..80usize, tail: Vec<u8>) {
            let reply = [format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 {status} OK\r\n").as_bytes(), &tail].concat();
            let found = final_status(&reply[..cut.min(reply.len())]).unwrap();
            prop_assert_eq!(found, (cut >= 38).then_some(status));
        }
    }
}
