//! Decides what is due for one name, and does it. All that it knows comes from the storage, so a restart or another
//! node comes to the same decision. Times are in Unix seconds.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail};
use aws_lc_rs::digest::{SHA256, digest};
use instant_acme::CertificateIdentifier;

use super::client::{Client, Window};
use super::dns::Record;
use super::issued::{self, Validity, Verdict};
use super::order::Attempt;
use super::settings::Settings;
use super::state::{CLOCK_TOLERANCE, HOUR, MAX_ASK_INTERVAL, MINUTE, State, now};
use super::storage::{self, Storage};
use crate::pki::certs::{Certificate, Wrap, load_bundle};
use crate::pki::x509::{CertInfo, date};

/// While another process holds a name, the storage is looked at this often.
const WHILE_LOCKED: u64 = 1;

/// What the work on one name tells the manager.
pub struct Report {
    /// The certificate in the storage.
    pub certificate: Option<Arc<Certificate>>,
    pub failures: u32,
    pub renew_at: u64,
    /// No attempt is made before this.
    pub retry_at: u64,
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
    /// The certificate that is served, which may be another CA's or one that the storage has lost.
    pub in_use: Option<Arc<Certificate>>,
    /// The end of the wait after this process's own last failure. It stands in for a stored wait that is discarded,
    /// so that nodes whose clocks differ do not keep ending each other's waits.
    pub own_retry_at: u64,
}

/// What the storage holds for one name.
struct Stored {
    certificate: Option<Arc<Certificate>>,
    state: State,
    /// Whether the state's wait was discarded, because a clock ahead of ours wrote it.
    was_ahead: bool,
}

/// Returns `None` for a file that is missing or damaged, since a new order mends both.
pub fn stored(storage: &Storage, name: &str, wrap: Wrap) -> Result<Option<Arc<Certificate>>> {
    let path = storage.certificate(name);
    let certificate = storage::read(&path)?.and_then(|bytes| load_bundle(path, &bytes, wrap).ok());
    Ok(certificate.filter(|certificate| has_name(certificate, name)))
}

fn has_name(certificate: &Certificate, name: &str) -> bool {
    certificate.names.iter().any(|own| own == name)
}

impl Stored {
    fn report(&self, attempt: Option<bool>) -> Report {
        let State { failures, retry_at, .. } = self.state;
        let renew_at = self.renew_at();
        let due = renew_at.max(retry_at).min(self.ask_at());
        // Failures no longer matter once nothing is due, as after a wrong clock has been set right.
        let failures = if renew_at <= now() { failures } else { 0 };
        Report { certificate: self.certificate.clone(), failures, renew_at, retry_at, due, attempt }
    }

    fn renew_at(&self) -> u64 {
        let Some(certificate) = &self.certificate else { return 0 };
        let validity = Validity::of(certificate);
        let moment = self.state.suggested_renewal.unwrap_or_else(|| moment_in(&validity.usual_window(), certificate));
        // Whatever the CA suggests, some time must be left for attempts that fail.
        moment.min(validity.start + validity.life() * 9 / 10)
    }

    /// Renewal information must not be asked for once the certificate has expired (RFC 9773, section 4.3).
    fn ask_at(&self) -> u64 {
        let is_current = self.certificate.as_ref().is_some_and(|certificate| now() < Validity::of(certificate).end);
        if is_current { self.state.ask_again_at } else { u64::MAX }
    }

    fn identifier(&self) -> Option<CertificateIdentifier<'static>> {
        let info = CertInfo::parse(&self.certificate.as_ref()?.chain()[0])?;
        Some(CertificateIdentifier::new(info.issuer_key_id.unwrap_or_default().into(), info.serial.into()))
    }
}

