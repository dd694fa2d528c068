//! A stream that is plain, under TLS in user space, or under kernel TLS.

pub mod ktls;
pub mod stream;
