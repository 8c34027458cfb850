//! The comparison as a page, and as JSON.

use std::fmt::{self, Write};

use nibblesmith::internal::device;
use serde_json::json;

use super::figures::{Figures, Setting, geometric_mean, pick, title};
use super::layer::{BATCHES, MANY_ROWS, MODELS, PROMPT};
use super::records::{PEERS, Series, Side, median};
use super::side::LONGEST_US;
use super::subject::Subject;
use super::{defaults, targets};

pub fn page(figures: &Figures, stem: &str) -> Result<String, fmt::Error> {
    let version =
        |peer| Some(format!("{} {}", Side::name(peer), figures.of(peer).next()?.notes.detail));
    let mut page = format!(
        "# Matmul against the peers\n\n\
         Written by `NIBBLESMITH_ISA={} cargo bench --bench ggml` on {} ({}).\n\
         The peers are {}. Misses are in bold.\n\n{}\n\
         ![Speed as a multiple of each peer's]({stem}.svg)\n\n\
         ![Speed as a share of the machine's limits]({stem}-limits.svg)\n\n{}",
        figures.isa,
        device().name,
        device().microarchitecture,
        Vec::from_iter(PEERS.into_iter().filter_map(version)).join(", "),
        targets::section(figures)?,
        method(figures),
    );
    for setting in figures.settings() {
        writeln!(page, "\n## {}", title(setting))?;
        for peer in [Side::Ggml, Side::Ik, Side::OnnxRuntime] {
            table(figures, peer, setting, &mut page)?;
        }
    }
    Ok(page)
}

fn method(figures: &Figures) -> String {
    let ours = || figures.of(Side::Ours);
    let is_tuned = ours().any(|series| series.notes.detail == "tuned");
    let rounds = || ours().map(|series| series.rounds.len());
    let shapes = MODELS.each_ref().map(|model| {
        format!("{} has {}", model.name, model.shapes.map(|shape| shape.to_string()).join(", "))
    });
    format!(
        "## Method\n\n\
         A case is the seven matrices of one layer, as far as their rows are whole blocks. In N x K,\n\
         {}. From M = {MANY_ROWS} on, the two largest of Llama are left out.\n\
         At least {} MiB of weights take turns, so they come from memory. Activations are `i8`, quantized within\n\
         the time on every side, except for plain floats and where a name says `f32`. `nbits_32_i8` is 4-bit\n\
         `MatMulNBits` in groups of 32.\n\n\
         Ours runs {}. ggml and candle are built for the same instructions; ik_llama.cpp's\n\
         wheel is for AVX2, and is timed only beside ours for AVX2. Each peer gets its\n\
         fastest weight layout that gives right results, for each shape. A peer that would need over {} s for a round multiplies by fewer\n\
         rows of weights, and its time is scaled up. Sides and limits alternate for {} to {} rounds, and each\n\
         ratio is the median of the rounds' ratios. With one thread, all use the same processor. The error is the relative RMS of the first outputs against\n\
         sums in `f64` of the same quantized weights, at M = {PROMPT}. Where a cell is empty, the peer's result was wrong.\n\n\
         *Read* is the fastest of twelve plain loops over memory, and we count the file's bytes. The *tile loop*\n\
         has the vector arithmetic that the default tile was traced to execute, on registers alone and with no\n\
         dependencies. The peaks are loops of bare multiply-adds. The best of all variants is searched for {} drawn\n\
         formats at each M, on at most {} rows of weights.\n",
        shapes.join(";\n"),
        ours().map(|series| series.weight_bytes >> 20).min().unwrap_or(0),
        if is_tuned { "a lock file's variants" } else { "its defaults, untuned" },
        LONGEST_US / 1e6,
        rounds().min().unwrap_or(0),
        rounds().max().unwrap_or(0),
        defaults::FORMATS,
        defaults::MOST_ROWS,
    )
}

/// Each subject that `peer` has.
fn table(figures: &Figures, peer: Side, setting: Setting, page: &mut String) -> fmt::Result {
    let ratios = figures.ratios(Side::Ours, peer);
    if ratios.is_empty() {
        return Ok(());
    }
    let heads = BATCHES.map(|m| format!(" M = {m} |")).concat();
    writeln!(page, "\nOur speed over that of {}:\n", peer.name())?;
    writeln!(
        page,
        "| format |{heads} GB/s, M = 1 | GFLOP/s, M = {PROMPT} | error, % | the peer's |"
    )?;
    writeln!(page, "|---|{}", "--:|".repeat(BATCHES.len() + 4))?;
    for subject in figures.subjects {
        let series = |side, m| figures.of(side).find(|series| series.case.is(subject, setting, m));
        let of_peer = BATCHES.into_iter().find_map(|m| series(peer, m));
        let [Some(one), Some(many), Some(_)] =
            [series(Side::Ours, 1), series(Side::Ours, PROMPT), of_peer]
        else {
            continue;
        };
        let [own, theirs] = [Some(many), series(peer, PROMPT)].map(|series| {
            let error = series.and_then(|series| series.notes.error);
            error.map_or(String::new(), |error| format!("{:.3}", 100.0 * error))
        });
        let cells = BATCHES.map(|m| cell(pick(&ratios, subject, setting, m))).concat();
        let (read, product) = (speed(subject, one), speed(subject, many));
        writeln!(
            page,
            "| {} |{cells} {read:.1} | {product:.0} | {own} | {theirs} |",
            subject.name
        )?;
    }
    let mean =
        |m| geometric_mean(figures.subjects.iter().filter_map(|it| pick(&ratios, it, setting, m)));
    writeln!(page, "| *geometric mean* |{} | | | |", BATCHES.map(|m| cell(mean(m))).concat())
}

fn cell(ratio: Option<f64>) -> String {
    match ratio {
        Some(ratio) if ratio < 1.0 => format!(" **{ratio:.2}** |"),
        Some(ratio) => format!(" {ratio:.2} |"),
        None => " |".into(),
    }
}

/// GB/s for one row, and otherwise GFLOP/s.
fn speed(subject: &Subject, series: &Series) -> f64 {
    let (m, shapes) = (series.case.m, series.case.shapes.iter());
    let work =
        shapes.map(|&it| it.count * if m == 1 { subject.bytes(it) } else { 2 * m * it.weights() });
    work.sum::<usize>() as f64 / median(series.times(None)) / 1e3
}

/// For `nibblesmith db import`. Our time comes from the rounds' ratio, as in the tables.
pub fn json_lines(figures: &Figures) -> String {
    let mut lines = String::new();
    for peer in [Side::Ggml, Side::Ik, Side::Candle] {
        for ratio in figures.ratios(Side::Ours, peer) {
            let (subject, case) = (ratio.subject, ratio.case);
            let (Some(ours), Some(theirs)) =
                (figures.find(Side::Ours, case), figures.find(peer, case))
            else {
                continue;
            };
            for (index, shape) in case.shapes.iter().enumerate() {
                let time = median(theirs.times(Some(index)));
                let object = json!({
                    "peer": format!("{} {}", peer.name(), theirs.notes.detail), "format": subject.name,
                    "activations": subject.activations, "isa": figures.isa.name(), "m": case.m,
                    "n": shape.n, "k": shape.k, "threads": case.threads,
                    "median_us": time, "ours_us": time / ours.speed_over(theirs, Some(index)),
                });
                lines += &format!("{object}\n");
            }
        }
    }
    lines
}
