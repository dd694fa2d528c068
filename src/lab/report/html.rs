//! Renders report.html, a page that needs no other file. Text is escaped, except comparison names, which were
//! validated.

use std::collections::BTreeSet;

use super::number::figure;
use super::plot::Plot;
use super::table::{self, Entry, Table};
use crate::lab::tune::{Cell, Comparison, Metric, Results};

pub fn page(results: &Results, plots: &[Vec<Plot>]) -> String {
    let title = escape(&results.title);
    let style = include_str!("style.css");
    let description = paragraph("lead", &results.description);
    let warnings: String = table::warnings(results).iter().map(|warning| paragraph("caution", warning)).collect();
    let tables: String = table::tables(results).iter().map(overview).collect();
    let legend = paragraph("legend", &table::legend(results));
    let sections: String = results.comparisons.iter().zip(plots).map(section).collect();
    let row = |(name, value): (&str, String)| format!("<dt>{name}</dt><dd>{}</dd>", escape(&value));
    let rows: String = table::conditions(results).into_iter().map(row).collect();
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}</title>\n<style>\n{style}</style>\n<main>\n<h1>{title}</h1>\n{description}{warnings}\
         <dl>{rows}</dl>\n<h2>Results</h2>\n{legend}{tables}{sections}</main>\n</html>\n"
    )
}

fn overview(table: &Table) -> String {
    let rows = table.rows.iter().map(|row| {
        let labels = table.labels(row);
        let name = labels[0];
        let labels: String =
            labels[1..].iter().map(|label| format!("<td class=\"label\">{}</td>", escape(label))).collect();
        let entries: String = row.entries.iter().map(entry).collect();
        format!("<tr><th><a href=\"#{name}\">{name}</a></th>{labels}{entries}</tr>\n")
    });
    grid("overview", &table.headings(), &table.columns, rows.collect())
}

fn entry(Entry { value, spread, ratio, within_noise, is_measured }: &Entry) -> String {
    if !is_measured {
        return format!("<td class=\"absent\">{value}</td>");
    }
    let noise = if *within_noise { ", within noise" } else { "" };
    format!("<td><b>{value}</b> <small>{spread}</small><small class=\"ratio\">{ratio}{noise}</small></td>")
}

fn section((comparison, plots): (&Comparison, &Vec<Plot>)) -> String {
    let name = &comparison.name;
    let description = paragraph("lead", &comparison.description);
    let plots: String = plots.iter().map(|plot| format!("<figure>{}</figure>\n", plot.svg)).collect();
    let notes: String = table::notes(comparison).iter().map(|note| format!("<li>{}</li>\n", escape(note))).collect();
    let details = details(comparison);
    format!(
        "<section id=\"{name}\">\n<h2>{name}</h2>\n{description}<div class=\"plots\">\n{plots}</div>\n\
         <ul>{notes}</ul>\n<details><summary>Every figure and setting</summary>\n{details}</details>\n</section>\n"
    )
}

/// Renders every metric and setting, with a column for each cell.
fn details(comparison: &Comparison) -> String {
    let cells = &comparison.cells;
    let row = |name: &str, text: &dyn Fn(&Cell) -> Option<String>| {
        let texts = cells.iter().map(|cell| format!("<td>{}</td>", escape(&text(cell).unwrap_or("–".into()))));
        format!("<tr><th>{name}</th>{}</tr>\n", texts.collect::<String>())
    };
    let mut rows = vec![row("repeats", &|cell| Some(cell.samples.len().to_string()))];
    for metric in cells.iter().flat_map(|cell| cell.metrics.keys()).collect::<BTreeSet<&Metric>>() {
        rows.push(row(metric.label(), &|cell| cell.metrics.get(metric).map(|spread| figure(spread.value))));
    }
    rows.push(row("negotiated", &|cell| cell.samples.first()?.negotiated.clone()));
    rows.push(row("protocol", &|cell| cell.samples.first()?.protocol.clone()));
    let settings = |cell: &Cell| toml::Table::try_from(&cell.settings).unwrap_or_default();
    for key in cells.iter().flat_map(settings).map(|(key, _)| key).collect::<BTreeSet<_>>() {
        rows.push(row(&format!("<code>{key}</code>"), &|cell| Some(settings(cell).get(&key)?.to_string())));
    }
    let names: Vec<String> = cells.iter().map(Cell::name).collect();
    grid("details", &[""], &names.iter().map(String::as_str).collect::<Vec<_>>(), rows.concat())
}

fn grid(class: &str, labels: &[&str], columns: &[&str], rows: String) -> String {
    let labels = labels.iter().map(|label| format!("<th class=\"label\">{label}</th>"));
    let headings: String = labels.chain(columns.iter().map(|column| format!("<th>{}</th>", escape(column)))).collect();
    format!(
        "<div class=\"{class}\"><table>\n<thead><tr>{headings}</tr></thead>\n<tbody>\n{rows}</tbody></table></div>\n"
    )
}

fn paragraph(class: &str, text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("<p class=\"{class}\">{}</p>\n", escape(text.trim())) }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
