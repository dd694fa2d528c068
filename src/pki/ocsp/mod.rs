//! Fetches OCSP staples (RFC 6960) away from the shards. `certs::staple` validates the responses.

mod responder;
mod stapler;

pub use stapler::Stapler;
