//! HTTP's messages without sockets: bytes in, requests and responses out, and back (RFC 9110, 9112, 9113 and 9114).
//!
//! A [`Request`] and a [`Response`] are the same in every version. They say how long their body is, and only [`http1`],
//! [`http2`] and [`http3`] know how it is framed. A head is always written anew from what was parsed, so two readers can never
//! disagree about where a message that we have sent ends.

pub mod claims;
pub mod coding;
pub mod decoded_head;
mod fields;
pub mod forward;
pub mod http1;
pub mod http2;
pub mod http3;
mod message;
pub mod path;
pub mod placeholders;
mod request;
pub mod resets;
mod response;
pub mod spellings;
mod static_table;
#[cfg(test)]
mod tests;

pub use ::http::{Method, StatusCode};
pub use fields::{Fields, Kind, MAX_HEAD, is_same_variable};
pub use message::{BodyLength, Malformed};
pub use request::{Request, Version};
pub use response::Response;
