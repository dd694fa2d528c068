//! Wall-clock time in the form that tickets and metrics use.

use std::time::SystemTime;

pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
