//! `nibblesmith tune`.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::budget::Budget;
use crate::case::{Case, Finding, to_nanosecond};
use crate::catalog::{Catalog, Modes};
use crate::cli::{Tune, distinct};
use crate::compiler::Compiler;
use crate::hardware::Hardware;
use crate::model::{Checkpoint, Model};
use crate::pool::{self, Pool};
use crate::project::Project;
use crate::search::Strategy;
use crate::session::Session;
use crate::shard::Shard;
use crate::supply::Supply;
use crate::variant::Variant;
use crate::{ceilings, console, lock_file, machine, report};

/// The interquartile range, as a part of the median, beyond which a time is doubtful.
const UNSTEADY: f64 = 0.1;
/// A run that takes more than this times its budget says why.
const OVERRUN: f64 = 1.1;

pub fn run(arguments: &Tune) -> Result<()> {
    let mut start = Instant::now();
    let Tune { selection, running, .. } = arguments;
    let shard = arguments.searching.shard;
    let hardware = Hardware::open_for_timing(selection)?;
    let (sets, threads) = (hardware.sets(selection)?, hardware.threads(&running.threads)?);
    let uncached = || {
        hardware.gpu().map_or_else(machine::uncached_weight_mib, |gpu| gpu.uncached_weight_mib())
    };
    let weight_mib = arguments.weight_mib.unwrap_or_else(uncached);
    let checkpoint = arguments.model.as_deref().map(Checkpoint::read).transpose()?;
    let project = Project::locate()?;
    let before_cargo = Instant::now();
    let catalog = Catalog::load_whole(&project, selection)?;
    // The crate's own build is not the tuner's to shorten.
    start += before_cargo.elapsed();
    let can_compile = || hardware.gpu().is_some() || Compiler::exists();
    let model = checkpoint.map(|it| Model::new(&it, &catalog, can_compile())).transpose()?;
    let kernels = if model.is_some() { Vec::new() } else { catalog.selected(Modes::Fastest)? };
    let cases = match &model {
        Some(model) => model.cases(&sets, &threads),
        None => Case::all(&kernels, selection, &sets, &threads)?,
    };

    // What would spoil the end of the run is refused before it starts.
    cases.iter().try_for_each(|case| case.require_memory(weight_mib))?;
    for path in distinct(cases.iter().map(|case| &case.kernel.lock_path)) {
        lock_file::read(path)?;
        if shard.is_none() {
            lock_file::require_writable(path)?;
        }
    }
    let plot_folder = arguments.plots.clone().map_or_else(|| project.state_folder(), Ok)?;
    fs::create_dir_all(&plot_folder)
        .with_context(|| format!("cannot create {}", plot_folder.display()))?;
    let mut store = project.store(running.db.as_deref(), "tune", &hardware)?;
    shard.map(|shard| store.set_shard(shard)).transpose()?;

    let wanted = Vec::from_iter(cases.iter().map(|case| (case, candidates(case, shard))));
    let (mut pools, mut cubins, mut compiler) = (Pool::covering(&wanted), None, None);
    // It needs every candidate whatever that takes, and all at once is the quickest way.
    let is_exhaustive = arguments.searching.strategy == Strategy::Exhaustive;
    if let Some(gpu) = hardware.gpu() {
        cubins = project.cubins(gpu)?;
        if is_exhaustive {
            pool::fill_and_check_on(gpu, cubins.as_ref(), &wanted, &mut pools, &mut store)?;
        } else {
            pool::promise_on(gpu, &wanted, &mut pools)?;
        }
        // Only a plot needs it, so tuning goes on without.
        if !gpu.software
            && let Err(error) = ceilings::measure_gpu(&mut store, &cases, gpu, cubins.as_ref())
        {
            console::note(format_args!("warning: the roofline gets no bandwidth: {error:#}"));
        }
    } else {
        compiler = project.compiler()?;
        if is_exhaustive {
            pool::fill(&mut pools, compiler.as_ref())?;
            pool::check(&mut pools, &threads, &mut store)?;
        } else {
            pool::promise(&mut pools, compiler.as_ref())?;
        }
        ceilings::measure_cpu(&mut store, &cases, weight_mib)?;
    }
    let supply = (!is_exhaustive).then(|| Supply::new(compiler, cubins.clone(), &threads));
    let session = Session::new(&mut store, &mut pools, weight_mib, cubins, arguments.budget)
        .supplied_by(supply);
    let budget = Budget::new(arguments.budget, &cases, model.as_ref());
    let findings = search(session, &wanted, &budget, start, arguments)?;
    for failure in pools.iter().flat_map(Pool::failures) {
        console::note(format_args!("warning: {failure}"));
    }

    // Files first, so that a closed pipe loses nothing.
    if !findings.is_empty() {
        // A shard's winner is only the best of its part.
        let mut written = match shard {
            Some(_) => Vec::new(),
            None => lock_file::publish(&project, &catalog, hardware.device(), &findings)?,
        };
        let plots = report::draw_run(store.path(), store.run_id(), &plot_folder)?;
        written.push(store.path());
        for path in written.into_iter().chain(plots.iter().map(AsRef::as_ref)) {
            console::note(format_args!("wrote {}", project.shorten(path).display()));
        }
        print(&hardware, &findings, shard.is_none(), running.json)?;
    }
    let lost = cases.len() - findings.len();
    ensure!(lost == 0, "every candidate failed in {lost} of {} cases", cases.len());
    model.as_ref().map_or(Ok(()), |model| model.summarize(&findings, running.json))
}

