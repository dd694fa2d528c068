//! TLS without sockets: bytes and time in, answers out.

pub mod client;
pub mod provider;
