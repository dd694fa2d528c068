//! A stream of plaintext over a socket. Each direction is plain, under TLS in user space, or under kernel TLS.

mod detach;
mod failure;
pub mod ktls;
pub mod quic;
mod stream;
#[cfg(test)]
mod tests;
mod tls;

pub use detach::StreamState;
pub use failure::{End, Failure, Received};
pub use stream::Stream;
