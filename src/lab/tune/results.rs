//! Aggregates samples into an experiment's results. These types are the released format of `results.json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::experiment::{self, Experiment, cell_name};
use super::host::HostInfo;
use super::host_load::{BUSY_PERCENT, HostLoad};
use super::job::Job;
use super::metric::{Metric, Statistic};
use super::ratio::Ratio;
use super::sample::{Sample, Status};
use super::servers::{Program, ServerKind};
use super::settings::Settings;

const FORMAT: u32 = 1;

#[derive(Serialize)]
pub struct Results {
    format: u32,
    pub title: String,
    pub description: String,
    pub statistic: Statistic,
    pub quick: bool,
    pub host: HostInfo,
    pub load: HostLoad,
    /// Only the programs that were found are listed.
    pub programs: BTreeMap<ServerKind, Program>,
    pub comparisons: Vec<Comparison>,
}

#[derive(Serialize)]
pub struct Comparison {
    pub name: String,
    pub description: String,
    pub show: Vec<Metric>,
    /// The cells are ordered by row.
    pub cells: Vec<Cell>,
}

#[derive(Serialize)]
pub struct Cell {
    pub row: String,
    pub column: String,
    pub server: ServerKind,
    pub settings: Settings,
    pub status: Status,
    pub notes: Vec<String>,
    pub metrics: BTreeMap<Metric, Spread>,
    /// A paired cell has these ratios to the first of its row.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub ratios: BTreeMap<Metric, Ratio>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread {
    /// The value is the median or the best repeat, as the experiment chose.
    pub value: f64,
    pub median: f64,
    pub min: f64,
    pub max: f64,
    pub count: usize,
}

impl Results {
    pub(super) fn gather(
        experiment: &Experiment,
        host: HostInfo,
        load_average: Option<f64>,
        programs: BTreeMap<ServerKind, Result<Program, String>>,
        jobs: &[Job],
    ) -> Self {
        let cell = |cell| Some(Cell::gather(cell, jobs.iter().find(|job| job.measures(cell))?, experiment.statistic));
        let comparisons = experiment.comparisons.iter().map(|comparison| {
            let mut cells: Vec<Cell> = comparison.cells.iter().filter_map(cell).collect();
            for row in cells.chunk_by_mut(|a, b| a.row == b.row) {
                note_unequal_handshakes(row);
                add_ratios(row);
            }
            let experiment::Comparison { name, description, show, .. } = comparison;
            Comparison { name: name.clone(), description: description.clone(), show: show.clone(), cells }
        });
        let samples = jobs.iter().flat_map(|job| &job.samples);
        let other_load: Vec<f64> =
            samples.filter_map(|sample| sample.metrics.get(&Metric::OtherLoadPercent).copied()).collect();
        Self {
            format: FORMAT,
            title: experiment.title.clone(),
            description: experiment.description.clone(),
            statistic: experiment.statistic,
            quick: experiment.quick,
            host,
            load: HostLoad::new(load_average, &other_load),
            programs: programs.into_iter().filter_map(|(kind, program)| Some((kind, program.ok()?))).collect(),
            comparisons: comparisons.collect(),
        }
    }

    pub fn count(&self, status: Status) -> usize {
        self.comparisons.iter().flat_map(|comparison| &comparison.cells).filter(|cell| cell.status == status).count()
    }
}

/// Servers that get the same list of groups can choose differently, and then they do not do the same work.
fn note_unequal_handshakes(row: &mut [Cell]) {
    let negotiated = |cell: &Cell| cell.samples.first()?.negotiated.clone();
    let Some((first, others)) = row.split_first_mut() else { return };
    let Some(base) = negotiated(first) else { return };
    for cell in others.iter_mut().filter(|cell| cell.server != first.server) {
        if let Some(own) = negotiated(cell).filter(|own| *own != base) {
            cell.notes.push(format!("it negotiated {own}, but {} negotiated {base}", first.server.name()));
        }
    }
}