/// The variants to compile and time, the default first.
fn candidates(case: &Case, shard: Option<Shard>) -> Vec<Variant> {
    let mut all = case.candidates();
    if let Some(shard) = shard {
        all = shard.part(&all);
    }
    let (default, cache_bytes) = (all[0], machine::cache_bytes(2).unwrap_or(u64::MAX));
    all.retain(|variant| *variant == default || !case.overflows(*variant, cache_bytes));
    all
}

fn search<'a>(
    mut session: Session<'a, '_>,
    wanted: &[(&'a Case<'a>, Vec<Variant>)],
    budget: &Budget,
    start: Instant,
    arguments: &Tune,
) -> Result<Vec<Finding<'a>>> {
    let is_exhaustive = arguments.searching.strategy == Strategy::Exhaustive;
    let (mut findings, mut recalled) = (Vec::new(), 0);
    for (index, (case, candidates)) in wanted.iter().enumerate() {
        let spent = session.spent();
        let allowance =
            budget.allowance(index, if is_exhaustive { spent } else { start.elapsed() });
        let finding = session.tune(case, candidates, arguments.searching, allowance)?;
        recalled += usize::from(finding.is_some() && session.spent() == spent);
        findings.extend(finding);
    }
    let (spent, total) = (session.spent(), arguments.budget);
    drop(session);
    let taken = start.elapsed();
    console::note(format_args!(
        "took {taken:.1?} on a budget of {total:?}, and measured for {spent:.1?}"
    ));
    if !is_exhaustive && taken > total.mul_f64(OVERRUN) {
        console::note(
            "note: the budget was too short: each problem needs its weights packed, and its \
             default and one other candidate compiled, checked and timed",
        );
    }
    if recalled > 0 {
        console::note(format_args!(
            "note: the database had {recalled} of {} results; --fresh times them again",
            wanted.len()
        ));
    }
    let is_unsteady = |finding: &&Finding| finding.time.spread > UNSTEADY * finding.time.median;
    let unsteady = findings.iter().filter(is_unsteady).count();
    if unsteady > 0 {
        console::note(format_args!(
            "warning: the samples of {unsteady} of {} results spread by more than {}%; \
             tune with --fresh when the machine is quiet",
            findings.len(),
            100.0 * UNSTEADY
        ));
    }
    Ok(findings)
}

fn print(hardware: &Hardware, findings: &[Finding], is_locked: bool, json: bool) -> Result<()> {
    let untimed: usize = findings.iter().map(|finding| finding.untimed).sum();
    if untimed > 0 {
        console::note(format_args!(
            "note: running this again would time up to {untimed} more candidates"
        ));
    }
    if json {
        return findings.iter().try_for_each(|finding| {
            let mut line = finding.line(is_locked && finding.case.has_variants());
            line.default_us = finding.default_us.map(to_nanosecond);
            console::print_json(&line)
        });
    }
    if hardware.gpu().is_some() {
        console::print(format_args!("{}\n", hardware.title()))?;
    }
    let rows = findings.iter().map(|finding| {
        let speedup =
            finding.default_us.map(|default| format!("{:.2}", default / finding.time.median));
        (finding, vec![speedup.unwrap_or_else(|| "-".into())])
    });
    Finding::print_table(&["speed-up"], &Vec::from_iter(rows))
}
