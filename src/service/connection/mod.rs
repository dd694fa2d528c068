//! What is known about one client connection, and its one entry in the logs and metrics.

mod per_direction;
mod requests;

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use log::Level;
use serde_json::Value;

pub use self::per_direction::PerDirection;
use self::requests::ActiveRequests;
use super::context::ShardContext;
use super::pause::MoveStatus;
use super::pause::state::{ConnectionSummary, KtlsStatus};
use crate::admission::ConnectionPermit;
use crate::config::KtlsMode;
use crate::routing::settings::Settings;
use crate::runtime::deadline::{self, Deadline, Interrupt};
use crate::runtime::ring::Socket;
use crate::telemetry::access;
use crate::telemetry::listener::ListenerMetrics;
use crate::telemetry::outcome::{Fault, Outcome, Reason, Stage};
use crate::telemetry::shard::{Direction, Negotiated, TransferMethod};
use crate::transport::ktls::OffloadTerms;
use crate::transport::{Failure, Stream};
use crate::upstream::endpoint::Lease;

/// The facts about a connection. Its streams are not here: they belong to the step that is running.
pub struct Connection {
    pub shard: Rc<ShardContext>,
    pub settings: Arc<Settings>,
    pub listener_metrics: Rc<ListenerMetrics>,
    /// This is the timeout of whichever step is running.
    pub deadline: Deadline,
    pub started: Instant,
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
    bytes: PerDirection<Cell<u64>>,
    offload: PerDirection<Cell<KtlsStatus>>,
    move_status: Cell<MoveStatus>,
}

impl Connection {
    pub fn new(
        shard: Rc<ShardContext>,
        settings: Arc<Settings>,
        client: SocketAddr,
        permit: Option<ConnectionPermit>,
    ) -> Self {
        let connection = Self::open(shard, settings, client, permit);
        connection.shard.metrics.accepted.increment(1);
        connection.listener_metrics.accepted.increment(1);
        connection
    }

    /// Carries on with a connection that another process has accepted.
    pub fn moved_here(
        shard: Rc<ShardContext>,
        settings: Arc<Settings>,
        summary: &ConnectionSummary,
        mut permit: ConnectionPermit,
        backend: Option<Lease>,
    ) -> Self {
        shard.metrics.moved_in.increment(1);
        // An established connection counts against its client's limit, but is not ended for it.
        permit.assign(summary.client.ip(), &settings.limits);
        if backend.is_some() {
            permit.count_backend();
        }
        Self {
            started: deadline::before_now(summary.age),
            name: summary.name.clone().map(OnceCell::from).unwrap_or_default(),
            route: summary.route.as_deref().map(Arc::from).map(OnceCell::from).unwrap_or_default(),
            client_name: summary.client_name.clone().map(OnceCell::from).unwrap_or_default(),
            negotiated: summary.negotiated.into(),
            backend: backend.into(),
            bytes: PerDirection::from_fn(|direction| summary.bytes[direction].into()),
            offload: PerDirection::from_fn(|direction| summary.offload[direction].into()),
            ..Self::open(shard, settings, summary.client, Some(permit))
        }
    }