fn add_ratios(row: &mut [Cell]) {
    let Some((first, others)) = row.split_first_mut() else { return };
    for cell in others {
        let ratio = |&metric| Some((metric, Ratio::of(&cell.samples, &first.samples, metric)?));
        cell.ratios = cell.metrics.keys().filter_map(ratio).collect();
    }
}

impl Comparison {
    pub fn rows(&self) -> impl Iterator<Item = &[Cell]> {
        self.cells.chunk_by(|a, b| a.row == b.row)
    }
}

impl Cell {
    fn gather(cell: &experiment::Cell, job: &Job, statistic: Statistic) -> Self {
        let (status, stop_reason) = match &job.stop_reason {
            Some((status, why)) => (*status, Some(why)),
            None if job.samples.len() < job.repeats => (Status::Unfinished, None),
            None => (Status::Measured, None),
        };
        let remarks: BTreeSet<&String> = job.samples.iter().flat_map(|sample| &sample.notes).collect();
        let mut values: BTreeMap<Metric, Vec<f64>> = BTreeMap::new();
        for (metric, value) in job.samples.iter().flat_map(|sample| &sample.metrics) {
            values.entry(*metric).or_default().push(*value);
        }
        let metrics: BTreeMap<Metric, Spread> =
            values.into_iter().map(|(metric, values)| (metric, Spread::of(values, metric, statistic))).collect();
        let is_busy = metrics.get(&Metric::OtherLoadPercent).is_some_and(|load| load.median >= BUSY_PERCENT);
        let busy = is_busy.then(|| "the host was busy with other programs".to_owned());
        Self {
            row: cell.row.clone(),
            column: cell.column.clone(),
            server: cell.server,
            settings: cell.settings.clone(),
            status,
            notes: stop_reason.into_iter().chain(&cell.note).chain(remarks).cloned().chain(busy).collect(),
            metrics,
            ratios: BTreeMap::new(),
            samples: job.samples.clone(),
        }
    }

    pub fn name(&self) -> String {
        cell_name(&self.row, &self.column)
    }

    /// Returns the repeat whose rate is nearest the cell's.
    pub fn typical_sample(&self) -> Option<&Sample> {
        let typical = self.metrics.get(&Metric::Tps)?.value;
        let distance = |sample: &Sample| sample.metrics.get(&Metric::Tps).map_or(f64::MAX, |tps| (tps - typical).abs());
        self.samples.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)))
    }
}

impl Spread {
    fn of(mut values: Vec<f64>, metric: Metric, statistic: Statistic) -> Self {
        values.sort_by(f64::total_cmp);
        let count = values.len();
        let min = values[0];
        let median = values[(count - 1) / 2].midpoint(values[count / 2]);
        let max = values[count - 1];
        let value = match statistic {
            Statistic::Median => median,
            Statistic::Best if metric.more_is_better() => max,
            Statistic::Best => min,
        };
        Self { value, median, min, max, count }
    }

    /// Returns whether the two differ by no more than the repeats of either do, or `None` with fewer than three
    /// repeats.
    pub fn is_within_noise_of(&self, other: &Self) -> Option<bool> {
        let noise = (self.max - self.min).max(other.max - other.min);
        let overlap = self.min <= other.max && other.min <= self.max;
        (self.count > 2 && other.count > 2).then_some(overlap || (self.median - other.median).abs() <= noise)
    }
}

#[cfg(test)]
mod tests {
    use super::{Metric, Spread, Statistic};

    #[test]
    fn a_difference_counts_only_beyond_the_spread() {
        let of = |values: &[f64]| Spread::of(values.to_vec(), Metric::CpuUs, Statistic::Best);
        let base = of(&[104.0, 100.0, 102.0]);
        assert_eq!((base.value, base.median), (100.0, 102.0));
        assert_eq!(base.is_within_noise_of(&of(&[105.0, 105.5, 106.0])), Some(true));
        assert_eq!(base.is_within_noise_of(&of(&[110.0, 110.5, 111.0])), Some(false));
        assert_eq!(base.is_within_noise_of(&of(&[200.0, 201.0])), None);
    }
}
