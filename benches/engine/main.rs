//! What an engine needs besides fast tiles: calls on several matrices and on experts, cheap threads,
//! one copy of the weights, and costs that grow with the work. Rewrites `results/engine.md`.
//!
//! `cargo bench --bench engine`. Names of sections after `--` print only those, and write nothing.

mod batches;
#[cfg(target_os = "linux")]
mod resident;
mod scaling;
mod threads;

use std::path::Path;
use std::time::Instant;

use nibblesmith::formats::{Q1_0, Q4K, Q5_0, Q6K, Q8_0};
use nibblesmith::internal::{active_isa, device};
use nibblesmith::{Context, Kernel, Packed, Scheme};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// One of the things that are timed against each other.
type Side<'a> = &'a mut dyn FnMut() -> nibblesmith::Result<()>;

#[derive(Kernel)]
#[kernel(weights = [Q1_0, Q4K, Q5_0, Q6K, Q8_0], activations = i8)]
struct Linear;

/// A side is timed this often, unless that would take over `PATIENCE` seconds.
const ROUNDS: usize = 41;
const PATIENCE: f64 = 1.0;

/// Measures one part of the page.
type Section = fn() -> Result<String>;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let sections: &[(&str, Section)] = &[
        ("each", batches::each),
        ("experts", batches::experts),
        ("threads", threads::section),
        #[cfg(target_os = "linux")]
        ("resident", resident::section),
        ("scaling", scaling::section),
    ];
    let wanted: Vec<&String> = arguments.iter().filter(|word| *word != "--bench").collect();
    if let Some(word) = wanted.iter().find(|word| sections.iter().all(|(name, _)| name != **word)) {
        let names: Vec<&str> = sections.iter().map(|(name, _)| *name).collect();
        return Err(format!("there is no section `{word}`; there are {}", names.join(", ")).into());
    }
    let mut page = format!(
        "# For engines\n\nWritten by `cargo bench --bench engine` on {} ({}), with `{}`, `i8` activations and, unless a\n\
         row says otherwise, {} threads. Times are medians of alternating rounds.\n",
        device().name,
        device().microarchitecture,
        active_isa()?,
        Context::new().threads(),
    );
    for (name, section) in sections {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            let text = section()?;
            println!("{text}");
            page += &format!("\n{text}");
        }
    }
    if wanted.is_empty() {
        std::fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("results/engine.md"), page)?;
    }
    Ok(())
}

/// The seconds that each side takes.
fn race<const N: usize>(mut sides: [Side; N]) -> Result<[f64; N]> {
    sides.iter_mut().try_for_each(|side| side())?;
    let (mut times, begun) = ([const { Vec::new() }; N], Instant::now());
    for round in 0..ROUNDS {
        if round >= 3 && begun.elapsed().as_secs_f64() > PATIENCE {
            break;
        }
        for (side, times) in sides.iter_mut().zip(&mut times) {
            let start = Instant::now();
            side()?;
            times.push(start.elapsed().as_secs_f64());
        }
    }
    Ok(times.map(middle))
}

fn middle(mut times: Vec<f64>) -> f64 {
    let half = times.len() / 2;
    *times.select_nth_unstable_by(half, f64::total_cmp).1
}

/// Random blocks. No byte is large or small, so that every scale is a normal number.
fn blocks<S: Scheme>(weights: usize) -> Vec<u8> {
    let mut bytes = vec![0; weights / S::BLOCK * S::BLOCK_BYTES];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte = *byte & 0xbf | 0x10);
    bytes
}

fn matrix<S: Scheme>(n: usize, k: usize) -> Result<Packed> {
    Ok(Linear::pack_as(S::NAME, &blocks::<S>(n * k), [n, k])?)
}

fn floats(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
