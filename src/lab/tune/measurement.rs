//! Turns one period of load into a sample's metrics and notes.

use super::metric::Metric;
use super::sample::Sample;
use super::settings::{Method, Placement, Settings};
use crate::lab::load::Summary;

pub const MIB: f64 = (1 << 20) as f64;

/// A measurement is the result of one period of load, with what it cost the server.
pub struct Measurement {
    pub summary: Summary,
    /// This is of the downloads beside the measured requests.
    pub bulk: Summary,
    pub cpu_seconds: f64,
    pub shard_percent: Vec<f64>,
    pub ktls_percent: Option<f64>,
}

impl Measurement {
    pub fn record(self, sample: &mut Sample, settings: &Settings) {
        let Self { summary, bulk, cpu_seconds, shard_percent, .. } = self;
        let mib = (summary.body_bytes + summary.upload_bytes + bulk.body_bytes) as f64 / MIB;
        let seconds = summary.seconds.max(bulk.seconds);
        let resumed_percent = 100.0 * summary.resumed as f64 / summary.connections as f64;
        let several_shards = shard_percent.len() > 1;
        let figures = [
            (Metric::Tps, Some(summary.tps)),
            (Metric::OfferedTps, summary.rate),
            // The cost of a request cannot be told apart from that of a download beside it.
            (Metric::CpuUs, (settings.bulk == 0).then(|| cpu_seconds * 1e6 / summary.completed as f64)),
            (Metric::CpuMsPerGib, Some(cpu_seconds * 1e3 * 1024.0 / mib)),
            (Metric::CpuPercent, Some(100.0 * cpu_seconds / seconds)),
            (Metric::MibPerSecond, Some(mib / seconds)),
            (Metric::MeanMs, Some(summary.latency_ms.mean)),
            (Metric::P50Ms, Some(summary.latency_ms.p50)),
            (Metric::P99Ms, Some(summary.latency_ms.p99)),
            (Metric::LostPercent, Some(summary.lost_percent())),
            (Metric::ResumedPercent, summary.negotiated.as_ref().map(|_| resumed_percent)),
            (Metric::KtlsPercent, self.ktls_percent),
            (Metric::QuietestShardPercent, shard_percent.last().copied().filter(|_| several_shards)),
            (Metric::BusiestShardPercent, shard_percent.first().copied().filter(|_| several_shards)),
        ];
        let known =
            |(metric, figure): (Metric, Option<f64>)| Some((metric, figure.filter(|figure| figure.is_finite())?));
        sample.metrics.extend(figures.into_iter().filter_map(known));
        sample.shard_percent = shard_percent;

        sample.notes.extend(summary.most_common_failure().map(|reason| format!("requests were lost: {reason}")));
        if summary.client_limited && settings.placement == Placement::Split {
            sample.notes.push("the clients were at their limit, so the server may do more".into());
        }
        let cpus = settings.cpus.unwrap_or(settings.shards).get() as f64;
        if settings.method == Method::Ramp && summary.all_clients_busy && cpu_seconds < 0.5 * cpus * summary.seconds {
            sample.notes.push("all clients were busy while the server was not: try more `clients`".into());
        }
        let due = 1.0 - 1.0 / settings.per_session.get() as f64;
        if summary.negotiated.is_some() && (summary.resumable as f64) < (due - 0.05) * summary.connections as f64 {
            sample.notes.push("sessions had fewer connections than `per_session`: try a longer `duration`".into());
        }
        if summary.resumed * 10 < summary.resumable * 9 {
            sample.notes.push("it resumed under 90% of the sessions that it was offered".into());
        }
    }
}
