//! Certificates, keys, revocation and OCSP: loading them, checking them and keeping them fresh.

pub mod certs;
pub mod http_client;
pub mod key_kind;
pub mod ocsp;
pub mod token;
pub mod trust;
pub mod x509;
