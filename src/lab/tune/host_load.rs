//! Measures how busy the host is with work that is not part of the experiment. It reads Linux's /proc.

use std::fs;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

/// A host is busy if other programs take this share of its CPU time.
pub const BUSY_PERCENT: f64 = 10.0;

#[derive(Serialize)]
pub struct HostLoad {
    /// This was the one-minute load average before the run. It decides nothing, since it still holds an earlier build.
    pub average_at_start: Option<f64>,
    /// Other programs took this share of the CPUs' time, as a mean over the samples.
    pub other_load_percent: Option<f64>,
    pub busy: bool,
}

impl HostLoad {
    pub fn new(average_at_start: Option<f64>, percents: &[f64]) -> Self {
        let mean = (!percents.is_empty()).then(|| percents.iter().sum::<f64>() / percents.len() as f64);
        Self { average_at_start, other_load_percent: mean, busy: mean.is_some_and(|mean| mean >= BUSY_PERCENT) }
    }
}

pub fn load_average() -> Option<f64> {
    fs::read_to_string("/proc/loadavg").ok()?.split(' ').next()?.parse().ok()
}

/// These are the seconds that some CPUs have spent since boot.
#[derive(Default)]
pub struct CpuTimes {
    all: f64,
    /// Programs ran for this long, or the hypervisor ran another guest. Interrupts are left out, because the
    /// experiment's own packets cause most of them.
    programs: f64,
    /// This process and the server ran for this long.
    experiment: f64,
}

impl CpuTimes {
    pub fn read(cpus: &[usize], server_seconds: f64) -> Self {
        let own = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default().as_secs_f64();
        let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
        Self { experiment: own + server_seconds, ..Self::parse(&stat, cpus, rustix::param::clock_ticks_per_second()) }
    }

    fn parse(stat: &str, cpus: &[usize], ticks_per_second: u64) -> Self {
        let mut times = Self::default();
        for line in stat.lines().filter_map(|line| line.strip_prefix("cpu")) {
            let mut fields = line.split(' ');
            if fields.next().and_then(|cpu| cpu.parse().ok()).is_some_and(|cpu| cpus.contains(&cpu)) {
                // The fields are user, nice, system, idle, iowait, irq, softirq and steal.
                for (is_program, ticks) in [true, true, true, false, false, false, false, true].into_iter().zip(fields)
                {
                    let seconds = ticks.parse::<u64>().unwrap_or(0) as f64 / ticks_per_second as f64;
                    times.all += seconds;
                    times.programs += if is_program { seconds } else { 0.0 };
                }
            }
        }
        times
    }

    /// Returns the share of the CPUs' time since `before` that other programs took, or `None` if no tick has passed.
    pub fn other_percent_since(&self, before: &Self) -> Option<f64> {
        let others = (self.programs - before.programs) - (self.experiment - before.experiment);
        (self.all > before.all).then(|| (100.0 * others / (self.all - before.all)).clamp(0.0, 100.0))
    }
}

#[cfg(test)]
mod tests {
    use super::{CpuTimes, HostLoad};

    #[test]
    fn only_other_programs_on_our_cpus_count() {
        let stat = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu0 900 0 0 0 0 0 0 0 0 0\ncpu1 100 0 50 150 0 0 50 50 100 0\nintr 1\n";
        for (experiment, percent) in [(1.0, 25.0), (2.5, 0.0)] {
            let after = CpuTimes { experiment, ..CpuTimes::parse(stat, &[1], 100) };
            assert_eq!(after.other_percent_since(&CpuTimes::default()), Some(percent));
        }
        assert_eq!(
            [&[][..], &[0.0, 12.0], &[9.0, 12.0]].map(|all| HostLoad::new(None, all).busy),
            [false, false, true]
        );
    }

    #[test]
    fn any_text_gives_a_percentage_or_nothing() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let words = ["\ncpu0 ", "cpu", " ", "7", "0", "-", "nan", "é", "99999999999999999999"];
            let stat: String = (0..12).map(|_| random.choice(words).unwrap()).collect();
            let percent = CpuTimes::parse(&stat, &[0], 100).other_percent_since(&CpuTimes::default());
            assert!(percent.is_none_or(|percent| (0.0..=100.0).contains(&percent)), "{stat}");
        }
    }
}
