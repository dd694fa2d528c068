//! Holds what is stored about one name, in `orders/NAME.json`. Times are in Unix seconds.
//!
//! A field that is missing has its default and an unknown one is ignored, so releases can share the file. The clock of
//! its writer may have been wrong, so [`State::bound_times`] must follow each read.

use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::storage::{self, Storage};
use crate::sys::clock::unix_seconds;

pub const MINUTE: u64 = 60;
pub const HOUR: u64 = 3600;
/// No rate limit lasts longer, and a wrong header or clock must not stop renewals for good.
pub const MAX_WAIT: u64 = 7 * 24 * HOUR;
/// Renewal information is asked for at least this often (RFC 9773, section 4.3.2).
pub const MAX_ASK_INTERVAL: u64 = 24 * HOUR;
/// Clocks that differ by less count as the same.
pub const CLOCK_TOLERANCE: u64 = 5 * MINUTE;

pub fn now() -> u64 {
    unix_seconds(SystemTime::now())
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct State {
    /// The URL of the order that is under way.
    pub order: Option<String>,
    /// Whether the CA has issued that order's certificate, which has then counted against its limits.
    pub is_issued: bool,
    /// The attempts that have failed on that order.
    pub order_failures: u32,
    /// The attempts that have failed since the last certificate.
    pub failures: u32,
    /// How many of those the CA has refused, which count towards its limits.
    pub refusals: u32,
    pub retry_at: u64,
    pub last_error: Option<String>,
    /// The certificate that the next two fields are about, as RFC 9773 identifies it.
    pub certificate: Option<String>,
    pub suggested_renewal: Option<u64>,
    pub ask_again_at: u64,
    /// What the writer's clock showed.
    pub saved_at: u64,
}

impl State {
    /// A file that is missing or damaged gives the state of a new name.
    pub fn load(storage: &Storage, name: &str) -> Result<Self> {
        let bytes = storage::read(&storage.state(name))?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default())
    }

    pub fn save(&mut self, storage: &Storage, name: &str) -> Result<()> {
        self.saved_at = now();
        storage::write_json(&storage.state(name), self)
    }

    /// Discards the times that a clock ahead of ours has written, and says whether the wait was among them.
    ///
    /// Capping them would not do, since the cap moves on with every read.
    pub fn bound_times(&mut self, now: u64) -> bool {
        let now = now + CLOCK_TOLERANCE;
        if self.ask_again_at > now + MAX_ASK_INTERVAL {
            self.ask_again_at = 0;
        }
        let is_ahead = self.saved_at > now || self.retry_at > now + MAX_WAIT;
        if is_ahead {
            self.retry_at = 0;
        }
        is_ahead
    }

    /// Forgets what was about another certificate than the stored one, which `id` identifies.
    pub fn follow_certificate(&mut self, id: Option<String>) {
        if self.certificate == id {
            return;
        }
        if id.is_some() {
            *self = Self { retry_at: self.retry_at, ..Self::default() };
        } else if self.failures == 0 {
            // Without a failure, the wait only kept a new certificate from being renewed, and that one is lost.
            self.retry_at = 0;
        }
        self.certificate = id;
        self.suggested_renewal = None;
        self.ask_again_at = 0;
    }

    pub fn set_order(&mut self, url: Option<String>) {
        self.order = url;
        self.is_issued = false;
        self.order_failures = 0;
    }

    /// Records that the order cannot succeed, and that the CA counts it against its limits.
    pub fn refuse_order(&mut self) {
        self.set_order(None);
        self.refusals = self.refusals.saturating_add(1);
    }

    /// An order that keeps failing is given up, since the CA may have lost it without saying so.
    pub fn count_failure(&mut self) {
        // These take about an hour, and about a day for an order whose certificate would be wasted.
        let limit = if self.is_issued { 100 } else { 12 };
        self.failures = self.failures.saturating_add(1);
        self.order_failures = self.order_failures.saturating_add(1);
        if self.order.is_none() || self.order_failures >= limit {
            self.set_order(None);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const NOW: u64 = 1_800_000_000;

    #[test]
    fn a_wait_is_kept_unless_its_writer_was_ahead() {
        for (saved_at, retry_at, expected) in [
            (0, NOW + MAX_WAIT, NOW + MAX_WAIT),
            (NOW + MINUTE, NOW + HOUR, NOW + HOUR),
            (NOW + HOUR, NOW + 2 * HOUR, 0),
            (0, NOW + MAX_WAIT + HOUR, 0),
        ] {
            let mut state = State { saved_at, retry_at, ..State::default() };
            assert_eq!(state.bound_times(NOW), expected == 0);
            assert_eq!(state.retry_at, expected);
        }
    }

    #[test]
    fn a_lost_certificate_ends_a_wait_unless_a_failure_caused_it() {
        for (failures, expected) in [(0, 0), (1, NOW)] {
            let mut state = State { certificate: Some("a.b".into()), failures, retry_at: NOW, ..State::default() };
            state.follow_certificate(None);
            assert_eq!((state.retry_at, state.failures), (expected, failures));
        }
    }

    #[test]
    fn an_issued_order_outlasts_a_long_outage() {
        for (is_issued, expected) in [(false, 12), (true, 100)] {
            let mut state = State { order: Some("url".into()), is_issued, failures: 11, ..State::default() };
            while state.order.is_some() {
                state.count_failure();
            }
            assert_eq!(state.failures - 11, expected);
        }
    }

    proptest! {
        #![proptest_config(crate::sys::testing::seeded(256))]

        #[test]
        fn no_stored_number_overflows_or_stops_renewal(shift in 0..40u32, times: [u64; 3], less in 0..2u32) {
            let [retry_at, ask_again_at, saved_at] = times.map(|time| time >> shift);
            let count = u32::MAX - less;
            let mut state = State { retry_at, ask_again_at, saved_at, ..State::default() };
            (state.failures, state.refusals, state.order_failures) = (count, count, count);
            state.bound_times(NOW);
            state.count_failure();
            state.refuse_order();
            prop_assert!(state.retry_at <= NOW + MAX_WAIT + CLOCK_TOLERANCE);
            prop_assert!(state.ask_again_at <= NOW + MAX_ASK_INTERVAL + CLOCK_TOLERANCE);
        }
    }
}
