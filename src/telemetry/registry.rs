//! Stores the process's metrics, and renders them as Prometheus text. Callers must keep the set of label values
//! bounded.

use std::sync::LazyLock;

use metrics::{Gauge, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use super::carried::{Labels, Series};
use super::catalog::Metric;

const BUCKETS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0];
const METADATA: Metadata<'static> = Metadata::new("ringbolt", Level::INFO, None);

static RECORDER: LazyLock<PrometheusRecorder> =
    LazyLock::new(|| PrometheusBuilder::new().set_buckets(&BUCKETS).expect("there are buckets").build_recorder());

/// These find or make a series that lasts as long as the process. That is slow, so hot paths keep the handle.
impl Metric {
    pub fn gauge(self, labels: &Labels<'_>) -> Gauge {
        self.gauge_in(&RECORDER, labels)
    }

    pub fn histogram(self, labels: &Labels<'_>) -> Histogram {
        RECORDER.describe_histogram(self.name.into(), None, self.help.into());
        RECORDER.register_histogram(&self.key(labels), &METADATA)
    }

    fn gauge_in(self, recorder: &PrometheusRecorder, labels: &Labels<'_>) -> Gauge {
        recorder.describe_gauge(self.name.into(), None, self.help.into());
        recorder.register_gauge(&self.key(labels), &METADATA)
    }

    fn key(self, labels: &Labels<'_>) -> Key {
        Key::from_parts(
            self.name,
            labels.iter().map(|&(name, value)| Label::new(name, value.to_owned())).collect::<Vec<_>>(),
        )
    }
}

/// Folds histogram samples into their buckets. Without it they pile up between scrapes.
pub fn upkeep() {
    RECORDER.handle().run_upkeep();
}

/// One scrape. What is added here lasts for it alone, so a removed backend or certificate leaves no series behind.
pub struct Scrape(PrometheusRecorder);

impl Scrape {
    pub fn begin() -> Self {
        Self(PrometheusBuilder::new().build_recorder())
    }

    pub fn add(&self, metric: Metric, labels: &Labels<'_>, value: f64) {
        metric.gauge_in(&self.0, labels).set(value);
    }

    /// Adds to a series. One that only another release has is left out.
    pub fn increase(&self, Series { name, labels }: Series, value: f64) {
        let Some(metric) = Metric::named(&name) else { return };
        let labels: Vec<_> = labels.into_iter().map(|(name, value)| Label::new(name, value)).collect();
        self.0.describe_gauge(metric.name.into(), None, metric.help.into());
        self.0.register_gauge(&Key::from_parts(metric.name, labels), &METADATA).increment(value);
    }

    pub fn render(self) -> String {
        // The crate's counters hold only whole numbers, so all totals were added as gauges.
        RECORDER.handle().render() + &self.0.handle().render().replace("_total gauge\n", "_total counter\n")
    }
}
