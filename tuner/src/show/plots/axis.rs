//! Axes with round ticks.

use std::ops::Range;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint, Ranged};

const MAX_TICKS: usize = 7;

#[derive(Clone)]
pub struct Axis {
    pub low: f64,
    pub high: f64,
    pub ticks: Vec<f64>,
    is_logarithmic: bool,
}

impl Axis {
    /// From zero to a little above the greatest of `values`, which are positive.
    pub fn from_zero(values: impl IntoIterator<Item = f64>) -> Self {
        let high = 1.08 * extent(values).1;
        Self { low: 0.0, high, ticks: even_ticks(0.0, high), is_logarithmic: false }
    }

    /// A little wider than `values`, which are positive.
    pub fn logarithmic(values: impl IntoIterator<Item = f64>) -> Self {
        let (least, most) = extent(values);
        let margin = (most / least).powf(0.06).max(1.02);
        let (low, high) = (least / margin, most * margin);
        let ticks = match high / low {
            ..3.0 => even_ticks(low, high),
            ..10.0 => decade_ticks(low, high, &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0]),
            ..500.0 => decade_ticks(low, high, &[1.0, 2.0, 5.0]),
            _ => decade_ticks(low, high, &[1.0]),
        };
        Self { low, high, ticks, is_logarithmic: true }
    }

    /// Logarithmic, with ticks at powers of two.
    pub fn binary(values: impl IntoIterator<Item = f64>) -> Self {
        let (least, most) = extent(values);
        let (first, last) = (least.log2().floor() as i32, most.log2().ceil() as i32);
        let powers = (first..=last).step_by(((last - first) as usize + 1).div_ceil(10));
        let (low, high) = (2f64.powi(first) / 1.25, 2f64.powi(last) * 1.25);
        Self {
            low,
            high,
            ticks: powers.map(|power| 2f64.powi(power)).collect(),
            is_logarithmic: true,
        }
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (start, end): (i32, i32)) -> i32 {
        let scaled = |value: f64| if self.is_logarithmic { value.ln() } else { value };
        let share = (scaled(*value) - scaled(self.low)) / (scaled(self.high) - scaled(self.low));
        start + (share.clamp(0.0, 1.0) * f64::from(end - start)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.low..self.high
    }
}

/// The text of a tick, without the rounding noise of its last digits.
pub fn label(tick: &f64) -> String {
    (*tick as f32).to_string()
}

fn extent(values: impl IntoIterator<Item = f64>) -> (f64, f64) {
    let pairs = values.into_iter().map(|value| (value, value));
    pairs.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((1.0, 1.0))
}

fn even_ticks(low: f64, high: f64) -> Vec<f64> {
    let least_step = (high - low) / MAX_TICKS as f64;
    let steps = [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powf(least_step.log10().floor()));
    let step = steps.into_iter().find(|step| *step >= least_step).unwrap_or(10.0 * steps[0]);
    ((low / step).ceil() as i64..=(high / step) as i64).map(|index| index as f64 * step).collect()
}

fn decade_ticks(low: f64, high: f64, digits: &[f64]) -> Vec<f64> {
    let decades = low.log10().floor() as i32..=high.log10().floor() as i32;
    let ticks =
        decades.flat_map(|decade| digits.iter().map(move |digit| digit * 10f64.powi(decade)));
    ticks.filter(|tick| (low..=high).contains(tick)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_never_absent() {
        let labels = |axis: Axis| Vec::from_iter(axis.ticks.iter().map(label)).join(" ");
        assert_eq!(labels(Axis::from_zero([130.0])), "0 50 100");
        assert_eq!(labels(Axis::logarithmic([1.0, 1.32])), "1 1.1 1.2 1.3");
        assert_eq!(labels(Axis::logarithmic([3.0, 400.0])), "5 10 20 50 100 200 500");
        assert_eq!(labels(Axis::binary([1.0, 5.0])), "1 2 4 8");
        for power in -12..12 {
            for span in [1.0, 1.3, 2.7, 9.0, 1e5] {
                let least = 3.1 * 10f64.powi(power);
                assert!((2..=12).contains(&Axis::logarithmic([least, least * span]).ticks.len()));
            }
        }
    }
}
