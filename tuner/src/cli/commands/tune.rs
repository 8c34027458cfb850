//! `nibblesmith tune`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use std::{env, fs, ptr};

use anyhow::{Context, Result, ensure};

use crate::base::console;
use crate::base::lists::distinct;
use crate::base::machine;
use crate::base::machine::clock::{self, OutOfTime};
use crate::cli::flags::Tune;
use crate::db::lock_file;
use crate::db::store::Store;
use crate::problem::shard::Shard;
use crate::problem::variant::Variant;
use crate::search::Strategy;
use crate::show::report;
use crate::source::catalog::{Catalog, Modes};
use crate::source::checkpoint::Checkpoint;
use crate::source::project::Project;
use crate::target::backend::Backend;
use crate::target::case::Case;
use crate::target::finding::{Finding, to_nanosecond};
use crate::tune::budget::Budget;
use crate::tune::candidates::{self, CandidatePool, Preparer};
use crate::tune::incumbent::{Incumbent, Refusal};
use crate::tune::model::Model;
use crate::tune::schedule::{self, State, Task};
use crate::tune::session::{Searching, Session};
use crate::tune::{ceilings, recall};

/// The interquartile range, as a part of the median, beyond which a time is doubtful.
const UNSTEADY: f64 = 0.1;
/// The part of the budget that the roofline's ceilings may take.
const CEILINGS: f64 = 0.05;
/// The most of the budget that is kept back for the plots.
const PLOTS: f64 = 0.05;
/// By this part of the budget a search may be late, before it is given up.
const GRACE: f64 = 0.04;
/// Nothing starts that would end after this many budgets.
const LIMIT: f64 = 1.08;

