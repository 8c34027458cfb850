//! `nibblesmith bench`.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::base::console;
use crate::cli::flags::Bench;
use crate::db::lock_file;
use crate::db::store::Store;
use crate::problem::variant::Variant;
use crate::source::catalog::{Catalog, Modes};
use crate::source::project::Project;
use crate::target::case::Case;
use crate::target::compiler::Compiler;
use crate::target::finding::Finding;
use crate::target::gpu::Cubins;
use crate::target::hardware::Hardware;
use crate::tune::ceilings;
use crate::tune::pool::{self, Pool};
use crate::tune::session::Session;

const DEFAULT_ALLOWANCE: Duration = Duration::from_millis(600);
const CPU_WEIGHT_MIB: u64 = 1024;

pub fn run(arguments: &Bench) -> Result<()> {
    let Bench { selection, running, .. } = arguments;
    let hardware = Hardware::open_for_timing(selection)?;
    let (sets, threads) = (hardware.sets(selection)?, hardware.threads(&running.threads)?);
    let uncached = hardware.gpu().map_or(CPU_WEIGHT_MIB, |gpu| gpu.uncached_weight_mib());
    let weight_mib = arguments.weight_mib.unwrap_or(uncached);
    let project = Project::locate()?;
    let kernels = Catalog::load(&project, selection)?.selected(Modes::Fastest)?;
    let cases = Case::all(&kernels, selection, &sets, &threads)?;
    cases.iter().try_for_each(|case| case.require_memory(weight_mib))?;
    let mut winners: Vec<Option<Variant>> =
        cases.iter().map(lock_file::winner).collect::<Result<_>>()?;
    let mut store = Store::for_project(&project, running.db.as_deref(), "bench", &hardware)?;

    let (mut cubins, mut copy_gb_s) = (None, None);
    let mut pools = match hardware.gpu() {
        None => {
            ceilings::measure_cpu(&mut store, &cases, weight_mib)?;
            cpu_pools(&project, &cases, &mut winners, &threads, &mut store)?
        }
        Some(gpu) => {
            let wanted = wanted(&cases, &winners);
            let mut pools = Pool::covering(&wanted);
            cubins = Cubins::new(gpu, &project.cache_folder()?);
            pool::fill_and_check_on(gpu, cubins.as_ref(), &wanted, &mut pools, &mut store)?;
            copy_gb_s = Some(ceilings::measure_gpu(&mut store, &cases, gpu, cubins.as_ref())?);
            pools
        }
    };

    let count = cases.len() as u32;
    let budget = arguments.budget.unwrap_or(DEFAULT_ALLOWANCE * count);
    let mut session = Session::new(&mut store, &mut pools, weight_mib, cubins, budget);
    let mut results = Vec::new();
    for (case, winner) in cases.iter().zip(winners) {
        let Some(finding) = session.bench(case, chosen(case, winner), budget / count)? else {
            continue;
        };
        if running.json {
            let mut line = finding.line(winner.is_some());
            line.bandwidth = copy_gb_s.map(|copy| finding.bandwidth(copy));
            session.aside(|| console::print_json(&line))?;
        }
        results.push((finding, winner.is_some()));
    }
    drop(session);
    if !running.json {
        print_table(&hardware, &results, copy_gb_s)?;
    }
    let failures: Vec<String> = pools.iter().flat_map(Pool::failures).collect();
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

fn chosen(case: &Case, winner: Option<Variant>) -> Variant {
    winner.unwrap_or_else(|| case.default_variant())
}

fn wanted<'a>(
    cases: &'a [Case<'a>],
    winners: &[Option<Variant>],
) -> Vec<(&'a Case<'a>, Vec<Variant>)> {
    cases.iter().zip(winners).map(|(case, winner)| (case, vec![chosen(case, *winner)])).collect()
}

fn cpu_pools<'a>(
    project: &Project,
    cases: &'a [Case<'a>],
    winners: &mut [Option<Variant>],
    threads: &[usize],
    store: &mut Store,
) -> Result<Vec<Pool<'a>>> {
    let on_menu = Pool::covering(&wanted(cases, winners)).iter().all(Pool::is_on_menu);
    let compiler = if on_menu { None } else { Compiler::for_project(project)? };
    if compiler.is_none() {
        // As in a prebuilt program, a winner that was not compiled gives way to the default.
        for (case, winner) in cases.iter().zip(&mut *winners) {
            winner.take_if(|winner| !Pool::new(case.kernel, case.set, [*winner]).is_on_menu());
        }
    }
    let mut pools = Pool::covering(&wanted(cases, winners));
    pool::fill(&mut pools, compiler.as_ref())?;
    pool::check(&mut pools, threads, store)?;
    Ok(pools)
}

fn print_table(
    hardware: &Hardware,
    results: &[(Finding, bool)],
    copy_gb_s: Option<f64>,
) -> Result<()> {
    let mut columns = vec!["tuned"];
    if let Some(copy) = copy_gb_s {
        console::print(format_args!("{} copies at {copy:.1} GB/s\n", hardware.title()))?;
        columns.extend(["GB/s", "% of copy"]);
    }
    let rows = results.iter().map(|(finding, is_tuned)| {
        let mut cells = vec![if *is_tuned { "yes" } else { "no" }.into()];
        if let Some(bandwidth) = copy_gb_s.map(|copy| finding.bandwidth(copy)) {
            cells.extend(
                [bandwidth.weight_gb_s, 100.0 * bandwidth.copy_share].map(|it| format!("{it:.1}")),
            );
        }
        (finding, cells)
    });
    Finding::print_table(&columns, &Vec::from_iter(rows))
}
