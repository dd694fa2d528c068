//! Compares two paired cells round by round, which cancels the drift of the host's speed.

use serde::Serialize;

use super::metric::Metric;
use super::sample::Sample;

/// With fewer rounds, not even the whole range holds the median with 95% confidence.
const MIN_ROUNDS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Ratio {
    pub median: f64,
    /// These are the ends of the median's 95% interval.
    pub interval: Option<[f64; 2]>,
}

impl Ratio {
    /// Returns `None` if the two have no round in common.
    pub(super) fn of(own: &[Sample], base: &[Sample], metric: Metric) -> Option<Self> {
        let in_round = |sample: &Sample| {
            let other = base.iter().find(|other| other.round.is_some() && other.round == sample.round)?;
            Some(sample.metrics.get(&metric)? / other.metrics.get(&metric)?).filter(|ratio| ratio.is_finite())
        };
        let mut ratios: Vec<f64> = own.iter().filter_map(in_round).collect();
        ratios.sort_by(f64::total_cmp);
        let count = ratios.len();
        let median = ratios.get(count / 2)?.midpoint(ratios[(count - 1) / 2]);
        // The number of rounds below the true median is binomial, which gives the ranks whatever the distribution is.
        let outside = ((count as f64 - 1.96 * (count as f64).sqrt() - 1.0) / 2.0) as usize;
        Some(Self { median, interval: (count >= MIN_ROUNDS).then(|| [ratios[outside], ratios[count - 1 - outside]]) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(count: u32, cost: impl Fn(f64) -> f64) -> Vec<Sample> {
        let metrics = |round: u32| [(Metric::CpuUs, cost(round.into()))].into();
        (0..count).map(|round| Sample { metrics: metrics(round), round: Some(round), ..Sample::default() }).collect()
    }

    #[test]
    fn drift_cancels_and_the_interval_has_the_ranks_of_the_sign_test() {
        let base = samples(17, |round| 2f64.powf(round));
        let mut own = samples(17, |round| 2f64.powf(round) * (round + 1.0));
        let of = |own: &[Sample]| Ratio::of(own, &base, Metric::CpuUs);
        assert_eq!(of(&own[..5]), Some(Ratio { median: 3.0, interval: None }));
        assert_eq!(of(&own[..6]), Some(Ratio { median: 3.5, interval: Some([1.0, 6.0]) }));
        assert_eq!(of(&own[..16]), Some(Ratio { median: 8.5, interval: Some([4.0, 13.0]) }));
        own.iter_mut().for_each(|sample| sample.round = None);
        assert_eq!(of(&own), None);
    }
}
