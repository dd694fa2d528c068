//! Collects the values of one scrape, and writes them in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::Arc;

use metrics::{Key, Label};
use metrics_exporter_prometheus::LabelSet;
use metrics_exporter_prometheus::formatting::{write_help_line, write_metric_line, write_type_line};

use super::catalog::{Kind, Metric};
use super::cells::{BOUNDS, Distribution};
use super::routes::ConfiguredRoutes;
use super::series::{Labels, Series};

/// One scrape. What is added here lasts for it alone, so a removed backend or certificate leaves no series behind.
pub struct Scrape {
    pub(super) numbers: BTreeMap<Arc<Series>, f64>,
    pub(super) histograms: BTreeMap<Arc<Series>, Distribution>,
    pub(super) routes: Arc<ConfiguredRoutes>,
}

impl Scrape {
    pub fn set(&mut self, metric: Metric, labels: &Labels<'_>, value: f64) {
        self.numbers.insert(metric.series(labels).into(), value);
    }

    pub fn increase(&mut self, series: Series, value: f64) {
        *self.numbers.entry(series.into()).or_default() += value;
    }

    pub fn render(self) -> String {
        let mut text = Text::default();
        for (series, &value) in &self.numbers {
            // A removed listener is shown for as long as it has open connections.
            let is_shown = |metric: Metric| metric.kind == Kind::Gauge && value > 0.0;
            if !self.routes.is_removed(series) || Metric::named(&series.name).is_some_and(is_shown) {
                text.write_number(series, value);
            }
        }
        for (series, distribution) in self.histograms.iter().filter(|(series, _)| !self.routes.is_removed(series)) {
            text.write_histogram(series, distribution);
        }
        text.text
    }
}

/// The series of one metric must be written one after another.
#[derive(Default)]
struct Text {
    text: String,
    metric: Option<Metric>,
}

impl Text {
    const NO_BOUND: Option<(&'static str, f64)> = None;

    fn write_number(&mut self, series: &Series, value: f64) {
        let Some(labels) = self.begin(series) else { return };
        write_metric_line(&mut self.text, &series.name, None, &labels, Self::NO_BOUND, value, None);
    }

    fn write_histogram(&mut self, series: &Series, distribution: &Distribution) {
        let Some(labels) = self.begin(series) else { return };
        let (text, name) = (&mut self.text, &series.name);
        let bounds = BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]);
        let mut total = 0;
        for (bound, count) in bounds.zip(distribution.counts) {
            total += count;
            write_metric_line(text, name, Some("bucket"), &labels, Some(("le", bound)), total, None);
        }
        write_metric_line(text, name, Some("sum"), &labels, Self::NO_BOUND, distribution.sum, None);
        write_metric_line(text, name, Some("count"), &labels, Self::NO_BOUND, total, None);
    }

    /// Describes the metric before its first series. Returns `None` for a metric that only another release has.
    fn begin(&mut self, series: &Series) -> Option<LabelSet> {
        if self.metric.is_none_or(|metric| metric.name != series.name) {
            let metric = self.metric.insert(Metric::named(&series.name)?);
            write_help_line(&mut self.text, metric.name, None, None, metric.help);
            write_type_line(&mut self.text, metric.name, None, None, metric.kind.name());
        }
        let labels: Vec<_> = series.labels.iter().map(Label::from).collect();
        Some(LabelSet::from_key_and_global(&Key::from_parts("", labels), &Default::default()))
    }
}
