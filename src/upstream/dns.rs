//! Looks up the host names of backends with the system's resolver, at once or on timers.
//!
//! `getaddrinfo` blocks and cannot be cancelled, so it runs on a few threads that start when they are first needed.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::schedule::{JobId, Schedule, Speed};

const MAX_THREADS: usize = 8;
/// A name that has never had an address is looked up this often.
const RETRY: Duration = Duration::from_secs(2);
const SLOW_LOOKUP: Duration = Duration::from_secs(1);

pub type HostPort = (String, u16);
/// Holds sorted addresses, or the warning to log.
pub type Lookup = Result<Vec<SocketAddr>, String>;
/// Tests put their own function in the place of [`system_resolver`].
pub type Resolver = Arc<dyn Fn(&HostPort) -> io::Result<Vec<SocketAddr>> + Send + Sync>;

pub fn system_resolver() -> Resolver {
    Arc::new(|name| name.to_socket_addrs().map(Vec::from_iter))
}

fn look_up(resolver: &Resolver, name: &HostPort) -> Lookup {
    let cause = match resolver(name) {
        Ok(addresses) if addresses.is_empty() => "it has no address".into(),
        Ok(mut addresses) => {
            addresses.sort();
            addresses.dedup();
            return Ok(addresses);
        }
        Err(error) => error.to_string(),
    };
    Err(format!("cannot look up the backend {}: {cause}; any earlier answer stays in use", name.0))
}

/// Blocks until every name has been looked up. The results are sorted by name.
pub fn look_up_all(names: Vec<HostPort>) -> Vec<(HostPort, Lookup)> {
    let resolver = system_resolver();
    let threads = names.len().min(MAX_THREADS);
    let (sender, results) = mpsc::channel();
    let queue = Mutex::new(names.into_iter());
    let next = || queue.lock().ok()?.next();
    let work = || {
        while let Some(name) = next() {
            let lookup = look_up(&resolver, &name);
            let _ = sender.send((name, lookup));
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // If a thread cannot start, this one does its share.
            let _ = thread::Builder::new().name("resolver".into()).spawn_scoped(scope, work);
        }
        work();
    });
    let mut results: Vec<_> = results.try_iter().collect();
    results.sort();
    results
}

/// How a name is to be kept up to date.
pub struct Refresh {
    pub every: Option<Duration>,
    pub has_answer: bool,
}

impl Refresh {
    fn period(&self) -> Option<Duration> {
        self.every.into_iter().chain((!self.has_answer).then_some(RETRY)).min()
    }
}

struct Timer {
    name: HostPort,
    refresh: Refresh,
    /// A warning is logged only when it differs from the last.
    last_warning: Option<String>,
}

struct Finished {
    job: JobId,
    lookup: Lookup,
    took: Duration,
}

/// Repeats lookups. Dropping it ends each thread once its current lookup returns.
pub struct Refresher {
    resolver: Resolver,
    waker: Arc<mio::Waker>,
    schedule: Schedule,
    timers: HashMap<JobId, Timer>,
    next_job: JobId,
    threads: usize,
    requests: Sender<(JobId, HostPort)>,
    request_queue: Arc<Mutex<Receiver<(JobId, HostPort)>>>,
    finished_sender: Sender<Finished>,
    finished: Receiver<Finished>,
}

impl Refresher {
    /// `waker` is woken whenever a lookup ends.
    pub fn new(resolver: Resolver, waker: Arc<mio::Waker>) -> Self {
        let (requests, request_queue) = mpsc::channel();
        let (finished_sender, finished) = mpsc::channel();
        Self {
            resolver,
            waker,
            schedule: Schedule::new(MAX_THREADS),
            timers: HashMap::new(),
            next_job: 0,
            threads: 0,
            requests,
            request_queue: Arc::new(Mutex::new(request_queue)),
            finished_sender,
            finished,
        }
    }

    /// Replaces the set of names. A name that stays keeps its timer and any lookup under way.
    pub fn set_names(&mut self, names: HashMap<HostPort, Refresh>, now: Instant) {
        let mut earlier: HashMap<_, _> =
            self.timers.drain().map(|(job, timer)| (timer.name, (job, timer.last_warning))).collect();
        for (name, refresh) in names {
            let Some(period) = refresh.period() else { continue };
            let (job, last_warning) = earlier.remove(&name).unwrap_or_else(|| {
                self.next_job += 1;
                (self.next_job, None)
            });
            if self.schedule.contains(job) {
                self.schedule.bring_forward(job, now + period);
            } else {
                self.schedule.set(job, now + period, Speed::Fast);
            }
            self.timers.insert(job, Timer { name, refresh, last_warning });
        }
        for (job, _) in earlier.into_values() {
            // A lookup under way occupies its thread until it returns.
            if !self.schedule.is_running(job) {
                self.schedule.remove(job);
            }
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.schedule.next_due()
    }

    /// Starts the lookups that are due, and returns the answers that have come.
    pub fn tick(&mut self, now: Instant) -> Vec<(HostPort, Vec<SocketAddr>)> {
        let mut answers = Vec::new();
        for Finished { job, lookup, took } in self.finished.try_iter() {
            self.schedule.remove(job);
            let Some(timer) = self.timers.get_mut(&job) else { continue };
            match lookup {
                Ok(addresses) => {
                    timer.refresh.has_answer = true;
                    timer.last_warning = None;
                    answers.push((timer.name.clone(), addresses));
                }
                Err(warning) if timer.last_warning.as_ref() == Some(&warning) => {}
                Err(warning) => log::warn!("{}", timer.last_warning.insert(warning)),
            }
            if let Some(period) = timer.refresh.period() {
                self.schedule.set(job, now + period, if took < SLOW_LOOKUP { Speed::Fast } else { Speed::Slow });
            }
        }
        while let Some(job) = self.schedule.start_next(now) {
            if self.schedule.running() > self.threads
                && let Err(error) = self.start_thread()
                && self.threads == 0
            {
                log::error!("cannot start a thread to look up backends: {error}");
                self.schedule.set(job, now + RETRY, Speed::Fast);
                continue;
            }
            let _ = self.requests.send((job, self.timers[&job].name.clone()));
        }
        answers
    }

    fn start_thread(&mut self) -> io::Result<()> {
        let queue = self.request_queue.clone();
        let resolver = self.resolver.clone();
        let finished = self.finished_sender.clone();
        let waker = self.waker.clone();
        let next = move || queue.lock().ok()?.recv().ok();
        thread::Builder::new().name("resolver".into()).spawn(move || {
            while let Some((job, name)) = next() {
                let started = Instant::now();
                let lookup = look_up(&resolver, &name);
                let _ = finished.send(Finished { job, lookup, took: started.elapsed() });
                let _ = waker.wake();
            }
        })?;
        self.threads += 1;
        Ok(())
    }
}
