//! Who a connection's client is, and what the connection has counted.

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::per_direction::PerDirection;
use super::requests::ActiveRequests;
use crate::admission::ConnectionPermit;
use crate::routing::settings::Settings;
use crate::runtime::deadline::{self, Deadline, Interrupt};
use crate::service::context::ShardContext;
use crate::telemetry::listener::ListenerMetrics;
use crate::telemetry::outcome::{Reason, Stage};
use crate::telemetry::shard::{Direction, Negotiated, TransferMethod};
use crate::upstream::endpoint::Lease;

pub struct Connection {
    pub shard: Rc<ShardContext>,
    pub settings: Arc<Settings>,
    pub listener_metrics: Rc<ListenerMetrics>,
    /// This is the timeout of whichever step is running.
    pub deadline: Deadline,
    pub started: Instant,
    pub is_quic: bool,
    pub stage: Cell<Stage>,
    /// The socket's peer, or whom its PROXY header names.
    pub client: Cell<SocketAddr>,
    pub permit: RefCell<Option<ConnectionPermit>>,
    /// The server name from the ClientHello.
    pub name: OnceCell<Box<str>>,
    /// The label of the route that the handshake has chosen.
    pub route: OnceCell<Arc<str>>,
    /// The name in the client's certificate. It is kept only for the access log.
    pub client_name: OnceCell<Box<str>>,
    pub negotiated: Cell<Option<Negotiated>>,
    pub backend: RefCell<Option<Lease>>,
    pub requests: ActiveRequests,
    pub(super) bytes: PerDirection<Cell<u64>>,
    pub(super) is_offloaded: Cell<bool>,
    pub(super) idle_timeout: Cell<Duration>,
    pub(super) is_closed_by_operator: Cell<bool>,
}

impl Connection {
    /// The connection counts as open until [`Self::count_closed`].
    pub(super) fn open(
        shard: Rc<ShardContext>,
        settings: Arc<Settings>,
        client: SocketAddr,
        permit: Option<ConnectionPermit>,
    ) -> Self {
        shard.count_open(1);
        let listener_metrics = shard.listener_metrics(settings.listener);
        listener_metrics.open.increment(1);
        Self {
            listener_metrics,
            requests: ActiveRequests::default(),
            deadline: Deadline::after(settings.timeouts.handshake),
            idle_timeout: settings.timeouts.idle.into(),
            is_closed_by_operator: false.into(),
            shard,
            settings,
            started: deadline::now(),
            is_quic: false,
            stage: Stage::Accept.into(),
            client: client.into(),
            permit: permit.into(),
            name: OnceCell::new(),
            route: OnceCell::new(),
            client_name: OnceCell::new(),
            negotiated: None.into(),
            backend: None.into(),
            bytes: Default::default(),
            is_offloaded: false.into(),
        }
    }

    pub(super) fn count_closed(&self) {
        self.shard.count_open(-1);
        self.listener_metrics.open.decrement(1);
    }

    /// Records the backend that the connection is relayed to.
    pub fn set_backend(&self, lease: Lease) {
        self.backend.replace(Some(lease));
        if let Some(permit) = self.permit.borrow_mut().as_mut() {
            permit.count_backend();
        }
    }

    /// This is the listener's, or that of the route which the connection is relayed on or was opened for.
    pub fn idle_timeout(&self) -> Duration {
        self.idle_timeout.get()
    }

    pub fn set_idle_timeout(&self, timeout: Duration) {
        self.idle_timeout.set(timeout);
    }

    /// Returns `timeout` unless it is the listener's, which a new process knows for itself.
    pub fn as_own_idle(&self, timeout: Duration) -> Option<Duration> {
        Some(timeout).filter(|&timeout| timeout != self.settings.timeouts.idle)
    }

    /// Ends the connection at once, as the end of a drain does.
    pub fn close_by_operator(&self) {
        self.is_closed_by_operator.set(true);
        self.deadline.interrupter().interrupt(Interrupt::Stopped);
    }

    pub fn true_reason(&self, reason: Reason) -> Reason {
        if reason == Reason::Shutdown && self.is_closed_by_operator.get() { Reason::Closed } else { reason }
    }

    pub fn age(&self) -> Duration {
        deadline::now().saturating_duration_since(self.started)
    }

    pub fn name(&self) -> Option<&str> {
        self.name.get().map(|name| &**name)
    }

    pub fn bytes(&self, direction: Direction) -> u64 {
        self.bytes[direction].get()
    }

    pub fn count(&self, direction: Direction, method: TransferMethod, bytes: usize) {
        self.bytes[direction].update(|sum| sum + bytes as u64);
        self.shard.metrics.moved(direction, method, bytes);
        self.listener_metrics.count_bytes(direction, bytes);
    }

    /// Whether the kernel has the key of either direction.
    pub fn is_offloaded(&self) -> bool {
        self.is_offloaded.get()
    }
}
