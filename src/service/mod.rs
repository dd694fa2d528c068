//! Serves an established connection by relaying it or answering its HTTP requests.
//!
//! The types that every service needs are here too: one [`connection`], and the shard's [`context`].

pub mod address_guards;
pub mod challenges;
pub mod close;
pub mod connection;
pub mod context;
pub mod http;
pub mod pause;
pub mod peer;
pub mod relay;
pub mod request_details;
pub mod starttls;
