//! Defines the type, size and colours that all plots share. Plots are drawn on a white background.

use plotters::style::RGBColor;

use crate::lab::tune::Cell;

/// These colours stay distinct with any kind of colour blindness (Okabe and Ito).
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(213, 94, 0),
    RGBColor(140, 140, 140),
    RGBColor(86, 180, 233),
];
pub const TEXT_COLOUR: RGBColor = RGBColor(32, 38, 46);
pub const FONT: &str = "sans-serif";
pub const PLOT_WIDTH: u32 = 620;

pub struct Plot {
    /// The file is named after the comparison and this name.
    pub name: String,
    pub svg: String,
}

/// A server has the same colour in every plot. Other cells are coloured by their position.
pub fn colour(cell: &Cell, label: &str, place: usize) -> RGBColor {
    COLOURS[if label == cell.server.name() { cell.server as usize } else { place % COLOURS.len() }]
}
