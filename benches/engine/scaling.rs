//! Time and memory when a product grows.

use std::fmt::Write;

use nibblesmith::formats::{Q1_0, Q4K};
use nibblesmith::internal::scratch_bytes;
use nibblesmith::{Context, Kernel, Scheme};

use crate::{Linear, Result, blocks, floats, mib, race};

/// Rows after which weights repeat. It is prime, so an index that wraps around finds other weights.
const PERIOD: usize = 1021;

pub fn section() -> Result<String> {
    let mut text = String::from(
        "## Growth\n\nSpeeds stay level if time grows with the work. At M = 1 only the first matrix of each format fits the\n\
         last cache. Weights repeat every 1021 rows, and every result is checked against a matrix of just those.\n\n\
         | format | M | N | K | G multiply-adds/s | packing, G weights/s | packed / file | scratch, MiB |\n|---|--:|--:|--:|--:|--:|--:|--:|\n",
    );
    text += &rows::<Q4K>(4096, 4096, &[1, 512, 5120])?;
    text += &rows::<Q4K>(40960, 4096, &[1, 512])?;
    text += &rows::<Q4K>(4096, 40960, &[1, 512])?;
    text += &rows::<Q1_0>(4096, 4096, &[1, 16])?;
    // Over 2^32 weights.
    Ok(text + &rows::<Q1_0>(66000, 65536, &[1, 16])?)
}

fn rows<S: Scheme>(n: usize, k: usize, batches: &[usize]) -> Result<String> {
    let period = blocks::<S>(PERIOD * k);
    let mut bytes = period.repeat(n.div_ceil(PERIOD));
    bytes.truncate(period.len() / PERIOD * n);
    let short = Linear::pack_as(S::NAME, &period, [PERIOD, k])?;
    let mut w = short.clone();
    let [packing] = race([&mut || Linear::pack_as(S::NAME, &bytes, [n, k]).map(|new| w = new)])?;
    let mut text = String::new();
    for &m in batches {
        let (x, mut y, mut context) = (floats(m * k), vec![0.0; m * n], Context::new());
        let [seconds] = race([&mut || context.matmul(&w, &x, &mut y)])?;
        let mut expected = vec![0.0; m * PERIOD];
        short.matmul(&x, &mut expected)?;
        for (row, expected) in y.chunks(n).zip(expected.chunks(PERIOD)) {
            assert!(row.chunks(PERIOD).all(|run| expected.starts_with(run)), "{m} x {n} x {k}");
        }
        writeln!(
            text,
            "| {} | {m} | {n} | {k} | {:.0} | {:.1} | {:.3} | {:.1} |",
            S::NAME,
            m as f64 * n as f64 * k as f64 / seconds / 1e9,
            n as f64 * k as f64 / packing / 1e9,
            w.size_in_bytes() as f64 / bytes.len() as f64,
            mib(scratch_bytes(&context)),
        )?;
    }
    Ok(text)
}
