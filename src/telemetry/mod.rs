//! Writes the logs and records metrics.

pub mod access;
pub mod carried;
pub mod catalog;
pub mod listener;
pub mod log;
pub mod outcome;
mod queue;
pub mod registry;
pub mod shard;
mod whole_lines;
