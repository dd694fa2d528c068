//! Returns memory to the system once a burst of connections or streams has ended.
//!
//! The allocator purges free pages only while it is being called, so a shard that has gone quiet would keep them.

use std::time::{Duration, Instant};

use super::connections::OpenConnections;
use crate::runtime::{buffers, deadline, ring};
use crate::sys;

const DELAY: Duration = Duration::from_secs(5);
/// A shard tries again after this if another one is releasing memory.
const RETRY_DELAY: Duration = Duration::from_millis(20);
/// This is low, because one stream or upload can hold a megabyte.
const MIN_DROP: usize = 16;

#[derive(Default)]
pub struct MemoryRelease {
    /// The most connections and streams that were open since the last release.
    peak: usize,
    due: Option<Instant>,
}

impl MemoryRelease {
    /// Returns when it must be called again at the latest.
    pub fn tick(&mut self, connections: &OpenConnections, now: Instant) -> Option<Instant> {
        // Each connection and each stream has a deadline, whatever its protocol.
        self.step(deadline::count(), now, || {
            connections.shrink();
            ring::shrink();
            buffers::drop_spares();
            sys::memory::release_unused()
        });
        self.due
    }

    /// Calls `release` if that is due. It returns whether it has succeeded.
    fn step(&mut self, open: usize, now: Instant, release: impl FnOnce() -> bool) {
        self.peak = self.peak.max(open);
        let has_dropped = self.peak - open >= MIN_DROP.max(self.peak / 2);
        self.due = has_dropped.then(|| self.due.unwrap_or(now + DELAY));
        if self.due.take_if(|due| *due <= now).is_some() {
            if release() {
                self.peak = open;
            } else {
                self.due = Some(now + RETRY_DELAY);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_released_once_after_a_lasting_drop_and_a_failed_release_is_repeated() {
        let mut release = MemoryRelease::default();
        let start = Instant::now();
        let mut attempts = Vec::new();
        for (open, second) in [(9000, 0), (10, 1), (8000, 2), (10, 3), (10, 7), (10, 8), (10, 9), (0, 10), (0, 60)] {
            release.step(open, start + Duration::from_secs(second), || {
                attempts.push(second);
                attempts.len() > 1
            });
        }
        assert_eq!(attempts, [8, 9]);
    }
}
