//! The speed of packing every built-in scheme, for the CPU and for GPUs. Rewrites `results/packing.md`,
//! unless an argument names some schemes.
//!
//! `NIBBLESMITH_THREADS=1 cargo bench --bench packing [-- Gptq]`
//!
//! Packing needs no kernel's code, so none is compiled here.

mod cases;

use std::error::Error;
use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use cases::{Case, Cases};
use nibblesmith::gpu::Target;
use nibblesmith::internal::gpu::{GpuKernel, matmul_of, pack_opened};
use nibblesmith::internal::{Panels, Records, active_isa, device};
use nibblesmith::{Context, Result};
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

const SHAPE: [usize; 2] = [4096, 4096];
const RUNS: usize = 9;

/// Reading so much leaves no weights in the caches.
const SWEEP_BYTES: usize = 128 << 20;

const HEAD: &str = "| scheme | packed size / file | CPU `i8`, GB/s | CPU `f32`, GB/s | GPU, GB/s |\n|---|--:|--:|--:|--:|\n";

fn main() -> std::result::Result<(), Box<dyn Error>> {
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    if Context::new().threads() != 1 {
        return Err("packing is measured on one thread; set NIBBLESMITH_THREADS=1".into());
    }
    let filter = std::env::args().skip(1).find(|argument| argument != "--bench");
    let sweep = vec![1; SWEEP_BYTES];
    let table = |schemes: fn(&mut Cases) -> Result<()>| {
        let mut table = HEAD.to_owned();
        let visit = &mut |case: Case| {
            let numerics = (case.open)()?.numerics().clone();
            table += &row(&case, "", numerics.clone(), &sweep)?;
            if numerics.has_wide_form() {
                table += &row(&case, ", `packing = wide`", numerics.wide(), &sweep)?;
            }
            Ok(())
        };
        schemes(&mut Cases { shape: SHAPE, filter: filter.as_deref().unwrap_or_default(), visit })?;
        Ok::<_, nibblesmith::Error>(table)
    };
    let page = format!(
        "# Packing\n\n\
         Written by `NIBBLESMITH_THREADS=1 cargo bench --bench packing` on {} ({}, {}).\n\n\
         A {SHAPE:?} matrix of random weights is checked and packed on one thread, counted in the bytes of its\n\
         tensors. Each figure is the best of {RUNS} runs, before each of which the weights are driven out of the caches.\n\
         Allocating the packed weights is included. The CPU's always take fresh pages. A GPU's are freed before the\n\
         next run, as they are after an upload, so the allocator may reuse their pages. The packed size is the CPU's.\n\
         GPUs have one layout for all modes, and packing for them needs no device.\n\n\
         ## Block schemes\n\n{}\n## Tensor schemes\n\n{}",
        device().name,
        device().microarchitecture,
        active_isa()?,
        table(|cases| cases.block_schemes())?,
        table(|cases| cases.tensor_schemes())?,
    );
    print!("{page}");
    if filter.is_none() {
        std::fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("results/packing.md"), page)?;
    }
    Ok(())
}

fn row(case: &Case, remark: &str, numerics: Numerics, sweep: &[u8]) -> Result<String> {
    let integers = Signature::new(numerics.clone(), Mode::I8 { group: numerics.block });
    let floats = Signature::new(numerics, Mode::F32).expect("every scheme has this mode");
    let size = Panels::pack_records(&floats, &(case.open)()?)?.bytes() as f64 / case.bytes as f64;

    let cpu = |signature| speed(case, sweep, |records| Panels::pack_records(signature, records));
    let (integers, for_floats) = (integers.as_ref().map_or(Ok("".into()), cpu)?, cpu(&floats)?);
    // SAFETY: it renders nothing, so nothing runs.
    let kernel = unsafe { GpuKernel::rendered(&floats, Default::default(), |_, _| None) };
    let gpu = speed(case, sweep, |records| {
        pack_opened(&matmul_of(kernel.clone(), &Target::cuda(), &records.matrix)?, records)
    })?;
    Ok(format!("| {}{remark} | {size:.3} | {integers} | {for_floats} | {gpu} |\n", case.name))
}

/// In GB/s.
fn speed<T>(case: &Case, sweep: &[u8], pack: impl Fn(&Records) -> Result<T>) -> Result<String> {
    let mut best = f64::MAX;
    for _ in 0..RUNS {
        black_box(black_box(sweep).iter().step_by(64).fold(0, |all, byte| all ^ byte));
        let start = Instant::now();
        let packed = pack(&(case.open)()?)?;
        best = best.min(start.elapsed().as_secs_f64());
        drop(black_box(packed));
    }
    Ok(format!("{:.1}", case.bytes as f64 / best / 1e9))
}
