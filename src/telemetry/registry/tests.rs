use super::*;
use crate::telemetry::catalog::{HANDSHAKE_DURATION, LISTENER_CONNECTIONS, PROBES, REQUEST_DURATION, REQUESTS};

const LISTENER: &str = "127.0.0.1:443";

fn configure(registry: &Registry, routes: &[impl AsRef<str>]) {
    let routes = routes.iter().map(|route| Arc::from(route.as_ref()));
    registry.set_routes([(LISTENER.parse().unwrap(), routes)].into_iter().collect());
}

fn requests(shard: &str, route: &str, status: &str) -> Series {
    REQUESTS.series(&[("shard", shard), ("listener", LISTENER), ("route", route), ("status", status)])
}

fn values(registry: &Registry) -> Vec<String> {
    registry.scrape().render().lines().filter(|line| !line.starts_with('#')).map(Into::into).collect()
}

fn sum(text: &str, name: &str) -> f64 {
    let lines = text.lines().filter(|line| line.starts_with(name));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[test]
fn a_histogram_sums_its_shards_in_cumulative_buckets() {
    let registry = Registry::default();
    for (shard, seconds) in [(0, 0.0), (1, 0.25), (0, 0.5), (1, 11.0)] {
        registry.histogram(HANDSHAKE_DURATION.series(&[]), shard).record(seconds);
    }
    let text = registry.scrape().render().replace(HANDSHAKE_DURATION.name, "h");
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(lines[1..3], ["# TYPE h histogram", r#"h_bucket{le="0.0001"} 1"#]);
    let last = [("0.1", 1), ("0.25", 2), ("1", 3), ("2.5", 3), ("10", 3), ("+Inf", 4)];
    assert_eq!(lines[11..17], last.map(|(bound, count)| format!(r#"h_bucket{{le="{bound}"}} {count}"#)));
    assert_eq!(lines[17..], ["h_sum 11.75", "h_count 4"]);
}

#[test]
fn the_budget_bounds_a_scrape_loses_no_request_and_is_refunded() {
    let registry = Registry::default();
    let routes: Vec<_> = (0..3000).map(|number| format!("{number:0200}.test")).collect();
    let duration = |route| REQUEST_DURATION.series(&[("listener", LISTENER), ("route", route)]);
    configure(&registry, &routes);
    for (shard, route) in (0..2).flat_map(|shard| routes.iter().map(move |route| (shard, route))) {
        for status in ["200", "301", "304", "404", "500", "502"] {
            registry.counter(requests(ALL_SHARDS, route, status), shard).increment(1);
            registry.histogram(duration(route), shard).record(0.1);
        }
    }
    let text = registry.scrape().render();
    assert!((5_000_000..5_510_000).contains(&text.len()), "{}", text.len());
    assert_eq!([REQUESTS.name, "ringbolt_request_duration_seconds_count"].map(|name| sum(&text, name)), [36_000.0; 2]);

    let last = routes.last().unwrap();
    assert!(!text.contains(last) && text.contains(r#"route="other",status="502""#));
    configure(&registry, &[last]);
    registry.counter(requests(ALL_SHARDS, last, "200"), 0).increment(1);
    registry.histogram(duration(last), 0).record(0.1);
    assert_eq!(registry.scrape().render().matches(last).count(), 1 + 17);
}

#[test]
fn a_removed_listener_shows_only_its_open_connections() {
    let registry = Registry::default();
    configure(&registry, &["a"]);
    let open = registry.gauge(LISTENER_OPEN.series(&[("listener", LISTENER)]));
    open.set(1);
    registry.counter(LISTENER_CONNECTIONS.series(&[("listener", LISTENER)]), 0).increment(1);
    registry.set_routes(ConfiguredRoutes::default());
    registry.counter(requests(ALL_SHARDS, "a", "200"), 0).increment(1);
    assert_eq!(values(&registry), [r#"ringbolt_listener_connections_open{listener="127.0.0.1:443"} 1"#]);
    open.set(0);
    assert_eq!(registry.scrape().render(), "");
}

#[test]
fn inherited_series_merge_their_shards_and_removed_or_unknown_ones_are_left_out() {
    let registry = Registry::default();
    configure(&registry, &["a"]);
    registry.counter(requests(ALL_SHARDS, "a", "200"), 0).increment(1);
    registry.inherit(vec![
        (requests("0", "a", "200"), 2.0),
        (requests("1", "a", "200"), 4.0),
        (requests("0", "removed", "200"), 8.0),
        (Series { name: "ringbolt_of_another_release_total".into(), labels: Vec::new() }, 16.0),
    ]);
    let expected = r#"ringbolt_requests_total{shard="all",listener="127.0.0.1:443",route="a",status="200"} 7"#;
    assert_eq!(values(&registry), [expected]);
}

#[test]
fn reports_add_up_while_shards_count_and_are_empty_once_they_stop() {
    let (old, new) = (Registry::default(), Registry::default());
    old.inherit(vec![(PROBES.series(&[]), 0.5)]);
    let _still_zero = old.counter(LISTENER_CONNECTIONS.series(&[]), 0);
    std::thread::scope(|scope| {
        let count = |shard| {
            let counter = old.counter(PROBES.series(&[]), shard);
            scope.spawn(move || (0..200_000).for_each(|_| counter.increment(1)))
        };
        let shards = [0, 1].map(count);
        while !shards.iter().all(|shard| shard.is_finished()) {
            new.inherit(old.take_increases());
        }
    });
    new.inherit(old.take_increases());
    assert_eq!(values(&new), ["ringbolt_listener_connections_total 0", "ringbolt_probes_total 400000.5"]);
    assert_eq!(values(&old), values(&new));
    assert_eq!(old.changed.take(), Some(Vec::new()));
}
