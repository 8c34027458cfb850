//! What `quantize` ends with: each tensor's format and error, and the sums.

use std::rc::Rc;

use anyhow::Result;
use nibblesmith_quantize::Errors;
use nibblesmith_quantize::calibration::Calibration;
use nibblesmith_quantize::format::Format;
use nibblesmith_quantize::source::{Source, weights};
use serde::Serialize;

use super::plots::{duration, rounded};
use crate::base::{console, lists};

#[derive(Serialize)]
struct Line<'a> {
    tensor: &'a str,
    shape: [usize; 2],
    format: &'a str,
    bytes: u64,
    error: f64,
    /// With each column counting for its input's mean square, and after error feedback.
    weighted_error: Option<f64>,
    divergence: Option<f64>,
    #[serde(skip)]
    weights: u64,
}

#[derive(Serialize)]
struct Totals {
    /// Of all tensors.
    bytes: u64,
    bits: f64,
    divergence: Option<f64>,
    token_us: Option<f64>,
}

pub struct Summary<'a> {
    source: &'a Source,
    lines: Vec<Line<'a>>,
    totals: Totals,
}

impl<'a> Summary<'a> {
    /// There is one of `formats` and of `errors` for each matrix that was quantized.
    pub fn new(
        source: &'a Source,
        formats: &'a [Rc<Format>],
        errors: &[Errors],
        calibration: &Calibration,
        token_us: Option<f64>,
    ) -> Self {
        let lines =
            source.matrices().zip(formats).zip(errors).map(|((matrix, format), errors)| Line {
                tensor: matrix.name(),
                shape: matrix.shape(),
                format: format.name(),
                bytes: format.bytes(matrix),
                error: errors.relative()[0],
                weighted_error: calibration.covers(matrix).then(|| errors.relative()[1]),
                divergence: calibration.sensitivity(matrix).map(|it| it * errors.weighted[0]),
                weights: weights(matrix),
            });
        let (lines, (weights, copied)) = (Vec::from_iter(lines), source.totals());
        let bytes = copied + lines.iter().map(|line| line.bytes).sum::<u64>();
        let divergence = lines.iter().filter_map(|line| line.divergence).reduce(|a, b| a + b);
        let totals =
            Totals { bytes, bits: 8.0 * bytes as f64 / weights as f64, divergence, token_us };
        Self { source, lines, totals }
    }

    pub fn print(&self, json: bool) -> Result<()> {
        let Self { source, lines, totals } = self;
        for (reason, all) in lists::grouped(source.model.skipped(), |it| it.reason()) {
            let (count, first) = (all.len(), all[0].name());
            console::note(format_args!(
                "note: {count} copied as they are, such as {first:?}: {reason}"
            ));
        }
        if json {
            lines.iter().try_for_each(console::print_json)?;
            return console::print_json(totals);
        }
        let percent = |error: f64| format!("{:.2}", 100.0 * error);
        let rows = lines.iter().map(|line| {
            vec![
                console::printable(line.tensor),
                format!("{}x{}", line.shape[0], line.shape[1]),
                line.format.into(),
                percent(line.error),
                line.weighted_error.map_or("-".into(), percent),
            ]
        });
        console::print_table(
            &["tensor", "shape", "format", "error %", "weighted %"],
            &Vec::from_iter(rows),
        )?;

        let all: u64 = lines.iter().map(|line| line.weights).sum();
        let by_format = lists::grouped(lines, |line| line.format).into_iter();
        let mut shares = Vec::from_iter(
            by_format
                .map(|(format, lines)| (lines.iter().map(|it| it.weights).sum::<u64>(), format)),
        );
        shares.sort_by_key(|share| std::cmp::Reverse(share.0));
        let share = |(own, format): &(u64, &str)| {
            format!("{:.1}% {format}", 100.0 * *own as f64 / all as f64)
        };
        console::print(format_args!("\n{}", Vec::from_iter(shares.iter().map(share)).join(", ")))?;
        let mut sums =
            format!("{:.1} MB, {:.3} bits a weight", totals.bytes as f64 / 1e6, totals.bits);
        sums.extend(
            totals.divergence.map(|it| format!(", an estimated KL divergence of {}", rounded(it))),
        );
        sums.extend(totals.token_us.map(|it| format!(", {} of matmuls a token", duration(it))));
        console::print(sums)
    }
}
