//! A connection over TCP, which can be handed to kernel TLS and can move to a new process.

use std::cell::{Cell, OnceCell};
use std::net::SocketAddr;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::handover::Handover;
use super::per_direction::PerDirection;
use super::state::Connection;
use crate::admission::ConnectionPermit;
use crate::routing::settings::Settings;
use crate::runtime::deadline::{self, Interrupt};
use crate::runtime::ring::Socket;
use crate::service::context::ShardContext;
use crate::service::pause::MoveStatus;
use crate::service::pause::state::{ConnectionSummary, KtlsStatus};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::telemetry::shard::Direction;
use crate::transport::{Failure, Stream};
use crate::upstream::endpoint::Lease;

pub struct TcpConnection {
    connection: Connection,
    handover: Handover,
    move_status: Cell<MoveStatus>,
}

impl Deref for TcpConnection {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl TcpConnection {
    pub fn accepted(
        shard: Rc<ShardContext>,
        settings: Arc<Settings>,
        client: SocketAddr,
        permit: Option<ConnectionPermit>,
    ) -> Self {
        let connection = Connection::open(shard, settings, client, permit);
        connection.shard.metrics.accepted.increment(1);
        connection.listener_metrics.accepted.increment(1);
        Self::new(connection, Handover::NOT_YET)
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
        let connection = Connection {
            started: deadline::before_now(summary.age),
            name: summary.name.clone().map(OnceCell::from).unwrap_or_default(),
            route: summary.route.as_deref().map(Arc::from).map(OnceCell::from).unwrap_or_default(),
            client_name: summary.client_name.clone().map(OnceCell::from).unwrap_or_default(),
            negotiated: summary.negotiated.into(),
            bytes: PerDirection::from_fn(|direction| summary.bytes[direction].into()),
            ..Connection::open(shard, settings, summary.client, Some(permit))
        };
        connection.set_idle_timeout(summary.own_idle.unwrap_or(connection.idle_timeout()));
        if let Some(lease) = backend {
            connection.set_backend(lease);
        }
        Self::new(connection, summary.offload)
    }

    fn new(connection: Connection, offload: PerDirection<KtlsStatus>) -> Self {
        Self { handover: Handover::new(&connection, offload), connection, move_status: MoveStatus::Serving(0).into() }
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
            offload: self.handover.status(),
            age: self.age(),
            time_left: self.deadline.time_left(),
            own_idle: self.as_own_idle(self.idle_timeout()),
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

    /// Whether an HTTP connection must end after its present requests.
    pub fn must_close(&self) -> bool {
        self.shard.is_draining.get() && !self.is_to_move()
    }

    /// Gives a direction to kernel TLS if it is due. `remaining` is what is known to follow, such as the rest of a file.
    ///
    /// Call it before each read. For [`Direction::Out`] call it only before a write, since it sends the held tickets.
    #[inline]
    pub fn offload_if_due(&self, client: &mut Stream, direction: Direction, remaining: u64) {
        self.handover.offload_if_due(self, client, direction, remaining);
    }

    /// Is ready once the deadline has passed and, for `timeouts.idle`, no peer of these sockets has taken a byte.
    pub fn poll_idle(&self, context: &Context<'_>, sockets: &[&Socket]) -> Poll<Reason> {
        if ready!(self.deadline.poll(context)) == Interrupt::Stopped {
            return Poll::Ready(Reason::Shutdown);
        }
        let quiet = sockets.iter().map(|socket| socket.since_peer_took_data()).min();
        match quiet.and_then(|quiet| self.idle_timeout().checked_sub(quiet)).filter(|left| !left.is_zero()) {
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
            self.report(&Outcome { reason: self.true_reason(outcome.reason), ..outcome });
        }
        self.count_closed();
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
