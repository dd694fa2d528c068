//! Reports the state of a running server and of its host to operators. Nothing here runs on a shard.

pub mod doctor;
pub mod http;
pub mod scrape;
