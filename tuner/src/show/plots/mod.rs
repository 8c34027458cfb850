//! SVG plots. They know numbers and labels, and nothing of the database.

pub mod axis;
pub mod canvas;
pub mod curves;
pub mod grid;
pub mod progress;
pub mod ratios;
pub mod tiles;
pub mod tradeoff;

/// What a plot says about itself, so that its file can stand alone.
pub struct Heading {
    pub title: String,
    pub subtitle: String,
    /// Whether any of its figures has the [`BUSY_MARK`], which it then explains.
    pub has_busy: bool,
}

/// Follows a figure that was timed on a busy machine.
pub const BUSY_MARK: &str = "*";

/// Three significant digits, or all those before the point.
pub fn rounded(value: f64) -> String {
    let decimals = (2.0 - (1.0005 * value).log10().floor()).clamp(0.0, 6.0) as usize;
    format!("{value:.decimals$}")
}

pub fn times(ratio: f64) -> String {
    format!("{ratio:.2}×")
}

pub fn duration(microseconds: f64) -> String {
    match microseconds {
        ..999.5 => format!("{} µs", rounded(microseconds)),
        ..999.5e3 => format!("{} ms", rounded(microseconds / 1e3)),
        _ => format!("{} s", rounded(microseconds / 1e6)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(
            [0.01234, 9.999, 63.44, 4096.4].map(rounded),
            ["0.0123", "10.0", "63.4", "4096"]
        );
        assert_eq!([529.3, 999.7, 2.5e6].map(duration), ["529 µs", "1.00 ms", "2.50 s"]);
    }
}