pub fn run(arguments: &Tune) -> Result<()> {
    let mut start = clock::now();
    let Tune { selection, running, .. } = arguments;
    let searching @ Searching { shard, .. } = arguments.searching;
    let backends = Backend::open_for_timing(selection)?;
    let (backend, threads) = (backends[0], backends[0].threads(&running.threads)?);
    let weight_mib = arguments.weight_mib.unwrap_or_else(|| backend.uncached_weight_mib());
    let checkpoint = arguments.model.as_deref().map(Checkpoint::read).transpose()?;
    let project = Project::locate()?;
    let before_cargo = clock::now();
    let catalog = Catalog::load_whole(&project, selection)?;
    // The crate's own build is not the tuner's to shorten.
    start += clock::now() - before_cargo;
    let model =
        checkpoint.map(|it| Model::new(&it, &catalog, backend.can_compile())).transpose()?;
    let kernels = if model.is_some() { Vec::new() } else { catalog.selected(Modes::Fastest)? };
    let cases = match &model {
        Some(model) => model.cases(&backends, &threads),
        None => Case::all(&kernels, selection, &backends, &threads)?,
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
    let mut store = Store::for_project(&project, running.db.as_deref(), "tune", backend)?;
    store.set_scope(shard, model.is_none() && !selection.has_sizes())?;

    let mut tasks = Vec::new();
    for (case, earlier) in cases.iter().zip(recall::earlier(&mut store, &cases, weight_mib)?) {
        let incumbent = Incumbent::of(case, backend.device(), &locks[&case.kernel.lock_path])?;
        let candidates = variants_of(case, shard, incumbent);
        let earlier = earlier.filter(|_| !searching.fresh);
        tasks.push(Task { case, candidates, incumbent, earlier, state: State::Waiting });
    }
    let wanted = Vec::from_iter(tasks.iter().map(|task| (task.case, task.candidates.clone())));
    let (mut pools, toolchain) = (CandidatePool::covering(&wanted), backend.toolchain(&project)?);
    for task in &tasks {
        let pool = pools.iter_mut().find(|pool| pool.serves(task.case));
        pool.expect("the pools cover the cases")
            .incumbents
            .extend(task.incumbent.map(|it| it.variant));
    }
    // An exhaustive search needs every candidate whatever that takes, and all at once is the quickest way.
    let is_exhaustive = searching.strategy == Strategy::Exhaustive;
    let has_deadline = !is_exhaustive && env::var_os("NIBBLESMITH_TEST_NO_DEADLINE").is_none();
    let deadline = |from: Duration, part: f64| match has_deadline {
        true => from + arguments.budget.mul_f64(part),
        false => Duration::MAX,
    };
    if is_exhaustive {
        candidates::fill_and_check(&wanted, &mut pools, &threads, &toolchain, &mut store)?;
    } else if toolchain.rustc.is_none() && !backend.can_compile() {
        candidates::cpu::fill(&mut pools, None)?;
    }
    let measure = || ceilings::measure(&mut store, &cases, weight_mib, &toolchain);
    // Only a plot needs the ceilings, so tuning goes on without them.
    if !backend.is_software()
        && let Err(error) = clock::until(deadline(clock::now(), CEILINGS), measure)
        && !error.is::<OutOfTime>()
    {
        console::note(format_args!("warning: the roofline gets no bandwidth: {error:#}"));
    }

    let for_plots = time_to_plot(store.path()).min(arguments.budget.mul_f64(PLOTS));
    let end = start + arguments.budget - for_plots;
    let preparer = (!is_exhaustive).then(|| Preparer::new(&toolchain, &threads));
    let mut session =
        Session::new(&mut store, &mut pools, weight_mib, &toolchain, arguments.budget)
            .prepared_by(preparer);
    let budget = Budget::new(arguments.budget, &cases, model.as_ref());
    let searched = if is_exhaustive {
        schedule::run_all(&mut session, &mut tasks, &budget, searching)
    } else {
        let search =
            || schedule::run_until(&mut session, &mut tasks, &budget, searching, end, has_deadline);
        clock::until(deadline(end, GRACE), search)
    };
    let measured = session.spent();
    drop(session);
    let searched = searched.and(store.commit_drafts());
    for failure in pools.iter().flat_map(CandidatePool::failures) {
        console::note(format_args!("warning: {failure}"));
    }

    // Files first, so that a closed pipe loses nothing. A shard's winner is only the best of its part.
    let accepted = if shard.is_some() { Vec::new() } else { accepted(&tasks, &pools) };
    let wrote =
        |path: &Path| console::note(format_args!("wrote {}", project.shorten(path).display()));
    if !accepted.is_empty() {
        for path in lock_file::publish(&project, &catalog, backend.device(), &accepted)? {
            wrote(path);
        }
    }
    // An error in one case must not lose those that had finished.
    searched?;
    if tasks.iter().any(|task| task.finding().is_some()) {
        wrote(store.path());
        if clock::now() + time_to_plot(store.path()) < deadline(start, LIMIT) {
            report::draw_run(store.path(), store.run_id(), &plot_folder)?
                .iter()
                .for_each(|path| wrote(path));
        } else {
            console::note(
                "note: the budget left no time for plots; `nibblesmith report` draws them",
            );
        }
    }
    console::note(format_args!(
        "took {:.1?} on a budget of {:?}, and measured for {measured:.1?}",
        clock::now() - start,
        arguments.budget
    ));
    let results = Vec::from_iter(tasks.iter().filter_map(Task::result).cloned());
    if !results.is_empty() {
        remark(&tasks, &results, shard.is_some());
        let is_locked = |finding: &Finding| {
            let is_kept = |task: &Task| {
                ptr::eq(task.case, finding.case) && task.is_incumbent(finding.variant)
            };
            accepted.iter().any(|it| it.case_id == finding.case_id) || tasks.iter().any(is_kept)
        };
        print(backend, &results, is_locked, running.json)?;
    }
    let lost = tasks.iter().filter(|task| matches!(task.state, State::Failed)).count();
    ensure!(lost == 0, "every candidate failed in {lost} of {} cases", cases.len());
    ensure!(
        !results.is_empty(),
        "the budget of {:?} was too short to time any case; give a larger --budget",
        arguments.budget
    );
    model.as_ref().map_or(Ok(()), |model| model.summarize(&results, running.json))
}

/// The variants to compile and time, the default first.
fn variants_of(case: &Case, shard: Option<Shard>, incumbent: Option<Incumbent>) -> Vec<Variant> {
    let mut all = case.backend.candidates(case);
    if let Some(shard) = shard {
        all = shard.part(&all);
    }
    let (default, cache_bytes) = (all[0], machine::cache_bytes(2).unwrap_or(u64::MAX));
    all.retain(|variant| *variant == default || !case.overflows(*variant, cache_bytes));
    all.extend(incumbent.map(|incumbent| incumbent.variant));
    distinct(all)
}

/// The plots are drawn from a checked copy of the whole database.
fn time_to_plot(database: &Path) -> Duration {
    let bytes = fs::metadata(database).map_or(0, |file| file.len());
    Duration::from_secs_f64(0.05 + bytes as f64 / 1e7)
}

/// The findings that go into the lock file. Notes count the others.
fn accepted<'a>(tasks: &[Task<'a>], pools: &[CandidatePool]) -> Vec<Finding<'a>> {
    let (mut accepted, mut refusals) = (Vec::new(), Vec::new());
    for task in tasks {
        let Some(finding) = task.finding() else { continue };
        let pool = pools.iter().find(|pool| pool.serves(task.case));
        match task
            .incumbent
            .zip(pool)
            .and_then(|(incumbent, pool)| incumbent.refuses(finding, pool))
        {
            None => accepted.push(finding.clone()),
            Some(_) if task.is_incumbent(finding.variant) => {}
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

/// Says what another run would add or mend.
fn remark(tasks: &[Task], results: &[Finding], is_shard: bool) {
    let all = tasks.len();
    let recalled = tasks
        .iter()
        .filter(|task| task.result().is_some() && !matches!(task.state, State::Timed(_)))
        .count();
    if recalled > 0 {
        console::note(format_args!(
            "note: the database had {recalled} of {all} results; --fresh times them again"
        ));
    }
    let unsteady = results.iter().filter(|it| it.time.spread > UNSTEADY * it.time.median).count();
    if unsteady > 0 {
        console::note(format_args!(
            "warning: the samples of {unsteady} of {} results spread by more than {}%; \
             tune with --fresh when the machine is quiet",
            results.len(),
            100.0 * UNSTEADY
        ));
    }
    let is_missed = |task: &&Task| matches!(task.state, State::Waiting) && task.earlier.is_none();
    let missed = tasks.iter().filter(is_missed);
    let (lacking, missed) = (missed.clone().any(Task::lacks_entry), missed.count());
    if missed > 0 {
        let entries = match lacking && !is_shard {
            true => ", and `tune --check` names those that have no entry",
            false => "",
        };
        console::note(format_args!(
            "note: {missed} of {all} cases were not timed; the same command goes on with them{entries}"
        ));
    }
    let untimed: usize = results.iter().map(|finding| finding.untimed).sum();
    if untimed > 0 {
        console::note(format_args!("note: later runs would time up to {untimed} more candidates"));
    }
}

fn print(
    backend: Backend,
    findings: &[Finding],
    is_locked: impl Fn(&Finding) -> bool,
    json: bool,
) -> Result<()> {
    if json {
        return findings.iter().try_for_each(|finding| {
            let mut line = finding.line(is_locked(finding) && finding.case.has_variants());
            line.default_us = finding.default_us.map(to_nanosecond);
            console::print_json(&line)
        });
    }
    if backend.label().is_some() {
        console::print(format_args!("{}\n", backend.title()))?;
    }
    let rows = findings.iter().map(|finding| {
        let speedup =
            finding.default_us.map(|default| format!("{:.2}", default / finding.time.median));
        (finding, vec![speedup.unwrap_or_else(|| "-".into())])
    });
    Finding::print_table(&["speed-up"], &Vec::from_iter(rows))
}
