//! Moves connections and counters from an old process to its successor, over the channel of the upgrade.
//!
//! Only one process may ever seal under a key. So the old process offers a batch of paused connections, the successor
//! says which it can take, and the old one wipes those and commits. Without a commit the successor never touches their
//! sockets, and after one the old process cannot. A paused socket resets when its last descriptor is closed, so a
//! connection that neither process serves is never mistaken for one that ended cleanly.

mod predecessors;
mod protocol;
mod report;
mod successor;
#[cfg(test)]
mod tests;

pub use predecessors::MoveReceivers;
pub use successor::MoverHandle;
