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
use super::probe_http::Dialogue;
use crate::config::{BackendProtocol, Backends, HealthCheck};
use crate::http::Request;
use crate::proxy_protocol::outgoing;

/// A probe reads no more than this, handshake included.
const MAX_RECEIVED: usize = 128 << 10;

/// What the probes of one pool send.
pub struct ProbeSpec {
    proxy_header: Vec<u8>,
    tls: Option<Arc<ClientConfig>>,
    protocol: BackendProtocol,
    /// Without this, connecting is enough, and over HTTP/2 the backend's settings.
    request: Option<Request>,
}

impl ProbeSpec {
    pub fn new(check: &HealthCheck, backends: &Backends, mut tls: Option<Arc<ClientConfig>>) -> Self {
        let request = check.path.clone().map(|target| Request {
            target,
            authority: check.host.as_deref().unwrap_or("localhost").to_owned(),
            fields: [("User-Agent", "ringbolt")].into_iter().collect(),
            ..Request::default()
        });
        match &mut tls {
            Some(config) if backends.protocol == BackendProtocol::Http2 => {
                Arc::make_mut(config).alpn_protocols = vec![b"h2".to_vec()];
            }
            // The request is HTTP/1.1, whatever a relay's clients speak.
            Some(config) if request.is_some() && config.alpn_protocols.iter().any(|name| name == b"h2") => {
                let protocols = &mut Arc::make_mut(config).alpn_protocols;
                protocols.retain(|name| name != b"h2" && name != b"http/1.1");
                protocols.insert(0, b"http/1.1".to_vec());
            }
            _ => {}
        }
        let proxy_header = backends.send_proxy.map(outgoing::local_header).unwrap_or_default();
        Self { proxy_header, tls, protocol: backends.protocol, request }
    }

    /// Whether a probe passes only with an HTTP reply.
    pub fn gets_reply(&self) -> bool {
        self.request.is_some() || self.protocol == BackendProtocol::Http2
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
    dialogue: Dialogue,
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
            dialogue: Dialogue::new(spec.protocol, spec.request.as_ref(), spec.tls.is_some()),
            spec,
            endpoint: endpoint.clone(),
            server_name,
            socket,
            is_connected: false,
            tls: None,
            received: 0,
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
        match (self.dialogue.status.map(|status| status.as_u16()), &self.spec.request) {
            (Some(200..400), _) => Ok(()),
            (Some(status), Some(request)) => {
                Err(io::Error::other(format!("GET {} got status {status}", request.target)))
            }
            _ => result,
        }
    }

    fn exchange(&mut self) -> io::Result<()> {
        if !self.is_connected {
            self.complete_connect()?;
        }
        let mut buffer = [0; 4096];
        // The whole reply is read, because closing with bytes unread is a reset, which backends log as an error.
        while self.received < MAX_RECEIVED {
            self.write()?;
            if self.dialogue.is_done && self.tls.as_ref().is_none_or(|tls| !tls.is_handshaking()) {
                return Ok(());
            }
            let count = self.read(&mut buffer)?;
            self.dialogue.receive(&buffer[..count], &self.endpoint)?;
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
        if let Some((config, name)) = self.spec.tls.clone().zip(self.server_name.take()) {
            self.tls = Some(Box::new(ClientConnection::new(config, name).map_err(io::Error::other)?));
        }
        Ok(())
    }

    fn write(&mut self) -> io::Result<()> {
        match &mut self.tls {
            // rustls holds these bytes back until the handshake is complete.
            Some(tls) => tls.writer().write_all(&self.dialogue.take_output())?,
            None => self.unsent.extend(self.dialogue.take_output()),
        }
        while !self.unsent.is_empty() {
            let count = self.socket.write(&self.unsent)?;
            self.unsent.drain(..count);
        }
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut self.socket)?;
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
