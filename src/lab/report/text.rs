//! Formats results as lines for a terminal. Each character is assumed to be one column wide.

use super::number::figure;
use super::table::{self, Entry};
use crate::lab::load::{Summary, ramp};
use crate::lab::tune::Results;

pub fn results(results: &Results) -> Vec<String> {
    let mut lines = vec![results.title.clone()];
    lines.extend(table::conditions(results).into_iter().map(|(name, value)| format!("  {name:9}{value}")));
    for table in table::tables(results) {
        let heading = table.headings().iter().chain(&table.columns).map(|column| column.to_string()).collect();
        let rows = table
            .rows
            .iter()
            .map(|row| table.labels(row).into_iter().map(str::to_owned).chain(row.entries.iter().map(entry)).collect());
        lines.push(String::new());
        lines.extend(align([heading].into_iter().chain(rows).collect()));
    }
    lines.extend([String::new(), format!("{} ≈ marks a difference within the noise.", table::legend(results))]);
    for comparison in &results.comparisons {
        lines.extend(
            table::notes(comparison).iter().map(|note| format!("- Comparison \"{}\". {note}", comparison.name)),
        );
    }
    lines.extend(table::warnings(results).into_iter().map(str::to_owned));
    lines
}

fn entry(entry: &Entry) -> String {
    let ratio = format!("{}{}", entry.ratio, if entry.within_noise { "≈" } else { "" });
    [&entry.value, &entry.spread, &ratio]
        .into_iter()
        .filter(|part| !part.is_empty())
        .cloned()
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn summary(summary: &Summary) -> Vec<String> {
    let Summary { completed, failed, connections, resumed, resumable, seconds, latency_ms: ms, .. } = summary;
    let offered = summary.rate.map_or(String::new(), |rate| format!(" of {} offered", figure(rate)));
    let speed = figure((summary.body_bytes + summary.upload_bytes) as f64 / seconds / f64::from(1 << 20));
    let [mean, p50, p90, p99, p999, max] = [ms.mean, ms.p50, ms.p90, ms.p99, ms.p999, ms.max].map(figure);
    let mut lines = vec![
        format!("completed    {completed} in {seconds:.2} s: {} a second{offered}, {speed} MiB/s", figure(summary.tps)),
        format!("failed       {failed} ({}%)", figure(summary.lost_percent())),
    ];
    lines.extend(
        summary
            .failures
            .iter()
            .map(|(reason, count)| format!("  {count:>9}  {}", reason.replace(char::is_control, " "))),
    );
    lines.push(format!("latency ms   mean {mean}, p50 {p50}, p90 {p90}, p99 {p99}, p99.9 {p999}, max {max}"));
    lines.push(format!("connections  {connections}, of which {resumed} resumed ({resumable} could have)"));
    lines.extend(summary.negotiated.iter().map(|negotiated| format!("negotiated   {negotiated}")));
    lines.extend(summary.protocol.iter().map(|protocol| format!("protocol     {protocol}")));
    lines
}

pub fn steps(steps: &[Summary]) -> Vec<String> {
    if steps.is_empty() {
        return Vec::new();
    }
    let heading = ["offered/s", "completed/s", "% lost", "mean ms", "p99 ms", "sustained"].map(str::to_owned).to_vec();
    let rows = steps.iter().map(|step| {
        let figures =
            [step.rate.unwrap_or(0.0), step.tps, step.lost_percent(), step.latency_ms.mean, step.latency_ms.p99];
        figures.map(figure).into_iter().chain([if ramp::is_sustained(step) { "yes" } else { "no" }.into()]).collect()
    });
    align([heading].into_iter().chain(rows).collect()).into_iter().chain([String::new()]).collect()
}

fn align(rows: Vec<Vec<String>>) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].trim_end().chars().count()).max().unwrap_or(0) + 2;
    let pad = |(column, text): (usize, &String)| format!("{:1$}", text.trim_end(), width(column));
    rows.iter().map(|row| row.iter().enumerate().map(pad).collect::<String>().trim_end().to_owned()).collect()
}
