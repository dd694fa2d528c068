//! Returns memory to the system once a burst of connections has ended.
//!
//! The allocator purges free pages only while it is being called, so a shard that has gone quiet would keep them.

use std::time::{Duration, Instant};

use super::connections::OpenConnections;
use crate::runtime::{buffers, ring};
use crate::sys;

const DELAY: Duration = Duration::from_secs(5);
/// Fewer connections than this hold too little to matter.
const MIN_DROP: u32 = 200;

#[derive(Default)]
pub struct MemoryRelease {
    /// The most connections that were open since the last release.
    peak: u32,
    due: Option<Instant>,
}

impl MemoryRelease {
    /// Returns when it must be called again at the latest.
    pub fn tick(&mut self, open: u32, registry: &OpenConnections, now: Instant) -> Option<Instant> {
        if self.is_due(open, now) {
            registry.shrink();
            ring::shrink();
            buffers::drop_spares();
            sys::memory::release_unused();
        }
        self.due
    }

    fn is_due(&mut self, open: u32, now: Instant) -> bool {
        self.peak = self.peak.max(open);
        let has_dropped = self.peak - open >= MIN_DROP.max(self.peak / 2);
        self.due = has_dropped.then(|| self.due.unwrap_or(now + DELAY));
        let is_due = self.due.take_if(|due| *due <= now).is_some();
        if is_due {
            self.peak = open;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_released_once_after_a_lasting_drop() {
        let mut release = MemoryRelease::default();
        let start = Instant::now();
        let steps = [(9000, 0), (10, 1), (8000, 2), (10, 3), (10, 7), (10, 8), (0, 60)];
        let due = steps.map(|(open, second)| release.is_due(open, start + Duration::from_secs(second)));
        assert_eq!(due, [false, false, false, false, false, true, false]);
    }
}
