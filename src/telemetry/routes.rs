//! Decides which routes have series of their own, so that the size of a scrape is bounded.
//!
//! A request is always counted. If its route has been removed, or the budget has no room for a new series, it counts
//! under the route `other`.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use super::catalog::Kind;
use super::cells::BUCKETS;
use super::series::Series;

/// The `route` of a request that was refused before a route could be chosen.
const NO_ROUTE: &str = "none";
const OTHER_ROUTES: &str = "other";
/// The `shard` of a route's series, which is the sum over the shards. The dashboard's queries require the label.
pub(super) const ALL_SHARDS: &str = "all";

/// The bytes of a scrape that routes' series may take. They leave room under 10 MB for 10,000 backends.
const COUNTER_BUDGET: usize = 4_000_000;
const HISTOGRAM_BUDGET: usize = 1_500_000;

/// The labels of the routes in force, by the label of their listener.
#[derive(Default)]
pub struct ConfiguredRoutes(HashMap<String, HashSet<Arc<str>>>);

impl<Routes: Iterator<Item = Arc<str>>> FromIterator<(SocketAddr, Routes)> for ConfiguredRoutes {
    fn from_iter<I: IntoIterator<Item = (SocketAddr, Routes)>>(listeners: I) -> Self {
        Self(listeners.into_iter().map(|(address, routes)| (address.to_string(), routes.collect())).collect())
    }
}

impl ConfiguredRoutes {
    /// Returns whether the series names a listener or a route that is not in force.
    pub(super) fn is_removed(&self, series: &Series) -> bool {
        let Some(listener) = series.label("listener") else { return false };
        self.0.get(listener).is_none_or(|routes| named_route(series).is_some_and(|route| !routes.contains(route)))
    }
}

/// Returns the series's route, unless that is one of the two which every listener has.
fn named_route(series: &Series) -> Option<&str> {
    series.label("route").filter(|&route| route != NO_ROUTE && route != OTHER_ROUTES)
}

/// What the routes' counters, or their histograms, take of a scrape.
pub(super) struct Budget {
    kind: Kind,
    bytes_left: usize,
}

impl Budget {
    pub fn new(kind: Kind) -> Self {
        Self { kind, bytes_left: if kind == Kind::Histogram { HISTOGRAM_BUDGET } else { COUNTER_BUDGET } }
    }

    /// Takes a series that does not exist yet, and returns the one to count in.
    pub fn admit(&mut self, mut series: Series, routes: &ConfiguredRoutes) -> Series {
        if named_route(&series).is_some() {
            match self.bytes_left.checked_sub(self.cost(&series)) {
                Some(left) if !routes.is_removed(&series) => self.bytes_left = left,
                _ => series.set_label("route", OTHER_ROUTES),
            }
        }
        series
    }

    pub fn refund(&mut self, series: &Series) {
        if named_route(series).is_some() {
            self.bytes_left += self.cost(series);
        }
    }

    /// Estimates the length of the series's text.
    fn cost(&self, series: &Series) -> usize {
        let labels: usize = series.labels.iter().map(|(name, value)| name.len() + value.len() + r#"="","#.len()).sum();
        let line = series.name.len() + labels + "} 1000000\n".len();
        match self.kind {
            // The sum and the count each have a line too.
            Kind::Histogram => (BUCKETS + 2) * (line + r#"_bucket,le="0.025""#.len()),
            Kind::Counter | Kind::Gauge => line,
        }
    }
}
