//! Tells a successor what an old process has counted, and what it still has open.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::admin::scrape::Status;
use crate::admission::Spent;
use crate::telemetry::registry::registry;
use crate::telemetry::series::{Samples, Series};
use crate::upstream::endpoint::{Endpoint, Lease};

/// Counters are given as increases since the last report, so that a later process can take over listening.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub pid: u32,
    connections: u64,
    gauges: Samples,
    increases: Samples,
    backends: Vec<BackendReport>,
    /// Only the first report has these, so that no client gets a new budget with the new process.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    rates: Vec<Spent>,
}

#[derive(Serialize, Deserialize)]
struct BackendReport {
    address: String,
    open: u32,
    connects_ok: u64,
    connects_failed: u64,
}

/// A lease for each backend connection of an old process, by address, so that balancing and draining count it.
pub type Leases = HashMap<String, Vec<Lease>>;

/// Remembers the counts that have been reported, where the registry does not.
pub struct Reporter {
    computed_totals: HashMap<Series, f64>,
    backends: Vec<(Arc<Endpoint>, Connects)>,
    rates: Vec<Spent>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Connects {
    ok: u64,
    failed: u64,
}

impl Reporter {
    /// The backends are listed once, since there may be many thousands. So the process must gain no more of them.
    pub fn new(status: &Status) -> Self {
        let backends = status.registry.endpoints().into_iter().map(|endpoint| (endpoint, Connects::default()));
        Self {
            computed_totals: HashMap::new(),
            backends: backends.collect(),
            rates: status.admission.rates.spent(Instant::now()),
        }
    }

    /// Counters can be left for a later report, so that they do not lengthen the pause of the next batch.
    pub fn next(&mut self, status: &Status, with_counters: bool) -> Report {
        Report {
            pid: std::process::id(),
            increases: if with_counters { self.increases(status) } else { Vec::new() },
            backends: self.backends(),
            rates: std::mem::take(&mut self.rates),
            connections: status.own_connections(),
            gauges: registry().open_connections(),
        }
    }

    fn increases(&mut self, status: &Status) -> Samples {
        let mut increases = registry().take_increases();
        for (series, total) in status.computed_totals() {
            match self.computed_totals.insert(series.clone(), total) {
                Some(earlier) if total <= earlier => {}
                earlier => increases.push((series, total - earlier.unwrap_or(0.0))),
            }
        }
        increases
    }

    fn backends(&mut self) -> Vec<BackendReport> {
        let mut reports = Vec::new();
        for (endpoint, reported) in &mut self.backends {
            let now = Connects { ok: endpoint.connects_ok(), failed: endpoint.connects_failed() };
            let earlier = std::mem::replace(reported, now);
            let open = endpoint.open();
            if now != earlier || open > 0 {
                reports.push(BackendReport {
                    address: endpoint.label.clone(),
                    open,
                    connects_ok: now.ok - earlier.ok,
                    connects_failed: now.failed - earlier.failed,
                });
            }
        }
        reports
    }
}

impl Report {
    /// Returns about how many descriptors the old process's connections hold.
    pub fn descriptors(&self) -> u64 {
        self.connections + self.backends.iter().map(|backend| u64::from(backend.open)).sum::<u64>()
    }

    pub fn apply(self, status: &Status, leases: &mut Leases) {
        registry().inherit(self.increases);
        status.admission.rates.inherit(self.rates, Instant::now());
        let mut earlier = std::mem::take(leases);
        for backend in self.backends {
            let Some(endpoint) = status.registry.endpoint(&backend.address) else { continue };
            endpoint.inherit_connects(backend.connects_ok, backend.connects_failed);
            let mut held = earlier.remove(&backend.address).unwrap_or_default();
            held.resize_with(backend.open as usize, || Lease::take(&endpoint));
            leases.insert(backend.address, held);
        }
        status.old_processes().update(self.pid, self.connections, self.gauges);
    }
}
