//! Lists the metrics that a measurement gives. Their names appear in experiment and result files, so they are stable.

use serde::{Deserialize, Serialize};

use super::settings::Method;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Tps,
    OfferedTps,
    CpuUs,
    CpuMsPerGib,
    CpuPercent,
    MibPerSecond,
    MeanMs,
    P50Ms,
    P99Ms,
    LostPercent,
    ResumedPercent,
    KtlsPercent,
    QuietestShardPercent,
    BusiestShardPercent,
    MemoryMib,
    BytesPerConnection,
    StartupMs,
    OtherLoadPercent,
}

impl Metric {
    pub fn usual(method: Method) -> Vec<Self> {
        match method {
            Method::Closed | Method::Ramp => vec![Self::Tps, Self::CpuUs],
            Method::Open => vec![Self::Tps, Self::P99Ms],
            Method::Memory => vec![Self::BytesPerConnection],
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Tps => "requests/s",
            Self::OfferedTps => "offered/s",
            Self::CpuUs => "CPU µs/request",
            Self::CpuMsPerGib => "CPU ms/GiB",
            Self::CpuPercent => "% of a CPU",
            Self::MibPerSecond => "MiB/s",
            Self::MeanMs => "mean ms",
            Self::P50Ms => "p50 ms",
            Self::P99Ms => "p99 ms",
            Self::LostPercent => "% lost",
            Self::ResumedPercent => "% resumed",
            Self::KtlsPercent => "% in kernel TLS",
            Self::QuietestShardPercent => "quietest shard %",
            Self::BusiestShardPercent => "busiest shard %",
            Self::MemoryMib => "memory MiB",
            Self::BytesPerConnection => "bytes/connection",
            Self::StartupMs => "start-up ms",
            Self::OtherLoadPercent => "% CPU of other programs",
        }
    }

    pub fn more_is_better(self) -> bool {
        use Metric::*;
        matches!(self, Tps | OfferedTps | MibPerSecond | ResumedPercent | KtlsPercent | QuietestShardPercent)
    }

    /// Returns the name that experiment and result files use.
    pub fn name(self) -> String {
        serde_json::to_value(self).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
    }
}

/// Selects the figure that represents a cell's repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Statistic {
    #[default]
    Median,
    /// The best repeat suits CPU time, which noise can only increase.
    Best,
}
