//! Decides when recurring jobs start, with a limit on how many run at once.
//!
//! Jobs that were slow last time may fill only half of the limit, so that those that hang do not hold up the rest.
//! Time is passed in, and nothing here waits.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

pub type JobId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speed {
    Fast,
    Slow,
}

pub struct Schedule {
    limit: usize,
    /// The waiting jobs of each speed, soonest first.
    queues: [BTreeSet<(Instant, JobId)>; 2],
    waiting: HashMap<JobId, (Instant, Speed)>,
    running: HashMap<JobId, Speed>,
    running_slow: usize,
}

impl Schedule {
    pub fn new(limit: usize) -> Self {
        Self { limit, queues: Default::default(), waiting: HashMap::new(), running: HashMap::new(), running_slow: 0 }
    }

    /// Makes the job wait until `due`, whether it was new, waiting or running.
    pub fn set(&mut self, job: JobId, due: Instant, speed: Speed) {
        self.remove(job);
        self.waiting.insert(job, (due, speed));
        self.queues[speed as usize].insert((due, job));
    }

    /// Makes a waiting job due no later than `latest`.
    pub fn bring_forward(&mut self, job: JobId, latest: Instant) {
        if let Some(&(due, speed)) = self.waiting.get(&job)
            && due > latest
        {
            self.set(job, latest, speed);
        }
    }

    pub fn remove(&mut self, job: JobId) {
        if let Some((due, speed)) = self.waiting.remove(&job) {
            self.queues[speed as usize].remove(&(due, job));
        }
        if self.running.remove(&job) == Some(Speed::Slow) {
            self.running_slow -= 1;
        }
    }

    pub fn contains(&self, job: JobId) -> bool {
        self.waiting.contains_key(&job) || self.is_running(job)
    }

    pub fn is_running(&self, job: JobId) -> bool {
        self.running.contains_key(&job)
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// Returns when the next job can start, or `None` if that must wait for one to end.
    pub fn next_due(&self) -> Option<Instant> {
        self.next().map(|(due, _)| due)
    }

    /// Returns a job that is due and has room. It counts as running until it is set again or removed.
    pub fn start_next(&mut self, now: Instant) -> Option<JobId> {
        let (due, job) = self.next().filter(|(due, _)| *due <= now)?;
        let (_, speed) = self.waiting.remove(&job)?;
        self.queues[speed as usize].remove(&(due, job));
        self.running.insert(job, speed);
        self.running_slow += usize::from(speed == Speed::Slow);
        Some(job)
    }

    fn next(&self) -> Option<(Instant, JobId)> {
        if self.running.len() >= self.limit {
            return None;
        }
        let fast = self.queues[Speed::Fast as usize].first();
        let slow = self.queues[Speed::Slow as usize].first().filter(|_| self.running_slow < self.limit / 2);
        fast.into_iter().chain(slow).min().copied()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn slow_jobs_leave_room_for_fast_ones_within_the_limit() {
        let mut schedule = Schedule::new(4);
        let start = Instant::now();
        let later = start + Duration::from_secs(1);
        for job in 0..10 {
            schedule.set(job, start, Speed::Slow);
            schedule.set(100 + job, later, Speed::Fast);
        }
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| schedule.start_next(start))), [0, 1]);
        assert_eq!(schedule.next_due(), Some(later));
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| schedule.start_next(later))), [100, 101]);
        assert_eq!(schedule.next_due(), None);
        schedule.remove(0);
        assert_eq!(schedule.start_next(later), Some(2));
    }
}
