//! Which route and backend a connection gets, and what the backend is told. No sockets here.

pub mod choice;
pub mod coalescing;
pub mod endpoint;
pub mod pool;
pub mod proxy;
