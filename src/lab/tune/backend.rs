//! The origin behind the servers: `GET /N` is answered with N bytes, as cheaply as can be.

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
const LONGEST_REQUEST: usize = 4096;

/// Stops when dropped.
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
    let mut visitors = Slab::new();
    let (mut events, mut paused) = (Events::with_capacity(1024), Vec::new());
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
                        let token = Token(visitors.vacant_key());
                        poll.registry().register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
                        visitors.insert(Visitor { socket, request: Vec::new(), answer: Answer::default() });
                    }
                }
                Token(key) => match visitors.get_mut(key).map(|visitor| visitor.converse(&filler)) {
                    Some(Ok(Turn::Paused)) if paused.contains(&token) => {}
                    Some(Ok(Turn::Paused)) => paused.push(token),
                    Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                    _ => drop(visitors.try_remove(key)),
                },
            }
        }
    }
}

struct Visitor {
    socket: TcpStream,
    request: Vec<u8>,
    answer: Answer,
}

/// What is still to be sent.
#[derive(Default)]
struct Answer {
    head: Vec<u8>,
    body: u64,
    then_close: bool,
}

enum Turn {
    /// A server that keeps up with a download would otherwise be billed for the wait of every other request.
    Paused,
    Over,
}

impl Visitor {
    fn converse(&mut self, filler: &[u8]) -> io::Result<Turn> {
        let mut buffer = [0; 1024];
        loop {
            let Answer { head, body, then_close } = &mut self.answer;
            if !head.is_empty() || *body > 0 {
                let part = &filler[..(*body).min(filler.len() as u64) as usize];
                let sent = self.socket.write_vectored(&[IoSlice::new(head), IoSlice::new(part)])?;
                *body -= sent.saturating_sub(head.len()) as u64;
                head.drain(..sent.min(head.len()));
                if *body > 0 && sent >= filler.len() {
                    return Ok(Turn::Paused);
                }
            } else if *then_close || self.request.len() > LONGEST_REQUEST {
                return Ok(Turn::Over);
            } else if self.request.ends_with(b"\r\n\r\n") {
                self.answer = Answer::to(&self.request).ok_or(ErrorKind::InvalidData)?;
                self.request.clear();
            } else {
                match self.socket.read(&mut buffer)? {
                    0 => return Ok(Turn::Over),
                    length => self.request.extend_from_slice(&buffer[..length]),
                }
            }
        }
    }
}

impl Answer {
    /// Only the lab's own clients come here, so only their form of request is known.
    fn to(request: &[u8]) -> Option<Self> {
        let (size, rest) = str::from_utf8(request).ok()?.strip_prefix("GET /")?.split_once(' ')?;
        let body = size.parse().ok()?;
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {body}\r\n\r\n").into_bytes();
        Some(Self { head, body, then_close: rest.ends_with("close\r\n\r\n") })
    }
}
