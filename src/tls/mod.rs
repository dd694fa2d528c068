//! TLS without sockets: bytes and time in, answers out.

pub mod cache;
pub mod certs;
pub mod client;
pub mod client_auth;
mod error;
pub mod groups;
pub mod hello;
pub mod http_client;
pub mod kernel;
pub mod notes;
pub mod ocsp;
pub mod provider;
pub mod resumption;
pub mod server;
pub mod session;
pub mod signer;
pub mod tickets;
pub mod token;
pub mod trust;
pub mod wide_gcm;

use std::time::SystemTime;

pub use error::TlsError;

pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
