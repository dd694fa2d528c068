//! The backend behind the measured servers, which answers `GET /N` with N bytes at little cost. It listens on loopback,
//! and serves only the lab's clients.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use slab::Slab;
use socket2::{Domain, Socket, Type};

const LISTENER: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);
const MAX_REQUEST_BYTES: usize = 4096;

/// A running backend, which stops when it is dropped.
pub struct Backend {
    pub address: SocketAddr,
    threads: Vec<(Waker, JoinHandle<io::Result<()>>)>,
}

impl Backend {
    pub fn start(threads: usize) -> io::Result<Self> {
        let mut backend = Self { address: (Ipv4Addr::LOCALHOST, 0).into(), threads: Vec::new() };
        for _ in 0..threads {
            let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_port(threads > 1)?;
            // Accepted sockets inherit this.
            socket.set_tcp_nodelay(true)?;
            socket.bind(&backend.address.into())?;
            socket.listen(65_535)?;
            let mut listener = TcpListener::from_std(socket.into());
            backend.address = listener.local_addr()?;
            let poll = Poll::new()?;
            poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
            let waker = Waker::new(poll.registry(), STOP)?;
            backend
                .threads
                .push((waker, thread::Builder::new().name("backend".into()).spawn(|| serve(poll, listener))?));
        }
        Ok(backend)
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        for (waker, thread) in self.threads.drain(..) {
            if waker.wake().is_ok() {
                let _ = thread.join();
            }
        }
    }
}

fn serve(mut poll: Poll, listener: TcpListener) -> io::Result<()> {
    let filler = vec![b'x'; 256 << 10];
    let mut connections = Slab::new();
    let mut events = Events::with_capacity(1024);
    let mut paused = Vec::new();
    loop {
        match poll.poll(&mut events, (!paused.is_empty()).then_some(Duration::ZERO)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            other => other?,
        }
        for token in events.iter().map(|event| event.token()).chain(std::mem::take(&mut paused)) {
            match token {
                STOP => return Ok(()),
                LISTENER => {
                    while let Ok((mut socket, _)) = listener.accept() {
                        let token = Token(connections.vacant_key());
                        poll.registry().register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
                        connections.insert(Connection {
                            socket,
                            request: Vec::new(),
                            response: PendingResponse::default(),
                        });
                    }
                }
                Token(key) => match connections.get_mut(key).map(|connection| connection.serve_requests(&filler)) {
                    Some(Ok(Progress::Paused)) if paused.contains(&token) => {}
                    Some(Ok(Progress::Paused)) => paused.push(token),
                    Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                    _ => drop(connections.try_remove(key)),
                },
            }
        }
    }
}

struct Connection {
    socket: TcpStream,
    request: Vec<u8>,
    response: PendingResponse,
}

/// The part of a response that has not been sent yet.
#[derive(Default)]
struct PendingResponse {
    head: Vec<u8>,
    body: u64,
    then_close: bool,
}

enum Progress {
    /// The connection yields, so that a fast download does not add to the latency of other requests.
    Paused,
    Closed,
}

impl Connection {
    fn serve_requests(&mut self, filler: &[u8]) -> io::Result<Progress> {
        let mut buffer = [0; 1024];
        loop {
            let PendingResponse { head, body, then_close } = &mut self.response;
            if !head.is_empty() || *body > 0 {
                let part = &filler[..(*body).min(filler.len() as u64) as usize];
                let sent = self.socket.write_vectored(&[IoSlice::new(head), IoSlice::new(part)])?;
                *body -= sent.saturating_sub(head.len()) as u64;
                head.drain(..sent.min(head.len()));
                if *body > 0 && sent >= filler.len() {
                    return Ok(Progress::Paused);
                }
            } else if *then_close || self.request.len() > MAX_REQUEST_BYTES {
                return Ok(Progress::Closed);
            } else if self.request.ends_with(b"\r\n\r\n") {
                self.response = PendingResponse::for_request(&self.request).ok_or(ErrorKind::InvalidData)?;
                self.request.clear();
            } else {
                match self.socket.read(&mut buffer)? {
                    0 => return Ok(Progress::Closed),
                    length => self.request.extend_from_slice(&buffer[..length]),
                }
            }
        }
    }
}

impl PendingResponse {
    /// Parses only the form of request that the lab's own clients send.
    fn for_request(request: &[u8]) -> Option<Self> {
        let (size, rest) = str::from_utf8(request).ok()?.strip_prefix("GET /")?.split_once(' ')?;
        let body = size.parse().ok()?;
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {body}\r\n\r\n").into_bytes();
        Some(Self { head, body, then_close: rest.ends_with("close\r\n\r\n") })
    }
}
