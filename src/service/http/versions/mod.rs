//! The versions of HTTP that clients speak.

pub mod http1;
pub mod http2;
