//! Runs a shard: a pinned thread with its own executor, io_uring and connections.
//!
//! Other threads reach a shard only through a [`Shard`], by sending it a [`Command`].

mod accept;
mod connections;
mod event_loop;
mod handle;
mod memory;
mod quic;
mod thread;

pub use connections::OpenConnections;
pub use handle::{Command, ListenerSpec, MovedConnection, PortUsers, QuicSpec, Shard, introduce};
pub use thread::start;
