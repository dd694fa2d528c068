//! Tells a successor what an old process has counted, and what it still has open.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::admin::scrape::{Draining, Status};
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

/// Remembers the counts that have been reported.
#[derive(Default)]
pub struct Reporter {
    totals: HashMap<Series, f64>,
    connects: HashMap<String, (u64, u64)>,
}

impl Reporter {
    pub fn next(&mut self, status: &Status) -> Report {
        let totals = status.totals();
        let mut increases = Vec::new();
        for (series, &total) in &totals {
            match self.totals.get(series) {
                Some(&earlier) if total <= earlier => {}
                earlier => increases.push((series.clone(), total - earlier.unwrap_or(&0.0))),
            }
        }
        self.totals = totals;

        let mut backends = Vec::new();
        for endpoint in status.registry.endpoints() {
            let now = (endpoint.connects_ok(), endpoint.connects_failed());
            let earlier = self.connects.insert(endpoint.label.clone(), now).unwrap_or_default();
            if now != earlier || endpoint.open() > 0 {
                backends.push(BackendReport {
                    address: endpoint.label.clone(),
                    open: endpoint.open(),
                    connects_ok: now.0.saturating_sub(earlier.0),
                    connects_failed: now.1.saturating_sub(earlier.1),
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
    /// Returns a lease for each backend connection of the old process, so that balancing and draining count it.
    pub fn apply(self, status: &Status) -> Vec<Lease> {
        carried::inherit(self.increases);
        let mut leases = Vec::new();
        for backend in self.backends {
            let Some(endpoint) = status.registry.endpoint(&backend.address) else { continue };
            endpoint.inherit_connects(backend.connects_ok, backend.connects_failed);
            leases.extend((0..backend.open).map(|_| Lease::take(&endpoint)));
        }
        status.old_processes().insert(self.pid, Draining { connections: self.connections, gauges: self.gauges });
        leases
    }
}
