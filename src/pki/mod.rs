//! Loads, checks and refreshes certificates, keys, CRLs and OCSP staples. Loading blocks, so no shard does it.

pub mod acme;
pub mod certs;
mod env_proxy;
pub mod http_client;
pub mod key_kind;
pub mod ocsp;
pub mod token;
pub mod trust;
pub mod x509;
