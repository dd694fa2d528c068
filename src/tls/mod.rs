//! TLS without sockets: bytes and time in, answers out.

pub mod cache;
pub mod client;
pub mod client_auth;
pub mod context;
mod error;
pub mod groups;
pub mod hello;
pub mod kernel;
pub mod provider;
pub mod resumption;
pub mod server;
pub mod session;
pub mod signer;
pub mod tickets;
pub mod wide_gcm;

pub use error::TlsError;
