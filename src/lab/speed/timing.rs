//! Times one operation by the wall clock, so the machine should be otherwise idle.

use std::hint::black_box;
use std::time::{Duration, Instant};

pub fn timed<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<Duration> {
    let started = Instant::now();
    black_box(work()?);
    Ok(started.elapsed())
}
