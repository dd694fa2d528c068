//! Runs every active health check, as a part of the monitor's event loop.
//!
//! A check is identified by its [`CheckStatus`], which the registry shares among equal checks of one address and keeps
//! across reloads. A check that stays in the configuration therefore keeps its timer and any probe under way.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Registry, Token};

use super::health::{CheckStatus, Ejection};
use super::pool::Member;
use super::probe::{Probe, ProbeSpec};
use super::registry::BackendGroup;
use super::schedule::{JobId, Schedule, Speed};

/// New checks start this far apart, or closer if their interval is too short for that.
const START_SPACING: Duration = Duration::from_millis(2);
/// Open probes are served between batches of new ones, so that our own backlog does not time them out.
const MAX_STARTS_PER_TICK: usize = 32;
const FULL_QUEUE_RETRY: Duration = Duration::from_millis(100);
const SHORTAGE_LOG_INTERVAL: Duration = Duration::from_secs(60);

struct Check {
    status: Arc<CheckStatus>,
    member: Member,
    spec: Arc<ProbeSpec>,
    interval: Duration,
    timeout: Duration,
    round: Option<Round>,
}

/// One run of a check: a probe, and a second if the first fails.
#[derive(Clone, Copy)]
struct Round {
    started: Instant,
    is_retry: bool,
}

pub struct Checker {
    registry: Registry,
    schedule: Schedule,
    checks: HashMap<JobId, Check>,
    /// Each open probe, with its deadline.
    probes: HashMap<JobId, (Probe, Instant)>,
    deadlines: BTreeSet<(Instant, JobId)>,
    shortage_logged: Option<Instant>,
}

impl Checker {
    /// The tokens that it registers are never zero.
    pub fn new(registry: Registry, max_open: usize) -> Self {
        Self {
            registry,
            schedule: Schedule::new(max_open),
            checks: HashMap::new(),
            probes: HashMap::new(),
            deadlines: BTreeSet::new(),
            shortage_logged: None,
        }
    }

