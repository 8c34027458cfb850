//! The comparison as a page, and as JSON.

use std::fmt::{self, Write};

use nibblesmith::internal::device;
use serde_json::json;

use super::subject::Peer;
use super::{BATCHES, CASE_TIME, Row, SIZE, Settings, Table, median};

pub fn page(tables: &[Table], settings: &Settings) -> Result<String, fmt::Error> {
    let is_tuned = tables.iter().flat_map(|table| &table.rows).any(|row| row.is_tuned);
    let mut page = format!(
        "# Against ggml and ONNX Runtime\n\n\
         Written by `cargo bench --bench ggml` on {} ({}).\n\n\
         ![Speed as a multiple of the peer's](ggml.svg)\n\n\
         N = K = {SIZE}, and {} MiB of weights rotate, so they come from memory. Activations are `i8`, quantized\n\
         within the time on both sides, except against plain floats and where a name says `f32`. Ours runs\n\
         {}. ggml is built for the same instruction set, and uses the fastest of its weight\n\
         layouts; it has no kernels for Q8_1 and Q8_K weights. `nbits_32_i8` is 4-bit `MatMulNBits` in groups of 32.\n\n\
         The two programs alternate for {} rounds, or for {} s if that is sooner. *Ratio* is our speed over the\n\
         peer's, as the median of the rounds, and in brackets between each side's fastest round. Speeds are\n\
         ours, and GB/s counts the file's bytes. Read bandwidth is that of the fastest of twelve plain loops.\n",
        device().name,
        device().microarchitecture,
        settings.weight_mib,
        if is_tuned { "the variants of a lock file" } else { "its default variants, untuned" },
        settings.rounds,
        CASE_TIME.as_secs(),
    );
    for table in tables {
        let bandwidth = median(&table.bandwidths);
        writeln!(page, "\n## {}\n\nRead bandwidth: {bandwidth:.1} GB/s.", table.title())?;
        for rows in table.rows.chunk_by(|a, b| a.peer == b.peer) {
            describe(rows, bandwidth, &mut page)?;
        }
    }
    Ok(page)
}

/// For `nibblesmith db import`. Our time comes from the rounds' ratio, as in the table.
pub fn json_lines(tables: &[Table]) -> String {
    let mut lines = String::new();
    for table in tables {
        for row in table.rows.iter().filter(|row| row.subject.peer == Peer::Ggml) {
            let theirs = median(&row.theirs);
            let object = json!({
                "peer": row.peer, "format": row.subject.name, "activations": row.subject.activations,
                "isa": table.isa.name(), "m": row.m, "n": SIZE, "k": SIZE, "threads": table.threads,
                "median_us": theirs, "ours_us": theirs / row.ratio(),
            });
            lines += &format!("{object}\n");
        }
    }
    lines
}

/// `rows` have one peer.
fn describe(rows: &[Row], bandwidth: f64, page: &mut String) -> fmt::Result {
    let heads = BATCHES.map(|m| {
        format!(" M = {m}: ratio | {} |", if m == 1 { "GB/s, of read" } else { "GFLOP/s" })
    });
    writeln!(page, "\n| against {} |{}", rows[0].peer, heads.concat())?;
    writeln!(page, "|---|{}", "--:|".repeat(2 * BATCHES.len()))?;
    for rows in rows.chunks(BATCHES.len()) {
        let cells: String = rows.iter().map(|row| cells(row, bandwidth)).collect();
        writeln!(page, "| {} |{cells}", rows[0].subject.name)?;
    }
    if rows[0].subject.peer != Peer::Ggml {
        return Ok(());
    }
    let mut summary = |name: &str, of: fn(&[f64]) -> f64| {
        let ratios = |m| Vec::from_iter(rows.iter().filter(|row| row.m == m).map(Row::ratio));
        let cells = BATCHES.map(|m| format!(" **{:.2}** | |", of(&ratios(m))));
        writeln!(page, "| **{name}** |{}", cells.concat())
    };
    summary("geometric mean", |ratios| {
        (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
    })?;
    // A format that ggml has no SIMD for moves the mean, but not this.
    summary("median", median)?;
    summary("least", least)
}

fn cells(row: &Row, bandwidth: f64) -> String {
    let (ours, best) = (median(&row.ours), least(&row.theirs) / least(&row.ours));
    let read = row.subject.file_bytes as f64 / ours / 1e3;
    let speed = match row.m {
        1 => format!("{read:.1}, {:.0}%", 100.0 * read / bandwidth),
        m => format!("{:.0}", (2 * m * SIZE * SIZE) as f64 / ours / 1e3),
    };
    format!(" {:.2} ({best:.2}) | {speed} |", row.ratio())
}

fn least(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::INFINITY, f64::min)
}
