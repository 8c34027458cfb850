//! `nibblesmith verify` on the CPU, and the parts that `verify` on a GPU also uses.

mod design;
mod features;
pub mod folder;
pub mod kernels;
pub mod omissions;

use anyhow::{Result, ensure};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::signature::Op;
use serde::Serialize;

use self::folder::Folder;
use self::kernels::Subject;
use crate::base::lists::distinct;
use crate::base::memory::require_memory;
use crate::base::{console, machine};
use crate::carried;
use crate::cli::flags::Verify;
use crate::problem::kernel::Kernel;
use crate::problem::selection::{Activations, Selection};
use crate::problem::shape::Shape;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::source::catalog::{Catalog, Modes};
use crate::source::project::Project;
use crate::target::backend::Backend;
use crate::target::compiler::Compiler;
use crate::tune::candidates::{self, CandidatePool};

/// Counts of threads: one, an even split of the work, and an uneven one.
const DEFAULT_THREADS: [usize; 3] = [1, 2, 3];

#[derive(Serialize)]
struct Line<'a> {
    scheme: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    kernel: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    op: Option<&'static str>,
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
    let catalog = Catalog::load(&project, selection)?;
    let is_bare = catalog.is_open() && !selection.has_sizes();
    let (subjects, kernels);
    let mut pools = if is_bare {
        subjects = kernels::all()?;
        covering_pools(&subjects, selection, &isas)?
    } else {
        (subjects, kernels) = (Vec::new(), catalog.selected(Modes::All)?);
        whole_pools(&kernels, selection, &isas)?
    };
    let runs = |pool: &CandidatePool| matches!(pool.backend, Backend::Cpu(isa) if machine::obstacle(isa).is_none());
    pools.sort_by_key(|pool| !runs(pool));
    let runnable = pools.partition_point(runs);
    let folder = Folder::open(&project)?;
    let mut store = folder.store(running.db.as_deref(), Backend::Cpu(isas[0]))?;
    candidates::cpu::fill(&mut pools[..runnable], folder.compiler()?.as_ref())?;
    candidates::cpu::check(&mut pools[..runnable], &distinct(threads.iter().copied()), &mut store)?;

    if running.json {
        pools.iter().try_for_each(|pool| console::print_json(&line(pool)))?;
    } else if is_bare {
        print_by_set(&pools[..runnable], &isas)?;
    } else {
        let header = ["kernel", "mode", "set", "passed", "failed", "skipped"];
        console::print_table(&header, &Vec::from_iter(pools[..runnable].iter().map(row)))?;
    }
    for isa in isas {
        if let Some(obstacle) = machine::obstacle(isa) {
            console::note(format_args!("skipped {isa}: {obstacle}"));
        }
    }
    if is_bare {
        omissions::note(&subjects, &Vec::from_iter(pools[..runnable].iter().map(|it| it.kernel)));
        console::note(
            "left out: epilogues, x and y in 16-bit floats, affine quantization, the quantizer \
             and reading files, which `cargo test` checks",
        );
    }
    let failures: Vec<String> = pools.iter().flat_map(CandidatePool::failures).collect();
    ensure!(failures.is_empty(), "some variants failed:\n{}", failures.join("\n"));
    Ok(())
}

/// The covering design, or without a compiler, all that this program carries.
fn covering_pools<'a>(
    subjects: &'a [Subject],
    selection: &Selection,
    isas: &[Isa],
) -> Result<Vec<CandidatePool<'a>>> {
    let mut asked = Vec::from_iter(subjects.iter().filter(|subject| subject.is_asked(selection)));
    if Compiler::exists() {
        let best = isas.iter().copied().filter(|isa| machine::obstacle(*isa).is_none()).max();
        return Ok(isas
            .iter()
            .flat_map(|&isa| design::pools(&asked, isa, Some(isa) == best))
            .collect());
    }
    asked.retain(|it| {
        it.family == kernels::Family::Format && carried::carries(&it.kernel.signature)
    });
    ensure!(
        !asked.is_empty(),
        "no such kernel is compiled into this program, and rustc was not found"
    );
    let of_set = |isa| {
        let kernels = asked.iter().map(|subject| &subject.kernel);
        kernels.map(move |kernel| design::pool(kernel, isa, &kernel.space(isa).default_tiles()))
    };
    Ok(isas.iter().copied().flat_map(of_set).collect())
}

/// Every variant of each kernel, also at the sizes of the flags.
fn whole_pools<'a>(
    kernels: &'a [Kernel],
    selection: &Selection,
    isas: &[Isa],
) -> Result<Vec<CandidatePool<'a>>> {
    let asked = Size::asked(kernels, selection)?;
    for size in asked.iter().flatten() {
        let Shape { m, n, k } = size.shape();
        let inputs = size.input_len();
        require_memory(
            &size.to_string(),
            inputs.saturating_mul(8).saturating_add(8 * m * n + 2 * n * k) as u64,
        )?;
    }
    let mut pools = Vec::new();
    for (kernel, sizes) in kernels.iter().zip(asked) {
        for &isa in isas {
            let variants = kernel.space(isa).variants().into_iter().map(Variant::Cpu);
            pools.push(CandidatePool {
                sizes: sizes.clone(),
                ..CandidatePool::new(kernel, Backend::Cpu(isa), variants)
            });
        }
    }
    Ok(pools)
}

fn line<'a>(pool: &CandidatePool<'a>) -> Line<'a> {
    let Backend::Cpu(isa) = pool.backend else { unreachable!("a GPU has a command of its own") };
    let failed = pool.failures().count();
    Line {
        scheme: &pool.kernel.scheme,
        kernel: pool.kernel.struct_names(),
        op: (pool.kernel.op != Op::Matmul).then(|| pool.kernel.op.name()),
        activations: pool.kernel.activations().name(),
        isa: pool.backend.set_name(),
        passed: pool.candidates.len() - failed,
        failed,
        skipped: pool.kernel.space(isa).variants().len() - pool.candidates.len(),
    }
}

fn row(pool: &CandidatePool) -> Vec<String> {
    let Line { activations, isa, passed, failed, skipped, .. } = line(pool);
    let names = [pool.kernel.title(), activations.into(), isa];
    names.into_iter().chain([passed, failed, skipped].map(|count| count.to_string())).collect()
}

/// A row for each kernel would be hundreds.
fn print_by_set(pools: &[CandidatePool], isas: &[Isa]) -> Result<()> {
    let mut rows = Vec::new();
    for (isa, mode) in isas.iter().flat_map(|isa| Activations::ALL.map(|mode| (*isa, mode))) {
        let is_own = |pool: &&CandidatePool| {
            pool.backend == Backend::Cpu(isa) && pool.kernel.activations() == mode
        };
        let lines = Vec::from_iter(pools.iter().filter(is_own).map(line));
        let sum = |count: fn(&Line) -> usize| lines.iter().map(count).sum::<usize>().to_string();
        if !lines.is_empty() {
            let counts = [sum(|_| 1), sum(|line| line.passed), sum(|line| line.failed)];
            rows.push([&[isa.name().into(), mode.name().into()], &counts[..]].concat());
        }
    }
    console::print_table(&["set", "mode", "kernels", "passed", "failed"], &rows)
}
