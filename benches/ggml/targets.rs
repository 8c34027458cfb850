//! What the kernels aim for, and how near they come.

use std::fmt::{self, Write};

use super::figures::{Figures, Ratio, geometric_mean};
use super::layer::PROMPT;
use super::records::Side;

pub const OF_READ: f64 = 0.9;
pub const OF_ARITHMETIC: f64 = 0.85;
pub const OF_ONE_THREAD: f64 = 1.85;

enum Aim {
    Each(f64),
    Mean(f64),
    /// The row is for comparison.
    None,
}

pub fn section(figures: &Figures) -> Result<String, fmt::Error> {
    let ours = |other| figures.ratios(Side::Ours, other);
    let (ggml, onnx) = (ours(Side::Ggml), ours(Side::OnnxRuntime));
    let alone = |m| those(&ggml, |ratio| (ratio.case.m, ratio.case.threads) == (m, 1));
    let with = |mode| those(&onnx, |ratio| ratio.subject.activations == mode);
    let streamed = those(&ours(Side::Read), |ratio| ratio.subject.should_stream());
    let rows = [
        ("ggml", Aim::Each(1.0), ggml.clone()),
        ("ggml", Aim::Mean(2.2), ggml.clone()),
        ("ggml, M = 1, one thread", Aim::Mean(1.4), alone(1)),
        ("ggml, M = 512, one thread", Aim::Mean(2.2), alone(PROMPT)),
        ("candle", Aim::Each(1.0), ours(Side::Candle)),
        ("ONNX Runtime", Aim::Each(1.0), onnx.clone()),
        ("ONNX Runtime, `i8`", Aim::Mean(2.0), with("i8")),
        ("ONNX Runtime, `f32`", Aim::Mean(1.1), with("f32")),
        ("reading, M = 1, scalar codes of 3 bits or more", Aim::Each(OF_READ), streamed),
        (
            "the tile's own instructions, M = 512, `i8`",
            Aim::Each(OF_ARITHMETIC),
            ours(Side::TileLoop),
        ),
        ("the int8 peak, M = 512, `i8`", Aim::None, figures.int8_shares()),
        ("the FMA peak, M = 512, `f32`", Aim::Each(OF_ARITHMETIC), figures.float_shares()),
        ("the best of all variants", Aim::Mean(0.9), figures.ratios(Side::Default, Side::Best)),
        (
            "ours on one thread, M = 512, with two",
            Aim::Each(OF_ONE_THREAD),
            figures.scaling(Side::Ours),
        ),
        ("(the same for the int8 peak itself)", Aim::None, figures.scaling(Side::Int8Peak)),
    ];
    let mut text = String::from(
        "| our speed over that of | aim | met | geometric mean | lowest |\n|---|---|---|--:|---|\n",
    );
    for (name, aim, ratios) in rows {
        let lowest = ratios.iter().min_by(|a, b| a.value.total_cmp(&b.value));
        let mean = geometric_mean(ratios.iter().map(|ratio| ratio.value));
        let Some((mean, Ratio { case, value, .. })) = mean.zip(lowest) else { continue };
        let (aim, verdict) = match aim {
            Aim::Each(least) => {
                let met = ratios.iter().filter(|ratio| ratio.value >= least).count();
                let mark = if met < ratios.len() { "**" } else { "" };
                (format!("{least} in each case"), format!("{mark}{met} of {}{mark}", ratios.len()))
            }
            Aim::Mean(least) => (
                format!("{least} in the mean"),
                if mean >= least { "yes" } else { "**no**" }.into(),
            ),
            Aim::None => Default::default(),
        };
        let place =
            format!("{}, {}, M = {}, threads: {}", case.subject, case.model, case.m, case.threads);
        writeln!(text, "| {name} | {aim} | {verdict} | {mean:.2} | {value:.2} ({place}) |")?;
    }
    Ok(text)
}

fn those<'a>(ratios: &[Ratio<'a>], keep: impl Fn(&Ratio) -> bool) -> Vec<Ratio<'a>> {
    ratios.iter().copied().filter(keep).collect()
}
