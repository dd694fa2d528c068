//! A QUIC client that writes HTTP/3's frames itself, so that a test can stall, cancel and break the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::coding::Codec;
use quinn_proto::crypto::rustls::QuicClientConfig;
use quinn_proto::{ClientConfig, Connection, ConnectionError, ConnectionHandle, DatagramEvent, Dir, Endpoint, Event};
use quinn_proto::{ReadError, StreamId, TransportConfig, VarInt};

use crate::support::{Offer, wait_limit};

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;

pub struct Quic {
    socket: UdpSocket,
    endpoint: Endpoint,
    handle: ConnectionHandle,
    pub quinn: Connection,
    pub replies: BTreeMap<StreamId, Reply>,
    /// These streams are not read.
    pub stalled: BTreeSet<StreamId>,
    unsent: Vec<(StreamId, Vec<u8>, bool)>,
    pub lost: Option<ConnectionError>,
}

#[derive(Default)]
pub struct Reply {
    pub bytes: Vec<u8>,
    /// An error is the code of a reset.
    pub end: Option<Result<(), u64>>,
}

impl Reply {
    pub fn body(&self) -> Vec<u8> {
        let (mut rest, mut body) = (&self.bytes[..], Vec::new());
        while let (Ok(kind), Ok(length)) = (VarInt::decode(&mut rest), VarInt::decode(&mut rest)) {
            let (payload, after) = rest.split_at(rest.len().min(length.into_inner() as usize));
            body.extend(payload.iter().filter(|_| kind == DATA.into()));
            rest = after;
        }
        body
    }
}

pub fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    let mut bytes = vec![kind];
    VarInt::from_u32(payload.len() as u32).encode(&mut bytes);
    [&bytes, payload].concat()
}

/// Every field is a literal, with a name and a value of under 127 bytes.
pub fn head(method: &str, path: &str, more: &[(&str, &str)]) -> Vec<u8> {
    let mut section = vec![0, 0];
    for (name, value) in
        [(":method", method), (":scheme", "https"), (":authority", "localhost"), (":path", path)].iter().chain(more)
    {
        let length = name.len() as u8;
        section.extend(if length < 7 { vec![0x20 | length] } else { vec![0x27, length - 7] });
        section.extend(name.bytes().chain([value.len() as u8]).chain(value.bytes()));
    }
    frame(HEADERS, &section)
}

impl Quic {
    /// Sends nothing yet.
    pub fn new(server: SocketAddr) -> Self {
        Self::with_window(server, u32::MAX)
    }

