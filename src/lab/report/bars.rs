//! Draws a bar for each cell of a comparison, with a whisker over the range of its repeats. The cells must be ordered
//! by row.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::plot::{FONT, PLOT_WIDTH, Plot, TEXT_COLOUR, colour};
use super::table::Entry;
use crate::lab::tune::{Comparison, Metric};

const LINE: i32 = 26;
const TOP: i32 = 52;
const LABEL_WIDTH: i32 = 190;

pub fn draw(comparison: &Comparison, metric: Metric) -> anyhow::Result<Option<Plot>> {
    let spreads = comparison.cells.iter().filter_map(|cell| cell.metrics.get(&metric));
    let Some(longest) = spreads.map(|spread| spread.max.max(f64::MIN_POSITIVE)).reduce(f64::max) else {
        return Ok(None);
    };
    let headings = comparison.rows().filter(|row| !row[0].row.is_empty()).count();
    let height = TOP + LINE * (comparison.cells.len() + headings) as i32;
    let widest = comparison.cells.iter().map(|cell| cell.column.chars().count()).max().unwrap_or(0);
    let left = (30 + 8 * widest as i32).min(240);
    let x = |value: f64| left + (value.max(0.0) / longest * f64::from(PLOT_WIDTH as i32 - left - LABEL_WIDTH)) as i32;
    let font = |size, side| (FONT, size).into_font().color(&TEXT_COLOUR).pos(Pos::new(side, VPos::Center));

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (PLOT_WIDTH, height as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let better = if metric.more_is_better() { "more" } else { "less" };
    let title = format!("{}: {} ({better} is better)", comparison.name, metric.label());
    area.draw_text(&title, &font(19, HPos::Left), (14, 20))?;
    let mut y = TOP;
    for row in comparison.rows() {
        if !row[0].row.is_empty() {
            let bold =
                (FONT, 16, FontStyle::Bold).into_font().color(&TEXT_COLOUR).pos(Pos::new(HPos::Left, VPos::Center));
            area.draw_text(&row[0].row, &bold, (14, y + 2))?;
            y += LINE;
        }
        for (place, cell) in row.iter().enumerate() {
            area.draw_text(&cell.column, &font(16, HPos::Right), (left - 8, y))?;
            let mut end = left - 8;
            if let Some(spread) = cell.metrics.get(&metric) {
                let fill = colour(cell, &cell.column, place).filled();
                area.draw(&Rectangle::new([(left, y - 9), (x(spread.value).max(left + 1), y + 9)], fill))?;
                let low = x(spread.min);
                let high = x(spread.max);
                let whisker = [(low, y - 4), (low, y + 4), (low, y), (high, y), (high, y - 4), (high, y + 4)];
                if spread.count > 1 {
                    area.draw(&PathElement::new(whisker, TEXT_COLOUR))?;
                }
                end = high;
            }
            let Entry { value, ratio, within_noise, .. } = Entry::new(row, place, metric);
            let remark = if within_noise { "within noise".into() } else { ratio };
            let label = if remark.is_empty() { value } else { format!("{value} ({remark})") };
            area.draw_text(&label, &font(16, HPos::Left), (end + 8, y))?;
            y += LINE;
        }
    }
    area.present()?;
    drop(area);
    Ok(Some(Plot { name: metric.name(), svg }))
}
