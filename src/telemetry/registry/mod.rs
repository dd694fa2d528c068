//! Stores the process's series, and hands out the `metrics` crate's handles to them.
//!
//! Finding a series takes a lock, so hot paths keep the handle. Callers must keep the set of label values bounded.
//! The exporter's own recorder is not used: it can neither read a value back for an upgrade nor remove a series, and it
//! queues every sample of a histogram.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use metrics::{Counter, Gauge, Histogram};

use super::catalog::{CONNECTIONS_OPEN, Kind, LISTENER_OPEN, Metric};
use super::cells::{ChangedCounters, CounterCell, Distribution, HistogramCell};
use super::exposition::Scrape;
use super::routes::{ALL_SHARDS, Budget, ConfiguredRoutes};
use super::series::{Labels, Samples, Series};

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::default);

pub fn registry() -> &'static Registry {
    &REGISTRY
}

impl Metric {
    pub fn counter(self, labels: &Labels<'_>) -> Counter {
        registry().counter(self.series(labels), 0)
    }

    pub fn gauge(self, labels: &Labels<'_>) -> Gauge {
        registry().gauge(self.series(labels))
    }

    pub fn histogram(self, labels: &Labels<'_>) -> Histogram {
        registry().histogram(self.series(labels), 0)
    }
}

pub struct Registry {
    tables: Mutex<Tables>,
    changed: Arc<ChangedCounters>,
}

struct Tables {
    counters: Table<Total>,
    histograms: Table<Cells<HistogramCell>>,
    /// These hold the bits of an `f64`.
    gauges: HashMap<Arc<Series>, Arc<AtomicU64>>,
    routes: Arc<ConfiguredRoutes>,
}

impl Default for Registry {
    fn default() -> Self {
        let tables = Tables {
            counters: Table::new(Kind::Counter),
            histograms: Table::new(Kind::Histogram),
            gauges: HashMap::new(),
            routes: Arc::default(),
        };
        Self { tables: tables.into(), changed: Arc::default() }
    }
}

impl Registry {
    /// Each `shard` gets a cell of its own, and the series is their sum.
    pub(super) fn counter(&self, series: Series, shard: usize) -> Counter {
        let Tables { counters, routes, .. } = &mut *self.lock();
        let (series, total) = counters.find_or_add(series, routes);
        Counter::from_arc(total.cells.of_shard(shard, || CounterCell::new(series, self.changed.clone())))
    }

    /// Each `shard` gets a cell of its own, and the series is their sum.
    pub(super) fn histogram(&self, series: Series, shard: usize) -> Histogram {
        let Tables { histograms, routes, .. } = &mut *self.lock();
        Histogram::from_arc(histograms.find_or_add(series, routes).1.of_shard(shard, HistogramCell::default))
    }

    fn gauge(&self, series: Series) -> Gauge {
        Gauge::from_arc(self.lock().gauges.entry(series.into()).or_default().clone())
    }

    /// Drops the series of every other route. Call it before the shards serve these routes, and then have the shards
    /// forget their handles.
    pub fn set_routes(&self, routes: ConfiguredRoutes) {
        let mut tables = self.lock();
        // A removed listener's own series are only hidden, because its connections hold their handles.
        let is_removed = |series: &Series| series.label("route").is_some() && routes.is_removed(series);
        tables.counters.remove(is_removed);
        tables.histograms.remove(is_removed);
        tables.routes = routes.into();
    }

    /// Begins a scrape with the value of every series.
    pub fn scrape(&self) -> Scrape {
        let tables = self.lock();
        let counters = tables.counters.entries.iter().map(|(series, total)| (series.clone(), total.value()));
        let gauges = tables.gauges.iter().map(|(series, bits)| (series.clone(), f64::from_bits(bits.load(Relaxed))));
        let numbers: Vec<_> = counters.chain(gauges).collect();
        let histograms: Vec<_> =
            tables.histograms.entries.iter().map(|(series, cells)| (series.clone(), cells.distribution())).collect();
        let routes = tables.routes.clone();
        // Sorting is slow, and a shard may be waiting for the lock.
        drop(tables);
        Scrape { numbers: numbers.into_iter().collect(), histograms: histograms.into_iter().collect(), routes }
    }

