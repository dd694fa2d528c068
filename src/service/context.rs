//! What the connections of one shard have in common.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use ahash::AHashMap;

use super::admission::Admission;
use super::connection::Connection;
use super::files::{Cache, HeldFiles};
use crate::conn::limiter::HandshakeLimiter;
use crate::runtime::deadline;
use crate::runtime::workers::Workers;
use crate::telemetry::log::Throttle;
use crate::telemetry::outcome::Reason;
use crate::telemetry::shard::ShardMetrics;
use crate::transport::ktls::probe::KtlsSupport;

/// Common to all shards.
pub struct ProcessContext {
    pub admission: Arc<Admission>,
    pub kernel: KtlsSupport,
    pub disk: Arc<Workers>,
    pub signing: Arc<Workers>,
}

pub struct ShardContext {
    pub process: Arc<ProcessContext>,
    pub metrics: ShardMetrics,
    pub limiter: HandshakeLimiter,
    pub files: Cache,
    pub held_files: HeldFiles,
    pub is_draining: Cell<bool>,
    open: Cell<u32>,
    throttles: RefCell<AHashMap<Reason, Throttle>>,
}

impl ShardContext {
    pub fn new(index: usize, process: Arc<ProcessContext>) -> Rc<Self> {
        Rc::new(Self {
            process,
            metrics: ShardMetrics::new(index),
            limiter: HandshakeLimiter::default(),
            files: Cache::default(),
            held_files: HeldFiles::default(),
            is_draining: false.into(),
            open: 0.into(),
            throttles: RefCell::default(),
        })
    }

    /// Must follow the tasks of each turn. Says when to call again.
    pub fn tend_files(self: &Rc<Self>) -> Option<Instant> {
        Cache::tend(self)
    }

    pub fn count_open(&self, change: i32) {
        self.open.set(self.open.get().wrapping_add_signed(change));
        self.metrics.open.set(self.open.get());
    }

    /// If a line about `reason` may be logged now, gives the text to append to it.
    pub fn throttle(&self, reason: Reason) -> Option<String> {
        self.throttles.borrow_mut().entry(reason).or_default().admit(deadline::now())
    }

    pub fn begin_handshake(self: Rc<Self>, connection: &Connection) -> Handshaking {
        let number = self.limiter.enter(connection.deadline.remote(), connection.settings.limits.handshakes_per_shard);
        self.metrics.handshakes_in_progress.set(self.limiter.in_progress() as u32);
        Handshaking { shard: self, number }
    }
}

/// A handshake counts as in progress until this is dropped.
pub struct Handshaking {
    shard: Rc<ShardContext>,
    number: u64,
}

impl Drop for Handshaking {
    fn drop(&mut self) {
        self.shard.limiter.leave(self.number);
        self.shard.metrics.handshakes_in_progress.set(self.shard.limiter.in_progress() as u32);
    }
}
