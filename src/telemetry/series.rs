//! The identity of a series.

use serde::{Deserialize, Serialize};

use super::catalog::Metric;

pub type Labels<'a> = [(&'static str, &'a str)];
pub type Samples = Vec<(Series, f64)>;

/// A metric's name and labels. Its JSON form passes between processes in an upgrade.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub labels: Vec<(String, String)>,
}

impl Series {
    pub(super) fn label(&self, name: &str) -> Option<&str> {
        self.labels.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Changes the value of a label that the series has.
    pub(super) fn set_label(&mut self, name: &str, value: &str) {
        if let Some((_, old)) = self.labels.iter_mut().find(|(known, _)| known == name) {
            value.clone_into(old);
        }
    }
}

impl Metric {
    pub fn series(self, labels: &Labels<'_>) -> Series {
        let labels = labels.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
        Series { name: self.name.to_owned(), labels: labels.collect() }
    }
}
