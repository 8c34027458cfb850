//! `nibblesmith tune`.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::budget::Budget;
use crate::case::{Case, Finding, to_nanosecond};
use crate::catalog::{Catalog, Modes};
use crate::cli::{Tune, distinct};
use crate::compiler::Compiler;
use crate::hardware::Hardware;
use crate::machine::clock;
use crate::model::{Checkpoint, Model};
use crate::pool::{self, Pool};
use crate::project::Project;
use crate::search::Strategy;
use crate::search::incumbent::{Incumbent, Refusal};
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
    let mut start = clock::now();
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
    let before_cargo = clock::now();
    let catalog = Catalog::load_whole(&project, selection)?;
    // The crate's own build is not the tuner's to shorten.
    start += clock::now() - before_cargo;
    let can_compile = || hardware.gpu().is_some() || Compiler::exists();
    let model = checkpoint.map(|it| Model::new(&it, &catalog, can_compile())).transpose()?;
    let kernels = if model.is_some() { Vec::new() } else { catalog.selected(Modes::Fastest)? };
    let cases = match &model {
        Some(model) => model.cases(&sets, &threads),
        None => Case::all(&kernels, selection, &sets, &threads)?,
    };

    // What would spoil the end of the run is refused before it starts.
    cases.iter().try_for_each(|case| case.require_memory(weight_mib))?;
    let mut locks = BTreeMap::new();
    for path in distinct(cases.iter().map(|case| &case.kernel.lock_path)) {
        locks.insert(path, lock_file::read(path)?);
        if shard.is_none() {
            lock_file::require_writable(path)?;
        }
    }
    let plot_folder = arguments.plots.clone().map_or_else(|| project.state_folder(), Ok)?;
    fs::create_dir_all(&plot_folder)
        .with_context(|| format!("cannot create {}", plot_folder.display()))?;
    let mut store = project.store(running.db.as_deref(), "tune", &hardware)?;
    store.set_scope(shard, model.is_none() && !selection.has_sizes())?;

    let incumbent =
        |case: &Case| Incumbent::of(case, hardware.device(), &locks[&case.kernel.lock_path]);
    let incumbents: Vec<_> = cases.iter().map(incumbent).collect::<Result<_>>()?;
    let wanted =
        cases.iter().zip(&incumbents).map(|(case, it)| (case, candidates(case, shard, *it)));
    let wanted = Vec::from_iter(wanted);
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
    let findings = search(session, &wanted, &incumbents, &budget, start, arguments)?;
    for failure in pools.iter().flat_map(Pool::failures) {
        console::note(format_args!("warning: {failure}"));
    }

    // Files first, so that a closed pipe loses nothing.
    if !findings.is_empty() {
        // A shard's winner is only the best of its part.
        let accepted = match shard {
            Some(_) => Vec::new(),
            None => accepted(&findings, &cases, &incumbents, &pools),
        };
        let mut written = match accepted.is_empty() {
            true => Vec::new(),
            false => lock_file::publish(&project, &catalog, hardware.device(), &accepted)?,
        };
        let plots = report::draw_run(store.path(), store.run_id(), &plot_folder)?;
        written.push(store.path());
        for path in written.into_iter().chain(plots.iter().map(AsRef::as_ref)) {
            console::note(format_args!("wrote {}", project.shorten(path).display()));
        }
        let is_locked = |finding: &Finding| {
            let is_incumbent = incumbent_of(finding, &cases, &incumbents)
                .is_some_and(|incumbent| incumbent.variant == finding.variant);
            is_incumbent || accepted.iter().any(|it| it.case_id == finding.case_id)
        };
        print(&hardware, &findings, is_locked, running.json)?;
    }
    let lost = cases.len() - findings.len();
    ensure!(lost == 0, "every candidate failed in {lost} of {} cases", cases.len());
    model.as_ref().map_or(Ok(()), |model| model.summarize(&findings, running.json))
}

/// The variants to compile and time, the default first.
fn candidates(case: &Case, shard: Option<Shard>, incumbent: Option<Incumbent>) -> Vec<Variant> {
    let mut all = case.candidates();
    if let Some(shard) = shard {
        all = shard.part(&all);
    }
    let (default, cache_bytes) = (all[0], machine::cache_bytes(2).unwrap_or(u64::MAX));
    all.retain(|variant| *variant == default || !case.overflows(*variant, cache_bytes));
    all.extend(incumbent.map(|incumbent| incumbent.variant));
    distinct(all)
}

fn incumbent_of(
    finding: &Finding,
    cases: &[Case],
    incumbents: &[Option<Incumbent>],
) -> Option<Incumbent> {
    incumbents[cases.iter().position(|case| std::ptr::eq(case, finding.case))?]
}

/// The findings that go into the lock file. Notes count the others.
fn accepted<'a>(
    findings: &[Finding<'a>],
    cases: &[Case],
    incumbents: &[Option<Incumbent>],
    pools: &[Pool],
) -> Vec<Finding<'a>> {
    let (mut accepted, mut refusals) = (Vec::new(), Vec::new());
    for finding in findings {
        let pool = pools.iter().find(|pool| pool.serves(finding.case));
        let incumbent = incumbent_of(finding, cases, incumbents);
        match incumbent.zip(pool).and_then(|(incumbent, pool)| incumbent.refuses(finding, pool)) {
            None => accepted.push(finding.clone()),
            Some(_) if incumbent.is_some_and(|it| it.variant == finding.variant) => {}
            Some(refusal) => refusals.push(refusal),
        }
    }
    for (refusal, reason) in [
        (Refusal::Untimed, "their variants cannot be compiled here, and so were not timed"),
        (Refusal::Busy, "this machine was busy when others beat them"),
    ] {
        let count = refusals.iter().filter(|it| **it == refusal).count();
        if count > 0 {
            console::note(format_args!(
                "note: the lock file keeps {count} of its entries, since {reason}"
            ));
        }
    }
    accepted
}

fn search<'a>(
    mut session: Session<'a, '_>,
    wanted: &[(&'a Case<'a>, Vec<Variant>)],
    incumbents: &[Option<Incumbent>],
    budget: &Budget,
    start: Duration,
    arguments: &Tune,
) -> Result<Vec<Finding<'a>>> {
    let is_exhaustive = arguments.searching.strategy == Strategy::Exhaustive;
    let (mut findings, mut recalled) = (Vec::new(), 0);
    for (index, (case, candidates)) in wanted.iter().enumerate() {
        let spent = session.spent();
        let allowance =
            budget.allowance(index, if is_exhaustive { spent } else { clock::now() - start });
        let incumbent = incumbents[index].map(|incumbent| incumbent.variant);
        let finding = session.tune(case, candidates, incumbent, arguments.searching, allowance)?;
        recalled += usize::from(finding.is_some() && session.spent() == spent);
        findings.extend(finding);
    }
    let (spent, total) = (session.spent(), arguments.budget);
    drop(session);
    let taken = clock::now() - start;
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

fn print(
    hardware: &Hardware,
    findings: &[Finding],
    is_locked: impl Fn(&Finding) -> bool,
    json: bool,
) -> Result<()> {
    let untimed: usize = findings.iter().map(|finding| finding.untimed).sum();
    if untimed > 0 {
        console::note(format_args!(
            "note: running this again would time up to {untimed} more candidates"
        ));
    }
    if json {
        return findings.iter().try_for_each(|finding| {
            let mut line = finding.line(is_locked(finding) && finding.case.has_variants());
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
