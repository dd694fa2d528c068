//! Runs `quinn-proto` on a shard: an [`Endpoint`] for each listener, and a [`QuicConnection`] for each client.

mod connection;
mod endpoint;
pub mod ids;
pub mod old_processes;
pub mod settings;

pub use connection::QuicConnection;
pub use endpoint::{Datagram, Endpoint};
