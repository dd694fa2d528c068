//! Reports each reload in the log and the metrics, and decides when files that failed are tried again.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use crate::admin::snapshot::{LastReload, timestamp};
use crate::config::pkcs11::without_pins;
use crate::sys::clock::unix_seconds;
use crate::telemetry::catalog::{CERTIFICATE_FILES_SKIPPED, LAST_RELOAD_SUCCESSFUL, LAST_RELOAD_TIME, RELOADS};
use crate::util::backoff::Backoff;

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// The operator who asks for a reload is shown this many warnings. The log has them all.
const MAX_WARNINGS: usize = 20;

/// The result of the last reloads, and the timer for retrying files that failed.
#[derive(Default)]
pub struct ReloadStatus {
    /// The two failures are kept apart, so that a renewed certificate does not hide a refused configuration.
    config_error: Option<String>,
    files_error: Option<String>,
    time: Option<SystemTime>,
    warnings: Vec<String>,
    bad_files: usize,
    /// The time of the next retry, and the back-off for the one after it.
    retry: Option<(Instant, Backoff)>,
}

impl ReloadStatus {
    pub fn report_reload(&mut self, result: Result<()>) {
        self.config_error = describe(&result);
        self.files_error.take_if(|_| result.is_ok());
        self.report(result, "the configuration");
    }

    pub fn report_files(&mut self, result: Result<()>, cause: &str) {
        self.files_error = describe(&result);
        self.retry = None;
        self.report(result, &format!("certificates and keys, since {cause}"));
    }

    /// Logs a warning, and keeps it for whoever has asked for the reload.
    pub fn warn(&mut self, warning: &str) {
        log::warn!("{warning}");
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(without_pins(warning).to_string());
        }
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// Returns `None` before the first reload.
    pub fn last(&self) -> Option<LastReload> {
        let error = self.error().map(Into::into);
        Some(LastReload { time: timestamp(self.time?), successful: error.is_none(), error })
    }

    /// Returns why what is on disk is not in force.
    pub fn error(&self) -> Option<&str> {
        self.config_error.as_deref().or(self.files_error.as_deref())
    }

    fn report(&mut self, result: Result<()>, what: &str) {
        self.time = Some(SystemTime::now());
        RELOADS.counter(&[("result", if result.is_ok() { "ok" } else { "failed" })]).increment(1);
        self.publish();
        match result {
            Ok(()) => log::info!("reloaded {what}"),
            Err(error) => log::error!("cannot reload {what}, so nothing has changed: {error:#}"),
        }
    }

    pub fn publish(&self) {
        for result in ["ok", "failed"] {
            RELOADS.counter(&[("result", result)]).increment(0);
        }
        LAST_RELOAD_SUCCESSFUL.gauge(&[]).set(u8::from(self.error().is_none()));
        LAST_RELOAD_TIME.gauge(&[]).set(unix_seconds(SystemTime::now()) as f64);
    }

    pub fn set_bad_files(&mut self, count: usize) {
        self.bad_files = count;
        CERTIFICATE_FILES_SKIPPED.gauge(&[]).set(count as f64);
    }

    /// A file can fail for a reason that passes without its changing, such as a lack of descriptors or an absent token.
    pub fn take_retry(&mut self, now: Instant) -> bool {
        let is_due = self.retry.is_some_and(|(at, _)| now >= at);
        if self.files_error.is_none() && self.bad_files == 0 {
            self.retry = None;
        } else if is_due || self.retry.is_none() {
            let mut backoff = self.retry.map_or(RETRY_BACKOFF, |(_, backoff)| backoff);
            let delay = backoff.next_delay();
            self.retry = Some((now + delay, backoff));
        }
        is_due && self.retry.is_some()
    }

    /// Whether a plan that has loaded, with this many bad files, is better than what is in force.
    pub fn is_improvement(&self, bad_files: usize) -> bool {
        self.files_error.is_some() || bad_files < self.bad_files
    }
}

fn describe(result: &Result<()>) -> Option<String> {
    result.as_ref().err().map(|error| without_pins(&format!("{error:#}")).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_back_off_and_end_with_the_trouble() {
        let mut reload_status = ReloadStatus { bad_files: 1, ..ReloadStatus::default() };
        let start = Instant::now();
        let mut retries = |bad_files, seconds: std::ops::Range<u64>| {
            reload_status.bad_files = bad_files;
            seconds.filter(|&second| reload_status.take_retry(start + Duration::from_secs(second))).collect::<Vec<_>>()
        };
        assert_eq!(retries(1, 0..200), [2, 6, 14, 30, 62, 122, 182]);
        assert!(retries(0, 300..400).is_empty());
    }
}
