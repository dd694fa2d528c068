//! One shard's metric handles for one listener and its routes.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use metrics::{Counter, Gauge, Histogram};

use super::catalog::*;
use super::outcome::Reason;
use super::registry::registry;
use super::routes::ALL_SHARDS;
use super::shard::{ByDirection, Direction};

pub struct ListenerMetrics {
    shard: usize,
    listener: String,
    pub accepted: Counter,
    pub open: Gauge,
    bytes: ByDirection<Counter>,
    /// A route gets its series with its first request, so that thousands of quiet routes cost nothing.
    routes: RefCell<AHashMap<Arc<str>, RouteMetrics>>,
}

struct RouteMetrics {
    duration: Histogram,
    statuses: Vec<(u16, Counter)>,
    failures: Vec<(Reason, Counter)>,
}

impl ListenerMetrics {
    pub fn new(shard: usize, listener: String) -> Self {
        let number = shard.to_string();
        let own = [("shard", number.as_str()), ("listener", &listener)];
        Self {
            accepted: LISTENER_CONNECTIONS.counter(&own),
            open: LISTENER_OPEN.gauge(&own),
            bytes: ByDirection::new(|direction| LISTENER_BYTES.counter(&[own[0], own[1], ("direction", direction)])),
            routes: RefCell::default(),
            shard,
            listener,
        }
    }

    pub fn count_bytes(&self, direction: Direction, bytes: usize) {
        self.bytes.get(direction).increment(bytes as u64);
    }

    /// Call this after a reload, which may have removed series or made room for others.
    pub fn forget_routes(&self) {
        self.routes.take();
    }

    /// `status` is `None` if the request ended before its reply began.
    pub fn request(&self, route: &Arc<str>, status: Option<u16>, reason: Reason, duration: Duration) {
        let own = [("shard", ALL_SHARDS), ("listener", &self.listener), ("route", route)];
        let counter = |metric: Metric, label: (&'static str, &str)| {
            registry().counter(metric.series(&[own[0], own[1], own[2], label]), self.shard)
        };
        let mut routes = self.routes.borrow_mut();
        let metrics = match routes.get_mut(route) {
            Some(metrics) => metrics,
            None => routes.entry(route.clone()).or_insert(RouteMetrics {
                duration: registry().histogram(REQUEST_DURATION.series(&own), self.shard),
                statuses: Vec::new(),
                failures: Vec::new(),
            }),
        };
        metrics.duration.record(duration);
        let label = || status.map_or("none".into(), |status| status.to_string());
        increment(&mut metrics.statuses, status.unwrap_or(0), || counter(REQUESTS, ("status", &label())));
        if reason != Reason::Completed {
            increment(&mut metrics.failures, reason, || counter(REQUEST_FAILURES, ("reason", reason.name())));
        }
    }
}

fn increment<K: PartialEq>(counters: &mut Vec<(K, Counter)>, key: K, make: impl FnOnce() -> Counter) {
    let index = counters.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
        counters.push((key, make()));
        counters.len() - 1
    });
    counters[index].1.increment(1);
}
