//! The relay's states, over real sockets with injected faults and a clock that the test moves.

use std::future::poll_fn;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use rustix::io::Errno;

use crate::admission::Limits;
use crate::config::{Config, Timeouts};
use crate::routing::settings::Settings;
use crate::runtime::deadline;
use crate::runtime::ring::{self, Fault};
use crate::runtime::testing::{block_on, settle, socket_pair};
use crate::runtime::workers::{Size, Workers};
use crate::service::connection::TcpConnection;
use crate::service::context::{ProcessContext, ShardContext};
use crate::telemetry::outcome::Reason;
use crate::transport::Stream;

struct Relay {
    connection: TcpConnection,
    /// These two arrays hold the client's side, and then the backend's.
    streams: [Stream; 2],
    peers: [TcpStream; 2],
}

impl Relay {
    fn new(idle: Duration) -> Self {
        ring::install().unwrap();
        let workers = Workers::start("test", Size { threads: 1, threads_per_class: 1, waiting_per_class: 1 }).unwrap();
        let process = ProcessContext {
            admission: Arc::default(),
            kernel: Default::default(),
            disk: workers.clone(),
            hashing: workers.clone(),
            quic_keys: crate::transport::quic::settings::ProcessKeys::generate().unwrap(),
            old_quic: Default::default(),
            signing: workers,
        };
        let address = ([127, 0, 0, 1], 1).into();
        let settings = Settings {
            listener: address,
            timeouts: Timeouts { idle, ..Timeouts::default() },
            ktls: Config::default().ktls,
            limits: Limits::default(),
            access_log: None,
        };
        let connection = TcpConnection::accepted(ShardContext::new(0, process.into()), settings.into(), address, None);
        let (client, client_peer) = socket_pair();
        let (backend, backend_peer) = socket_pair();
        Self {
            connection,
            streams: [client, backend].map(|socket| Stream::plain(socket, Vec::new())),
            peers: [client_peer, backend_peer],
        }
    }

    /// Returns the outcome, and for each peer what it has read and whether a FIN ended that.
    fn run(self) -> (Reason, [(Vec<u8>, bool); 2]) {
        let [mut client, backend] = self.streams;
        let mut relay = super::Relay::start(&self.connection, backend);
        let outcome = block_on(super::run(&self.connection, &mut client, &mut relay));
        drop((client, relay));
        settle();
        let read_rest = |mut peer: TcpStream| {
            let mut bytes = Vec::new();
            let is_clean = peer.read_to_end(&mut bytes).is_ok();
            (bytes, is_clean)
        };
        (outcome.map_or_else(|outcome| outcome.reason, |_| Reason::Completed), self.peers.map(read_rest))
    }

    fn send_and_close(&mut self, side: usize, bytes: &[u8]) {
        self.peers[side].write_all(bytes).unwrap();
        self.peers[side].shutdown(Shutdown::Write).unwrap();
    }
}

const LONG: Duration = Duration::from_secs(600);

#[test]
fn both_directions_finish_despite_short_writes() {
    let mut relay = Relay::new(LONG);
    for stream in &relay.streams {
        stream.socket.inject([Fault::ShortWrite(1), Fault::Error(Errno::AGAIN), Fault::ShortWrite(2)]);
    }
    relay.send_and_close(0, b"request");
    relay.send_and_close(1, b"response");
    assert_eq!(relay.run(), (Reason::Completed, [(b"response".to_vec(), true), (b"request".to_vec(), true)]));
}

#[test]
fn a_backend_that_cannot_be_written_to_still_gets_its_reply_through() {
    let mut relay = Relay::new(LONG);
    relay.streams[1].socket.inject([Fault::Error(Errno::PIPE)]);
    relay.send_and_close(0, b"upload");
    relay.send_and_close(1, b"too large");
    let (_, [client, backend]) = relay.run();
    assert_eq!((&client.0[..], &backend.0[..]), (&b"too large"[..], &b""[..]));
}

#[test]
fn a_client_that_breaks_never_looks_finished_to_the_backend() {
    let mut relay = Relay::new(LONG);
    relay.streams[0].socket.inject([Fault::Error(Errno::CONNRESET)]);
    // The kernel reports a reset once. After a write has taken it, a read finds what looks like a clean end.
    relay.streams[0].socket.write(b"response");
    relay.streams[0].socket.flush_now(false);
    relay.send_and_close(0, b"half");
    let (reason, [_, backend]) = relay.run();
    assert_eq!((reason, backend), (Reason::ClientReset, (b"half".to_vec(), false)));
}

#[test]
fn a_last_flush_that_fails_is_not_completed() {
    for (first, reason) in [(0, Reason::ClientReset), (1, Reason::BackendReset)] {
        let mut relay = Relay::new(LONG);
        relay.send_and_close(first, b"");
        let [mut client, backend] = relay.streams;
        [&client, &backend][first].socket.inject([Fault::Error(Errno::CONNRESET)]);
        let mut running = super::Relay::start(&relay.connection, backend);
        let mut run = pin!(super::run(&relay.connection, &mut client, &mut running));
        let last = &mut relay.peers[1 - first];
        last.set_nonblocking(true).unwrap();
        block_on(poll_fn(|context| {
            assert!(run.as_mut().poll(context).is_pending());
            if matches!(last.read(&mut [0]), Ok(0)) { Poll::Ready(()) } else { Poll::Pending }
        }));
        last.write_all(b"tail").unwrap();
        last.shutdown(Shutdown::Write).unwrap();
        assert_eq!(block_on(run).unwrap_err().reason, reason);
    }
}

#[test]
fn silence_and_a_shutdown_reset_both_sides() {
    let reset = || [(Vec::new(), false), (Vec::new(), false)];
    assert_eq!(Relay::new(Duration::from_millis(30)).run(), (Reason::Idle, reset()));
    let relay = Relay::new(LONG);
    deadline::stop_all();
    assert_eq!(relay.run(), (Reason::Shutdown, reset()));
}
