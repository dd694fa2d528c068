//! Keeps staples fresh from background threads.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use ahash::HashMap;
use anyhow::ensure;

use super::http::{Reply, Url};
use super::staple::{self, Staple};
use crate::config;
use crate::tls::certs::Certificate;
use crate::tls::certs::x509::date;

/// So a responder that hangs ties up only this many threads.
const FETCHES_A_RESPONDER: usize = 2;
const MOST_THREADS: usize = 32;
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

pub struct Stapler(Arc<Shared>);

#[derive(Default)]
struct Shared {
    schedule: Mutex<Schedule>,
    changed: Condvar,
}

#[derive(Default)]
struct Schedule {
    settings: config::Ocsp,
    /// By the certificate's address, which stays the same across reloads for as long as its files do.
    jobs: HashMap<usize, Job>,
    responders: HashMap<String, Responder>,
    threads: usize,
    is_stopped: bool,
}

struct Job {
    certificate: Arc<Certificate>,
    url: Url,
    /// `None` while it is being fetched.
    due: Option<Instant>,
    failures: u32,
}

#[derive(Default)]
struct Responder {
    fetches: usize,
    /// Counts those in a row that brought no reply at all. All its certificates then wait together.
    failures: u32,
    rests_until: Option<Instant>,
}

enum Outcome {
    Stapled { life: Duration },
    BadAnswer,
    NoAnswer,
}

impl Stapler {
    pub fn start() -> io::Result<Self> {
        let stapler = Self(Arc::default());
        stapler.add_thread(&mut stapler.0.lock())?;
        Ok(stapler)
    }

    /// Replaces the set of certificates to fetch for. It never waits for the network.
    pub fn watch(&self, settings: config::Ocsp, certificates: Vec<Arc<Certificate>>) {
        let mut schedule = self.0.lock();
        schedule.replace(settings, certificates);
        while schedule.threads < (schedule.responders.len() * FETCHES_A_RESPONDER).min(MOST_THREADS) {
            if let Err(error) = self.add_thread(&mut schedule) {
                log::warn!("cannot start another thread for OCSP: {error}");
                break;
            }
        }
        self.0.changed.notify_all();
    }

    fn add_thread(&self, schedule: &mut Schedule) -> io::Result<()> {
        let shared = self.0.clone();
        thread::Builder::new().name("ocsp".into()).spawn(move || shared.work())?;
        schedule.threads += 1;
        Ok(())
    }
}

