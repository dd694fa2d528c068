//! Formats numbers for people. The values are assumed to be finite.

/// Gives three significant figures, or a whole number with thousands separators.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        ..0.9995 => format!("{value:.3}"),
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        size => format!("{}{}", if value < 0.0 { "-" } else { "" }, indicatif::HumanCount(size.round() as u64)),
    }
}
