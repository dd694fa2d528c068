//! Finds a server's capacity: the highest rate with a mean response under 100 ms and under 0.1% lost. The search
//! assumes that a server that fails at one rate fails at every higher one.

use std::time::Duration;

use anyhow::ensure;

use super::control::RunControl;
use super::plan::{CLOSED_CLIENTS, Pace, Plan};
use super::runner;
use super::summary::Summary;

pub const MAX_MEAN_MS: f64 = 100.0;
const MAX_LOST_PERCENT: f64 = 0.1;
/// The first steps are these fractions of the estimate. Later ones grow by `GROWTH`.
const FIRST_STEPS: [f64; 3] = [0.4, 0.75, 1.0];
const GROWTH: f64 = 1.3;
const MAX_STEPS: usize = 24;

pub struct Ramp {
    pub step: Duration,
    /// At most this many requests are in flight.
    pub clients: usize,
    /// The gap between the last good step and the first bad one is halved this many times.
    pub refinements: usize,
}

impl Ramp {
    /// Runs each step through `measure`, and returns them in order of rate.
    pub fn find_capacity(
        &self,
        plan: &Plan,
        control: &RunControl,
        mut measure: impl FnMut(Pace) -> anyhow::Result<Summary>,
    ) -> anyhow::Result<Vec<Summary>> {
        let estimate = estimate(plan, self.step / 2, control)?;
        let mut steps = Vec::new();
        let mut search = Search { estimate, good: None, bad: None, refinements: self.refinements };
        while let Some(rate) = search.next_rate(steps.len()) {
            let step = measure(Pace::Open { rate, clients: self.clients })?;
            if control.is_stopped() {
                break;
            }
            search.record(rate, is_sustained(&step));
            steps.push(step);
        }
        steps.sort_by(|a, b| a.rate.unwrap_or(0.0).total_cmp(&b.rate.unwrap_or(0.0)));
        Ok(steps)
    }
}

/// Returns the rate that a closed loop reaches, which is near the capacity.
pub fn estimate(plan: &Plan, duration: Duration, control: &RunControl) -> anyhow::Result<f64> {
    let probe = runner::run(plan, Pace::Closed { clients: CLOSED_CLIENTS }, duration, control)?;
    ensure!(probe.completed > 0, "no request succeeded: {}", probe.most_common_failure().unwrap_or("interrupted"));
    Ok(probe.tps)
}

/// Returns the good step with the highest throughput. A short step can pass while its queue grows, so the capacity is
/// its `tps`, which includes the time to empty that queue, and not its `rate`.
pub fn capacity(steps: &[Summary]) -> Option<Summary> {
    let mut best = steps.iter().filter(|step| is_sustained(step)).max_by(|a, b| a.tps.total_cmp(&b.tps))?.clone();
    // The next step may have failed because of a limit in the clients.
    if let Some(next) = steps.iter().find(|step| step.rate > best.rate && !is_sustained(step)) {
        best.client_limited |= next.client_limited;
        best.all_clients_busy |= next.all_clients_busy;
    }
    Some(best)
}

pub fn is_sustained(step: &Summary) -> bool {
    step.completed > 0 && step.latency_ms.mean < MAX_MEAN_MS && step.lost_percent() < MAX_LOST_PERCENT
}

struct Search {
    estimate: f64,
    good: Option<f64>,
    bad: Option<f64>,
    refinements: usize,
}

impl Search {
    fn record(&mut self, rate: f64, is_sustained: bool) {
        if is_sustained {
            self.good = Some(rate);
        } else {
            self.bad = Some(rate);
        }
    }

    fn next_rate(&mut self, steps_done: usize) -> Option<f64> {
        match (self.good, self.bad) {
            _ if steps_done >= MAX_STEPS => None,
            (good, None) => {
                FIRST_STEPS.get(steps_done).map(|part| part * self.estimate).or(good.map(|rate| rate * GROWTH))
            }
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
    fn the_search_converges_from_any_estimate() {
        for estimate in [100.0, 900.0, 1000.0, 5000.0] {
            let mut search = Search { estimate, good: None, bad: None, refinements: 4 };
            let mut steps = 0;
            while let Some(rate) = search.next_rate(steps) {
                search.record(rate, rate <= 1000.0);
                steps += 1;
            }
            assert!((950.0..=1000.0).contains(&search.good.unwrap()), "{estimate}: {:?}", search.good);
        }
    }
}
