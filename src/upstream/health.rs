//! The state of a backend's health: ejections after failed connections, and the results of active checks.
//!
//! Shards read and write it without locks. A race costs at most one extra trial connection.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use arc_swap::ArcSwapOption;

const FIRST_EJECTION_MS: u64 = 250;
const MAX_EJECTION_MS: u64 = 8000;

/// The last failure in plain words, for `status`.
#[derive(Default)]
pub struct Cause(ArcSwapOption<String>);

impl Cause {
    pub(super) fn set(&self, cause: impl Into<String>) {
        self.0.store(Some(Arc::new(cause.into())));
    }

    pub(super) fn get(&self) -> String {
        self.0.load().as_deref().cloned().unwrap_or_default()
    }
}

/// Keeps connections away after a failure, and lets one trial through at growing intervals.
#[derive(Default)]
pub struct Ejection {
    /// How many ejections have followed each other. It is zero while connections succeed.
    count: AtomicU32,
    until_ms: AtomicU64,
    pub(super) cause: Cause,
}

impl Ejection {
    pub(super) fn is_ejected(&self) -> bool {
        self.count.load(Relaxed) != 0
    }

    /// Returns whether the backend is either not ejected or due for a trial.
    pub(super) fn admits(&self, now: Instant) -> bool {
        !self.is_ejected() || millis(now) >= self.until_ms.load(Relaxed)
    }

    /// If a trial is due, the caller becomes it, and others stay away until it succeeds or the next one is due.
    pub(super) fn claim_trial(&self, now: Instant) {
        if self.is_ejected() && self.admits(now) {
            self.extend(now);
        }
    }

    /// Returns whether the backend was not ejected before.
    pub(super) fn eject(&self, now: Instant) -> bool {
        let is_new = !self.is_ejected();
        if is_new {
            self.extend(now);
        }
        is_new
    }

    /// Returns whether the backend was ejected.
    pub(super) fn clear(&self) -> bool {
        // The load comes first, so that shards do not write to a shared cache line for every connection.
        self.is_ejected() && self.count.swap(0, Relaxed) != 0
    }

    fn extend(&self, now: Instant) {
        let doublings = self.count.fetch_add(1, Relaxed).min(8);
        self.until_ms.store(millis(now) + MAX_EJECTION_MS.min(FIRST_EJECTION_MS << doublings), Relaxed);
    }
}

/// The result of one health check of one address. Pools that configure equal checks share it.
#[derive(Default)]
pub struct CheckStatus {
    is_failing: AtomicBool,
    pub(super) cause: Cause,
}

impl CheckStatus {
    pub(super) fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    /// Returns whether this changed the status.
    pub(super) fn set_failing(&self, is_failing: bool) -> bool {
        self.is_failing.swap(is_failing, Relaxed) != is_failing
    }
}

fn millis(now: Instant) -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    now.saturating_duration_since(*ORIGIN).as_millis() as u64
}
