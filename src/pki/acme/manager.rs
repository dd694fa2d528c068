//! Runs the renewals of all names on a few threads, and holds their certificates for the control thread.
//!
//! No lock is held while the disk or the CA is waited for. Nothing is ordered before [`Manager::watch`].

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use super::renewal::{self, Renewal, Report};
use super::settings::Settings;
use super::state::now;
use super::storage::Storage;
use crate::pki::certs::{Certificate, Wrap};

const THREADS: usize = 8;
/// The storage is looked at this often, in seconds, since another node or the operator may have changed it.
const LOOK_EVERY: u64 = 60;
const LOOK_EVERY_WHILE_DUE: u64 = 2;

/// Gets and renews the certificates of the names in force.
pub struct Manager {
    wrap: Wrap,
    shared: Mutex<Shared>,
    wake: Condvar,
}

#[derive(Default)]
struct Shared {
    settings: Option<Arc<Settings>>,
    names: HashMap<String, Entry>,
    /// The certificate in use for each name. Its origin tells whether it comes from the CA in force.
    certificates: HashMap<String, Arc<Certificate>>,
    has_news: bool,
    threads: usize,
    successful_attempts: u64,
    failed_attempts: u64,
}

/// The schedule of one name. It runs on the monotonic clock, so that setting the system's clock does not stall it.
#[derive(Default)]
struct Entry {
    /// With `None`, the name is due at once.
    look_at: Option<Instant>,
    /// The end of the wait after this process's own last failure.
    retry_at: Option<Instant>,
    is_busy: bool,
    failures: u32,
    renew_at: u64,
}

/// What the metrics say about one name.
pub struct NameStatus {
    pub name: String,
    /// The attempts that have failed in a row.
    pub failures: u32,
    /// This is in Unix seconds, and zero while there is no certificate.
    pub renew_at: u64,
}

impl Manager {
    /// `wrap` is applied once to every signing key.
    pub fn new(wrap: Wrap) -> Arc<Self> {
        Arc::new(Self { wrap, shared: Mutex::default(), wake: Condvar::new() })
    }

    /// Returns the certificate to serve. That is the one in `storage`, but while that is missing or has expired, the
    /// one in use or the latest of another CA stands in.
    pub fn certificate(&self, storage: &Storage, name: &str) -> Result<Option<Arc<Certificate>>> {
        let path = storage.certificate(name);
        let in_use = self.lock().certificates.get(name).cloned();
        if in_use.as_ref().is_some_and(|in_use| in_use.origin == path) {
            return Ok(in_use);
        }
        let own = renewal::stored(storage, name, self.wrap);
        let of_another_ca = || {
            let others = storage.others().into_iter();
            let found = others.filter_map(|other| renewal::stored(&other, name, self.wrap).ok()?);
            found.filter(is_unexpired).max_by_key(|certificate| certificate.not_before)
        };
        let readable = own.as_ref().ok().cloned().flatten();
        let unexpired = readable.into_iter().chain(in_use).find(is_unexpired).or_else(of_another_ca);
        let Some(chosen) = unexpired.map_or(own, |found| Ok(Some(found)))? else { return Ok(None) };
        let mut shared = self.lock();
        let entry = shared.certificates.entry(name.into()).or_insert_with(|| chosen.clone());
        // A renewal may have ended while the disk was read, and its certificate is the newer one.
        if entry.origin != path {
            *entry = chosen;
        }
        Ok(Some(entry.clone()))
    }

    /// Sets the names to look after. With `None`, no further attempt is begun.
    pub fn watch(self: &Arc<Self>, settings: Option<Arc<Settings>>) {
        let mut shared = self.lock();
        if shared.settings == settings {
            return;
        }
        let mut before = std::mem::take(&mut shared.names);
        let mut known = std::mem::take(&mut shared.certificates);
        if let Some(settings) = &settings {
            for name in &settings.names {
                shared.names.insert(name.clone(), Entry { look_at: None, ..before.remove(name).unwrap_or_default() });
                shared.certificates.extend(known.remove_entry(name));
            }
        }
        shared.settings = settings;
        while shared.threads < shared.names.len().min(THREADS) {
            let manager = self.clone();
            if let Err(error) = std::thread::Builder::new().name("acme".into()).spawn(move || manager.work()) {
                log::error!("ACME: cannot start a thread: {error}");
                break;
            }
            shared.threads += 1;
        }
        self.wake.notify_all();
    }

