//! The listening sockets of one shard.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::SocketFlags;

use crate::conn;
use crate::runtime::deadline;
use crate::runtime::executor;
use crate::runtime::ring;
use crate::runtime::ring::Op;
use crate::runtime::socket::Socket;
use crate::service::connection::Connection;
use crate::service::context::ShardContext;
use crate::service::frontend::Frontend;
use crate::sys;
use crate::telemetry::outcome::Reason;

/// Accepting again at once after an error would only burn the core.
const PAUSE: Duration = Duration::from_millis(100);
const SHARED_BATCH: usize = 8;
const MAX_QUEUE: usize = 65_535;

pub struct ListenerSpec {
    pub socket: Arc<OwnedFd>,
    /// Other shards accept from it too.
    pub is_shared: bool,
    pub frontend: Arc<Frontend>,
}

struct Listener {
    spec: ListenerSpec,
    key: usize,
    is_closing: bool,
}

pub struct Acceptor {
    shard: Rc<ShardContext>,
    listeners: Vec<Listener>,
    paused_until: Option<Instant>,
}

impl Acceptor {
    pub fn new(shard: Rc<ShardContext>) -> Self {
        Self { shard, listeners: Vec::new(), paused_until: None }
    }

    /// A socket that stays goes on accepting without a gap.
    pub fn replace(&mut self, specs: Vec<ListenerSpec>) {
        self.listeners.iter_mut().for_each(|listener| listener.is_closing = true);
        for spec in specs {
            match self.listeners.iter_mut().find(|listener| Arc::ptr_eq(&listener.spec.socket, &spec.socket)) {
                Some(listener) => (listener.spec, listener.is_closing) = (spec, false),
                None => {
                    let key = ring::with(|ring| ring.adopt(spec.socket.clone()));
                    self.listeners.push(Listener { spec, key, is_closing: false });
                }
            }
        }
    }

    pub fn is_closing_any(&self) -> bool {
        self.listeners.iter().any(|listener| listener.is_closing)
    }

    /// Starts a task for each new connection, and says when it must be called again at the latest.
    pub fn tend(&mut self) -> Option<Instant> {
        while let Some((key, accepted)) = ring::with(|ring| ring.accepted.pop_front()) {
            let Some(Listener { spec, .. }) = self.listeners.iter().find(|listener| listener.key == key) else {
                continue;
            };
            match accepted {
                Ok(socket) => {
                    let more = if spec.is_shared { queued(&spec.socket, SHARED_BATCH) } else { Vec::new() };
                    std::iter::once(socket).chain(more).for_each(|socket| start(&self.shard, socket, &spec.frontend));
                }
                Err(Errno::CANCELED | Errno::CONNABORTED | Errno::INTR | Errno::AGAIN) => {}
                Err(error) => self.pause(error),
            }
        }
        self.paused_until.take_if(|until| *until <= deadline::now());
        let is_paused = self.paused_until.is_some();
        for listener in self.listeners.extract_if(.., |listener| listener.drive(is_paused)) {
            // Closing resets whatever is queued. And in an upgrade we may have taken the wake-up that the new
            // process needed for it.
            let last = queued(&listener.spec.socket, MAX_QUEUE);
            drop(listener.spec.socket);
            last.into_iter().for_each(|socket| start(&self.shard, socket, &listener.spec.frontend));
        }
        self.paused_until
    }

    fn pause(&mut self, error: Errno) {
        self.paused_until = Some(deadline::now() + PAUSE);
        self.shard.metrics.accept_errors.increment(1);
        if let Some(more) = self.shard.throttle(Reason::Descriptors) {
            log::warn!("cannot accept connections for now: {error}; see `ringbolt doctor`{more}");
        }
    }
}

impl Listener {
    /// Returns whether the ring has let go of the socket.
    fn drive(&self, is_paused: bool) -> bool {
        ring::with(|ring| {
            if !self.is_closing {
                if !is_paused && ring.slots[self.key].is_at_rest() {
                    ring.start(self.key, if self.spec.is_shared { Op::AcceptOne } else { Op::Accept });
                }
                return false;
            }
            let is_at_rest = ring.slots[self.key].is_at_rest();
            if is_at_rest {
                ring.abandon(self.key)
            } else {
                ring.cancel_all(self.key)
            }
            is_at_rest
        })
    }
}

fn queued(listener: &OwnedFd, most: usize) -> Vec<OwnedFd> {
    let accept = || rustix::net::accept_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC).ok();
    std::iter::from_fn(accept).take(most).collect()
}

fn start(shard: &Rc<ShardContext>, socket: OwnedFd, frontend: &Arc<Frontend>) {
    let Ok(client) = sys::socket::peer_address(socket.as_fd(), frontend.settings.listener.is_ipv6()) else { return };
    let connection = Connection::new(shard.clone(), frontend.settings.clone(), client);
    executor::spawn(conn::run(connection, Socket::accepted(socket), frontend.clone()));
}