    /// Replaces the set of checks with those of `groups`.
    pub fn set_groups(&mut self, groups: &[Arc<BackendGroup>], now: Instant) {
        let mut earlier = std::mem::replace(&mut self.checks, collect_checks(groups));
        let count = self.checks.keys().filter(|job| !earlier.contains_key(job)).count() as u32;
        let mut started = 0;
        for (&job, check) in &mut self.checks {
            if let Some(same) = earlier.remove(&job) {
                check.round = same.round;
                self.schedule.bring_forward(job, now + check.interval);
            } else {
                self.schedule.set(job, now + START_SPACING.min(check.interval / count) * started, Speed::Fast);
                started += 1;
            }
        }
        for (job, check) in earlier {
            self.schedule.remove(job);
            self.take_probe(job);
            // Open connections may keep the status alive, and a later reload must not find a stale failure in it.
            check.status.set_failing(false);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        let deadline = self.deadlines.first().map(|(deadline, _)| *deadline);
        deadline.into_iter().chain(self.schedule.next_due()).min()
    }

    pub fn handle_event(&mut self, Token(job): Token, now: Instant) {
        if let Some(result) = self.probes.get_mut(&job).and_then(|(probe, _)| probe.advance()) {
            self.take_probe(job);
            self.record(job, result, Speed::Fast, now);
        }
    }

    /// Ends the probes that have timed out, and starts those that are due.
    pub fn tick(&mut self, now: Instant) {
        while let Some(&(deadline, job)) = self.deadlines.first()
            && deadline <= now
            && let Some(mut probe) = self.take_probe(job)
        {
            let result = probe.advance().unwrap_or_else(|| probe.finish(Err(ErrorKind::TimedOut.into())));
            self.record(job, result, Speed::Slow, now);
        }
        for _ in 0..MAX_STARTS_PER_TICK {
            let Some(job) = self.schedule.start_next(now) else { break };
            self.start(job, now);
        }
    }

    fn start(&mut self, job: JobId, now: Instant) {
        let Some(check) = self.checks.get_mut(&job) else { return };
        let round = *check.round.get_or_insert(Round { started: now, is_retry: false });
        let endpoint = &check.member.endpoint;
        let name = check.member.tls.as_ref().map(|peer| peer.name.clone());
        match Probe::start(endpoint, check.spec.clone(), name, &self.registry, Token(job)) {
            Ok(probe) => {
                self.deadlines.insert((now + check.timeout, job));
                self.probes.insert(job, (probe, now + check.timeout));
            }
            // A Unix socket has no event for room in its queue.
            Err(error) if error.kind() == ErrorKind::WouldBlock && endpoint.address.is_unix() => {
                if now < round.started + check.timeout {
                    self.schedule.set(job, now + FULL_QUEUE_RETRY, Speed::Fast);
                } else {
                    self.record(job, Err(io::Error::other("its listen queue is full")), Speed::Fast, now);
                }
            }
            Err(error) => self.record(job, Err(error), Speed::Fast, now),
        }
    }

    fn take_probe(&mut self, job: JobId) -> Option<Probe> {
        let (probe, deadline) = self.probes.remove(&job)?;
        self.deadlines.remove(&(deadline, job));
        Some(probe)
    }

    /// Applies the result of a probe, and schedules the next as a job of that `speed`.
    fn record(&mut self, job: JobId, result: io::Result<()>, speed: Speed, now: Instant) {
        let Some(check) = self.checks.get_mut(&job) else { return };
        let round = check.round.take().unwrap_or(Round { started: now, is_retry: false });
        let label = &check.member.endpoint.label;
        let was_up = check.member.is_up();
        match result {
            Ok(()) => {
                check.status.set_failing(false);
                // A check that only connects passes on a port that accepts and closes.
                let reply_ejection = check.member.endpoint.reply_ejection(check.member.protocols);
                let is_shown =
                    |ejection: &&Ejection| check.spec.gets_reply() || !std::ptr::eq(*ejection, reply_ejection);
                for ejection in check.member.ejections().filter(is_shown) {
                    ejection.clear();
                }
                if !was_up && check.member.is_up() {
                    log::info!("backend {label} is up again");
                }
            }
            Err(error) if is_local_shortage(&error) => {
                if self.shortage_logged.is_none_or(|logged| now >= logged + SHORTAGE_LOG_INTERVAL) {
                    self.shortage_logged = Some(now);
                    log::warn!("cannot check backend {label}, for a lack on this host: {error}; its state is kept");
                }
            }
            // One failure can be a lost packet, so it takes two to mark a backend down.
            Err(_) if !round.is_retry && !check.status.is_failing() => {
                check.round = Some(Round { is_retry: true, ..round });
                return self.schedule.set(job, now, speed);
            }
            Err(error) => {
                let cause = format!("its health check failed: {error}");
                check.status.cause.set(&cause);
                if check.status.set_failing(true) && was_up {
                    log::warn!("backend {label} is down: {cause}");
                }
            }
        }
        self.schedule.set(job, now.max(round.started + check.interval), speed);
    }
}

/// Equal checks of one address become one, at the shortest of their intervals.
fn collect_checks(groups: &[Arc<BackendGroup>]) -> HashMap<JobId, Check> {
    let mut checks = HashMap::<JobId, Check>::new();
    for group in groups {
        let Some(settings) = &group.settings.health_check else { continue };
        let spec = Arc::new(ProbeSpec::new(settings, &group.settings, group.tls.clone()));
        for member in group.pool.members().iter() {
            let Some(status) = &member.check else { continue };
            // The check holds the status, so no other can have its address.
            match checks.entry(Arc::as_ptr(status).addr()) {
                Entry::Occupied(mut same) => same.get_mut().interval = same.get().interval.min(settings.interval),
                Entry::Vacant(slot) => {
                    slot.insert(Check {
                        status: status.clone(),
                        member: member.clone(),
                        spec: spec.clone(),
                        interval: settings.interval,
                        timeout: settings.timeout,
                        round: None,
                    });
                }
            }
        }
    }
    checks
}

/// A lack of descriptors, memory, local ports or epoll watches says nothing about the backend.
fn is_local_shortage(error: &io::Error) -> bool {
    use libc::{EADDRINUSE, EADDRNOTAVAIL, EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
    matches!(
        error.raw_os_error(),
        Some(EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | EADDRNOTAVAIL | EADDRINUSE | EAGAIN)
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{BackendAddress, Backends, HealthCheck};
    use crate::upstream::registry::BackendRegistry;

    fn group(registry: &BackendRegistry, path: String, seconds: u64) -> Arc<BackendGroup> {
        let mut settings = Backends::new([BackendAddress::Unix("/no/such/socket".into())]);
        let interval = Duration::from_secs(seconds);
        settings.health_check = Some(HealthCheck { path: Some(path), host: None, interval, timeout: START_SPACING });
        let group = BackendGroup::new(settings, None, None);
        registry.fill(&group).unwrap();
        Arc::new(group)
    }

    #[test]
    fn equal_checks_are_merged_and_distinct_ones_never_share_a_result() {
        let registry = BackendRegistry::default();
        let groups: Vec<_> = (0..400).map(|n| group(&registry, format!("/{}", n % 200), 9 - n / 200)).collect();
        let checks = collect_checks(&groups);
        assert_eq!(checks.len(), 200);
        assert!(checks.values().all(|check| check.interval == Duration::from_secs(8)));
        groups[0].pool.members()[0].check.as_ref().unwrap().set_failing(true);
        assert_eq!(Vec::from_iter((0..400).filter(|&n| !groups[n].pool.members()[0].is_up())), [0, 200]);
    }

    #[test]
    fn it_takes_two_failures_to_mark_a_backend_down_and_our_own_do_not_count() {
        let groups = [group(&BackendRegistry::default(), "/".into(), 1)];
        let mut checker = Checker::new(mio::Poll::new().unwrap().registry().try_clone().unwrap(), 4);
        let now = Instant::now();
        checker.set_groups(&groups, now);
        let job = *checker.checks.keys().next().unwrap();
        let errors = [libc::EMFILE, libc::EADDRNOTAVAIL, libc::EADDRNOTAVAIL, libc::ECONNREFUSED, libc::ECONNREFUSED];
        let is_up = errors.map(|error| {
            checker.record(job, Err(io::Error::from_raw_os_error(error)), Speed::Fast, now);
            groups[0].pool.members()[0].is_up()
        });
        assert_eq!(is_up, [true, true, true, true, false]);
    }
}
