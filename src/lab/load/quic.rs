//! Drives one QUIC connection on a non-blocking socket of its own.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use quinn_proto::crypto::rustls::QuicClientConfig;
use quinn_proto::{ClientConfig, ConnectionHandle, DatagramEvent, Endpoint, Event, TransportConfig};
use quinn_udp::{RecvMeta, UdpSocketState};
use rustls::pki_types::ServerName;
use socket2::{Domain, Socket, Type};

use super::connection::{Connection, MAX_BATCHES_PER_POLL, Progress};
use super::failure::Failure;
use super::http3::Http3;
use super::request::{Ended, Request};
use crate::http::http3::ErrorCode;

/// The window is as large as Chromium's.
const STREAM_WINDOW: u32 = 6 << 20;
/// The kernel lowers this to its own limit.
const RECEIVE_BUFFER: usize = 4 << 20;
/// This many datagrams stay within what the kernel takes in one send.
const MAX_SEGMENTS: usize = 40;

pub struct QuicConnection {
    socket: UdpSocket,
    udp: UdpSocketState,
    endpoint: Endpoint,
    handle: ConnectionHandle,
    quinn: quinn_proto::Connection,
    http: Http3,
    due: Vec<Duration>,
}

impl QuicConnection {
    pub fn open(
        address: SocketAddr,
        source: Option<IpAddr>,
        tls: Arc<rustls::ClientConfig>,
        name: &ServerName<'_>,
    ) -> Result<Self, Failure> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
        if let Some(source) = source {
            socket.bind(&SocketAddr::new(source, 0).into())?;
        }
        socket.connect(&address.into())?;
        let udp = UdpSocketState::new((&socket).into())?;
        let mut transport = TransportConfig::default();
        transport.stream_receive_window(STREAM_WINDOW.into()).max_concurrent_bidi_streams(0u8.into());
        let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).map_err(Failure::http3)?));
        config.transport_config(transport.into());
        let mut endpoint = Endpoint::new(Arc::default(), None, !udp.may_fragment(), None);
        let (handle, quinn) =
            endpoint.connect(Instant::now(), config, address, &name.to_str()).map_err(Failure::http3)?;
        Ok(Self { socket: socket.into(), udp, endpoint, handle, quinn, http: Http3::new(), due: Vec::new() })
    }

    fn receive(&mut self, scratch: &mut [u8]) -> io::Result<()> {
        let mut meta = [RecvMeta::default()];
        self.udp.recv((&self.socket).into(), &mut [IoSliceMut::new(scratch)], &mut meta)?;
        let ([meta], now) = (meta, Instant::now());
        let ecn = meta.ecn.and_then(|ecn| quinn_proto::EcnCodepoint::from_bits(ecn as u8));
        let mut bytes = BytesMut::from(&scratch[..meta.len]);
        while !bytes.is_empty() {
            let datagram = bytes.split_to(meta.stride.clamp(1, bytes.len()));
            let event = self.endpoint.handle(now, self.quinn.remote_address(), None, ecn, datagram, &mut Vec::new());
            if let Some(DatagramEvent::ConnectionEvent(_, event)) = event {
                self.quinn.handle_event(event);
            }
        }
        Ok(())
    }

    /// A datagram that the socket has no room for counts as lost.
    fn send(&mut self) -> io::Result<Progress> {
        let (mut buffer, segments) = (Vec::new(), self.udp.max_gso_segments().min(MAX_SEGMENTS));
        for _ in 0..MAX_BATCHES_PER_POLL {
            buffer.clear();
            let Some(transmit) = self.quinn.poll_transmit(Instant::now(), segments, &mut buffer) else {
                return Ok(Progress::Waiting);
            };
            let transmit = quinn_udp::Transmit {
                destination: transmit.destination,
                ecn: None,
                contents: &buffer[..transmit.size],
                segment_size: transmit.segment_size,
                src_ip: None,
            };
            match self.udp.try_send((&self.socket).into(), &transmit) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Err(error),
                _ => {}
            }
        }
        Ok(Progress::Paused)
    }
}

impl Connection for QuicConnection {
    fn due(&mut self) -> &mut Vec<Duration> {
        &mut self.due
    }

    fn start_request(&mut self, _: &Request, due: Duration) -> Result<(), Failure> {
        self.due.push(due);
        self.http.start(due);
        Ok(())
    }

    fn advance(&mut self, scratch: &mut [u8], request: &Request, ended: &mut Ended) -> Result<Progress, Failure> {
        for _ in 0..MAX_BATCHES_PER_POLL {
            match self.receive(scratch) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return self.flush(request, ended),
                received => received?,
            }
        }
        self.flush(request, ended).map(|_| Progress::Paused)
    }

    fn flush(&mut self, request: &Request, ended: &mut Ended) -> Result<Progress, Failure> {
        self.quinn.handle_timeout(Instant::now());
        while let Some(event) = self.quinn.poll_endpoint_events() {
            if let Some(answer) = self.endpoint.handle_event(self.handle, event) {
                self.quinn.handle_event(answer);
            }
        }
        let mut lost = None;
        while let Some(event) = self.quinn.poll() {
            if let Event::ConnectionLost { reason } = event {
                lost = Some(Failure::http3(reason));
            }
        }
        if !self.quinn.is_handshaking() {
            self.http.poll(&mut self.quinn, request, ended)?;
        }
        let progress = self.send()?;
        lost.map_or(Ok(progress), Err)
    }

    fn timer(&mut self) -> Option<Instant> {
        self.quinn.poll_timeout()
    }

    fn bytes_read(&self) -> u64 {
        self.quinn.stats().udp_rx.bytes
    }

    fn is_last(&self) -> bool {
        self.http.is_last()
    }

    fn protocol_name(&self) -> Option<&'static str> {
        Some("HTTP/3")
    }

    /// Sessions are not resumed over QUIC, because quinn would not tell whether they were.
    fn has_resumed(&self) -> bool {
        false
    }

    /// quinn tells neither the suite nor the group.
    fn negotiated(&self) -> Option<String> {
        Some("TLSv1.3 in QUIC".into())
    }

    fn send_close(&mut self) {
        self.quinn.close(Instant::now(), ErrorCode::NO_ERROR.0.into(), Default::default());
        let _ = self.send();
    }
}

/// Closing a UDP socket tells the server nothing.
impl Drop for QuicConnection {
    fn drop(&mut self) {
        self.send_close();
    }
}

impl AsFd for QuicConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
