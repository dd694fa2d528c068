//! What answers a request.

pub mod files;
pub mod proxy;
