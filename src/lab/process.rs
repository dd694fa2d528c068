//! Prepares this process for a measurement. Both functions change the whole process, so only commands call them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Context;
use rustix::process::Resource;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use crate::sys::process;

/// Returns a flag that Ctrl-C or a termination signal sets, instead of ending the process.
pub fn catch_interruptions() -> anyhow::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    // Under nohup, SIGHUP stays ignored.
    for signal in
        [SIGINT, SIGTERM, SIGQUIT].into_iter().chain(Some(SIGHUP).filter(|&signal| !process::is_ignored(signal)))
    {
        signal_hook::flag::register(signal, flag.clone()).context("cannot catch signals")?;
    }
    Ok(flag)
}

/// Raises the descriptor limit of this process and its children to the hard limit, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    process::raise_limit(Resource::Nofile)
}
