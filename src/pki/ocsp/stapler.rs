//! Refreshes OCSP staples on background threads. Handshakes read the staple from the certificate, and never wait for a
//! fetch.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use ::http::uri::Authority;
use ::http::{Response, StatusCode, Uri};
use ahash::HashMap;
use anyhow::ensure;

use super::responder;
use crate::config;
use crate::pki::certs::Certificate;
use crate::pki::certs::staple;
use crate::pki::certs::staple::Staple;
use crate::pki::x509::date;
use crate::util::backoff::Backoff;

/// A responder that hangs can block only this many threads.
const MAX_FETCHES_PER_RESPONDER: usize = 2;
const MAX_THREADS: usize = 32;
const MIN_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);
const RETRY_BACKOFF: Backoff = Backoff::new(MIN_DELAY, MAX_RETRY_DELAY);

/// The handle to the threads that fetch staples. They stop when it is dropped.
pub struct Stapler(Arc<Scheduler>);

/// The schedule that the fetching threads share, and the condition on which they wait.
#[derive(Default)]
struct Scheduler {
    schedule: Mutex<Schedule>,
    changed: Condvar,
}

/// When each certificate's staple is next fetched.
#[derive(Default)]
struct Schedule {
    settings: config::Ocsp,
    /// The key is the certificate's address in memory, which survives a reload if its files are unchanged.
    jobs: HashMap<usize, Job>,
    responders: HashMap<Authority, ResponderState>,
    threads: usize,
    is_stopped: bool,
}

/// The fetch schedule of one certificate.
#[derive(Clone)]
struct Job {
    certificate: Arc<Certificate>,
    uri: Uri,
    authority: Authority,
    /// The due time is `None` during a fetch.
    due: Option<Instant>,
    backoff: Backoff,
}

/// The load on one responder, and its back-off.
struct ResponderState {
    fetches: usize,
    /// The delay grows with each consecutive fetch that gets no response, and applies to all of the responder's
    /// certificates.
    backoff: Backoff,
    retry_at: Option<Instant>,
}

impl Default for ResponderState {
    fn default() -> Self {
        Self { fetches: 0, backoff: RETRY_BACKOFF, retry_at: None }
    }
}

/// How one fetch ended.
enum FetchResult {
    Stapled { lifetime: Duration },
    InvalidResponse,
    NoResponse,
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
        while schedule.threads < (schedule.responders.len() * MAX_FETCHES_PER_RESPONDER).min(MAX_THREADS) {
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

impl Scheduler {
    fn work(&self) {
        let mut schedule = self.lock();
        while !schedule.is_stopped {
            let now = Instant::now();
            match schedule.next() {
                Some((due, id)) if due <= now => {
                    let job = schedule.begin(id);
                    let timeout = schedule.settings.timeout;
                    drop(schedule);
                    let outcome = fetch(&job, timeout);
                    schedule = self.lock();
                    schedule.finish(id, &job.authority, &outcome);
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
            self.responders.entry(job.authority.clone()).or_default();
            self.jobs.insert(id, job);
        }
    }

    fn next(&self) -> Option<(Instant, usize)> {
        let ready = self.jobs.iter().filter_map(|(&id, job)| {
            let due = job.due?;
            let responder = &self.responders[&job.authority];
            (responder.fetches < MAX_FETCHES_PER_RESPONDER)
                .then(|| (due.max(responder.retry_at.unwrap_or(due)), due, id))
        });
        // The most overdue job runs first, so that one certificate cannot starve the others of its responder.
        ready.min().map(|(start, _, id)| (start, id))
    }

    fn begin(&mut self, id: usize) -> Job {
        let job = self.jobs.get_mut(&id).expect("`next` has just found it");
        job.due = None;
        self.responders.entry(job.authority.clone()).or_default().fetches += 1;
        job.clone()
    }

    fn finish(&mut self, id: usize, authority: &Authority, outcome: &FetchResult) {
        let now = Instant::now();
        let refresh = self.settings.refresh;
        let responder = self.responders.entry(authority.clone()).or_default();
        responder.fetches -= 1;
        if matches!(outcome, FetchResult::NoResponse) {
            responder.retry_at = Some(now + responder.backoff.next_delay().min(refresh));
        } else {
            responder.retry_at = None;
            responder.backoff.reset();
        }
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let delay = match outcome {
            FetchResult::Stapled { lifetime } => {
                job.backoff.reset();
                *lifetime / 2
            }
            FetchResult::InvalidResponse | FetchResult::NoResponse => job.backoff.next_delay(),
        };
        job.due = Some(now + delay.min(refresh).max(MIN_DELAY));
    }
}

impl Job {
    /// Returns `None` if no staple can be fetched for the certificate.
    fn new(certificate: Arc<Certificate>) -> Option<Self> {
        let address = responder::parse_uri(certificate.responder.as_ref()?);
        match address.and_then(|address| staple::request(&certificate).map(|_| address)) {
            Ok((uri, authority)) => {
                Some(Self { certificate, uri, authority, due: Some(Instant::now()), backoff: RETRY_BACKOFF })
            }
            Err(error) => {
                log::warn!("{}: no OCSP staple: {error:#}", certificate.origin.display());
                None
            }
        }
    }
}

fn fetch(job: &Job, timeout: Duration) -> FetchResult {
    let certificate = &*job.certificate;
    let response = staple::request(certificate).and_then(|request| responder::post(&job.uri, request, timeout));
    let (error, outcome) = match response {
        Ok(response) => match install_staple(certificate, &response) {
            Ok(lifetime) => return FetchResult::Stapled { lifetime },
            Err(error) => (error, FetchResult::InvalidResponse),
        },
        Err(error) => (error, FetchResult::NoResponse),
    };
    let meanwhile = match certificate.staple_expiry().filter(|&expiry| SystemTime::now() < expiry) {
        Some(expiry) => format!("the current staple lasts until {}", date(expiry)),
        None => "serving without a staple".to_owned(),
    };
    log::warn!("{}: OCSP responder {}: {error:#}; {meanwhile}", certificate.origin.display(), job.authority);
    outcome
}

/// Returns how long the new staple lasts.
fn install_staple(certificate: &Certificate, response: &Response<Vec<u8>>) -> anyhow::Result<Duration> {
    ensure!(response.status() == StatusCode::OK, "HTTP status {}", response.status().as_u16());
    let now = SystemTime::now();
    let staple = Staple::check(response.body(), certificate, now)?;
    let expires = staple.expires;
    let revocation = staple.revocation(certificate);
    staple.attach(certificate, false, now);
    match revocation {
        Some(warning) => log::error!("{warning}"),
        None => {
            log::debug!("{}: fetched an OCSP staple that lasts until {}", certificate.origin.display(), date(expires))
        }
    }
    Ok(expires.duration_since(now).unwrap_or_default())
}
