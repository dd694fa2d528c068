//! Instruments for tuning a node: a load generator, experiments that use it, and their reports.
//!
//! Nothing here uses the server's ring or executor, so a flaw in those cannot hide in the measurement.

pub mod load;
pub mod report;
pub mod speed;
pub mod tune;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// A flag that Ctrl-C, or a request to end, sets instead of ending the process.
pub fn catch_interruptions() -> anyhow::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, flag.clone()).context("cannot catch signals")?;
    }
    Ok(flag)
}

/// Lets this process and its children open as many descriptors as they may, and returns that number.
pub fn allow_most_descriptors() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this is refused, the old limit is what gets reported.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
