//! The HTTP mode, as real clients, raw sockets and operators see it.

mod application;
mod backends;
mod bad_input;
mod browser;
mod django;
mod frames;
mod health;
mod http2;
mod limits;
mod operations;
mod origin;
mod real_clients;
mod reuse;
mod routing;
#[path = "../support/mod.rs"]
mod support;
mod tolerance;
mod wire;
