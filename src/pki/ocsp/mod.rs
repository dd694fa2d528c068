//! OCSP stapling (RFC 6960): checking a response, and fetching fresh ones away from the shards.

mod responder;
pub mod staple;
mod stapler;

pub use staple::Staple;
pub use stapler::Stapler;
