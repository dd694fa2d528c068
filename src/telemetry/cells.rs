//! The atomics behind the `metrics` crate's counter and histogram handles. Each shard writes to cells of its own.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use metrics::{CounterFn, GaugeFn, HistogramFn};

use super::series::Series;

/// The upper bounds of every histogram's buckets, in seconds. One more bucket takes the rest.
pub const BOUNDS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0];
pub const BUCKETS: usize = BOUNDS.len() + 1;

/// Lists the counters that have changed, so that a report to a successor need not read the others. It is `None` until
/// the first report, which reads them all.
#[derive(Default)]
pub struct ChangedCounters(Mutex<Option<Vec<Arc<Series>>>>);

impl ChangedCounters {
    pub fn add(&self, series: &Arc<Series>) {
        if let Some(list) = &mut *self.lock() {
            list.push(series.clone());
        }
    }

    /// Begins a new list, and returns the last one.
    pub fn take(&self) -> Option<Vec<Arc<Series>>> {
        self.lock().replace(Vec::new())
    }

    fn lock(&self) -> MutexGuard<'_, Option<Vec<Arc<Series>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Holds what has been counted since the last report. Until an upgrade there is no report, so only the first increment
/// takes a lock.
pub struct CounterCell {
    unreported: AtomicU64,
    series: Arc<Series>,
    changed: Arc<ChangedCounters>,
}

impl CounterCell {
    pub fn new(series: Arc<Series>, changed: Arc<ChangedCounters>) -> Self {
        Self { unreported: 0.into(), series, changed }
    }

    pub fn unreported(&self) -> u64 {
        self.unreported.load(Relaxed)
    }

    pub fn take_unreported(&self) -> u64 {
        self.unreported.swap(0, Relaxed)
    }
}

impl CounterFn for CounterCell {
    fn increment(&self, value: u64) {
        if self.unreported.fetch_add(value, Relaxed) == 0 && value > 0 {
            self.changed.add(&self.series);
        }
    }

    fn absolute(&self, _: u64) {
        unreachable!("a cell holds only a part of its counter, so it cannot set the total");
    }
}

#[derive(Default)]
pub struct HistogramCell {
    counts: [AtomicU64; BUCKETS],
    /// This holds the bits of an `f64`.
    sum: AtomicU64,
}

impl HistogramFn for HistogramCell {
    fn record(&self, value: f64) {
        self.counts[BOUNDS.partition_point(|&bound| bound < value)].fetch_add(1, Relaxed);
        GaugeFn::increment(&self.sum, value);
    }
}

/// The sum of some histogram cells at one moment. A sample is in one bucket only.
#[derive(Default)]
pub struct Distribution {
    pub counts: [u64; BUCKETS],
    pub sum: f64,
}

impl Distribution {
    pub fn add(&mut self, cell: &HistogramCell) {
        for (total, count) in self.counts.iter_mut().zip(&cell.counts) {
            *total += count.load(Relaxed);
        }
        self.sum += f64::from_bits(cell.sum.load(Relaxed));
    }
}
