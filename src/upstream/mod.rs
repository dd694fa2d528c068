//! Backends: their addresses, their health, and the choice among them.
//!
//! Shards pick a backend, [`connect`] to it and report how that went, and never block. Health checks and DNS
//! run on the threads of [`monitor::Monitor`].

mod checker;
pub mod connect;
mod dns;
pub mod endpoint;
pub mod health;
pub mod http2;
pub mod idle;
pub mod monitor;
pub mod own;
pub mod pool;
mod probe;
mod probe_http;
pub mod registry;
mod schedule;