    /// Returns a counter's sum for each value of one label.
    pub fn sums(&self, metric: Metric, label: &str) -> BTreeMap<String, u64> {
        let mut sums = BTreeMap::new();
        for (series, total) in self.lock().counters.entries.iter().filter(|(series, _)| series.name == metric.name) {
            *sums.entry(series.label(label).unwrap_or_default().to_owned()).or_default() += total.value() as u64;
        }
        sums
    }

    /// Returns this process's gauges of open connections, which a successor adds to its own.
    pub fn open_connections(&self) -> Samples {
        let tables = self.lock();
        let is_wanted = |series: &Series| series.name == CONNECTIONS_OPEN.name || series.name == LISTENER_OPEN.name;
        let gauges = tables.gauges.iter().filter(|(series, _)| is_wanted(series));
        gauges.map(|(series, bits)| (Series::clone(series), f64::from_bits(bits.load(Relaxed)))).collect()
    }

    /// Returns what the counters have gained since the last call, for a successor. The first call returns every counter,
    /// and a later one reads only those that have changed.
    pub fn take_increases(&self) -> Samples {
        let changed = self.changed.take();
        let is_first = changed.is_none();
        let all = || self.lock().counters.entries.keys().cloned().collect();
        let increase = |series: Arc<Series>| {
            let increase = self.lock().counters.entries.get_mut(&series)?.take_increase();
            (is_first || increase > 0.0).then(|| (Series::clone(&series), increase))
        };
        changed.unwrap_or_else(all).into_iter().filter_map(increase).collect()
    }

    /// Adds what an earlier process has counted, except for the listeners and routes that this one lacks.
    pub fn inherit(&self, increases: Samples) {
        for (mut series, increase) in increases {
            // The earlier process may have kept a series of the route for each shard.
            if series.label("route").is_some() {
                series.set_label("shard", ALL_SHARDS);
            }
            let Tables { counters, routes, .. } = &mut *self.lock();
            if !routes.is_removed(&series) {
                let (series, total) = counters.find_or_add(series, routes);
                total.inherited += increase;
                self.changed.add(&series);
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The counters, or the histograms.
struct Table<T> {
    entries: HashMap<Arc<Series>, T>,
    budget: Budget,
}

impl<T: Default> Table<T> {
    fn new(kind: Kind) -> Self {
        Self { entries: HashMap::new(), budget: Budget::new(kind) }
    }

    /// The series that is returned may be another one, as the [`Budget`] decides.
    fn find_or_add(&mut self, series: Series, routes: &ConfiguredRoutes) -> (Arc<Series>, &mut T) {
        let series = if self.entries.contains_key(&series) { series } else { self.budget.admit(series, routes) };
        let entry = self.entries.entry(series.into());
        (entry.key().clone(), entry.or_default())
    }

    fn remove(&mut self, is_removed: impl Fn(&Series) -> bool) {
        for (series, _) in self.entries.extract_if(|series, _| is_removed(series)) {
            self.budget.refund(&series);
        }
    }
}

/// A counter's value is the sum of these parts.
#[derive(Default)]
struct Total {
    /// What a successor has been told.
    reported: f64,
    /// What earlier processes have counted, and no successor has been told.
    inherited: f64,
    cells: Cells<CounterCell>,
}

impl Total {
    fn value(&self) -> f64 {
        self.reported + self.inherited + self.cells.iter().map(CounterCell::unreported).sum::<u64>() as f64
    }

    fn take_increase(&mut self) -> f64 {
        let own: u64 = self.cells.iter().map(CounterCell::take_unreported).sum();
        let increase = std::mem::take(&mut self.inherited) + own as f64;
        self.reported += increase;
        increase
    }
}

/// The cells of one series, each with the number of its shard.
struct Cells<T>(Vec<(usize, Arc<T>)>);

impl<T> Default for Cells<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Cells<T> {
    fn of_shard(&mut self, shard: usize, make: impl FnOnce() -> T) -> Arc<T> {
        if let Some((_, cell)) = self.0.iter().find(|(owner, _)| *owner == shard) {
            return cell.clone();
        }
        let cell = Arc::new(make());
        self.0.push((shard, cell.clone()));
        cell
    }

    fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, cell)| &**cell)
    }
}

impl Cells<HistogramCell> {
    fn distribution(&self) -> Distribution {
        let mut distribution = Distribution::default();
        self.iter().for_each(|cell| distribution.add(cell));
        distribution
    }
}
