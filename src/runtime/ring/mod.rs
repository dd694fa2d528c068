//! The shard's own io_uring, and the handles through which the rest of the program uses it.
//!
//! The ring's slots are private to this folder. Other code holds a [`Socket`], a [`ListenSocket`] or a watch,
//! and may drop it at any time: its slot is freed only once the kernel has finished with it.

mod detach;
mod event_watch;
mod listen_socket;
mod provided;
mod readable;
mod slot;
mod socket;
#[cfg(test)]
mod tests;
mod uring;
mod writable;

pub use detach::SocketState;
pub use event_watch::EventWatch;
pub use listen_socket::ListenSocket;
pub use readable::ReadWatch;
#[cfg(test)]
pub use slot::Fault;
pub use socket::Socket;
pub use uring::{defer, install, probe, shrink, turn, yield_turn};
