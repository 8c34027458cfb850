//! The activation modes: `i16` against IREE, and error against speed on a real model. Rewrites
//! `results/modes.md` and its plot.
//!
//! `NIBBLESMITH_PYTHON=python3 cargo bench --bench modes`, with a Python that has torch,
//! transformers, iree-base-compiler and iree-base-runtime. `ROUNDS=3` is a quick trial, which writes
//! into the temporary folder.

mod against_iree;
mod model;
#[path = "../affine/peers.rs"]
mod peers;
mod report;

use std::num::NonZero;
use std::path::Path;
use std::time::Instant;
use std::{env, fs};

use nibblesmith::Kernel;
use nibblesmith::formats::{Grouped, Int8};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

macro_rules! kernels {
    ($($(#[$only:meta])? $name:ident($($keys:tt)*);)*) => {$(
        #[derive(Kernel)]
        #[kernel($($keys)*)]
        $(#[$only])?
        struct $name;
    )*};
}

kernels! {
    #[only(width = 4, block = 32)] U4F32(weights = Grouped);
    #[only(width = 4, block = 32)] U4I16(weights = Grouped, activations = i16);
    #[only(width = 4, block = 32)] U4I8(weights = Grouped, activations = i8);
    Int8F32(weights = Int8);
    Int8I16(weights = Int8, activations = i16);
    Int8I8(weights = Int8, activations = i8);
    Int8Quantized(weights = Int8, activations = quantized);
}

fn main() -> Result<()> {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let Some(python) = env::var_os("NIBBLESMITH_PYTHON") else {
        eprintln!("skipped: set NIBBLESMITH_PYTHON to a Python with torch, transformers and IREE");
        return Ok(());
    };
    let trial = env::var("ROUNDS").ok().map(|text| text.parse::<NonZero<usize>>()).transpose()?;
    let rounds = trial.map_or(21, NonZero::get);
    let results = Path::new(env!("CARGO_MANIFEST_DIR")).join("../results");
    let folder = if trial.is_some() { env::temp_dir() } else { results };

    let iree = against_iree::measure(&python, rounds)?;
    let points = model::measure(&python, rounds)?;
    let page = report::page(&iree, &points, rounds)?;
    print!("{page}");
    fs::write(folder.join("modes.md"), page)?;
    Ok(fs::write(folder.join("modes.svg"), report::plot(&points)?)?)
}

/// The seconds of the second of two runs.
fn seconds(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    run()?;
    let start = Instant::now();
    run()?;
    Ok(start.elapsed().as_secs_f64())
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
