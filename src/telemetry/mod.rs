//! What the operator is told: logs, the access log and metrics.

pub mod access;
pub mod catalog;
pub mod listener;
pub mod log;
pub mod outcome;
mod queue;
pub mod registry;
pub mod shard;
mod whole_lines;