    fn open(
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
            shard,
            settings,
            started: deadline::now(),
            stage: Stage::Accept.into(),
            client: client.into(),
            permit: permit.into(),
            name: OnceCell::new(),
            route: OnceCell::new(),
            client_name: OnceCell::new(),
            negotiated: None.into(),
            backend: None.into(),
            bytes: Default::default(),
            offload: PerDirection::from_fn(|_| KtlsStatus::NotYet.into()),
            move_status: MoveStatus::Serving(0).into(),
        }
    }

    pub fn summary(&self) -> ConnectionSummary {
        ConnectionSummary {
            listener: self.settings.listener,
            client: self.client.get(),
            name: self.name.get().cloned(),
            route: self.route.get().map(ToString::to_string),
            client_name: self.client_name.get().cloned(),
            negotiated: self.negotiated.get(),
            backend: self.backend.borrow().as_ref().map(|lease| lease.endpoint().label.clone()),
            bytes: PerDirection::from_fn(|direction| self.bytes(direction)),
            offload: PerDirection::from_fn(|direction| self.offload[direction].get()),
            age: deadline::now().saturating_duration_since(self.started),
            time_left: self.deadline.time_left(),
        }
    }

    /// Whether a new process is taking connections, and has not refused this one.
    #[inline]
    pub fn is_to_move(&self) -> bool {
        self.shard.moves.is_open()
            && ![MoveStatus::Staying, self.shard.moves.refusal()].contains(&self.move_status.get())
    }

    /// A service asks this wherever it could pause for a move, and must pause if the answer is yes.
    #[inline]
    pub fn must_pause(&self, context: &Context<'_>, client: &Stream) -> bool {
        self.is_to_move() && client.can_detach() && self.shard.moves.take_permit(context, &self.move_status)
    }

    pub fn end_pause(&self, status: MoveStatus) {
        self.shard.moves.release_permit(&self.move_status, status);
    }

    /// Whether an HTTP/1.x connection must end after its present request.
    pub fn must_close(&self) -> bool {
        self.shard.is_draining.get() && !self.is_to_move()
    }

    /// Records the backend that the connection is relayed to.
    pub fn set_backend(&self, lease: Lease) {
        self.backend.replace(Some(lease));
        if let Some(permit) = self.permit.borrow_mut().as_mut() {
            permit.count_backend();
        }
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

    pub fn is_offloaded(&self) -> bool {
        [&self.offload.inbound, &self.offload.outbound].iter().any(|state| state.get() == KtlsStatus::Done)
    }

    /// Gives a direction to kernel TLS if it is due. `remaining` is what is known to follow, such as the rest of a file.
    ///
    /// Call it before each read. For [`Direction::Out`] call it only before a write, since it sends the held tickets.
    #[inline]
    pub fn offload_if_due(&self, client: &mut Stream, direction: Direction, remaining: u64) {
        let is_due = match self.settings.ktls.mode {
            // On a short connection the kernel's setup costs more than it saves.
            KtlsMode::Auto => self.bytes(direction).saturating_add(remaining) >= self.settings.ktls.threshold,
            KtlsMode::Always => true,
            KtlsMode::Off => false,
        };
        if is_due && self.offload[direction].get() == KtlsStatus::NotYet {
            self.offload[direction].set(self.offload(client, direction));
        }
    }

    /// The metrics count a connection once, however many of its directions are due.
    fn offload(&self, client: &mut Stream, direction: Direction) -> KtlsStatus {
        let Some(negotiated) = self.negotiated.get() else { return KtlsStatus::Refused };
        let kernel = &self.shard.process.kernel;
        let metrics = &self.shard.metrics;
        let settings = &self.settings.ktls;
        let terms = || OffloadTerms::new(kernel, settings, metrics.rekeys(direction));
        match OffloadTerms::check(kernel, settings, negotiated.cipher)
            .and_then(|()| client.try_offload(direction, terms))
        {
            Ok(true) => {
                metrics.offloads.increment(u64::from(!self.is_offloaded()));
                KtlsStatus::Done
            }
            Ok(false) => KtlsStatus::NotYet,
            Err(reason) => {
                if [&self.offload.inbound, &self.offload.outbound].iter().all(|state| state.get() == KtlsStatus::NotYet)
                {
                    metrics.fallback(reason);
                }
                KtlsStatus::Refused
            }
        }
    }

    /// Is ready once the deadline has passed and, for `timeouts.idle`, no peer of these sockets has taken a byte.
    pub fn poll_idle(&self, context: &Context<'_>, sockets: &[&Socket]) -> Poll<Reason> {
        if ready!(self.deadline.poll(context)) == Interrupt::Stopped {
            return Poll::Ready(Reason::Shutdown);
        }
        let quiet = sockets.iter().map(|socket| socket.since_peer_took_data()).min();
        match quiet.and_then(|quiet| self.settings.timeouts.idle.checked_sub(quiet)).filter(|left| !left.is_zero()) {
            Some(left) => {
                self.deadline.set(left);
                Poll::Pending
            }
            None => Poll::Ready(Reason::Idle),
        }
    }

    /// Logs and counts the end, unless another process will. It must be called exactly once.
    pub fn finish(&self, outcome: Outcome) {
        if self.move_status.get() != MoveStatus::Moved {
            self.end_pause(MoveStatus::Staying);
            self.report(&outcome);
        }
        self.shard.count_open(-1);
        self.listener_metrics.open.decrement(1);
    }

    fn report(&self, outcome: &Outcome) {
        let stage = self.stage.get();
        self.shard.metrics.ended(stage, outcome.reason);
        self.log_outcome(stage, outcome);
        if self.settings.access_log.is_some() {
            let backend = self.backend.borrow();
            let fields = [
                ("backend", backend.as_ref().map(|lease| lease.endpoint().label.as_str()).into()),
                ("bytes_in", self.bytes(Direction::In).into()),
                ("bytes_out", self.bytes(Direction::Out).into()),
                ("stage", stage.name().into()),
            ];
            self.log_access("connection", self.client.get(), self.started, outcome.reason, fields);
        }
    }

    pub fn log_outcome(&self, stage: Stage, Outcome { reason, detail }: &Outcome) {
        let level = match reason.fault() {
            _ if reason.is_routine() => Level::Debug,
            Fault::None | Fault::Client => Level::Info,
            Fault::Backend | Fault::Ringbolt => Level::Warn,
        };
        if level > log::max_level() {
            return;
        }
        let more = if log::max_level() >= Level::Debug { Some(String::new()) } else { self.shard.throttle(*reason) };
        let Some(more) = more else { return };
        let name = self.name().map(|name| format!(" for {name}")).unwrap_or_default();
        let detail = detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
        let place = format!("{} on {}{name}, {}", self.client.get(), self.settings.listener, stage.name());
        log::log!(level, "{place}: {}{detail}{more}", reason.words());
    }

    /// Writes a line of the access log, with the fields of its `kind` among those that every line has.
    pub fn log_access(
        &self,
        kind: &str,
        client: SocketAddr,
        since: Instant,
        reason: Reason,
        own: impl IntoIterator<Item = (&'static str, Value)>,
    ) {
        let Some(format) = self.settings.access_log else { return };
        let negotiated = self.negotiated.get();
        let cipher = negotiated.map(|negotiated| negotiated.cipher);
        let mut fields = vec![
            ("type", kind.into()),
            ("client", client.to_string().into()),
            ("listener", self.settings.listener.to_string().into()),
            ("name", self.name().into()),
            ("client_name", self.client_name.get().map(|name| &**name).into()),
            ("version", cipher.map(|cipher| cipher.version.name()).into()),
            ("cipher", cipher.map(|cipher| cipher.openssl_name).into()),
            ("resumed", negotiated.map(|negotiated| negotiated.resumed).into()),
            ("offloaded", self.is_offloaded().into()),
        ];
        fields.extend(own);
        fields.push(("duration_ms", (since.elapsed().as_micros() as f64 / 1000.0).into()));
        fields.push(("outcome", reason.name().into()));
        access::write(format, &fields);
    }
}

/// Why a service has returned without a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    Completed,
    /// The connection has paused, and is to move to a new process.
    Paused,
}

pub fn client_failed(failure: Failure) -> Outcome {
    match failure {
        Failure::Socket(_) | Failure::Truncated => Outcome::because(Reason::ClientReset, failure),
        Failure::Tls(error) => error.outcome(),
        Failure::Kernel(_) | Failure::CannotRekey => Outcome::because(Reason::KernelTls, failure),
    }
}