    /// Says whether a certificate has changed since the last call.
    pub fn take_news(&self) -> bool {
        std::mem::take(&mut self.lock().has_news)
    }

    pub fn statuses(&self) -> Vec<NameStatus> {
        let status = |(name, entry): (&String, &Entry)| NameStatus {
            name: name.clone(),
            failures: entry.failures,
            renew_at: entry.renew_at,
        };
        self.lock().names.iter().map(status).collect()
    }

    pub fn attempts(&self, succeeded: bool) -> u64 {
        let shared = self.lock();
        if succeeded { shared.successful_attempts } else { shared.failed_attempts }
    }

    fn work(&self) {
        loop {
            let (settings, name) = self.next_due();
            let shared = self.lock();
            let in_use = shared.certificates.get(&name).cloned();
            let own_wait = time_until(shared.names.get(&name).and_then(|entry| entry.retry_at));
            drop(shared);
            let own_retry_at = now() + own_wait.as_secs();
            let renewal = Renewal { settings: &settings, name: &name, wrap: self.wrap, in_use, own_retry_at };
            // A panic must not leave the name marked as busy for ever.
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| renewal.run()));
            let result = result.unwrap_or_else(|_| Err(anyhow::anyhow!("Ringbolt has a bug: please report it")));
            if let Err(error) = &result {
                log::warn!("ACME: cannot get a certificate for {name}: {error:#}");
            }
            self.record(&settings, &name, result.ok());
        }
    }

    fn next_due(&self) -> (Arc<Settings>, String) {
        let mut shared = self.lock();
        loop {
            let settings = shared.settings.clone();
            let idle = shared.names.iter_mut().filter(|(_, entry)| !entry.is_busy);
            let wait = match idle.min_by_key(|(_, entry)| entry.look_at).zip(settings) {
                Some(((name, entry), settings)) if time_until(entry.look_at).is_zero() => {
                    entry.is_busy = true;
                    return (settings, name.clone());
                }
                Some(((_, entry), _)) => time_until(entry.look_at),
                None => Duration::from_secs(LOOK_EVERY),
            };
            let waited = self.wake.wait_timeout(shared, wait);
            shared = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn record(&self, settings: &Arc<Settings>, name: &str, report: Option<Report>) {
        let shared = &mut *self.lock();
        let Some(entry) = shared.names.get_mut(name) else { return };
        entry.is_busy = false;
        self.wake.notify_one();
        let Some(report) = report else {
            entry.failures = entry.failures.saturating_add(1);
            entry.look_at = Some(in_seconds(1 << entry.failures.min(8)));
            shared.failed_attempts += 1;
            return;
        };
        entry.failures = report.failures;
        entry.renew_at = report.renew_at;
        if shared.settings.as_ref().is_some_and(|in_force| Arc::ptr_eq(in_force, settings)) {
            let pause = if report.renew_at <= now() { LOOK_EVERY_WHILE_DUE } else { LOOK_EVERY };
            entry.look_at = Some(in_seconds(report.due.saturating_sub(now()).min(pause)));
        }
        if let Some(succeeded) = report.attempt {
            entry.retry_at = (!succeeded).then(|| in_seconds(report.retry_at.saturating_sub(now())));
        }
        match report.attempt {
            Some(true) => shared.successful_attempts += 1,
            Some(false) => shared.failed_attempts += 1,
            None => {}
        }
        let in_use = shared.certificates.get(name);
        let is_news = |found: &Arc<Certificate>| {
            in_use.is_none_or(|in_use| !Arc::ptr_eq(in_use, found) && (is_unexpired(found) || !is_unexpired(in_use)))
        };
        if let Some(certificate) = report.certificate.filter(is_news) {
            shared.certificates.insert(name.into(), certificate);
            shared.has_news = true;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_unexpired(certificate: &Arc<Certificate>) -> bool {
    SystemTime::now() < certificate.not_after
}

fn in_seconds(seconds: u64) -> Instant {
    Instant::now() + Duration::from_secs(seconds)
}

fn time_until(moment: Option<Instant>) -> Duration {
    moment.map_or(Duration::ZERO, |moment| moment.saturating_duration_since(Instant::now()))
}