    /// `window` is that of the whole connection.
    pub fn with_window(server: SocketAddr, window: u32) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let tls = QuicClientConfig::try_from(Offer::new().alpn(&["h3"]).config).unwrap();
        let mut transport = TransportConfig::default();
        transport.max_idle_timeout(None).stream_receive_window((256u32 << 10).into());
        transport.receive_window(window.into());
        let mut config = ClientConfig::new(Arc::new(tls));
        config.transport_config(transport.into());
        let mut endpoint = Endpoint::new(Arc::default(), None, false, None);
        let (handle, quinn) = endpoint.connect(Instant::now(), config, server, "localhost").unwrap();
        let (replies, stalled, unsent) = Default::default();
        Self { socket, endpoint, handle, quinn, replies, stalled, unsent, lost: None }
    }

    #[track_caller]
    pub fn connect(server: SocketAddr) -> Self {
        let mut client = Self::new(server);
        client.until(|client| !client.quinn.is_handshaking());
        let control = client.quinn.streams().open(Dir::Uni).unwrap();
        client.unsent.push((control, vec![0, 4, 0], false));
        client
    }

    /// Opens a stream, which ends after `bytes` if `is_last`.
    #[track_caller]
    pub fn open(&mut self, bytes: Vec<u8>, is_last: bool) -> StreamId {
        let mut id = None;
        self.until(|client| {
            id = client.try_open(bytes.clone(), is_last);
            id.is_some()
        });
        id.unwrap()
    }

    pub fn try_open(&mut self, bytes: Vec<u8>, is_last: bool) -> Option<StreamId> {
        let id = self.quinn.streams().open(Dir::Bi)?;
        self.replies.insert(id, Reply::default());
        self.unsent.push((id, bytes, is_last));
        Some(id)
    }

    #[track_caller]
    pub fn request(&mut self, path: &str) -> StreamId {
        self.open(head("GET", path, &[]), true)
    }

    #[track_caller]
    pub fn finish(&mut self, id: StreamId) -> Reply {
        self.until(|client| client.replies[&id].end.is_some());
        self.replies.remove(&id).unwrap()
    }

    #[track_caller]
    pub fn get(&mut self, path: &str) -> Vec<u8> {
        let id = self.request(path);
        let reply = self.finish(id);
        assert_eq!(reply.end, Some(Ok(())));
        reply.body()
    }

    /// Starts a request, and stops reading once its reply has begun.
    #[track_caller]
    pub fn stall(&mut self, path: &str) -> StreamId {
        let id = self.request(path);
        self.until(|client| !client.replies[&id].bytes.is_empty());
        self.stalled.insert(id);
        id
    }

    /// Waits until the server has closed the connection, and returns its code.
    #[track_caller]
    pub fn close_code(&mut self) -> u64 {
        self.until(|client| client.lost.is_some());
        let Some(ConnectionError::ApplicationClosed(close)) = &self.lost else { panic!("{:?}", self.lost) };
        close.error_code.into()
    }

    #[track_caller]
    pub fn until(&mut self, mut condition: impl FnMut(&mut Self) -> bool) {
        let started = Instant::now();
        while !condition(self) {
            assert!(self.lost.is_none() && started.elapsed() < 3 * wait_limit(), "it never happened: {:?}", self.lost);
            self.send();
            self.receive();
        }
    }

    pub fn send(&mut self) {
        self.unsent.retain_mut(|(id, bytes, is_last)| {
            let mut stream = self.quinn.send_stream(*id);
            bytes.drain(..stream.write(bytes).unwrap_or(0));
            if bytes.is_empty() && *is_last {
                let _ = stream.finish();
            }
            !bytes.is_empty()
        });
        let mut buffer = Vec::new();
        while let Some(transmit) = self.quinn.poll_transmit(Instant::now(), 1, &mut buffer) {
            self.socket.send_to(&buffer[..transmit.size], transmit.destination).unwrap();
            buffer.clear();
        }
    }

    fn receive(&mut self) {
        let mut buffer = [0; 2048];
        self.socket.set_nonblocking(false).unwrap();
        self.socket.set_read_timeout(Some(Duration::from_millis(5))).unwrap();
        while let Ok((length, from)) = self.socket.recv_from(&mut buffer) {
            let event =
                self.endpoint.handle(Instant::now(), from, None, None, buffer[..length].into(), &mut Vec::new());
            if let Some(DatagramEvent::ConnectionEvent(_, event)) = event {
                self.quinn.handle_event(event);
            }
            self.socket.set_nonblocking(true).unwrap();
        }
        self.quinn.handle_timeout(Instant::now());
        while let Some(event) = self.quinn.poll_endpoint_events() {
            self.endpoint.handle_event(self.handle, event).into_iter().for_each(|it| self.quinn.handle_event(it));
        }
        while let Some(event) = self.quinn.poll() {
            if let Event::ConnectionLost { reason } = event {
                self.lost = Some(reason);
            }
        }
        for (id, reply) in self.replies.iter_mut().filter(|(id, _)| !self.stalled.contains(id)) {
            let mut stream = self.quinn.recv_stream(*id);
            let Ok(mut chunks) = stream.read(true) else { continue };
            while reply.end.is_none() {
                match chunks.next(usize::MAX) {
                    Ok(Some(chunk)) => reply.bytes.extend_from_slice(&chunk.bytes),
                    Ok(None) => reply.end = Some(Ok(())),
                    Err(ReadError::Reset(code)) => reply.end = Some(Err(code.into())),
                    Err(ReadError::Blocked) => break,
                }
            }
        }
    }

    /// Goes on from a new port, as behind a NAT that has forgotten the old one.
    pub fn rebind(&mut self) {
        self.socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    }
}
