//! Implements TLS handshakes, records and resumption without socket I/O.

pub mod cache;
pub mod client;
pub mod client_auth;
mod compression;
pub mod context;
mod error;
pub mod groups;
pub mod handshake;
pub mod hello;
mod key_schedule;
pub mod provider;
pub mod quic;
mod quic_aead;
mod quic_padding;
pub mod record;
pub mod resumption;
pub mod server;
pub mod signer;
#[cfg(test)]
pub mod testing;
pub mod tickets;

pub use error::TlsError;
