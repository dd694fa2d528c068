//! Plots throughput, failures and latency against the offered rate. Only the cells of a ramp have the steps that this
//! needs.

use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::number::figure;
use super::plot::{FONT, PLOT_WIDTH, Plot, TEXT_COLOUR, colour};
use crate::lab::load::{Summary, ramp};
use crate::lab::tune::Comparison;

const GUIDE: RGBColor = RGBColor(120, 126, 134);

struct Curve {
    label: Option<String>,
    colour: RGBColor,
    dashed: bool,
    points: Vec<(f64, f64)>,
}

pub fn draw(comparison: &Comparison) -> anyhow::Result<Vec<Plot>> {
    let curves = |is_main: bool, height: fn(&Summary) -> f64| -> Vec<Curve> {
        let curve = |(place, cell): (usize, &crate::lab::tune::Cell)| {
            let steps = cell.typical_sample()?.steps.iter();
            let points: Vec<_> = steps.filter_map(|step| Some((step.rate?, height(step)))).collect();
            let label = is_main.then(|| cell.name());
            let colour = colour(cell, &cell.name(), place);
            points.iter().any(|point| point.1 > 0.0).then_some(Curve { label, colour, dashed: !is_main, points })
        };
        comparison.cells.iter().enumerate().filter_map(curve).collect()
    };
    let guide = |label: &str, points| Curve { label: Some(label.into()), colour: GUIDE, dashed: true, points };
    let max_of = |curves: &[Curve], of: fn(&(f64, f64)) -> f64| {
        curves.iter().flat_map(|curve| &curve.points).map(of).fold(0.0, f64::max)
    };

    let mut rates = curves(true, |step| step.tps);
    if rates.is_empty() {
        return Ok(Vec::new());
    }
    let right = max_of(&rates, |point| point.0) * 1.03;
    let failures = curves(false, |step| step.failed as f64 / step.seconds);
    let failure_label = if failures.is_empty() { "failed: none" } else { "failed (dashed)" };
    rates.extend(failures);
    rates.push(guide(failure_label, Vec::new()));
    let top = max_of(&rates, |point| point.1) * 1.15;
    let title = format!("{}: successful against attempted", comparison.name);
    let throughput = chart(&title, "successful requests a second", right, 0.0..top, &rates)?;

    let mut times = curves(true, |step| step.latency_ms.mean.max(0.1));
    times.push(guide("100 ms limit", vec![(0.0, ramp::MAX_MEAN_MS), (right, ramp::MAX_MEAN_MS)]));
    let top = max_of(&times, |point| point.1) * 3.0;
    let title = format!("{}: response time against rate", comparison.name);
    let latency = chart(&title, "mean response, ms", right, (0.1..top).log_scale(), &times)?;
    Ok(vec![Plot { name: "throughput".into(), svg: throughput }, Plot { name: "latency".into(), svg: latency }])
}

fn chart<Y>(title: &str, y_label: &str, right: f64, y_range: Y, curves: &[Curve]) -> anyhow::Result<String>
where
    Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    const HEIGHT: u32 = 370;
    const LEGEND_COLUMNS: usize = 3;
    let labelled: Vec<_> = curves.iter().filter_map(|curve| Some((curve.label.as_ref()?, curve.colour))).collect();
    let legend_height = 22 * labelled.len().div_ceil(LEGEND_COLUMNS) as u32 + 8;
    let font = |size| (FONT, size).into_font().color(&TEXT_COLOUR);

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (PLOT_WIDTH, HEIGHT + legend_height)).into_drawing_area();
    area.fill(&WHITE)?;
    area.draw_text(title, &font(19), (14, 12))?;
    let mut builder = ChartBuilder::on(&area);
    builder.margin_top(44).margin_right(28).margin_left(10).margin_bottom(legend_height + 6);
    let mut chart = builder.x_label_area_size(46).y_label_area_size(72).build_cartesian_2d(0.0..right, y_range)?;
    let tick = |value: &f64| if *value >= 100.0 { figure(*value) } else { ((value * 10.0).round() / 10.0).to_string() };
    let mut mesh = chart.configure_mesh();
    mesh.x_labels(7).y_labels(7).max_light_lines(0).bold_line_style(TEXT_COLOUR.mix(0.1)).axis_style(GUIDE);
    mesh.label_style(font(15)).x_label_formatter(&tick).y_label_formatter(&tick);
    mesh.x_desc("attempted requests a second").y_desc(y_label).draw()?;
    for Curve { points, colour, dashed, .. } in curves {
        if *dashed {
            chart.draw_series(DashedLineSeries::new(points.clone(), 6, 4, colour.into()))?;
        } else {
            chart.draw_series(LineSeries::new(points.clone(), colour.filled().stroke_width(2)).point_size(3))?;
        }
    }
    for (place, (label, colour)) in labelled.into_iter().enumerate() {
        let x = 82 + 175 * (place % LEGEND_COLUMNS) as i32;
        let y = HEIGHT as i32 + 22 * (place / LEGEND_COLUMNS) as i32;
        area.draw(&Rectangle::new([(x, y + 6), (x + 16, y + 10)], colour.filled()))?;
        area.draw_text(label, &font(15), (x + 22, y + 3))?;
    }
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
