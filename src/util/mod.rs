//! Small helpers that several layers share, and that make no system call.

pub mod backoff;
pub mod base64_bytes;
pub mod boxed;
