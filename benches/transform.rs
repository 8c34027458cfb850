//! What a transform, and a table for each row, add to a product on one thread. Needs Linux.
//!
//! `cargo bench --bench transform` prints the thread's CPU time, as the best of rounds in which the
//! cases take turns.

#[path = "ggml/clock.rs"]
mod clock;

use std::hint::black_box;

use clock::thread_seconds;
use fastrand::Rng;
use nibblesmith::formats::{Q4_0, Q8_0};
use nibblesmith::{Context, Format, Kernel, Packed, Result, Scheme, Transform};

const SHAPE: [usize; 2] = [4096, 4096];

/// The rows of `x`, and the rounds with that many.
const BATCHES: [(usize, usize); 2] = [(1, 400), (512, 10)];

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q8_0], activations = i8)]
struct Integers;

#[derive(Scheme, Default)]
#[scheme(g = k / 128, value = scales[n][g] * table[q])]
#[unpack(q: u4 = bits(codes[n], 4 * k))]
struct OneTable<'a> {
    #[shape(N, K / 2)]
    codes: &'a [u8],
    #[shape(16)]
    table: &'a [f32],
    #[shape(N, G)]
    scales: &'a [f32],
}

#[derive(Scheme, Default)]
#[scheme(g = k / 128, value = scales[n][g] * tables[n][q])]
#[unpack(q: u4 = bits(codes[n], 4 * k))]
struct RowTables<'a> {
    #[shape(N, K / 2)]
    codes: &'a [u8],
    #[shape(N, 16)]
    tables: &'a [f32],
    #[shape(N, G)]
    scales: &'a [f32],
}

#[derive(Kernel)]
#[kernel(weights = [OneTable, RowTables], activations = f32)]
struct Floats;

fn main() -> Result<()> {
    let ([n, k], mut rng) = (SHAPE, Rng::with_seed(0));
    let mut random = |len| Vec::from_iter((0..len).map(|_| rng.f32() - 0.5));
    let (weights, x) = (random(16 * k), random(512 * k));
    let input = Transform::new().input_vector(&Transform::signs(k, 1));
    let both = input.clone().input_hadamard(128).output_hadamard(128);
    let transforms = [
        ("none", Transform::new()),
        ("input 1024", input.input_hadamard(1024)),
        ("both sides 128", both.output_vector(&Transform::signs(n, 2))),
    ];
    println!("{}", nibblesmith::internal::active_isa()?.name());
    let formats = [
        ("q4_0", Q4_0::quantize(&weights, [16, k])?),
        ("q8_0", Q8_0::quantize(&weights, [16, k])?),
    ];
    for (format, bytes) in formats {
        let bytes = bytes.repeat(n / 16);
        let pack = |(name, transform): &(&'static str, Transform)| {
            Ok((
                *name,
                Integers::pack_transformed((Format::from(format), &bytes), transform, SHAPE)?,
            ))
        };
        compare(format, &transforms.iter().map(pack).collect::<Result<Vec<_>>>()?, &x)?;
    }

    let (tables, scales) = (&random(n * 16)[..], &random(n * k / 128)[..]);
    let codes = &Vec::from_iter((0..n * k / 2).map(|_| rng.u8(..)))[..];
    let one = Floats::pack_tensors(OneTable { codes, table: &tables[..16], scales }, SHAPE)?;
    let each = Floats::pack_tensors(RowTables { codes, tables, scales }, SHAPE)?;
    compare("4 bits, f32", &[("one table", one), ("one for each row", each)], &x)
}

/// Prints the time of each case, and what it adds to that of the first.
fn compare(title: &str, cases: &[(&str, Packed)], x: &[f32]) -> Result<()> {
    let ([n, k], mut context) = (SHAPE, Context::with_threads(1)?);
    for (m, rounds) in BATCHES {
        let (mut y, mut best) = (vec![0.0_f32; m * n], vec![f64::INFINITY; cases.len()]);
        for _ in 0..rounds {
            for ((_, w), best) in cases.iter().zip(&mut best) {
                let before = thread_seconds();
                context.matmul(w, black_box(&x[..m * k]), &mut y)?;
                *best = best.min(thread_seconds() - before);
            }
        }
        for ((name, _), seconds) in cases.iter().zip(&best) {
            let (micros, more) = (seconds * 1e6, (seconds / best[0] - 1.0) * 100.0);
            println!("{title:12} M = {m:<4} {name:17} {micros:9.1} us {more:+5.1}%");
        }
    }
    Ok(())
}
