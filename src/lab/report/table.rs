//! Builds the result tables and notes that the text and HTML reports share. The text is not escaped.

use super::number::figure;
use crate::lab::tune::{Cell, Comparison, Metric, Ratio, Results, Spread, Statistic, Status};

/// These columns come before the figures, and say what each row is.
const HEADINGS: [&str; 4] = ["comparison", "server", "settings", "metric"];

/// A table holds consecutive rows that have the same columns.
pub struct Table<'a> {
    pub columns: Vec<&'a str>,
    pub rows: Vec<Row>,
}

pub struct Row {
    /// There is a label for each of the `HEADINGS`, and it is empty if it does not apply.
    labels: [String; 4],
    pub entries: Vec<Entry>,
}

#[derive(Default)]
pub struct Entry {
    /// The value is the figure, or the reason why there is none.
    pub value: String,
    /// The spread is half the range of the repeats.
    pub spread: String,
    /// The ratio is relative to the row's first figure.
    pub ratio: String,
    pub within_noise: bool,
    pub is_measured: bool,
}

pub fn tables(results: &Results) -> Vec<Table<'_>> {
    let mut tables: Vec<Table> = Vec::new();
    for comparison in &results.comparisons {
        for &metric in &comparison.show {
            for cells in comparison.rows() {
                let columns: Vec<&str> = cells.iter().map(|cell| cell.column.as_str()).collect();
                let entries = (0..cells.len()).map(|place| Entry::new(cells, place, metric)).collect();
                let row = Row { labels: labels(comparison, cells, metric), entries };
                match tables.last_mut() {
                    Some(table) if table.columns == columns => table.rows.push(row),
                    _ => tables.push(Table { columns, rows: vec![row] }),
                }
            }
        }
    }
    tables
}

fn labels(comparison: &Comparison, row: &[Cell], metric: Metric) -> [String; 4] {
    let server = row[0].server.name();
    let settings: Vec<&str> = row[0].row.split_whitespace().filter(|label| *label != server).collect();
    // Where the columns are servers, the row is about all of them.
    let server = if row[0].column == server { "" } else { server };
    [comparison.name.clone(), server.into(), settings.join(", "), metric.label().into()]
}

impl Table<'_> {
    pub fn headings(&self) -> Vec<&str> {
        self.label_columns().map(|place| HEADINGS[place]).collect()
    }

    /// Returns the row's text under each of the headings. The first is the name of its comparison.
    pub fn labels<'a>(&self, row: &'a Row) -> Vec<&'a str> {
        self.label_columns().map(|place| row.labels[place].as_str()).collect()
    }

    fn label_columns(&self) -> impl Iterator<Item = usize> {
        (0..HEADINGS.len()).filter(|place| self.rows.iter().any(|row| !row.labels[*place].is_empty()))
    }
}

impl Entry {
    pub fn new(row: &[Cell], place: usize, metric: Metric) -> Self {
        let cell = &row[place];
        let Some(own @ Spread { value, median, min, max, count }) = cell.metrics.get(&metric) else {
            let why = if cell.status == Status::Measured { "n/a" } else { cell.status.name() };
            return Self { value: why.into(), ..Self::default() };
        };
        let base = row[0].metrics.get(&metric).filter(|base| place > 0 && base.value > 0.0);
        let (ratio, within_noise) = match (cell.ratios.get(&metric), base) {
            (Some(&Ratio { median, interval: Some([low, high]) }), _) => {
                (format!("×{median:.2}±{:.2}", (high - low) / 2.0), (low..=high).contains(&1.0))
            }
            (Some(Ratio { median, .. }), _) => (format!("×{median:.2}"), false),
            (None, Some(base)) => {
                (format!("×{:.2}", value / base.value), own.is_within_noise_of(base).unwrap_or(false))
            }
            (None, None) => Default::default(),
        };
        Self {
            value: figure(*value),
            spread: if *count > 1 && *median > 0.0 {
                format!("±{:.0}%", 50.0 * (max - min) / median)
            } else {
                "".into()
            },
            ratio,
            within_noise,
            is_measured: true,
        }
    }
}

pub fn legend(results: &Results) -> String {
    let statistic = if results.statistic == Statistic::Best { "best" } else { "median" };
    let is_paired =
        results.comparisons.iter().flat_map(|comparison| &comparison.cells).any(|cell| cell.settings.paired);
    let paired =
        if is_paired { " In a paired row it is the median over the rounds, with its 95% interval." } else { "" };
    format!(
        "Each figure is the {statistic} of its repeats, ± half their range; with fewer than three \
         repeats the noise is unknown. × is the ratio to the first column.{paired}"
    )
}

/// Lists the reasons to distrust the figures of the whole run.
pub fn warnings(results: &Results) -> Vec<&'static str> {
    let warnings = [
        (results.quick, "This was a quick run: it shows that the experiment works, and its figures mean little."),
        (results.host.debug_build, "This is a debug build of Ringbolt: build with --release to measure speed."),
        (results.load.busy, "The host was busy with other programs: stop them, and measure again with another --out."),
        (results.count(Status::Unfinished) > 0, "The run was interrupted: the same command finishes it."),
    ];
    warnings.into_iter().filter_map(|(applies, warning)| applies.then_some(warning)).collect()
}

/// Lists each note once, after the names of the cells that it is about.
pub fn notes(comparison: &Comparison) -> Vec<String> {
    let mut notes: Vec<(&String, Vec<String>)> = Vec::new();
    for cell in &comparison.cells {
        for note in &cell.notes {
            match notes.iter_mut().find(|(known, _)| *known == note) {
                Some((_, cells)) => cells.push(cell.name()),
                None => notes.push((note, vec![cell.name()])),
            }
        }
    }
    let line = |(note, cells): (&String, Vec<String>)| match cells.len() {
        count if count > 1 && count == comparison.cells.len() => format!("For every cell: {note}"),
        _ => format!("For {}: {note}", cells.join("; ")),
    };
    notes.into_iter().map(line).collect()
}

/// Describes the host and the programs that were measured.
pub fn conditions(results: &Results) -> Vec<(&'static str, String)> {
    let host = &results.host;
    let known = |value: Option<f64>| value.map_or("unknown".into(), figure);
    let [average, others] = [results.load.average_at_start, results.load.other_load_percent].map(known);
    let mut rows = vec![
        ("CPU", format!("{}, {} in use", host.cpu, host.cpus.len())),
        ("kernel", format!("Linux {}, {} descriptors a process", host.kernel, host.descriptor_limit)),
        ("load", format!("other programs took {others}% of the CPU time; the load average was {average} at the start")),
        ("memory", host.memory_measure.describe().to_owned()),
    ];
    rows.extend(results.programs.iter().map(|(kind, program)| (kind.name(), program.version.clone())));
    rows
}
