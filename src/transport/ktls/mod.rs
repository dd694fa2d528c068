//! Kernel TLS: what this kernel can do, when it is used, and a socket under it.

pub mod probe;
pub mod socket;
