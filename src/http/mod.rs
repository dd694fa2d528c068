//! HTTP's messages without sockets: bytes in, requests and responses out, and back (RFC 9110, 9112 and 9113).
//!
//! A head is always written anew from what was parsed, and its framing from a [`Framing`]. So two readers can never
//! disagree about where a message that we have sent ends.

mod fields;
pub mod forward;
pub mod http1;
pub mod http2;
pub mod path;
mod request;
mod response;
mod status;
#[cfg(test)]
mod tests;

pub use fields::{Fields, Kind, MAX_HEAD};
pub use http1::body::{BodyDecoder, BodyEncoder, Framing, Malformed};
pub use request::{Request, Version};
pub use response::Response;
pub use status::Status;
