//! Reports the state of a running server and of its host to operators. Only the listing of connections runs on a shard.

pub mod accept;
pub mod control;
pub mod doctor;
pub mod http;
pub mod old_processes;
pub mod scrape;
pub mod snapshot;
