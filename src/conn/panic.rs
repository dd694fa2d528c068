//! Keeps a panic within its connection. In glommio, a task's panic would end the whole shard.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::Poll;

use crate::telemetry::outcome::{Outcome, Reason};

/// Runs `work`, and turns a panic into an outcome. Taking a function keeps the future from being stored twice.
pub async fn contain_panic<F>(work: impl FnOnce() -> F) -> Result<(), Outcome>
where
    F: Future<Output = Result<(), Outcome>>,
{
    let mut work = pin!(work());
    poll_fn(|context| {
        catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(context))).unwrap_or(Poll::Ready(Err(Reason::Panic.into())))
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::io::{ErrorKind, Read};
    use std::net::{TcpListener, TcpStream};
    use std::task::Waker;

    use super::*;
    use std::task::Context;

    use crate::runtime::deadline;
    use crate::runtime::ring::{self, Socket};

    #[test]
    fn a_panic_becomes_an_outcome_and_resets_the_peer() {
        ring::install().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = Socket::new(listener.accept().unwrap().0.into());
        let task = pin!(contain_panic(|| async move {
            let socket = socket;
            socket.with_descriptor(|_| panic!("on purpose, with the ring borrowed"))
        }));
        let outcome = task.poll(&mut Context::from_waker(Waker::noop()));
        assert!(matches!(outcome, Poll::Ready(Err(Outcome { reason: Reason::Panic, .. }))));
        ring::turn(Some(deadline::now())).unwrap();
        assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}
