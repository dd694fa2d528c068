//! One client's connection, without its streams: those belong to the step that is running.
//!
//! [`Connection`] is all that a request needs, whatever carries it. [`TcpConnection`] adds what only a TCP socket has:
//! the hand-over to kernel TLS, and pausing for a move.

mod handover;
mod log;
mod per_direction;
mod quic;
mod requests;
mod state;
mod tcp;

pub use per_direction::PerDirection;
pub use quic::QuicClient;
pub use requests::ListedRequest;
pub use state::Connection;
pub use tcp::{Served, TcpConnection, client_failed};
