//! Tells a successor what an old process has counted, and what it still has open.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::admin::scrape::Status;
use crate::telemetry::carried::{self, Samples, Series};
use crate::upstream::endpoint::Lease;

/// Counters are given as increases since the last report, so that a later process can take over listening.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub pid: u32,
    connections: u64,
    gauges: Samples,
    increases: Samples,
    backends: Vec<BackendReport>,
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

/// Remembers the counts that have been reported.
#[derive(Default)]
pub struct Reporter {
    totals: HashMap<Series, f64>,
    connects: HashMap<String, Connects>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Connects {
    ok: u64,
    failed: u64,
}

impl Reporter {
    /// Counters can be left for a later report, since there may be many thousands.
    pub fn next(&mut self, status: &Status, with_counters: bool) -> Report {
        let mut increases = Vec::new();
        if with_counters {
            let earlier = std::mem::replace(&mut self.totals, status.totals());
            for (series, &total) in &self.totals {
                match earlier.get(series) {
                    Some(&earlier) if total <= earlier => {}
                    earlier => increases.push((series.clone(), total - earlier.unwrap_or(&0.0))),
                }
            }
        }

        let mut backends = Vec::new();
        for endpoint in status.registry.endpoints() {
            let now = Connects { ok: endpoint.connects_ok(), failed: endpoint.connects_failed() };
            let earlier = self.connects.insert(endpoint.label.clone(), now).unwrap_or_default();
            if now != earlier || endpoint.open() > 0 {
                backends.push(BackendReport {
                    address: endpoint.label.clone(),
                    open: endpoint.open(),
                    connects_ok: now.ok.saturating_sub(earlier.ok),
                    connects_failed: now.failed.saturating_sub(earlier.failed),
                });
            }
        }
        let connections = status.own_connections();
        Report { pid: std::process::id(), connections, gauges: carried::open(), increases, backends }
    }
}

impl Report {
    /// Returns about how many descriptors the old process's connections hold.
    pub fn descriptors(&self) -> u64 {
        self.connections + self.backends.iter().map(|backend| u64::from(backend.open)).sum::<u64>()
    }
    pub fn apply(self, status: &Status, leases: &mut Leases) {
        carried::inherit(self.increases);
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
