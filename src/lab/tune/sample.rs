//! Defines one measurement of a cell, and the status of the cell. Both are stored in result files, so their fields keep
//! their names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::metric::Metric;
use crate::lab::load::Summary;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Measured,
    /// The run was interrupted before the cell's last repeat.
    Unfinished,
    Missing,
    Unsupported,
    Failed,
}

/// A sample is one repeat of one cell.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sample {
    pub metrics: BTreeMap<Metric, f64>,
    pub notes: Vec<String>,
    pub negotiated: Option<String>,
    /// The clients spoke this version of HTTP.
    pub protocol: Option<String>,
    /// Each of the server's busiest threads had this share of its CPU time.
    pub shard_percent: Vec<f64>,
    /// The steps of a ramp are listed in order of rate.
    pub steps: Vec<Summary>,
    /// The samples of a paired row that were taken side by side have the same number here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round: Option<u32>,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Unfinished => "unfinished",
            Self::Missing => "missing",
            Self::Unsupported => "unsupported",
            Self::Failed => "failed",
        }
    }
}
