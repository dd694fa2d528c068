//! Finds a server's capacity: the highest rate with a mean response under 100 ms and under 0.1% lost.

use std::time::Duration;

use anyhow::ensure;

use super::{Pace, Plan, Summary, Watch};

pub const MOST_MEAN_MS: f64 = 100.0;
const MOST_LOST_PERCENT: f64 = 0.1;
/// The first steps, as parts of the estimate. Later ones grow by `GROWTH`.
const OPENING: [f64; 3] = [0.4, 0.75, 1.0];
const GROWTH: f64 = 1.3;
const MOST_STEPS: usize = 24;

pub struct Ramp {
    pub step: Duration,
    /// The most attempts under way.
    pub clients: usize,
    /// How often the gap between the last good step and the first bad one is halved.
    pub refinements: usize,
}

impl Ramp {
    /// Runs each step through `measure`, and returns them in order of rate.
    pub fn climb(
        &self,
        plan: &Plan,
        watch: &Watch,
        mut measure: impl FnMut(Pace) -> anyhow::Result<Summary>,
    ) -> anyhow::Result<Vec<Summary>> {
        let estimate = estimate(plan, self.step / 2, watch)?;
        let mut steps = Vec::new();
        let mut search = Search { estimate, good: None, bad: None, refinements: self.refinements };
        while let Some(rate) = search.next_rate(steps.len()) {
            let step = measure(Pace::Open { rate, clients: self.clients })?;
            if watch.is_stopped() {
                break;
            }
            *(if is_sustained(&step) { &mut search.good } else { &mut search.bad }) = Some(rate);
            steps.push(step);
        }
        steps.sort_by(|a, b| a.rate.unwrap_or(0.0).total_cmp(&b.rate.unwrap_or(0.0)));
        Ok(steps)
    }
}

/// The rate that a closed loop reaches, which is near the capacity.
pub fn estimate(plan: &Plan, duration: Duration, watch: &Watch) -> anyhow::Result<f64> {
    let probe = super::run(plan, Pace::Closed { clients: super::CLOSED_CLIENTS }, duration, watch)?;
    ensure!(probe.completed > 0, "no request succeeded: {}", probe.commonest_failure().unwrap_or("interrupted"));
    Ok(probe.tps)
}

/// The good step that completed most. A short step can pass while its queue grows, so its `tps`, which
/// includes the time to empty that queue, is the capacity, and its `rate` is not.
pub fn capacity(steps: &[Summary]) -> Option<Summary> {
    let mut best = steps.iter().filter(|step| is_sustained(step)).max_by(|a, b| a.tps.total_cmp(&b.tps))?.clone();
    // The clients can be why the next step failed.
    if let Some(next) = steps.iter().find(|step| step.rate > best.rate && !is_sustained(step)) {
        best.client_limited |= next.client_limited;
        best.all_clients_busy |= next.all_clients_busy;
    }
    Some(best)
}

pub fn is_sustained(step: &Summary) -> bool {
    step.completed > 0 && step.latency_ms.mean < MOST_MEAN_MS && step.lost_percent() < MOST_LOST_PERCENT
}

struct Search {
    estimate: f64,
    good: Option<f64>,
    bad: Option<f64>,
    refinements: usize,
}

impl Search {
    fn next_rate(&mut self, steps_done: usize) -> Option<f64> {
        match (self.good, self.bad) {
            _ if steps_done >= MOST_STEPS => None,
            (good, None) => OPENING.get(steps_done).map(|part| part * self.estimate).or(good.map(|rate| rate * GROWTH)),
            (None, Some(bad)) => (bad > self.estimate / 20.0).then_some(bad / 2.0),
            (Some(good), Some(bad)) => {
                self.refinements = self.refinements.checked_sub(1)?;
                Some(good.midpoint(bad))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Search;

    #[test]
    fn the_search_closes_in_from_any_estimate() {
        for estimate in [100.0, 900.0, 1000.0, 5000.0] {
            let mut search = Search { estimate, good: None, bad: None, refinements: 4 };
            let mut steps = 0;
            while let Some(rate) = search.next_rate(steps) {
                *(if rate <= 1000.0 { &mut search.good } else { &mut search.bad }) = Some(rate);
                steps += 1;
            }
            assert!((950.0..=1000.0).contains(&search.good.unwrap()), "{estimate}: {:?}", search.good);
        }
    }
}
