//! One shard's I/O: its ring, sockets, timers and buffers, and the streams built on them.
//!
//! All of it is local to the shard's thread. Tasks are woken only from here, which is how the shard knows that none
//! can run, and may block in its own ring.

pub mod buffers;
pub mod deadline;
pub mod executor;
pub mod fair_queue;
pub mod inbox;
pub mod linger;
pub mod pipe;
pub mod ring;
pub mod socket;
pub mod workers;
