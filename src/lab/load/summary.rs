//! What a run counted, and the figures drawn from it.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::Pace;
use super::link::Link;

/// A reason can quote the server, so their number needs a bound.
const MOST_REASONS: usize = 32;
const SATURATED: f64 = 0.9;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// Attempts a second that were asked for, in an open loop.
    pub rate: Option<f64>,
    pub seconds: f64,
    pub completed: u64,
    pub failed: u64,
    /// Completed requests a second, the wait for the last replies included.
    pub tps: f64,
    /// Connections that carried a whole reply.
    pub connections: u64,
    /// Those that were not the first of their session.
    pub resumable: u64,
    pub resumed: u64,
    pub body_bytes: u64,
    pub latency_ms: Latency,
    pub failures: BTreeMap<String, u64>,
    pub negotiated: Option<String>,
    /// The share of the time in which the busiest thread had work.
    pub client_busy: f64,
    pub client_limited: bool,
    /// In an open loop: an attempt that was due had to wait for a client.
    pub all_clients_busy: bool,
}

/// Of completed requests, from when each was due.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Latency {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Summary {
    pub fn lost_percent(&self) -> f64 {
        100.0 * self.failed as f64 / (self.completed + self.failed).max(1) as f64
    }

    pub fn commonest_failure(&self) -> Option<&str> {
        self.failures.iter().max_by_key(|(_, count)| **count).map(|(reason, _)| reason.as_str())
    }
}

pub(super) struct Tally {
    counts: Summary,
    nanoseconds: Histogram<u64>,
    pub failures: BTreeMap<String, u64>,
    pub held: Vec<Link>,
    pub elapsed: Duration,
    pub last_reply: Duration,
    pub busy: f64,
    pub all_clients_busy: bool,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            counts: Summary::default(),
            nanoseconds: Histogram::new(3).expect("three significant figures are allowed"),
            failures: BTreeMap::new(),
            held: Vec::new(),
            elapsed: Duration::ZERO,
            last_reply: Duration::ZERO,
            busy: 0.0,
            all_clients_busy: false,
        }
    }
}

impl Tally {
    pub fn record(&mut self, latency: Duration, body_bytes: u64) {
        self.nanoseconds += latency.as_nanos() as u64;
        self.counts.body_bytes += body_bytes;
    }

    pub fn record_connection(&mut self, link: &Link, resumable: bool) {
        self.counts.connections += 1;
        self.counts.resumable += u64::from(resumable);
        self.counts.resumed += u64::from(link.has_resumed());
        if self.counts.negotiated.is_none() {
            self.counts.negotiated = link.negotiated();
        }
    }

    pub fn record_failures(&mut self, reason: &str, count: u64) {
        let has_room = self.failures.len() < MOST_REASONS || self.failures.contains_key(reason);
        *self.failures.entry(if has_room { reason } else { "other" }.to_owned()).or_default() += count;
    }

    pub fn add(&mut self, other: Self) {
        self.nanoseconds += other.nanoseconds;
        self.counts.connections += other.counts.connections;
        self.counts.resumable += other.counts.resumable;
        self.counts.resumed += other.counts.resumed;
        self.counts.body_bytes += other.counts.body_bytes;
        self.counts.negotiated = self.counts.negotiated.take().or(other.counts.negotiated);
        for (reason, count) in other.failures {
            self.record_failures(&reason, count);
        }
        self.held.extend(other.held);
        self.elapsed = self.elapsed.max(other.elapsed);
        self.last_reply = self.last_reply.max(other.last_reply);
        self.busy = self.busy.max(other.busy);
        self.all_clients_busy |= other.all_clients_busy;
    }

    pub fn summarize(self, pace: Pace, duration: Duration, cut_short: bool) -> Summary {
        // The wait for a reply that never came does not count, or one lost request would thin the rate out.
        let seconds = if cut_short { self.elapsed } else { self.last_reply.max(duration) }.as_secs_f64();
        let at = |quantile| self.nanoseconds.value_at_quantile(quantile) as f64 / 1e6;
        let mean = self.nanoseconds.mean() / 1e6;
        let ran_out = self.failures.keys().any(|reason| reason.starts_with("the client ran out"));
        Summary {
            rate: if let Pace::Open { rate, .. } = pace { Some(rate) } else { None },
            seconds,
            completed: self.nanoseconds.len(),
            failed: self.failures.values().sum(),
            tps: self.nanoseconds.len() as f64 / seconds.max(1e-9),
            latency_ms: Latency { mean, p50: at(0.5), p90: at(0.9), p99: at(0.99), p999: at(0.999), max: at(1.0) },
            failures: self.failures,
            client_busy: self.busy,
            client_limited: self.busy >= SATURATED || ran_out,
            all_clients_busy: self.all_clients_busy,
            ..self.counts
        }
    }
}
