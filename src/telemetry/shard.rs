//! One shard's metric handles.

use std::cell::RefCell;

use ahash::AHashMap;
use metrics::{Counter, Gauge, Histogram};
use serde::{Deserialize, Serialize};

use super::catalog::*;
use super::outcome::{Fallback, Reason, Stage};
use super::series::Labels;
use crate::config::{Cipher, Group as KeyExchangeGroup};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client.
    In,
    Out,
}

/// One value for each [`Direction`].
pub(super) struct ByDirection<T> {
    inbound: T,
    outbound: T,
}

impl<T> ByDirection<T> {
    /// `make` is given the value of the label `direction`.
    pub fn new(make: impl Fn(&'static str) -> T) -> Self {
        Self { inbound: make("in"), outbound: make("out") }
    }

    pub fn get(&self, direction: Direction) -> &T {
        match direction {
            Direction::In => &self.inbound,
            Direction::Out => &self.outbound,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferMethod {
    UserSpace,
    Splice,
    Sendfile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TicketResult {
    Issued,
    Accepted,
    Expired,
    UnknownKey,
    Invalid,
}

#[derive(Clone, Copy)]
pub enum QuicEvent {
    Connected,
    Retried,
    Forwarded,
    Unsent,
}

/// What a handshake agreed on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Negotiated {
    #[serde(with = "crate::config::cipher_by_id")]
    pub cipher: &'static Cipher,
    /// A resumed TLS 1.2 session has none, since it has no key exchange.
    #[serde(skip)]
    pub group: Option<KeyExchangeGroup>,
    pub resumed: bool,
}

pub struct ShardMetrics {
    pub shard: usize,
    pub open: Gauge,
    pub accepted: Counter,
    pub accept_errors: Counter,
    pub moved_in: Counter,
    pub handshakes_in_progress: Gauge,
    pub handshake_duration: Histogram,
    pub connect_duration: Histogram,
    pub offloads: Counter,
    probes: Counter,
    bytes: ByDirection<[Counter; 3]>,
    tickets: [Counter; 5],
    quic: [Counter; 4],
    cache_hits: Counter,
    cache_misses: Counter,
    fallbacks: [Counter; 5],
    rekeys: ByDirection<Counter>,
    /// Series with too many possible labels to be made in advance.
    on_demand: RefCell<AHashMap<CounterKey, Counter>>,
}

#[derive(PartialEq, Eq, Hash)]
enum CounterKey {
    Handshake(u16, Option<KeyExchangeGroup>, bool),
    Ended(Stage, Reason),
    Failure(Reason),
    Refusal(Reason),
    Response(u16),
}

impl ShardMetrics {
    /// Series start at zero where they can, because `rate` misses the event that makes a series appear.
    pub fn new(index: usize) -> Self {
        let shard = index.to_string();
        let own = [("shard", shard.as_str())];
        let by = |metric: Metric, label, value| metric.counter(&[own[0], (label, value)]);
        let bytes = |direction, path| match (direction, path) {
            ("in", "sendfile") => Counter::noop(),
            _ => BYTES.counter(&[own[0], ("direction", direction), ("path", path)]),
        };
        let metrics = Self {
            open: CONNECTIONS_OPEN.gauge(&own),
            accepted: CONNECTIONS_ACCEPTED.counter(&own),
            accept_errors: ACCEPT_ERRORS.counter(&own),
            moved_in: CONNECTIONS_MOVED.counter(&own),
            handshakes_in_progress: HANDSHAKES_IN_PROGRESS.gauge(&own),
            handshake_duration: HANDSHAKE_DURATION.histogram(&own),
            connect_duration: BACKEND_CONNECT_DURATION.histogram(&own),
            offloads: KTLS_OFFLOADS.counter(&own),
            probes: PROBES.counter(&own),
            bytes: ByDirection::new(|direction| {
                ["user_space", "splice", "sendfile"].map(|path| bytes(direction, path))
            }),
            tickets: ["issued", "accepted", "expired", "unknown_key", "invalid"].map(|is| by(TICKETS, "result", is)),
            quic: ["connected", "retried", "forwarded", "unsent"].map(|is| by(QUIC_EVENTS, "event", is)),
            cache_hits: by(CACHE_LOOKUPS, "result", "hit"),
            cache_misses: by(CACHE_LOOKUPS, "result", "miss"),
            fallbacks: Fallback::NAMES.map(|reason| by(KTLS_FALLBACKS, "reason", reason)),
            rekeys: ByDirection::new(|direction| by(KTLS_REKEYS, "direction", direction)),
            on_demand: RefCell::default(),
            shard: index,
        };
        Reason::SHED.into_iter().chain(Reason::HANDSHAKE).for_each(|reason| metrics.failure(reason, 0));
        for (stage, reason) in Reason::ALARMING {
            metrics.ending(stage, reason, 0);
        }
        Reason::REFUSALS.into_iter().for_each(|reason| metrics.refusal(reason, 0));
        [500, 503].into_iter().for_each(|status| metrics.responses(status, 0));
        metrics
    }

    pub fn moved(&self, direction: Direction, path: TransferMethod, bytes: usize) {
        self.bytes.get(direction)[path as usize].increment(bytes as u64);
    }

    pub fn ticket(&self, result: TicketResult) {
        self.tickets[result as usize].increment(1);
    }

    pub fn quic(&self, event: QuicEvent) -> &Counter {
        &self.quic[event as usize]
    }

    pub fn cache_lookup(&self, hit: bool) {
        let counter = if hit { &self.cache_hits } else { &self.cache_misses };
        counter.increment(1);
    }

    pub fn fallback(&self, reason: Fallback) {
        self.fallbacks[reason as usize].increment(1);
    }

    pub fn rekeys(&self, direction: Direction) -> Counter {
        self.rekeys.get(direction).clone()
    }

    pub fn handshake(&self, Negotiated { cipher, group, resumed }: Negotiated) {
        self.add(CounterKey::Handshake(cipher.id, group, resumed), 1, || {
            let kind = if resumed { "resumed" } else { "full" };
            let (version, group) = (cipher.version.name(), group.map_or("none", |group| group.name()));
            self.counter(
                HANDSHAKES,
                &[("kind", kind), ("version", version), ("cipher", cipher.openssl_name), ("group", group)],
            )
        });
    }

    pub fn response(&self, status: u16) {
        self.responses(status, 1);
    }

    fn responses(&self, status: u16, count: u64) {
        self.add(CounterKey::Response(status), count, || {
            self.counter(HTTP_RESPONSES, &[("status", &status.to_string())])
        });
    }

    fn ending(&self, stage: Stage, reason: Reason, count: u64) {
        self.add(CounterKey::Ended(stage, reason), count, || {
            let labels = [("stage", stage.name()), ("fault", reason.fault().name()), ("reason", reason.name())];
            self.counter(CONNECTIONS_ENDED, &labels)
        });
    }

    pub fn ended(&self, stage: Stage, reason: Reason) {
        self.ending(stage, reason, 1);
        if reason == Reason::Probe {
            self.probes.increment(1);
        } else if Reason::REFUSALS.contains(&reason) {
            self.refusal(reason, 1);
        } else if matches!(stage, Stage::Accept | Stage::Preamble | Stage::Handshake)
            && !matches!(reason, Reason::Shutdown | Reason::Closed | Reason::Panic)
        {
            self.failure(reason, 1);
        }
    }

    pub fn count_if_refusal(&self, reason: Reason) {
        if reason != Reason::Completed && Reason::REFUSALS.contains(&reason) {
            self.refusal(reason, 1);
        }
    }

    fn refusal(&self, reason: Reason, count: u64) {
        self.add(CounterKey::Refusal(reason), count, || self.counter(REFUSALS, &[("reason", reason.name())]));
    }

    fn failure(&self, reason: Reason, count: u64) {
        let metric = if Reason::SHED.contains(&reason) { CONNECTIONS_SHED } else { HANDSHAKE_FAILURES };
        self.add(CounterKey::Failure(reason), count, || self.counter(metric, &[("reason", reason.name())]));
    }

    fn add(&self, key: CounterKey, count: u64, make: impl FnOnce() -> Counter) {
        self.on_demand.borrow_mut().entry(key).or_insert_with(make).increment(count);
    }

    fn counter(&self, metric: Metric, labels: &Labels<'_>) -> Counter {
        metric.counter(&[&[("shard", self.shard.to_string().as_str())], labels].concat())
    }
}
