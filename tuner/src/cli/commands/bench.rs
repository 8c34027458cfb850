//! `nibblesmith bench`.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::base::console;
use crate::cli::flags::Bench;
use crate::db::store::Store;
use crate::source::catalog::{Catalog, Modes};
use crate::source::project::Project;
use crate::target::backend::Backend;
use crate::target::case::Case;
use crate::target::finding::Finding;
use crate::tune::bench::{chosen, prepare, winners};
use crate::tune::candidates::CandidatePool;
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
    let winners = winners(&cases)?;
    let mut store = Store::for_project(&project, running.db.as_deref(), "bench", backend)?;

    let wanted = cases.iter().zip(&winners).map(|(case, winner)| (case, chosen(case, *winner)));
    let (mut pools, toolchain) = prepare(wanted, &threads, &project, &mut store)?;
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
