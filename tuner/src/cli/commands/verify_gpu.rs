//! `nibblesmith verify` on a GPU.

use anyhow::{Result, ensure};
use nibblesmith_dsl::gpu::ELEMENTS;
use nibblesmith_dsl::ir::signature::Op;
use nibblesmith_dsl::lock::Lock;
use serde::Serialize;

use super::verify::folder::Folder;
use super::verify::{kernels, omissions};
use crate::base::console;
use crate::base::memory::require_memory;
use crate::cli::flags::Verify;
use crate::db::store::Store;
use crate::problem::kernel::Kernel;
use crate::problem::shape::Shape;
use crate::problem::size::fitting_shapes;
use crate::source::catalog::{Catalog, Modes};
use crate::source::project::Project;
use crate::target::backend::{Backend, GpuSet};
use crate::target::candidate::{Failure, FailureKind};
use crate::target::gpu::design::{Design, Entry};
use crate::target::gpu::{self, Gpu, GpuLabel, Trial};
use crate::tune::candidates;

/// Each crash costs a new worker, or a wait. After this many, more would tell nothing new.
const MOST_CRASHES: usize = 32;

/// The counts of one kernel's checks, or of an operation's.
#[derive(Serialize)]
struct Line<'a> {
    scheme: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    kernel: Option<String>,
    activations: Option<&'static str>,
    isa: &'static str,
    passed: usize,
    failed: usize,
    skipped: usize,
    #[serde(flatten)]
    gpu: GpuLabel<'a>,
}

pub fn run(arguments: &Verify) -> Result<()> {
    let Verify { selection, running, checks } = arguments;
    let backend = Backend::open(selection)?[0];
    let Backend::Gpu(GpuSet { gpu, .. }) = backend else { unreachable!("the back end is a GPU's") };
    let project = Project::locate()?;
    let catalog = Catalog::load(&project, selection)?;
    let subjects = catalog.is_open().then(kernels::all).transpose()?;
    let kernels = match &subjects {
        Some(all) => {
            let chosen = kernels::for_gpu(all.iter().filter(|it| it.is_asked(selection)));
            chosen.into_iter().map(|subject| subject.kernel.clone()).collect()
        }
        None => catalog.selected(Modes::All)?,
    };
    for shape @ &Shape { m, n, k } in &selection.shapes {
        let bytes = (8 * m * (k + n) + 2 * n * k) as u64;
        require_memory(&shape.to_string(), bytes)?;
        gpu.require_memory(&shape.to_string(), bytes)?;
    }
    let signatures = kernels.iter().map(|kernel| &kernel.signature);
    let design = Design {
        gpu,
        kernels: signatures.zip(fitting_shapes(&kernels, selection)?).collect(),
        elements: &selection.elements_or(&ELEMENTS),
        is_deep: !catalog.is_open(),
    };
    let entries = design.trials();
    let count = checks.map_or(usize::MAX, usize::from);
    let trials = Vec::from_iter(entries.iter().take(count).map(|(_, trial)| trial.clone()));

    let folder = Folder::open(&project)?;
    let (cubins, mut store) = (folder.cubins(gpu)?, folder.store(running.db.as_deref(), backend)?);

    let (mut outcomes, mut crashes) = (vec![None; entries.len()], 0);
    let ended = gpu::queue::run(gpu, cubins.as_ref(), &trials, |index, outcome| {
        outcomes[index] = Some(outcome.is_ok());
        let Err(failure) = outcome else { return Ok(()) };
        crashes += usize::from(matches!(failure.kind, FailureKind::Crash | FailureKind::Hang));
        let kernel = entries[index].0.map(|kernel| &kernels[kernel]);
        report(gpu, kernel, &trials[index], &failure, &mut store)?;
        ensure!(
            crashes < MOST_CRASHES,
            "{crashes} checks crashed or hung, so the rest were skipped"
        );
        Ok(())
    });
    if outcomes.iter().any(Option::is_some) {
        print(gpu, &lines(gpu, &kernels, &entries, &outcomes), running.json)?;
    }
    if let Some(mut all) = subjects {
        all.retain(|subject| subject.kernel.op == Op::Matmul);
        let ran = entries.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_some());
        omissions::note(
            &all,
            &Vec::from_iter(ran.filter_map(|(entry, _)| Some(&kernels[entry.0?]))),
        );
    }
    ended?;
    let failed = outcomes.iter().filter(|outcome| **outcome == Some(false)).count();
    ensure!(failed == 0, "{failed} of {} checks failed", trials.len());
    Ok(())
}

/// Prints and stores a failure at once, since a run may be cut short.
fn report(
    gpu: &Gpu,
    kernel: Option<&Kernel>,
    trial: &Trial,
    failure: &Failure,
    store: &mut Store,
) -> Result<()> {
    let owner = kernel.map_or(String::new(), |kernel| {
        format!("{} {}: ", kernel.name(), kernel.activations().name())
    });
    console::note(format_args!("failed: {owner}{trial} {failure}"));
    // The database may be too short-lived to hold a compiler's words.
    failure
        .detail
        .lines()
        .skip(1)
        .take(8)
        .for_each(|line| console::note(format_args!("    {line}")));
    let (Some(kernel), Some(trial)) = (kernel, trial.kernel()) else {
        return Ok(());
    };
    let plan = trial.plan(&gpu::kernel(&trial.signature, Lock::default()), &gpu.target)?;
    store.add_failure(kernel, None, &candidates::gpu::candidate(gpu, trial, plan.source()), failure)
}

fn lines<'a>(
    gpu: &'a Gpu,
    kernels: &[Kernel],
    entries: &[Entry],
    outcomes: &[Option<bool>],
) -> Vec<Line<'a>> {
    let line = |scheme, kernel: Option<&Kernel>| Line {
        scheme,
        kernel: kernel.and_then(Kernel::struct_names),
        activations: kernel.map(|kernel| kernel.activations().name()),
        isa: gpu.backend().name(),
        passed: 0,
        failed: 0,
        skipped: 0,
        gpu: gpu.label(),
    };
    let mut lines =
        Vec::from_iter(kernels.iter().map(|kernel| line(kernel.scheme.clone(), Some(kernel))));
    for ((kernel, trial), outcome) in entries.iter().zip(outcomes) {
        let known = || {
            lines
                .iter()
                .position(|line| line.activations.is_none() && line.scheme == trial.to_string())
        };
        let index = kernel.or_else(known).unwrap_or_else(|| {
            lines.push(line(trial.to_string(), None));
            lines.len() - 1
        });
        match outcome {
            Some(true) => lines[index].passed += 1,
            Some(false) => lines[index].failed += 1,
            None => lines[index].skipped += 1,
        }
    }
    lines
}

fn print(gpu: &Gpu, lines: &[Line], json: bool) -> Result<()> {
    if json {
        return lines.iter().try_for_each(console::print_json);
    }
    let row = |line: &Line| {
        let names = [line.kernel.as_ref().unwrap_or(&line.scheme), line.activations.unwrap_or("-")];
        let counts = [line.passed, line.failed, line.skipped].map(|count| count.to_string());
        names.map(String::from).into_iter().chain(counts).collect()
    };
    console::print_table(
        &["kernel", "mode", "passed", "failed", "skipped"],
        &Vec::from_iter(lines.iter().map(row)),
    )?;
    let passed: usize = lines.iter().map(|line| line.passed).sum();
    console::print(format_args!(
        "\n{passed} checks passed on {}, with {}",
        gpu.title(),
        gpu.compiler
    ))
}
