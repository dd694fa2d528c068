//! One shard's executor, ring, sockets, timers and buffers, and the workers that it leaves blocking calls to.
//!
//! All of it but the workers and the [`inbox::Notifier`] is local to the shard's thread, and panics on any other.

pub mod buffers;
pub mod deadline;
pub mod executor;
pub mod fair_queue;
pub mod inbox;
pub mod linger;
pub mod pipe;
pub mod ring;
#[cfg(test)]
pub mod testing;
pub mod workers;
