//! The control socket, through which an operator asks and tells a running server. The mode of its file is the only
//! authentication.

pub mod client;
pub mod connections;
pub mod protocol;
pub mod server;