impl Renewal<'_> {
    /// Fails only if the storage does.
    pub fn run(self) -> Result<Report> {
        let storage = &self.settings.storage;
        let record = Record { settings: self.settings, name: self.name };
        let has_leftover =
            |stored: &Stored| Ok::<_, anyhow::Error>(stored.state.order.is_none() && record.is_due_for_cleanup()?);
        let stored = self.read()?;
        let report = stored.report(None);
        if now() < report.due && !has_leftover(&stored)? {
            return Ok(report);
        }
        let Some(_locks) = self.lock(&record)? else {
            return Ok(Report { due: now() + WHILE_LOCKED, ..report });
        };
        let mut stored = self.read()?;
        if stored.was_ahead {
            let path = storage.state(self.name);
            log::warn!("ACME: {} was written by a clock that was ahead, so its wait is ignored", path.display());
        }
        if stored.ask_at() <= now() {
            self.ask_for_window(&mut stored);
        }
        if now() < stored.renew_at() {
            (stored.state.failures, stored.state.refusals, stored.state.last_error) = (0, 0, None);
        }
        let is_due = stored.renew_at().max(stored.state.retry_at) <= now();
        let attempt = is_due.then(|| self.attempt(&mut stored)).transpose()?;
        stored.state.save(storage, self.name)?;
        if has_leftover(&stored)? {
            record.clean_up()?;
        }
        Ok(stored.report(attempt))
    }

    /// Returns `None` while another thread or process works on the name, or on its DNS record.
    fn lock(&self, record: &Record<'_>) -> Result<Option<Vec<File>>> {
        let mut locks = vec![self.settings.storage.try_lock(self.name)?];
        if !self.settings.config.dns_command.is_empty() {
            locks.push(self.settings.storage.try_lock_record(record.domain())?);
        }
        Ok(locks.into_iter().collect())
    }

    fn read(&self) -> Result<Stored> {
        let storage = &self.settings.storage;
        // The manager tells a new certificate by its address in memory.
        let certificate = stored(storage, self.name, self.wrap)?.map(|found| {
            let is_same = |own: &Arc<Certificate>| own.chain() == found.chain() && own.origin == found.origin;
            self.in_use.clone().filter(is_same).unwrap_or(found)
        });
        let mut state = State::load(storage, self.name)?;
        let was_ahead = state.bound_times(now());
        if was_ahead {
            state.retry_at = self.own_retry_at;
        }
        let mut stored = Stored { certificate, state, was_ahead };
        stored.state.follow_certificate(stored.identifier().map(|id| id.to_string()));
        Ok(stored)
    }

    fn ask_for_window(&self, stored: &mut Stored) {
        let Some((id, certificate)) = stored.identifier().zip(stored.certificate.as_ref()) else { return };
        let client = Client::new(self.settings);
        let result = client.renewal_info(&self.settings.config.directory.0, &id);
        let asked = client.last_reply().retry_at;
        let ask_again_at = match result {
            Ok(suggestion) => {
                let moment = suggestion.as_ref().map(|suggestion| moment_in(&suggestion.window, certificate));
                let explanation = suggestion.and_then(|suggestion| suggestion.explanation);
                if let Some(url) = explanation.filter(|_| moment != stored.state.suggested_renewal) {
                    log::info!("ACME: the CA explains the renewal time of {} at {}", self.name, printable(&url));
                }
                stored.state.suggested_renewal = moment;
                if asked > 0 { asked } else { now() + 6 * HOUR }
            }
            Err(error) => {
                log::info!("ACME: no renewal information for {}: {}", self.name, printable(&error));
                asked.max(now() + HOUR)
            }
        };
        stored.state.ask_again_at = ask_again_at.min(now() + MAX_ASK_INTERVAL).max(now() + MINUTE);
    }

    /// Says whether it has stored a new certificate.
    fn attempt(&self, stored: &mut Stored) -> Result<bool> {
        let name = self.name;
        let storage = &self.settings.storage;
        let replaces = stored.identifier();
        let state = &mut stored.state;
        // This is stored first, so that a process which keeps dying in an attempt still pauses between them.
        state.retry_at = now() + pause_after_failure(state.failures.saturating_add(1));
        state.save(storage, name)?;
        let refusals = state.refusals;
        let client = &Client::new(self.settings);
        let bundle = Attempt { settings: self.settings, client, name, replaces, state }.run();
        let result = bundle.and_then(|bundle| self.store(&bundle, client.last_reply().date, state));
        match &result {
            Ok(certificate) => {
                log::info!("ACME: got a certificate for {name}, valid until {}", date(certificate.not_after));
                stored.certificate = Some(certificate.clone());
                let certificate = stored.identifier().map(|id| id.to_string());
                stored.state = State { certificate, retry_at: stored.state.retry_at, ..State::default() };
            }
            Err(error) => {
                state.count_failure();
                let pause = if state.refusals > refusals {
                    state.retry_at = 0;
                    pause_after_refusal(state.refusals, self.settings.challenges_of(name).len() as u32)
                } else {
                    pause_after_failure(state.failures)
                };
                state.retry_at = state.retry_at.max(client.last_reply().retry_at).max(now() + pause);
                let error = state.last_error.insert(printable(error));
                let next = date(UNIX_EPOCH + Duration::from_secs(state.retry_at));
                log::warn!("ACME: cannot get a certificate for {name}: {error}; the next attempt is at {next}");
            }
        }
        if stored.state.order.is_none() {
            let _ = std::fs::remove_file(storage.challenge(name));
            let _ = std::fs::remove_file(storage.pending_key(name));
        }
        Ok(result.is_ok())
    }

    /// Stores what the CA has sent if that can be served, and sets the wait that follows from it.
    fn store(&self, bundle: &[u8], ca_time: Option<u64>, state: &mut State) -> Result<Arc<Certificate>> {
        let path = self.settings.storage.certificate(self.name);
        let certificate = load_bundle(path.clone(), bundle, self.wrap).inspect_err(|_| state.refuse_order())?;
        if !has_name(&certificate, self.name) {
            state.refuse_order();
            bail!("the CA's certificate is for other names");
        }
        if let Some(ca_time) = ca_time.filter(|ca_time| ca_time.abs_diff(now()) > CLOCK_TOLERANCE) {
            let shown = date(UNIX_EPOCH + Duration::from_secs(ca_time));
            log::warn!("ACME: the CA's clock shows {shown}: check this machine's clock");
        }
        match issued::judge(Validity::of(&certificate), self.in_use.as_deref().map(Validity::of), now(), ca_time) {
            Verdict::Serve { pause } => {
                storage::write(&path, bundle)?;
                state.retry_at = now() + pause;
                Ok(certificate)
            }
            Verdict::NotYetValid { wait } => {
                state.retry_at = now() + wait;
                bail!("the CA's certificate is not valid until {}: check the clock", date(certificate.not_before))
            }
            Verdict::SeemsExpired => {
                bail!("the CA's certificate expired at {}: check the clock", date(certificate.not_after))
            }
            Verdict::Expired => {
                state.refuse_order();
                bail!("the CA has sent a certificate that expired at {}", date(certificate.not_after))
            }
        }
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
fn printable(text: &impl std::fmt::Display) -> String {
    format!("{text:#}").chars().take(1000).map(|c| if c.is_control() { ' ' } else { c }).collect()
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
