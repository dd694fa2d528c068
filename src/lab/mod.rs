//! Instruments for tuning a node: a load generator, experiments that use it, and their reports.
//!
//! Nothing here uses the server's ring or executor, so a flaw in those cannot hide in the measurement.

pub mod load;
pub mod process;
pub mod report;
pub mod speed;
pub mod tune;
