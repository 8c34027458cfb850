//! The page and the plot.

use std::fmt::Write;

use nibblesmith::internal::{active_isa, device};
use nibblesmith_tuner::plots::Heading;
use nibblesmith_tuner::plots::axis::Axis;
use nibblesmith_tuner::plots::canvas::{self, INK, TOP, WIDTH};
use plotters::style::text_anchor::HPos;

use crate::Result;
use crate::against_iree::{Comparison, GROUP, K, N, Row};
use crate::model::{BATCHES, Point, TOKENS};

const PANEL_HEIGHT: i32 = 400;

fn hardware() -> Result<String> {
    let (device, isa) = (device(), active_isa()?);
    Ok(format!("one thread of {} ({}), with {isa}", device.name, device.microarchitecture))
}

pub fn page(iree: &Comparison, points: &[Point], rounds: usize) -> Result<String> {
    let mut page = format!(
        "# Activation modes\n\n\
         Written by `NIBBLESMITH_PYTHON=python3 cargo bench --bench modes` on\n{}.\n\
         The sides alternate for {rounds} rounds, and each figure is the median of the rounds' times or\n\
         ratios. [Numerics](../docs/numerics.md) defines the modes.\n\n\
         ## Against {}\n\n\
         u4 weights with a float scale and zero point for each {GROUP}, N = {N} and K = {K}. Each side\n\
         has one copy of the weights, and is timed on the second of two runs. The aims for `i16` are 2x\n\
         the faster of IREE's forms at M = 1 and 5x at M = 32, and with VNNI 1.4x our `f32` at M = 32.\n\n\
         | M | IREE f32, ms | IREE reassociated, ms | `f32`, ms | `i16`, ms | x IREE | x `f32` |\n\
         |--:|--:|--:|--:|--:|--:|--:|\n",
        hardware()?,
        iree.version
    );
    for Row { m, seconds, ratios: [over_iree, over_f32] } in &iree.rows {
        let times = seconds.map(|seconds| format!("{:.2}", seconds * 1e3)).join(" | ");
        writeln!(page, "| {m} | {times} | {over_iree:.2} | {over_f32:.2} |")?;
    }
    write!(
        page,
        "\n## Error against speed\n\n\
         ![Error against speed](modes.svg)\n\n\
         The linear layers of three blocks of SmolLM2-135M-Instruct, and what enters them on {TOKENS}\n\
         tokens of text. `int8` has a scale for each row, and `u4` a scale and a zero point for each 64\n\
         weights. For `quantized`, each layer's activations become `u8` over their whole range, outside\n\
         the timing.\n\n\
         Errors are RMS, relative to the product in `f64`, over all tokens but the first. The mode's is\n\
         against the quantized weights, and the total against the model's own. Each is the median over\n\
         the layers, with the worst layer's in brackets.\n\n\
         | weights | mode | the mode's error | total error | GFLOP/s, M = 1 | GFLOP/s, M = {TOKENS} |\n\
         |---|---|--:|--:|--:|--:|\n"
    )?;
    for Point { weights, mode, errors, gflops: [one, many] } in points {
        let [own, total] = errors.map(|[median, worst]| format!("{median:.1e} ({worst:.1e})"));
        writeln!(page, "| {weights} | `{mode}` | {own} | {total} | {one:.0} | {many:.0} |")?;
    }
    Ok(page)
}

pub fn plot(points: &[Point]) -> Result<String> {
    let title = "Error against speed, by activation mode".into();
    let heading = Heading {
        title,
        subtitle: format!("SmolLM2-135M-Instruct on {}", hardware()?),
        has_busy: false,
    };
    let (top, width) = (TOP + 24, WIDTH / 2);
    let error = |point: &Point| point.errors[0][0];
    let schemes = || points.chunk_by(|a, b| a.weights == b.weights).enumerate();
    Ok(canvas::svg(&heading, (WIDTH, top + PANEL_HEIGHT), |canvas| {
        for (series, points) in schemes() {
            let at = (22 + 130 * series as i32, TOP + 10);
            canvas.marker(series, at)?;
            let name = format!("{} weights", points[0].weights);
            canvas.text(&name, (at.0 + 12, at.1), HPos::Left, INK)?;
        }
        for (batch, m) in BATCHES.into_iter().enumerate() {
            let left = width * batch as i32;
            canvas.text(&format!("M = {m}"), (left + 86, top + 12), HPos::Left, INK)?;
            // With room for the labels.
            let x = Axis::from_zero(points.iter().map(|point| 1.1 * point.gflops[batch]));
            let chart = canvas.chart(
                (left, top + 18),
                (width, PANEL_HEIGHT - 22),
                (x, "throughput (GFLOP/s)"),
                (
                    Axis::logarithmic(points.iter().map(|point| 1e6 * error(point))),
                    "the mode's RMS error (millionths)",
                ),
            )?;
            for (series, points) in schemes() {
                for point in points {
                    let at = chart.backend_coord(&(point.gflops[batch], 1e6 * error(point)));
                    canvas.marker(series, at)?;
                    // Above and below, since the two schemes' points are often neighbours.
                    canvas.text(
                        point.mode,
                        (at.0, at.1 + [-14, 15][series % 2]),
                        HPos::Center,
                        INK,
                    )?;
                }
            }
        }
        Ok(())
    })?)
}
