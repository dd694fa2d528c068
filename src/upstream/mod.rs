//! Backends: their addresses, their health, and the choice among them.
//!
//! Shards only call [`pool::Pool::pick`] and report how a connection went, which never blocks. Health checks and DNS
//! run on the threads of [`monitor::Monitor`].

mod checker;
mod dns;
pub mod endpoint;
pub mod health;
pub mod monitor;
pub mod pool;
mod probe;
pub mod registry;
mod schedule;
