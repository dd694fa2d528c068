//! Runs the backend behind the measured servers. It reads and discards a request's body, and then answers a request for
//! `/N` with N bytes. It listens on loopback, and serves only the lab's clients.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use slab::Slab;
use socket2::{Domain, Socket, Type};

use crate::http::http1::{BodyDecoder, Framing, HeadReader, RequestHead};

const LISTENER: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);

/// A running backend stops when it is dropped.
pub struct Backend {
    pub address: SocketAddr,
    threads: Vec<(Waker, JoinHandle<io::Result<()>>)>,
}

impl Backend {
    /// With `yields`, it gives its CPU up after each part of a large reply, so that it does not delay clients that share it.
    pub fn start(threads: usize, yields: bool) -> io::Result<Self> {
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
            backend.threads.push((
                waker,
                thread::Builder::new().name("backend".into()).spawn(move || serve(poll, listener, yields))?,
            ));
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

fn serve(mut poll: Poll, listener: TcpListener, yields: bool) -> io::Result<()> {
    let filler = vec![b'x'; 256 << 10];
    let mut scratch = vec![0; 256 << 10];
    let mut connections: Slab<Connection> = Slab::new();
    let mut events = Events::with_capacity(1024);
    let mut paused = Vec::new();
    loop {
        if yields && !paused.is_empty() {
            thread::yield_now();
        }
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
                            head: HeadReader::default(),
                            upload: None,
                            response: PendingResponse::default(),
                        });
                    }
                }
                Token(key) => {
                    match connections.get_mut(key).map(|connection| connection.serve_requests(&filler, &mut scratch)) {
                        Some(Ok(Progress::Paused)) if paused.contains(&token) => {}
                        Some(Ok(Progress::Paused)) => paused.push(token),
                        Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                        _ => drop(connections.try_remove(key)),
                    }
                }
            }
        }
    }
}

struct Connection {
    socket: TcpStream,
    /// This part of a request's head has arrived.
    head: HeadReader,
    /// The response waits until this body has been read.
    upload: Option<BodyDecoder>,
    response: PendingResponse,
}

/// This part of a response has not been sent yet.
#[derive(Default)]
struct PendingResponse {
    head: Vec<u8>,
    body: u64,
    then_close: bool,
}

enum Progress {
    /// The connection yields, so that a fast transfer does not add to the latency of other requests.
    Paused,
    Closed,
}

impl Connection {
    fn serve_requests(&mut self, filler: &[u8], scratch: &mut [u8]) -> io::Result<Progress> {
        let mut received = 0;
        loop {
            let PendingResponse { head, body, then_close } = &mut self.response;
            if self.upload.is_none() && (!head.is_empty() || *body > 0) {
                let part = &filler[..(*body).min(filler.len() as u64) as usize];
                let sent = self.socket.write_vectored(&[IoSlice::new(head), IoSlice::new(part)])?;
                *body -= sent.saturating_sub(head.len()) as u64;
                head.drain(..sent.min(head.len()));
                if *body > 0 && sent >= filler.len() {
                    return Ok(Progress::Paused);
                }
            } else if self.upload.is_none() && *then_close {
                return Ok(Progress::Closed);
            } else if received >= scratch.len() {
                return Ok(Progress::Paused);
            } else {
                let length = self.socket.read(scratch)?;
                if length == 0 || self.receive(&scratch[..length]).is_none() {
                    return Ok(Progress::Closed);
                }
                received += length;
            }
        }
    }

    /// Returns `None` for what the lab's clients never send, which includes a pipelined request.
    fn receive(&mut self, mut bytes: &[u8]) -> Option<()> {
        let upload = match &mut self.upload {
            Some(upload) => upload,
            None => {
                let Some((RequestHead { request, keep_alive }, taken)) = self.head.feed(bytes).ok()? else {
                    return Some(());
                };
                bytes = &bytes[taken..];
                let body = request.target.strip_prefix('/')?.parse().ok()?;
                let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {body}\r\n\r\n").into_bytes();
                self.response = PendingResponse { head, body, then_close: !keep_alive };
                self.upload.insert(BodyDecoder::new(Framing::of(request.length, request.version)))
            }
        };
        while !bytes.is_empty() && !upload.is_done() {
            let count = upload.content_ahead().min(bytes.len() as u64) as usize;
            upload.skip(count);
            bytes = &bytes[if count > 0 { count } else { upload.read_line(bytes).ok()? }..];
        }
        self.upload.take_if(|upload| upload.is_done());
        bytes.is_empty().then_some(())
    }
}
