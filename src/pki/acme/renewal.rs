//! Decides what is due for one name, and does it. All that it knows comes from the storage, so a restart or another
//! node comes to the same decision. Times are in Unix seconds.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use instant_acme::CertificateIdentifier;

use super::client::{Client, Window};
use super::order::{Attempt, State};
use super::settings::Settings;
use super::storage::{self, Storage};
use crate::pki::certs::{Certificate, Wrap, load_bundle};
use crate::pki::x509::{CertInfo, date};
use crate::sys::clock::unix_seconds;

const MINUTE: u64 = 60;
const HOUR: u64 = 3600;
/// An order is given up after this many, since the CA may have lost it without saying so.
const ATTEMPTS_PER_ORDER: u32 = 12;
/// While another process holds a name, the storage is looked at this often.
const WHILE_LOCKED: u64 = 1;

/// What the work on one name tells the manager.
pub struct Report {
    pub certificate: Option<Arc<Certificate>>,
    pub failures: u32,
    pub renew_at: u64,
    /// When there is next something to do.
    pub due: u64,
    /// Whether an attempt that was made just now has succeeded.
    pub attempt: Option<bool>,
}

/// The work on one name.
pub struct Renewal<'a> {
    pub settings: &'a Settings,
    pub name: &'a str,
    pub wrap: Wrap,
    /// The certificate in use. It stays if the storage loses or damages its file.
    pub certificate: Option<Arc<Certificate>>,
}

pub fn now() -> u64 {
    unix_seconds(SystemTime::now())
}

/// Returns `None` for a file that is missing or damaged, since a new order mends both.
pub fn stored(storage: &Storage, name: &str, wrap: Wrap) -> Result<Option<Arc<Certificate>>> {
    let path = storage.certificate(name);
    let certificate = storage::read(&path)?.and_then(|bytes| load_bundle(path, &bytes, wrap).ok());
    Ok(certificate.filter(|certificate| certificate.names.iter().any(|own| own == name)))
}

