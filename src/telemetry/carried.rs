//! Stores the series that outlive an upgrade: every counter, and the gauges of open connections.
//!
//! The exporter cannot read a value back, so these are kept here and added to each scrape.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use metrics::{Counter, Gauge};
use serde::{Deserialize, Serialize};

use super::catalog::Metric;

pub type Labels<'a> = [(&'static str, &'a str)];
pub type Samples = Vec<(Series, f64)>;

/// A metric's name and labels. Its JSON form passes between processes in an upgrade.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub labels: Vec<(String, String)>,
}

#[derive(Default)]
struct Store {
    counters: HashMap<Series, Arc<AtomicU64>>,
    /// These hold the bits of an `f64`, as a [`Gauge`] does.
    open: HashMap<Series, Arc<AtomicU64>>,
    /// What earlier processes have counted.
    inherited: HashMap<Series, f64>,
}

fn store() -> MutexGuard<'static, Store> {
    static STORE: LazyLock<Mutex<Store>> = LazyLock::new(Mutex::default);
    STORE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// These find or make a series that lasts as long as the process. That is slow, so hot paths keep the handle.
impl Metric {
    pub fn counter(self, labels: &Labels<'_>) -> Counter {
        Counter::from_arc(store().counters.entry(self.series(labels)).or_default().clone())
    }

    /// Returns a gauge of open connections. After an upgrade, the new process adds it to its own.
    pub fn open_gauge(self, labels: &Labels<'_>) -> Gauge {
        Gauge::from_arc(store().open.entry(self.series(labels)).or_default().clone())
    }

    pub fn series(self, labels: &Labels<'_>) -> Series {
        let labels = labels.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
        Series { name: self.name.to_owned(), labels: labels.collect() }
    }
}

/// Returns each counter's sum over this process and the earlier ones.
pub fn totals() -> HashMap<Series, f64> {
    let store = store();
    let mut totals = store.inherited.clone();
    for (series, count) in &store.counters {
        *totals.entry(series.clone()).or_default() += count.load(Relaxed) as f64;
    }
    totals
}

/// Returns this process's own gauges of open connections.
pub fn open() -> Samples {
    store().open.iter().map(|(series, bits)| (series.clone(), f64::from_bits(bits.load(Relaxed)))).collect()
}

/// Adds what an earlier process has counted.
pub fn inherit(increases: Samples) {
    let mut store = store();
    for (series, increase) in increases {
        *store.inherited.entry(series).or_default() += increase;
    }
}
