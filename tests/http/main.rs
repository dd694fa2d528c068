//! The HTTP mode, as real clients, raw sockets and operators see it.

mod application;
mod backends;
mod bad_input;
mod bodies;
mod browser;
mod django;
mod grpc;
mod guards;
mod health;
mod http2;
mod http2_backends;
mod http2_flow;
mod http3;
mod http3_flow;
mod limits;
mod lossy_relay;
mod operations;
mod origin;
mod quic;
mod real_clients;
mod reuse;
mod routing;
mod sites;
#[path = "../support/mod.rs"]
mod support;
mod tolerance;
mod wire;