/// The threads are not joined, since one may be waiting for a responder.
impl Drop for Stapler {
    fn drop(&mut self) {
        self.0.lock().is_stopped = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn work(&self) {
        let mut schedule = self.lock();
        while !schedule.is_stopped {
            let now = Instant::now();
            match schedule.next() {
                Some((due, id)) if due <= now => {
                    let (certificate, url) = schedule.begin(id);
                    let timeout = schedule.settings.timeout;
                    drop(schedule);
                    let outcome = fetch(&certificate, &url, timeout);
                    schedule = self.lock();
                    schedule.finish(id, &url, &outcome);
                    self.changed.notify_all();
                }
                next => {
                    let wait = next.map_or(Duration::MAX, |(due, _)| due - now);
                    schedule = self.changed.wait_timeout(schedule, wait).unwrap_or_else(PoisonError::into_inner).0;
                }
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Schedule> {
        self.schedule.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Schedule {
    fn replace(&mut self, settings: config::Ocsp, certificates: Vec<Arc<Certificate>>) {
        self.settings = settings;
        let mut before = std::mem::take(&mut self.jobs);
        let latest = Instant::now().checked_add(settings.refresh);
        for certificate in certificates.into_iter().filter(|_| settings.fetch) {
            let id = Arc::as_ptr(&certificate).addr();
            if self.jobs.contains_key(&id) {
                continue;
            }
            let Some(mut job) = before.remove(&id).or_else(|| Job::new(certificate)) else { continue };
            job.due = job.due.map(|due| due.min(latest.unwrap_or(due)));
            self.responders.entry(job.url.authority.clone()).or_default();
            self.jobs.insert(id, job);
        }
    }

    fn next(&self) -> Option<(Instant, usize)> {
        let ready = self.jobs.iter().filter_map(|(&id, job)| {
            let (due, responder) = (job.due?, &self.responders[&job.url.authority]);
            (responder.fetches < FETCHES_A_RESPONDER).then(|| (due.max(responder.rests_until.unwrap_or(due)), due, id))
        });
        // The longest overdue goes first, so that one certificate cannot take all of a responder's turns.
        ready.min().map(|(start, _, id)| (start, id))
    }

    fn begin(&mut self, id: usize) -> (Arc<Certificate>, Url) {
        let job = self.jobs.get_mut(&id).expect("`next` has just found it");
        job.due = None;
        self.responders.entry(job.url.authority.clone()).or_default().fetches += 1;
        (job.certificate.clone(), job.url.clone())
    }

    fn finish(&mut self, id: usize, url: &Url, outcome: &Outcome) {
        let (now, refresh) = (Instant::now(), self.settings.refresh);
        let retry = |failures: u32| (SHORTEST_WAIT * (1 << failures.min(16))).min(LONGEST_RETRY).min(refresh);
        let responder = self.responders.entry(url.authority.clone()).or_default();
        responder.fetches -= 1;
        (responder.rests_until, responder.failures) = match outcome {
            Outcome::NoAnswer => (Some(now + retry(responder.failures)), responder.failures.saturating_add(1)),
            _ => (None, 0),
        };
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let wait;
        (wait, job.failures) = match outcome {
            Outcome::Stapled { life } => (refresh.min(*life / 2), 0),
            _ => (retry(job.failures), job.failures.saturating_add(1)),
        };
        job.due = Some(now + wait.max(SHORTEST_WAIT));
    }
}

impl Job {
    fn new(certificate: Arc<Certificate>) -> Option<Self> {
        let url =
            Url::parse(certificate.responder.as_ref()?).and_then(|url| staple::request(&certificate).map(|_| url));
        let url = url.inspect_err(|error| log::warn!("{}: no OCSP staple: {error:#}", certificate.origin.display()));
        Some(Self { url: url.ok()?, certificate, due: Some(Instant::now()), failures: 0 })
    }
}

fn fetch(certificate: &Certificate, url: &Url, timeout: Duration) -> Outcome {
    let (error, outcome) = match staple::request(certificate).and_then(|request| url.post(&request, timeout)) {
        Ok(reply) => match accept(certificate, &reply) {
            Ok(life) => return Outcome::Stapled { life },
            Err(error) => (error, Outcome::BadAnswer),
        },
        Err(error) => (error, Outcome::NoAnswer),
    };
    let meanwhile = match certificate.staple_expiry().filter(|&expiry| SystemTime::now() < expiry) {
        Some(expiry) => format!("the current staple lasts until {}", date(expiry)),
        None => "serving without a staple".to_owned(),
    };
    log::warn!("{}: OCSP responder {}: {error:#}; {meanwhile}", certificate.origin.display(), url.authority);
    outcome
}

/// Returns how long the new staple lasts.
fn accept(certificate: &Certificate, reply: &Reply) -> anyhow::Result<Duration> {
    ensure!(reply.status == 200, "HTTP status {}", reply.status);
    let now = SystemTime::now();
    let staple = Staple::check(&reply.body, certificate, now)?;
    let (expires, revocation) = (staple.expires, staple.revocation(certificate));
    certificate.staple(staple, false, now);
    match revocation {
        Some(warning) => log::error!("{warning}"),
        None => {
            log::debug!("{}: fetched an OCSP staple that lasts until {}", certificate.origin.display(), date(expires))
        }
    }
    Ok(expires.duration_since(now).unwrap_or_default())
}
