//! Answers HTTP requests, from files or from backends.

mod client;
mod exchange;
pub mod handlers;
mod session;
mod steps;
pub mod versions;

pub use session::Session;
