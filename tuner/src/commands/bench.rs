//! `nibblesmith bench`.

use std::time::Duration;

use anyhow::{Result, ensure};
use nibblesmith_dsl::variant::Variant;

use crate::case::{Case, Finding};
use crate::cli::Bench;
use crate::kernel::{Catalog, Modes};
use crate::pool::{self, Pool};
use crate::project::Project;
use crate::session::Session;
use crate::{console, lock_file, machine};

const DEFAULT_ALLOWANCE: Duration = Duration::from_millis(600);

pub fn run(arguments: &Bench) -> Result<()> {
    let Bench { selection, running, weight_mib, .. } = arguments;
    let (isas, threads) = (machine::isas(&selection.isas)?, machine::threads(&running.threads)?);
    let project = Project::locate()?;
    let kernels = Catalog::load(&project, selection)?.selected(Modes::Fastest)?;
    let cases = Case::all(&kernels, selection, &isas, &threads)?;
    cases.iter().try_for_each(|case| case.require_memory(*weight_mib))?;
    let mut winners: Vec<Option<Variant>> =
        cases.iter().map(lock_file::winner).collect::<Result<_>>()?;
    let mut store = project.store(running.db.as_deref(), "bench")?;

    let on_menu = pools(&cases, &winners).iter().all(Pool::is_on_menu);
    let compiler = if on_menu { None } else { project.compiler()? };
    if compiler.is_none() {
        // As in a prebuilt program, a winner that was not compiled gives way to the default.
        for (case, winner) in cases.iter().zip(&mut winners) {
            winner.take_if(|winner| !Pool::new(case.kernel, case.isa, [*winner]).is_on_menu());
        }
    }
    let mut pools = pools(&cases, &winners);
    pool::fill(&mut pools, compiler.as_ref())?;
    pool::check(&mut pools, &threads, &mut store)?;

    let count = cases.len() as u32;
    let budget = arguments.budget.unwrap_or(DEFAULT_ALLOWANCE * count);
    let mut session = Session::new(&mut store, &mut pools, *weight_mib, budget);
    let mut rows = Vec::new();
    for (case, winner) in cases.iter().zip(winners) {
        let Some(finding) = session.bench(case, chosen(case, winner), budget / count)? else {
            continue;
        };
        if running.json {
            session.aside(|| console::print_json(&finding.line(winner.is_some())))?;
        }
        rows.push(finding.row(if winner.is_some() { "yes" } else { "no" }.into()));
    }
    drop(session);
    if !running.json {
        console::print_table(&Finding::header("tuned"), &rows)?;
    }
    let failures: Vec<String> = pools.iter().flat_map(Pool::failures).collect();
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

fn chosen(case: &Case, winner: Option<Variant>) -> Variant {
    winner.unwrap_or_else(|| case.default_variant())
}

fn pools<'a>(cases: &'a [Case<'a>], winners: &[Option<Variant>]) -> Vec<Pool<'a>> {
    Pool::covering(
        cases.iter().zip(winners).map(|(case, winner)| (case, vec![chosen(case, *winner)])),
    )
}
