//! Drives futures over real sockets in unit tests, with a clock that moves only when the test moves it.

use std::future::poll_fn;
use std::net::{TcpListener, TcpStream};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::deadline;
use super::ring::{self, Socket};

/// Returns a socket in this thread's ring, which must be installed, and the other end of its connection.
pub fn socket_pair() -> (Socket, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    peer.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let (own, _) = listener.accept().unwrap();
    own.set_nonblocking(true).unwrap();
    own.set_nodelay(true).unwrap();
    (Socket::new(own.into()), peer)
}

/// Turns the ring until `work` is done. The clock moves by a millisecond in each turn.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    let give_up = Instant::now() + Duration::from_secs(20);
    loop {
        let polled = work.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if let Poll::Ready(value) = polled {
            return value;
        }
        assert!(Instant::now() < give_up, "the future hangs");
        ring::turn(Some(deadline::now() + Duration::from_millis(1))).unwrap();
        deadline::advance(Duration::from_millis(1));
    }
}

pub fn poll_until<T>(mut poll: impl FnMut(&Context<'_>) -> Poll<T>) -> T {
    block_on(poll_fn(|context| poll(context)))
}

/// Turns the ring a few times, so that what was dropped is closed.
pub fn settle() {
    for _ in 0..3 {
        ring::turn(Some(deadline::now())).unwrap();
    }
}
