//! One shard's metric handles for one listener and its routes.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use metrics::{Counter, Gauge, Histogram};

use super::catalog::*;
use super::outcome::Reason;
use super::shard::{ByDirection, Direction};

pub struct ListenerMetrics {
    shard: String,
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
    pub fn new(shard: &str, listener: String) -> Self {
        let own = [("shard", shard), ("listener", &listener)];
        Self {
            accepted: LISTENER_CONNECTIONS.counter(&own),
            open: LISTENER_OPEN.open_gauge(&own),
            bytes: ByDirection::new(|direction| LISTENER_BYTES.counter(&[own[0], own[1], ("direction", direction)])),
            routes: RefCell::default(),
            shard: shard.to_owned(),
            listener,
        }
    }

    pub fn count_bytes(&self, direction: Direction, bytes: usize) {
        self.bytes.get(direction).increment(bytes as u64);
    }

    /// `status` is `None` if the request ended before its reply began.
    pub fn request(&self, route: &Arc<str>, status: Option<u16>, reason: Reason, duration: Duration) {
        let own = [("shard", &*self.shard), ("listener", &self.listener), ("route", route)];
        let counter = |metric: Metric, label: (&'static str, &str)| metric.counter(&[own[0], own[1], own[2], label]);
        let mut routes = self.routes.borrow_mut();
        let metrics = match routes.get_mut(route) {
            Some(metrics) => metrics,
            None => routes.entry(route.clone()).or_insert(RouteMetrics {
                duration: REQUEST_DURATION.histogram(&own),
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
