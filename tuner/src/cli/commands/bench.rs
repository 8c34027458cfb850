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
use crate::target::backend::{Backend, Toolchain};
use crate::target::case::Case;
use crate::target::finding::Finding;
use crate::tune::candidates::{self, CandidatePool};
use crate::tune::ceilings;
use crate::tune::session::Session;

const DEFAULT_ALLOWANCE: Duration = Duration::from_millis(600);

pub fn run(arguments: &Bench) -> Result<()> {
    let Bench { selection, running, .. } = arguments;
    let backends = Backend::open_for_timing(selection)?;
    let (backend, threads) = (backends[0], backends[0].threads(&running.threads)?);
    let weight_mib = arguments.weight_mib.unwrap_or_else(|| backend.bench_weight_mib());
    let project = Project::locate()?;
    let kernels = Catalog::load(&project, selection)?.selected(Modes::Fastest)?;
    let cases = Case::all(&kernels, selection, &backends, &threads)?;
    cases.iter().try_for_each(|case| case.require_memory(weight_mib))?;
    let mut winners: Vec<Option<Variant>> =
        cases.iter().map(lock_file::winner).collect::<Result<_>>()?;
    let mut store = Store::for_project(&project, running.db.as_deref(), "bench", backend)?;

    let needs_code =
        !CandidatePool::covering(&wanted(&cases, &winners)).iter().all(CandidatePool::is_carried);
    let toolchain = if needs_code { backend.toolchain(&project)? } else { Toolchain::default() };
    if needs_code && !backend.can_compile() {
        // As in a prebuilt program, a winner that was not compiled gives way to the default.
        for (case, winner) in cases.iter().zip(&mut winners) {
            winner.take_if(|it| !CandidatePool::new(case.kernel, case.backend, [*it]).is_carried());
        }
    }
    let wanted = wanted(&cases, &winners);
    let mut pools = CandidatePool::covering(&wanted);
    candidates::fill_and_check(&wanted, &mut pools, &threads, &toolchain, &mut store)?;
    let copy_gb_s = ceilings::measure(&mut store, &cases, weight_mib, &toolchain)?;

    let count = cases.len() as u32;
    let budget = arguments.budget.unwrap_or(DEFAULT_ALLOWANCE * count);
    let mut session = Session::new(&mut store, &mut pools, weight_mib, &toolchain, budget);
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
        print_table(backend, &results, copy_gb_s)?;
    }
    let failures: Vec<String> = pools.iter().flat_map(CandidatePool::failures).collect();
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

fn print_table(
    backend: Backend,
    results: &[(Finding, bool)],
    copy_gb_s: Option<f64>,
) -> Result<()> {
    let mut columns = vec!["tuned"];
    if let Some(copy) = copy_gb_s {
        console::print(format_args!("{} copies at {copy:.1} GB/s\n", backend.title()))?;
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
