//! Results for people and for programs.

mod bars;
mod curves;
mod html;
mod table;
pub mod text;

use std::fs;
use std::path::Path;

use anyhow::Context;
use plotters::style::RGBColor;

use super::tune::{Cell, Comparison, Results};

/// Told apart with any kind of colour blindness (after Okabe and Ito).
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(140, 140, 140),
    RGBColor(86, 180, 233),
];
const INK: RGBColor = RGBColor(32, 38, 46);
const FONT: &str = "sans-serif";
const PLOT_WIDTH: u32 = 620;

struct Plot {
    /// Of its file, without the comparison's name.
    name: String,
    svg: String,
}

/// Writes results.json, results.csv, report.html, and each plot as a file of its own.
pub fn write(results: &Results, out: &Path) -> anyhow::Result<()> {
    let save = |name: &str, text: &str| {
        let (path, draft) = (out.join(name), out.join(format!(".{name}.new")));
        let saved = fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path));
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

/// A server keeps its colour from plot to plot. Anything else is coloured by its place.
fn colour(cell: &Cell, label: &str, place: usize) -> RGBColor {
    COLOURS[if label == cell.server.name() { cell.server as usize } else { place % COLOURS.len() }]
}

/// A line for each figure of each cell, and one for a cell that has none.
fn csv(results: &Results) -> String {
    let quote = |text: &str| format!("\"{}\"", text.replace('"', "\"\""));
    let mut csv = String::from("comparison,row,column,server,status,metric,value,median,min,max,count\n");
    for comparison in &results.comparisons {
        for cell in &comparison.cells {
            let (row, column, server) = (quote(&cell.row), quote(&cell.column), cell.server.name());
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

/// Three significant figures, or a whole number with its thousands marked.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        ..0.9995 => format!("{value:.3}"),
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        size => format!("{}{}", if value < 0.0 { "-" } else { "" }, indicatif::HumanCount(size.round() as u64)),
    }
}
