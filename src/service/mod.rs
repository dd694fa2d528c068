//! Serves an established connection by relaying it or answering its HTTP requests.
//!
//! The types that every service needs are here too: a listener's [`frontend`], the facts about one [`connection`], and
//! the shard's [`context`].

pub mod admission;
pub mod challenges;
pub mod close;
pub mod coalescing;
pub mod connection;
pub mod context;
pub mod file_store;
pub mod frontend;
pub mod http;
mod idle_backends;
pub mod moving;
pub mod peer;
pub mod relay;
pub mod routes;
mod settings;
