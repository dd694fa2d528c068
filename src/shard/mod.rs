//! One core: a pinned thread with its executor, its ring and its share of the connections.
//!
//! Other threads reach a shard only through a [`Shard`], by sending it a [`Command`].

mod accept;
mod connections;
mod event_loop;
mod handle;
mod memory;
mod thread;

pub use connections::OpenConnections;
pub use handle::{Command, ListenerSpec, Shard, introduce};
pub use thread::start;
