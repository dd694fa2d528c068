//! Provides a load generator, tuning experiments and their reports.
//!
//! Nothing here uses the server's ring or executor, so a flaw in those cannot hide in the measurement.

pub mod load;
pub mod process;
pub mod report;
pub mod speed;
pub mod tune;
