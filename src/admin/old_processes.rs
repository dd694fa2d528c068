//! The processes from before an upgrade that are still draining, as each last reported.

use std::collections::BTreeMap;

use super::snapshot::OldProcess;
use crate::telemetry::series::Samples;

/// The keys are process ids.
#[derive(Default)]
pub struct OldProcesses(BTreeMap<u32, StillOpen>);

struct StillOpen {
    connections: u64,
    gauges: Samples,
}

impl OldProcesses {
    pub fn update(&mut self, pid: u32, connections: u64, gauges: Samples) {
        self.0.insert(pid, StillOpen { connections, gauges });
    }

    pub fn remove(&mut self, pid: u32) {
        self.0.remove(&pid);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Returns the client connections of them all.
    pub fn connections(&self) -> u64 {
        self.0.values().map(|open| open.connections).sum()
    }

    /// Returns the gauges of open connections of them all.
    pub fn gauges(&self) -> Samples {
        self.0.values().flat_map(|open| open.gauges.iter().cloned()).collect()
    }

    pub fn list(&self) -> Vec<OldProcess> {
        self.0.iter().map(|(&pid, open)| OldProcess { pid, connections_open: open.connections }).collect()
    }
}
