//! OCSP stapling (RFC 6960): checking a response, and fetching fresh ones away from the shards.

mod responder;
mod stapler;

pub use stapler::Stapler;
