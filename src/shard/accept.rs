//! Accepts from one shard's listening sockets, and starts a task for each connection.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::SocketFlags;

use super::connections::OpenConnections;
use super::handle::{Command, ListenerSpec, Load, MovedConnection, NewConnection, PortUsers, Shard};
use crate::conn::quic::NewClient;
use crate::conn::{self, HandshakeLimiter, Origin};
use crate::routing::frontend::Frontend;
use crate::routing::settings::Settings;
use crate::runtime::ring::{ListenSocket, Socket};
use crate::runtime::{deadline, executor};
use crate::service::connection::{QuicClient, TcpConnection};
use crate::service::context::ShardContext;
use crate::sys;
use crate::telemetry::outcome::Reason;

/// Accepting again at once after an error would only waste the core.
const PAUSE: Duration = Duration::from_millis(100);
const SHARED_BATCH: usize = 8;
const MAX_BACKLOG: usize = 65_535;

struct Listener {
    spec: ListenerSpec,
    socket: ListenSocket,
    is_closing: bool,
}

pub struct Acceptor {
    shard: Rc<ShardContext>,
    pub limiter: Rc<HandshakeLimiter>,
    listeners: Vec<Listener>,
    paused_until: Option<Instant>,
    load: Arc<Load>,
    pub open: Rc<OpenConnections>,
    siblings: Vec<Shard>,
    next_sibling: usize,
}

impl Acceptor {
    pub fn new(shard: Rc<ShardContext>, limiter: Rc<HandshakeLimiter>, load: Arc<Load>) -> Self {
        Self {
            shard,
            limiter,
            listeners: Vec::new(),
            paused_until: None,
            load,
            open: Rc::default(),
            siblings: Vec::new(),
            next_sibling: 0,
        }
    }

    pub fn set_siblings(&mut self, siblings: Vec<Shard>) {
        self.siblings = siblings;
    }

    /// Returns the shard that a connection id's number stands for, unless that is this one.
    pub fn sibling_for(&self, number: u16) -> Option<&Shard> {
        let count = self.siblings.len() + 1;
        // The siblings are in rotation, from the one after this shard.
        self.siblings.get((usize::from(number) % count + count - self.shard.metrics.shard - 1) % count)
    }

    /// A socket that stays goes on accepting without a gap.
    pub fn replace(&mut self, specs: Vec<ListenerSpec>) {
        for listener in &mut self.listeners {
            listener.is_closing = true;
        }
        for spec in specs {
            match self.listeners.iter_mut().find(|listener| Arc::ptr_eq(&listener.spec.socket, &spec.socket)) {
                Some(listener) => {
                    listener.spec = spec;
                    listener.is_closing = false;
                }
                None => {
                    let socket = ListenSocket::new(spec.socket.clone());
                    self.listeners.push(Listener { spec, socket, is_closing: false });
                }
            }
        }
    }

    pub fn is_closing_any(&self) -> bool {
        self.listeners.iter().any(|listener| listener.is_closing)
    }

    /// Starts a task for each new connection, and returns when it must be called again at the latest.
    pub fn accept_pending(&mut self) -> Option<Instant> {
        let mut listeners = std::mem::take(&mut self.listeners);
        self.paused_until.take_if(|until| *until <= deadline::now());
        for listener in &listeners {
            self.take_accepted(listener);
            if !listener.is_closing && self.paused_until.is_none() {
                listener.socket.start(listener.spec.is_shared);
            }
        }
        for Listener { spec, socket, .. } in
            listeners.extract_if(.., |listener| listener.is_closing && listener.socket.stop())
        {
            drop(socket);
            // Closing resets whatever is queued. And in an upgrade we may have taken the wake-up that the new
            // process needed for it.
            let last = accept_queued(&spec.socket, MAX_BACKLOG);
            drop(spec.socket);
            for socket in last {
                self.dispatch(socket, &spec.frontend);
            }
        }
        self.listeners = listeners;
        self.paused_until
    }

