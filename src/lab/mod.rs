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
use rustix::process::Resource;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use crate::sys::process;

/// A flag that Ctrl-C, or a request to end, sets instead of ending the process.
pub fn catch_interruptions() -> anyhow::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    // Under nohup, a hang-up stays ignored.
    for signal in
        [SIGINT, SIGTERM, SIGQUIT].into_iter().chain(Some(SIGHUP).filter(|&signal| !process::is_ignored(signal)))
    {
        signal_hook::flag::register(signal, flag.clone()).context("cannot catch signals")?;
    }
    Ok(flag)
}

/// Lets this process and its children open as many descriptors as they may, and returns that number.
pub fn allow_most_descriptors() -> u64 {
    process::raise_limit(Resource::Nofile)
}
