//! Writes the logs and records metrics.

pub mod access;
pub mod catalog;
mod cells;
pub mod exposition;
pub mod listener;
pub mod log;
pub mod outcome;
mod queue;
pub mod registry;
pub mod routes;
pub mod series;
pub mod shard;
mod whole_lines;
