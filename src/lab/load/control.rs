//! Holds the stop flag and progress counters of a run. Any thread may use them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// Lets another thread read the progress of a run, and stop it.
#[derive(Default)]
pub struct RunControl {
    pub stop: Arc<AtomicBool>,
    pub completed: AtomicU64,
    pub failed: AtomicU64,
}

impl RunControl {
    pub fn new(stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..Self::default() }
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}
