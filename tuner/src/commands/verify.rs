//! `nibblesmith verify` on the CPU.

use anyhow::{Result, ensure};
use nibblesmith_dsl::variant::Isa;
use serde::Serialize;

use crate::case::require_memory;
use crate::catalog::{Catalog, Modes};
use crate::cli::{Verify, distinct};
use crate::hardware::{Hardware, Set};
use crate::pool::{self, Pool};
use crate::project::Project;
use crate::shape::Shape;
use crate::size::Size;
use crate::variant::Variant;
use crate::{console, machine};

/// One thread, an even split and an uneven one.
const DEFAULT_THREADS: [usize; 3] = [1, 2, 3];

#[derive(Serialize)]
struct Line<'a> {
    scheme: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    kernel: Option<String>,
    activations: &'static str,
    isa: String,
    passed: usize,
    failed: usize,
    skipped: usize,
}

pub fn run(arguments: &Verify) -> Result<()> {
    let Verify { selection, running, .. } = arguments;
    let isas = if selection.isas.is_empty() {
        Isa::native().collect()
    } else {
        machine::isas(&selection.isas)?
    };
    let threads = if running.threads.is_empty() { &DEFAULT_THREADS[..] } else { &running.threads };
    let project = Project::locate()?;
    let kernels = Catalog::load(&project, selection)?.selected(Modes::All)?;
    let asked = Size::asked(&kernels, selection)?;
    for size in asked.iter().flatten() {
        let Shape { m, n, k } = size.shape();
        let inputs = size.conv().map_or(m * k, |conv| conv.0.input_len());
        require_memory(
            &size.to_string(),
            inputs.saturating_mul(8).saturating_add(8 * m * n + 2 * n * k) as u64,
        )?;
    }
    let mut pools = Vec::new();
    for (kernel, sizes) in kernels.iter().zip(asked) {
        for &isa in &isas {
            let pool = Pool::new(
                kernel,
                Set::Cpu(isa),
                kernel.space(isa).variants().into_iter().map(Variant::Cpu),
            );
            pools.push(Pool { sizes: sizes.clone(), ..pool });
        }
    }
    let runs = |pool: &Pool| matches!(pool.set, Set::Cpu(isa) if machine::obstacle(isa).is_none());
    pools.sort_by_key(|pool| !runs(pool));
    let runnable = pools.partition_point(runs);
    let mut store = project.store(running.db.as_deref(), "verify", &Hardware::Cpu)?;
    pool::fill(&mut pools[..runnable], project.compiler()?.as_ref())?;
    pool::check(&mut pools[..runnable], &distinct(threads.iter().copied()), &mut store)?;

    if running.json {
        pools.iter().try_for_each(|pool| console::print_json(&line(pool)))?;
    } else {
        let header = ["kernel", "mode", "set", "passed", "failed", "skipped"];
        console::print_table(&header, &Vec::from_iter(pools[..runnable].iter().map(row)))?;
    }
    for isa in isas {
        if let Some(obstacle) = machine::obstacle(isa) {
            console::note(format_args!("skipped {isa}: {obstacle}"));
        }
    }
    let failures: Vec<String> = pools.iter().flat_map(Pool::failures).collect();
    ensure!(failures.is_empty(), "some variants failed:\n{}", failures.join("\n"));
    Ok(())
}

fn line<'a>(pool: &Pool<'a>) -> Line<'a> {
    let failed = pool.failures().count();
    Line {
        scheme: &pool.kernel.scheme,
        kernel: pool.kernel.struct_names(),
        activations: pool.kernel.activations().name(),
        isa: pool.set.name(),
        passed: pool.candidates.len() - failed,
        failed,
        skipped: pool.wanted.len() - pool.candidates.len(),
    }
}

fn row(pool: &Pool) -> Vec<String> {
    let Line { activations, isa, passed, failed, skipped, .. } = line(pool);
    let names = [pool.kernel.title(), activations.into(), isa];
    names.into_iter().chain([passed, failed, skipped].map(|count| count.to_string())).collect()
}
