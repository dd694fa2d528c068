//! What other threads may ask of a shard.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;

use rustix::process::Pid;

use super::connections::OpenConnections;
use crate::admission::ConnectionPermit;
use crate::routing::frontend::Frontend;
use crate::runtime::inbox::Notifier;
use crate::service::pause::Offer;
use crate::service::pause::state::Detached;
use crate::transport::quic::Datagram;
use crate::upstream::endpoint::Lease;

pub enum Command {
    /// Accept from just these. The sender is dropped once every other socket has been closed.
    Listen(Vec<ListenerSpec>, Vec<QuicSpec>, Sender<()>),
    /// A newer process reads the UDP sockets of just these listeners.
    LeaveQuic(Vec<SocketAddr>),
    /// Another shard or process has received this. Use [`Shard::pass_datagram`] to send it.
    Datagram(Datagram),
    /// These are the other shards, which new connections may be passed to.
    Siblings(Vec<Shard>),
    /// Serve a connection that a busier shard has accepted.
    Adopt(NewConnection),
    /// Serve a connection that has moved here in an upgrade. Use [`Shard::resume`] to send this.
    Resume(MovedConnection),
    /// Offer connections to a new process, with at most this many paused at once.
    Move(Sender<Offer>, usize),
    /// Offer the connections that were refused once more.
    OfferAgain,
    /// Offer no more connections.
    StopMoving,
    /// Close the HTTP connections that do not move: idle ones now, and the others after their present reply.
    Drain,
    /// Reset every connection.
    Abort,
    /// Run this between the turns of the tasks. It must be quick.
    Inspect(Box<dyn FnOnce(&OpenConnections) + Send>),
}

/// A listening socket, and what its connections get.
pub struct ListenerSpec {
    pub socket: Arc<OwnedFd>,
    /// Whether other shards accept from it too.
    pub is_shared: bool,
    pub frontend: Arc<Frontend>,
}

/// A listener's UDP sockets. A shard may have none to read, and then gets its datagrams from a sibling.
pub struct QuicSpec {
    pub sender: Arc<OwnedFd>,
    pub readers: Vec<Arc<OwnedFd>>,
    pub frontend: Arc<Frontend>,
    pub users: Arc<PortUsers>,
}

/// The QUIC connections that a port has on all shards.
pub type PortUsers = AtomicU32;

/// A connection that has been accepted, and has no task yet.
pub struct NewConnection {
    pub socket: OwnedFd,
    pub frontend: Arc<Frontend>,
    /// This is `None` if the connection limit is reached.
    pub permit: Option<ConnectionPermit>,
}

/// A connection that the process before an upgrade has given up.
pub struct MovedConnection {
    pub detached: Box<Detached>,
    pub permit: ConnectionPermit,
    pub backend: Option<Lease>,
}

/// A handle to a running shard.
#[derive(Clone)]
pub struct Shard {
    pub thread: Pid,
    pub(super) commands: Sender<Command>,
    pub(super) notifier: Arc<Notifier>,
    pub(super) load: Arc<Load>,
}

/// A shard's open connections, and those on their way to it. It has a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct Load {
    pub connections: AtomicU32,
    /// The datagrams that are on their way to it.
    pub datagrams: AtomicU32,
}

impl Shard {
    pub fn open_connections(&self) -> u32 {
        self.load.connections.load(Relaxed)
    }

    pub fn resume(&self, connection: MovedConnection) {
        self.load.connections.fetch_add(1, Relaxed);
        self.tell(Command::Resume(connection));
    }

    /// A shard that does not keep up loses the datagram.
    pub fn pass_datagram(&self, datagram: Datagram) {
        const MAX_WAITING: u32 = 4096;
        if self
            .load
            .datagrams
            .fetch_update(Relaxed, Relaxed, |count| (count < MAX_WAITING).then_some(count + 1))
            .is_ok()
        {
            self.tell(Command::Datagram(datagram));
        }
    }

    pub fn tell(&self, command: Command) {
        let _ = self.commands.send(command);
        self.notifier.notify();
    }
}

/// Tells each shard of the others.
pub fn introduce(shards: &[Shard]) {
    for (index, shard) in shards.iter().enumerate() {
        shard.tell(Command::Siblings([&shards[index + 1..], &shards[..index]].concat()));
    }
}