impl Renewal<'_> {
    /// Fails only if the storage does.
    pub fn run(mut self) -> Result<Report> {
        let state = self.read()?;
        let report = self.report(&state, None);
        if now() < report.due {
            return Ok(report);
        }
        let Some(_lock) = self.settings.storage.try_lock(self.name)? else {
            return Ok(Report { due: now() + WHILE_LOCKED, ..report });
        };
        let mut state = self.read()?;
        let client = Client::new(self.settings);
        if state.ask_again_at <= now() {
            self.ask_for_window(&client, &mut state);
        }
        let is_due = self.renew_at(&state).max(state.retry_at) <= now();
        let attempt = is_due.then(|| self.attempt(&client, &mut state)).transpose()?;
        storage::write_json(&self.settings.storage.state(self.name), &state)?;
        Ok(self.report(&state, attempt))
    }

    fn read(&mut self) -> Result<State> {
        let storage = &self.settings.storage;
        if let Some(found) = stored(storage, self.name, self.wrap)?
            && self.certificate.as_ref().is_none_or(|own| own.chain() != found.chain())
        {
            self.certificate = Some(found);
        }
        let bytes = storage::read(&storage.state(self.name))?;
        let mut state: State = bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        let id = self.identifier().map(|id| id.to_string());
        if state.certificate != id {
            state = State { certificate: id, retry_at: state.retry_at, ..State::default() };
        }
        Ok(state)
    }

    fn report(&self, state: &State, attempt: Option<bool>) -> Report {
        let renew_at = self.renew_at(state);
        let ask_at = if state.certificate.is_some() { state.ask_again_at } else { u64::MAX };
        let due = renew_at.max(state.retry_at).min(ask_at);
        Report { certificate: self.certificate.clone(), failures: state.failures, renew_at, due, attempt }
    }

    fn renew_at(&self, state: &State) -> u64 {
        let Some(certificate) = &self.certificate else { return 0 };
        let start = unix_seconds(certificate.not_before);
        let life = unix_seconds(certificate.not_after).saturating_sub(start);
        let usual = Window { start: start + life * 19 / 30, end: start + life * 2 / 3 };
        // Whatever the CA suggests, some time must be left for attempts that fail.
        state.suggested_renewal.unwrap_or_else(|| moment_in(&usual, certificate)).min(start + life * 9 / 10)
    }

    fn identifier(&self) -> Option<CertificateIdentifier<'static>> {
        let info = CertInfo::parse(&self.certificate.as_ref()?.chain()[0])?;
        Some(CertificateIdentifier::new(info.issuer_key_id.unwrap_or_default().into(), info.serial.into()))
    }

    fn ask_for_window(&self, client: &Client, state: &mut State) {
        let Some((certificate, id)) = self.certificate.as_ref().zip(self.identifier()) else { return };
        state.ask_again_at = match client.renewal_window(&self.settings.config.directory.0, &id) {
            Ok(window) => {
                state.suggested_renewal = window.map(|window| moment_in(&window, certificate));
                let asked = Some(client.retry_at()).filter(|&time| time > 0);
                asked.unwrap_or(now() + 6 * HOUR).clamp(now() + MINUTE, now() + 24 * HOUR)
            }
            Err(error) => {
                log::info!("ACME: no renewal information for {}: {}", self.name, printable(&error));
                client.retry_at().max(now() + HOUR)
            }
        };
    }

    /// Says whether it has stored a new certificate.
    fn attempt(&mut self, client: &Client, state: &mut State) -> Result<bool> {
        let name = self.name;
        let storage = &self.settings.storage;
        // This is stored first, so that a process which keeps dying in an attempt still pauses between them.
        state.retry_at = now() + pause_after_failure(state.failures + 1);
        storage::write_json(&storage.state(name), state)?;
        let refusals = state.refusals;
        // A CA refuses to replace a certificate twice, so only the first attempt names it.
        let replaces = self.identifier().filter(|_| state.suggested_renewal.is_some() && state.failures == 0);
        let bundle = Attempt { settings: self.settings, client, name, replaces, state }.run();
        let result = bundle.and_then(|bundle| {
            let certificate = self.check(&bundle).inspect_err(|_| {
                state.order = None;
                state.refusals += 1;
            })?;
            storage::write(&storage.certificate(name), &bundle)?;
            Ok(certificate)
        });
        match &result {
            Ok(certificate) => {
                log::info!("ACME: got a certificate for {name}, valid until {}", date(certificate.not_after));
                self.certificate = Some(certificate.clone());
                // A wrong clock or window must not make each new certificate due at once.
                let left = unix_seconds(certificate.not_after).saturating_sub(now());
                let retry_at = now() + (left / 10).clamp(1, 6 * HOUR);
                *state =
                    State { certificate: self.identifier().map(|id| id.to_string()), retry_at, ..State::default() };
            }
            Err(error) => {
                state.failures += 1;
                if state.failures.is_multiple_of(ATTEMPTS_PER_ORDER) {
                    state.order = None;
                }
                let pause = if state.refusals > refusals {
                    pause_after_refusal(state.refusals, self.settings.challenges.len() as u32)
                } else {
                    pause_after_failure(state.failures)
                };
                state.retry_at = client.retry_at().max(now() + pause);
                let error = state.last_error.insert(printable(error));
                let next = date(UNIX_EPOCH + Duration::from_secs(state.retry_at));
                log::warn!("ACME: cannot get a certificate for {name}: {error}; the next attempt is at {next}");
            }
        }
        if state.order.is_none() {
            let _ = std::fs::remove_file(storage.challenge(name));
            let _ = std::fs::remove_file(storage.pending_key(name));
        }
        Ok(result.is_ok())
    }

    /// What the CA has sent must not replace a good certificate unless it can be served.
    fn check(&self, bundle: &[u8]) -> Result<Arc<Certificate>> {
        let certificate = load_bundle(self.settings.storage.certificate(self.name), bundle, self.wrap)?;
        ensure!(certificate.names.iter().any(|own| own == self.name), "the CA's certificate is for other names");
        let is_current =
            now() < unix_seconds(certificate.not_after) && unix_seconds(certificate.not_before) < now() + MINUTE;
        ensure!(is_current, "the CA's certificate is not valid now: check the clock");
        Ok(certificate)
    }
}

/// The jitter comes from the certificate, so that every node and every restart picks the same moment.
fn moment_in(window: &Window, certificate: &Certificate) -> u64 {
    let hash = digest(&SHA256, &certificate.chain()[0]);
    let share = u64::from(hash.as_ref()[0]) << 8 | u64::from(hash.as_ref()[1]);
    window.start + (((window.end - window.start) * share) >> 16)
}

/// A CA that is down has counted nothing against its limits, so it is soon tried again.
fn pause_after_failure(failures: u32) -> u64 {
    (1 << failures.min(20)).min(15 * MINUTE)
}

/// A kind of challenge that has not been tried in this round need not wait.
fn pause_after_refusal(refusals: u32, challenges: u32) -> u64 {
    if refusals.is_multiple_of(challenges) { (MINUTE << refusals.min(20)).min(6 * HOUR) } else { 1 }
}

/// The text may be the CA's.
fn printable(error: &anyhow::Error) -> String {
    format!("{error:#}").chars().take(1000).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_keeps_failing_is_ordered_a_few_times_in_the_first_hour() {
        for (challenges, expected) in [(1, 5), (2, 6)] {
            let mut time = 0;
            let orders = (1..).take_while(|&refusals| {
                let is_within = time < HOUR;
                time += pause_after_refusal(refusals, challenges);
                is_within
            });
            assert_eq!(orders.count(), expected);
        }
        assert_eq!(pause_after_refusal(u32::MAX, 1), 6 * HOUR);
        assert_eq!(pause_after_failure(u32::MAX), 15 * MINUTE);
    }
}
