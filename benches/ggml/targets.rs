//! What the kernels aim for, and how near they come.

use std::fmt::{self, Write};

use super::figures::{Figures, Ratio, geometric_mean};
use super::layer::{MANY_ROWS, PROMPT};
use super::records::Side;

pub const OF_READ: f64 = 0.9;
pub const OF_FMA_PEAK: f64 = 0.8;
/// A peer whose error for a prompt is this many times ours has rounded the weights again.
const ROUNDED_AGAIN: f64 = 1.1;

enum Aim<'a> {
    Each(f64),
    /// The same, but the cases for which this holds have met it too.
    EachUnless(f64, &'a dyn Fn(&Ratio) -> bool),
    Mean(f64),
    /// The row is for comparison.
    None,
}

pub fn section(figures: &Figures) -> Result<String, fmt::Error> {
    let ours = |other| figures.ratios(Side::Ours, other);
    let is_plain = |ratio: &Ratio| ratio.subject.format.is_some_and(|format| format.is_plain());
    let (plain, ggml): (Vec<_>, Vec<_>) = ours(Side::Ggml).into_iter().partition(is_plain);
    let (bf16, plain): (Vec<_>, Vec<_>) =
        plain.into_iter().partition(|it| it.subject.name == "bf16");
    let (ik, onnx) = (ours(Side::Ik), ours(Side::OnnxRuntime));
    // The aims were set without Q2_0, where ggml is slow enough to flatter a mean.
    let at = |m| those(&ggml, |ratio| ratio.case.m == m && ratio.subject.name != "q2_0");
    let codebooks = those(&at(1), |it| it.subject.format.is_some_and(|it| it.has_codebooks()));
    let streamed = those(&ours(Side::Read), |it| it.case.m == 1 && it.subject.should_stream());

    let is_over = |other, ratio: &Ratio, least| figures.over(other, ratio.case) >= Some(least);
    let reads = |ratio: &Ratio| is_over(Side::Read, ratio, OF_READ);
    let reads_or_is_more_exact = |ratio: &Ratio| {
        let [own, theirs] = [Side::Ours, Side::Ik].map(|side| figures.error(side, ratio.case));
        let is_more_exact = theirs > own.map(|error| ROUNDED_AGAIN * error);
        reads(ratio) || ratio.case.m >= MANY_ROWS && is_more_exact && ratio.value >= 1.0
    };
    let outruns_ik = |ratio: &Ratio| is_over(Side::Ik, ratio, 1.5);
    let rows = [
        ("ggml, quantized formats", Aim::EachUnless(1.15, &reads), ggml.clone()),
        ("the same without Q2_0, M = 1", Aim::Mean(2.0), at(1)),
        ("the same without Q2_0, M = 512", Aim::Mean(2.8), at(PROMPT)),
        ("ggml, codebooks, M = 1", Aim::EachUnless(2.0, &reads), codebooks),
        ("ggml, F16 and F32", Aim::EachUnless(1.0, &reads), plain),
        ("ggml, BF16, for which it may round the activations too", Aim::None, bf16),
        ("ik_llama.cpp", Aim::EachUnless(1.1, &reads_or_is_more_exact), ik.clone()),
        ("ik_llama.cpp", Aim::Mean(1.6), ik),
        ("candle", Aim::EachUnless(1.0, &reads), ours(Side::Candle)),
        ("ONNX Runtime", Aim::EachUnless(1.0, &reads), onnx),
        (
            "reading, M = 1, scalar codes of 3 bits or more",
            Aim::EachUnless(OF_READ, &outruns_ik),
            streamed,
        ),
        ("the tile's own instructions, M = 512, `i8`", Aim::None, ours(Side::TileLoop)),
        ("the int8 peak, M = 512, `i8`", Aim::None, figures.int8_shares()),
        ("the FMA peak, M = 512, `f32`", Aim::Each(OF_FMA_PEAK), figures.float_shares()),
        ("the best of all variants", Aim::Mean(0.9), figures.ratios(Side::Default, Side::Best)),
        ("ours on fewer threads", Aim::Each(0.97), figures.over_fewer_threads()),
        ("ours on one thread, M = 512, with two", Aim::None, figures.scaling(Side::Ours)),
        ("(the same for the int8 peak itself)", Aim::None, figures.scaling(Side::Int8Peak)),
    ];
    let mut text = String::from(
        "| our speed over that of | aim | met | geometric mean | lowest |\n|---|---|---|--:|---|\n",
    );
    for (name, aim, ratios) in rows {
        let lowest = ratios.iter().min_by(|a, b| a.value.total_cmp(&b.value));
        let mean = geometric_mean(ratios.iter().map(|ratio| ratio.value));
        let Some((mean, Ratio { case, value, .. })) = mean.zip(lowest) else { continue };
        let each = |least: f64, is_excused: &dyn Fn(&Ratio) -> bool| {
            let met = ratios.iter().filter(|it| it.value >= least || is_excused(it)).count();
            let mark = if met < ratios.len() { "**" } else { "" };
            (format!("{least} in each case"), format!("{mark}{met} of {}{mark}", ratios.len()))
        };
        let (aim, verdict) = match aim {
            Aim::Each(least) => each(least, &|_| false),
            Aim::EachUnless(least, is_excused) => each(least, is_excused),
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
    text += "\nA case that reads memory at 0.9 of its bandwidth has met its aim over a peer, and one that is 1.5 times as fast as\n\
             ik_llama.cpp has met that for reading. Where ik_llama.cpp rounds a prompt's weights again, 1 is enough.\n";
    Ok(text)
}

fn those<'a>(ratios: &[Ratio<'a>], keep: impl Fn(&Ratio) -> bool) -> Vec<Ratio<'a>> {
    ratios.iter().copied().filter(keep).collect()
}