    fn take_accepted(&mut self, Listener { spec, socket, .. }: &Listener) {
        while let Some(accepted) = socket.next_accepted() {
            match accepted {
                Ok(socket) => {
                    let more = if spec.is_shared { accept_queued(&spec.socket, SHARED_BATCH) } else { Vec::new() };
                    for socket in std::iter::once(socket).chain(more) {
                        self.dispatch(socket, &spec.frontend);
                    }
                }
                Err(Errno::CANCELED | Errno::CONNABORTED | Errno::INTR | Errno::AGAIN) => {}
                Err(error) => self.pause(error),
            }
        }
    }

    fn pause(&mut self, error: Errno) {
        self.paused_until = Some(deadline::now() + PAUSE);
        self.shard.metrics.accept_errors.increment(1);
        if let Some(more) = self.shard.throttle(Reason::Descriptors) {
            log::warn!("cannot accept connections for now: {error}; see `ringbolt doctor`{more}");
        }
    }

    /// The kernel spreads connections by a hash, which evens out only if there are many. So a shard that has over
    /// twice as many as the next sibling in turn passes the new one on.
    fn dispatch(&mut self, socket: OwnedFd, frontend: &Arc<Frontend>) {
        let permit = self.shard.process.admission.permit(&frontend.settings.limits);
        let connection = NewConnection { socket, frontend: frontend.clone(), permit };
        self.next_sibling = (self.next_sibling + 1) % self.siblings.len().max(1);
        let own = self.load.connections.load(Relaxed);
        let sibling =
            self.siblings.get(self.next_sibling).filter(|sibling| own > 2 * sibling.load.connections.load(Relaxed) + 1);
        sibling.map_or(&self.load, |sibling| &sibling.load).connections.fetch_add(1, Relaxed);
        match sibling {
            Some(sibling) => sibling.tell(Command::Adopt(connection)),
            None => self.spawn(connection),
        }
    }

    /// The connection has already been added to this shard's load.
    pub fn spawn(&self, NewConnection { socket, frontend, permit }: NewConnection) {
        let Ok(client) = sys::socket::peer_address(socket.as_fd(), frontend.settings.listener.is_ipv6()) else {
            self.load.connections.fetch_sub(1, Relaxed);
            return;
        };
        let connection = TcpConnection::accepted(self.shard.clone(), frontend.settings.clone(), client, permit);
        self.start_task(connection, Origin::Accepted(Socket::accepted(socket), frontend, self.limiter.clone()));
    }

    /// The connection has already been added to this shard's load.
    pub fn resume(&self, MovedConnection { detached, permit, backend }: MovedConnection) {
        let summary = &detached.state.summary;
        let settings =
            self.shard.settings(summary.listener).expect("a shard has a listener before it is sent connections");
        let connection = TcpConnection::moved_here(self.shard.clone(), settings, summary, permit, backend);
        self.start_task(connection, Origin::Moved(detached));
    }

    pub fn spawn_quic(&self, client: Box<NewClient>, settings: Arc<Settings>, users: Arc<PortUsers>) {
        let connection = Rc::new(QuicClient::accepted(self.shard.clone(), settings, client.incoming.remote_address()));
        let (load, open) = (self.load.clone(), self.open.clone());
        let slot = open.insert(connection.clone());
        load.connections.fetch_add(1, Relaxed);
        users.fetch_add(1, Relaxed);
        executor::spawn(async move || {
            conn::quic::run(&connection, client).await;
            open.remove(slot);
            load.connections.fetch_sub(1, Relaxed);
            users.fetch_sub(1, Relaxed);
        });
    }

    fn start_task(&self, connection: TcpConnection, origin: Origin) {
        let connection = Rc::new(connection);
        let load = self.load.clone();
        let open = self.open.clone();
        let slot = open.insert(connection.clone());
        executor::spawn(async move || {
            conn::run(&connection, origin).await;
            open.remove(slot);
            load.connections.fetch_sub(1, Relaxed);
        });
    }
}

fn accept_queued(listener: &OwnedFd, max: usize) -> Vec<OwnedFd> {
    let accept = || rustix::net::accept_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC).ok();
    std::iter::from_fn(accept).take(max).collect()
}
