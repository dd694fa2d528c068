//! The HTTP mode, as real clients, raw sockets and operators see it.

mod application;
mod backends;
mod bad_input;
mod browser;
mod frames;
mod http2;
mod operations;
mod origin;
mod real_clients;
mod reuse;
mod routing;
#[path = "../support/mod.rs"]
mod support;
mod wire;
