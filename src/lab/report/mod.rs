//! Writes an experiment's results as JSON, CSV, HTML, SVG and text. It only formats: `tune` has computed every figure.

mod bars;
mod curves;
mod html;
mod number;
mod plot;
mod table;
pub mod text;

use std::fs;
use std::path::Path;

use anyhow::Context;

pub use self::number::figure;
use self::plot::Plot;
use super::tune::{Comparison, Results};

/// Writes results.json, results.csv, report.html, and each plot as a file of its own.
pub fn write(results: &Results, out: &Path) -> anyhow::Result<()> {
    let save = |name: &str, text: &str| {
        let path = out.join(name);
        let temporary = out.join(format!(".{name}.new"));
        let saved = fs::write(&temporary, text).and_then(|()| fs::rename(&temporary, &path));
        saved.with_context(|| format!("cannot write {}", path.display()))
    };
    save("results.json", &(serde_json::to_string_pretty(results)? + "\n"))?;
    save("results.csv", &csv(results))?;
    let plots = results.comparisons.iter().map(draw).collect::<anyhow::Result<Vec<_>>>()?;
    for (comparison, plots) in results.comparisons.iter().zip(&plots) {
        plots.iter().try_for_each(|plot| save(&format!("{}-{}.svg", comparison.name, plot.name), &plot.svg))?;
    }
    save("report.html", &html::page(results, &plots))
}

fn draw(comparison: &Comparison) -> anyhow::Result<Vec<Plot>> {
    let mut plots = Vec::new();
    for metric in &comparison.show {
        plots.extend(bars::draw(comparison, *metric)?);
    }
    plots.extend(curves::draw(comparison)?);
    Ok(plots)
}

/// Writes a line for each metric of each cell, and one line for a cell without metrics.
fn csv(results: &Results) -> String {
    let quote = |text: &str| format!("\"{}\"", text.replace('"', "\"\""));
    let mut csv = String::from("comparison,row,column,server,status,metric,value,median,min,max,count\n");
    for comparison in &results.comparisons {
        for cell in &comparison.cells {
            let row = quote(&cell.row);
            let column = quote(&cell.column);
            let server = cell.server.name();
            let start = format!("{},{row},{column},{server},{}", comparison.name, cell.status.name());
            if cell.metrics.is_empty() {
                csv += &format!("{start},,,,,,0\n");
            }
            for (metric, spread) in &cell.metrics {
                let figures = [spread.value, spread.median, spread.min, spread.max].map(|value| format!("{value:.4}"));
                csv += &format!("{start},{},{},{}\n", metric.name(), figures.join(","), spread.count);
            }
        }
    }
    csv
}
