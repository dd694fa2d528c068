//! The versions of HTTP that clients speak.
//!
//! Each reads requests from a connection, gives every one a [`Client`](super::client::Client), and passes it to
//! [`steps::answer`](super::steps::answer). Framing, flow control and keeping the connection alive stay in here.

pub mod http1;
pub mod http2;
pub mod http3;
mod tasks;
