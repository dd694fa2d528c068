//! Counts the outcomes of a run, and summarizes them. The fields of `Summary` are a released JSON format.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::connection::Connection;
use super::failure::Failure;
use super::plan::Pace;

/// A failure's reason can quote the server, so the number of distinct reasons is limited.
const MAX_REASONS: usize = 32;
const SATURATED: f64 = 0.9;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// An open loop offered this many requests a second.
    pub rate: Option<f64>,
    pub seconds: f64,
    pub completed: u64,
    pub failed: u64,
    /// This many requests completed each second, counting the wait for the last replies.
    pub tps: f64,
    /// This many connections carried a whole reply.
    pub connections: u64,
    /// This many connections were not the first of their session.
    pub resumable: u64,
    pub resumed: u64,
    pub body_bytes: u64,
    /// The completed requests sent this many bytes in their bodies. Older journals lack the field.
    #[serde(default)]
    pub upload_bytes: u64,
    pub latency_ms: Latency,
    pub failures: BTreeMap<String, u64>,
    pub negotiated: Option<String>,
    /// The first connection spoke this version of HTTP.
    pub protocol: Option<String>,
    /// The busiest thread had work for this share of the time.
    pub client_busy: f64,
    pub client_limited: bool,
    /// In an open loop, a request that was due had to wait for a free client.
    pub all_clients_busy: bool,
}

/// Latency covers the completed requests, and is measured from when each was due.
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

    pub fn most_common_failure(&self) -> Option<&str> {
        self.failures.iter().max_by_key(|(_, count)| **count).map(|(reason, _)| reason.as_str())
    }
}

/// These are the raw counts of one worker, or of several added together.
pub(super) struct Counters {
    counts: Summary,
    nanoseconds: Histogram<u64>,
    failures: BTreeMap<String, u64>,
    pub first_failure: Option<Failure>,
    hit_client_limit: bool,
    pub held: Vec<Box<dyn Connection>>,
    pub elapsed: Duration,
    pub last_reply: Duration,
    pub busy: f64,
    pub all_clients_busy: bool,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            counts: Summary::default(),
            nanoseconds: Histogram::new(3).expect("three significant figures are allowed"),
            failures: BTreeMap::new(),
            first_failure: None,
            hit_client_limit: false,
            held: Vec::new(),
            elapsed: Duration::ZERO,
            last_reply: Duration::ZERO,
            busy: 0.0,
            all_clients_busy: false,
        }
    }
}

impl Counters {
    pub fn record(&mut self, latency: Duration, body_bytes: u64, upload_bytes: u64) {
        self.nanoseconds += latency.as_nanos() as u64;
        self.counts.body_bytes += body_bytes;
        self.counts.upload_bytes += upload_bytes;
    }

    pub fn record_connection(&mut self, connection: &dyn Connection, resumable: bool) {
        self.counts.connections += 1;
        self.counts.resumable += u64::from(resumable);
        self.counts.resumed += u64::from(connection.has_resumed());
        if self.counts.protocol.is_none() {
            self.counts.protocol = connection.protocol_name().map(Into::into);
            self.counts.negotiated = connection.negotiated();
        }
    }

    pub fn record_failures(&mut self, failure: Failure, count: u64) {
        self.count_reason(&failure.to_string(), count);
        self.hit_client_limit |= failure.is_client_limit();
        self.first_failure.get_or_insert(failure);
    }

    fn count_reason(&mut self, reason: &str, count: u64) {
        let has_room = self.failures.len() < MAX_REASONS || self.failures.contains_key(reason);
        *self.failures.entry(if has_room { reason } else { "other" }.to_owned()).or_default() += count;
    }

    pub fn add(&mut self, other: Self) {
        self.nanoseconds += other.nanoseconds;
        self.counts.connections += other.counts.connections;
        self.counts.resumable += other.counts.resumable;
        self.counts.resumed += other.counts.resumed;
        self.counts.body_bytes += other.counts.body_bytes;
        self.counts.upload_bytes += other.counts.upload_bytes;
        self.counts.protocol = self.counts.protocol.take().or(other.counts.protocol);
        self.counts.negotiated = self.counts.negotiated.take().or(other.counts.negotiated);
        for (reason, count) in other.failures {
            self.count_reason(&reason, count);
        }
        self.first_failure = self.first_failure.take().or(other.first_failure);
        self.hit_client_limit |= other.hit_client_limit;
        self.held.extend(other.held);
        self.elapsed = self.elapsed.max(other.elapsed);
        self.last_reply = self.last_reply.max(other.last_reply);
        self.busy = self.busy.max(other.busy);
        self.all_clients_busy |= other.all_clients_busy;
    }

    pub fn summarize(self, pace: Pace, duration: Duration, cut_short: bool) -> Summary {
        // The wait for a reply that never came is excluded, or one lost request would lower the rate.
        let seconds = if cut_short { self.elapsed } else { self.last_reply.max(duration) }.as_secs_f64();
        let at = |quantile| self.nanoseconds.value_at_quantile(quantile) as f64 / 1e6;
        let mean = self.nanoseconds.mean() / 1e6;
        Summary {
            rate: if let Pace::Open { rate, .. } = pace { Some(rate) } else { None },
            seconds,
            completed: self.nanoseconds.len(),
            failed: self.failures.values().sum(),
            tps: self.nanoseconds.len() as f64 / seconds.max(1e-9),
            latency_ms: Latency { mean, p50: at(0.5), p90: at(0.9), p99: at(0.99), p999: at(0.999), max: at(1.0) },
            failures: self.failures,
            client_busy: self.busy,
            client_limited: self.busy >= SATURATED || self.hit_client_limit,
            all_clients_busy: self.all_clients_busy,
            ..self.counts
        }
    }
}
