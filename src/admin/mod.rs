//! What an operator can ask of a running server, and of its host.

pub mod doctor;
pub mod http;
pub mod scrape;
