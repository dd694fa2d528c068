//! Which route and backend a connection gets, and what the backend is told. No sockets here.

pub mod endpoint;
pub mod health;
pub mod pool;
pub mod registry;
