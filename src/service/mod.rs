//! What a connection is for.

pub mod admission;
pub mod close;
pub mod coalescing;
pub mod connect;
pub mod connection;
pub mod context;
pub mod files;
pub mod frontend;
pub mod offload;
pub mod relay;
pub mod routes;
