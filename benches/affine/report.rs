//! The comparison as a page.

use std::fmt::Write;

use nibblesmith::internal::{active_isa, device};

use super::{PEERS_EVERY, ROUNDS, Result};

/// The share of a copy's speed that every row should reach.
const AIM: f64 = 0.8;

pub struct Table {
    pub threads: usize,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub name: String,
    pub operation: &'static str,
    /// The bytes read and written.
    pub bytes: usize,
    pub seconds: f64,
    /// Our speed as a multiple of a copy's, and of each peer's. NaN for one that was not timed.
    pub copy: f64,
    pub peers: [f64; 2],
}

fn cell(ratio: f64) -> String {
    if ratio.is_nan() { String::new() } else { format!("{ratio:.2}") }
}

/// `peers` are their names and versions.
pub fn page(tables: &[Table], peers: Option<&str>) -> Result<String> {
    let mut page = format!(
        "# Affine quantization\n\n\
         Written by `NIBBLESMITH_PYTHON=python3 cargo bench --bench affine` on\n\
         {} ({}), with {}. Peers: {}.\n\n\
         The aims are {:.0}% of the speed of a plain copy, and to be no slower than either peer.\n\n\
         | threads | rows that reach that share | lowest share | lowest x PyTorch | lowest x ONNX Runtime |\n\
         |--:|--:|--:|--:|--:|\n",
        device().name,
        device().microarchitecture,
        active_isa()?,
        peers.unwrap_or("none"),
        100.0 * AIM
    );
    for Table { threads, rows } in tables {
        let lowest = |ratio: fn(&Row) -> f64| rows.iter().map(ratio).fold(f64::NAN, f64::min);
        writeln!(
            page,
            "| {threads} | {} of {} | {:.0}% | {} | {} |",
            rows.iter().filter(|row| row.copy >= AIM).count(),
            rows.len(),
            100.0 * lowest(|row| row.copy),
            cell(lowest(|row| row.peers[0])),
            cell(lowest(|row| row.peers[1]))
        )?;
    }
    write!(
        page,
        "\n## Method\n\n\
         Each tensor has about 2²⁵ elements. GB/s counts values and codes, read and written, but not\n\
         parameters. The copy is `memcpy` on as many threads, with the same bytes read plus written. The sides\n\
         alternate for {ROUNDS} rounds, the peers in one of {PEERS_EVERY}, and each figure is the median of the rounds' times or\n\
         ratios. The first call of an `Affine`, which checks and converts its parameters, is not timed.\n\n\
         PyTorch uses its quantized tensors for `f32` to 8 bits, and otherwise the `quantized_decomposed`\n\
         operations, eagerly, with a byte for each 4-bit code. Its results are allocated, but from pages that\n\
         are already mapped. ONNX Runtime writes to a bound output, and is not timed on `bf16`.\n"
    )?;
    for Table { threads, rows } in tables {
        write!(
            page,
            "\n## {threads} thread{}\n\n\
             | values, codes, granularity | operation | ms | GB/s | of a copy | x PyTorch | x ONNX Runtime |\n\
             |---|---|--:|--:|--:|--:|--:|\n",
            if *threads == 1 { "" } else { "s" }
        )?;
        for Row { name, operation, bytes, seconds, copy, peers } in rows {
            let (ms, speed, percent) = (seconds * 1e3, *bytes as f64 / seconds / 1e9, copy * 100.0);
            let peers = peers.map(cell).join(" | ");
            writeln!(
                page,
                "| {name} | {operation} | {ms:.1} | {speed:.1} | {percent:.0}% | {peers} |"
            )?;
        }
    }
    Ok(page)
}
