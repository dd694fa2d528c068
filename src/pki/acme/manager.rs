//! Runs the renewals of all names on a few threads, and holds their certificates for the control thread.
//!
//! No lock is held while the disk or the CA is waited for. Nothing is ordered before [`Manager::watch`].

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;

use super::renewal::{self, Renewal, Report, now};
use super::settings::Settings;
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
    /// These are keyed by their files, which tells the CAs apart.
    certificates: HashMap<PathBuf, Arc<Certificate>>,
    has_news: bool,
    threads: usize,
    successful_attempts: u64,
    failed_attempts: u64,
}

#[derive(Default)]
struct Entry {
    look_at: u64,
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

    /// Returns the certificate in use, or else the one in the storage.
    pub fn certificate(&self, storage: &Storage, name: &str) -> Result<Option<Arc<Certificate>>> {
        let path = storage.certificate(name);
        if let Some(known) = self.lock().certificates.get(&path) {
            return Ok(Some(known.clone()));
        }
        let stored = renewal::stored(storage, name, self.wrap)?;
        Ok(stored.map(|stored| self.lock().certificates.entry(path).or_insert(stored).clone()))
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
                shared.names.insert(name.clone(), Entry { look_at: 0, ..before.remove(name).unwrap_or_default() });
                shared.certificates.extend(known.remove_entry(&settings.storage.certificate(name)));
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
            let certificate = self.lock().certificates.get(&settings.storage.certificate(&name)).cloned();
            let renewal = Renewal { settings: &settings, name: &name, wrap: self.wrap, certificate };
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
            let seconds = match idle.min_by_key(|(_, entry)| entry.look_at).zip(settings) {
                Some(((name, entry), settings)) if entry.look_at <= now() => {
                    entry.is_busy = true;
                    return (settings, name.clone());
                }
                Some(((_, entry), _)) => entry.look_at.saturating_sub(now()).min(LOOK_EVERY),
                None => LOOK_EVERY,
            };
            let waited = self.wake.wait_timeout(shared, Duration::from_secs(seconds));
            shared = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn record(&self, settings: &Arc<Settings>, name: &str, report: Option<Report>) {
        let shared = &mut *self.lock();
        let Some(entry) = shared.names.get_mut(name) else { return };
        entry.is_busy = false;
        self.wake.notify_one();
        let Some(report) = report else {
            entry.failures += 1;
            entry.look_at = now() + (1 << entry.failures.min(8));
            shared.failed_attempts += 1;
            return;
        };
        entry.failures = report.failures;
        entry.renew_at = report.renew_at;
        if shared.settings.as_ref().is_some_and(|in_force| Arc::ptr_eq(in_force, settings)) {
            let pause = if report.renew_at <= now() { LOOK_EVERY_WHILE_DUE } else { LOOK_EVERY };
            entry.look_at = report.due.min(now() + pause);
        }
        match report.attempt {
            Some(true) => shared.successful_attempts += 1,
            Some(false) => shared.failed_attempts += 1,
            None => {}
        }
        if let Some(certificate) = report.certificate {
            let before = shared.certificates.insert(settings.storage.certificate(name), certificate.clone());
            shared.has_news |= before.is_none_or(|before| !Arc::ptr_eq(&before, &certificate));
        }
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
