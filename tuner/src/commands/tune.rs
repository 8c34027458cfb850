//! `nibblesmith tune`.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::case::{Case, Finding, to_nanosecond};
use crate::cli::{Tune, distinct};
use crate::hardware::Hardware;
use crate::kernel::{Catalog, Modes};
use crate::model::Model;
use crate::pool::{self, Pool};
use crate::project::Project;
use crate::session::Session;
use crate::{ceilings, console, lock_file, machine, report};

pub fn run(arguments: &Tune) -> Result<()> {
    let Tune { selection, running, .. } = arguments;
    let hardware = Hardware::open_for_timing(selection)?;
    let (sets, threads) = (hardware.sets(selection)?, hardware.threads(running)?);
    let uncached = || {
        hardware.gpu().map_or_else(machine::uncached_weight_mib, |gpu| gpu.uncached_weight_mib())
    };
    let weight_mib = arguments.weight_mib.unwrap_or_else(uncached);
    let model = arguments.model.as_deref().map(Model::read).transpose()?;
    let project = Project::locate()?;
    let catalog = Catalog::load_whole(&project, selection)?;
    let kernels = match &model {
        Some(model) => model.kernels(&catalog)?,
        None => catalog.selected(Modes::Fastest)?,
    };
    let cases = match &model {
        Some(model) => model.cases(&kernels, &sets, &threads),
        None => Case::all(&kernels, selection, &sets, &threads)?,
    };

    // What would spoil the end of the run is refused before it starts.
    cases.iter().try_for_each(|case| case.require_memory(weight_mib))?;
    for path in distinct(kernels.iter().map(|kernel| &kernel.lock_path)) {
        lock_file::read(path)?;
    }
    let plot_folder = arguments.plots.clone().map_or_else(|| project.state_folder(), Ok)?;
    fs::create_dir_all(&plot_folder)
        .with_context(|| format!("cannot create {}", plot_folder.display()))?;
    let mut store = project.store(running.db.as_deref(), "tune", &hardware)?;

    let wanted = Vec::from_iter(cases.iter().map(|case| (case, case.candidates())));
    let (mut pools, mut cubins) = (Pool::covering(&wanted), None);
    if let Some(gpu) = hardware.gpu() {
        cubins = project.cubins(gpu)?;
        pool::fill_and_check_on(gpu, cubins.as_ref(), &wanted, &mut pools, &mut store)?;
        // Only a plot needs it, so tuning goes on without.
        if !gpu.software
            && let Err(error) = ceilings::measure_gpu(&mut store, &cases, gpu, cubins.as_ref())
        {
            console::note(format_args!("warning: the roofline gets no bandwidth: {error:#}"));
        }
    } else {
        pool::fill(&mut pools, project.compiler()?.as_ref())?;
        pool::check(&mut pools, &threads, &mut store)?;
        ceilings::measure_cpu(&mut store, &cases, weight_mib)?;
    }
    let session = Session::new(&mut store, &mut pools, weight_mib, cubins, arguments.budget);
    let findings = search(session, &cases, arguments.budget)?;
    for failure in pools.iter().flat_map(Pool::failures) {
        console::note(format_args!("warning: {failure}"));
    }

    // Files first, so that a closed pipe loses nothing.
    if !findings.is_empty() {
        let mut written =
            Vec::from_iter(lock_file::publish(&project, &catalog, hardware.device(), &findings)?);
        let plots = report::draw_run(store.path(), store.run_id(), &plot_folder)?;
        written.push(store.path());
        for path in written.into_iter().chain(plots.iter().map(AsRef::as_ref)) {
            console::note(format_args!("wrote {}", project.shorten(path).display()));
        }
        print(&hardware, &findings, running.json)?;
    }
    let lost = cases.len() - findings.len();
    ensure!(lost == 0, "every candidate failed in {lost} of {} cases", cases.len());
    model.map_or(Ok(()), |model| model.summarize(&findings, running.json))
}

/// Time that one case leaves goes to the later ones.
fn search<'a>(
    mut session: Session<'a, '_>,
    cases: &'a [Case<'a>],
    budget: Duration,
) -> Result<Vec<Finding<'a>>> {
    // Large problems need more time, but fewer of their long calls make a steady sample. Below
    // four rows, reading the weights takes the time.
    let need =
        |case: &Case| (case.shape.multiply_adds() * (4.0 / case.shape.m as f64).max(1.0)).sqrt();
    let mut findings = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let share = need(case) / cases[index..].iter().map(need).sum::<f64>();
        let allowance = budget.saturating_sub(session.spent()).mul_f64(share);
        findings.extend(session.tune(case, allowance)?);
    }
    Ok(findings)
}

fn print(hardware: &Hardware, findings: &[Finding], json: bool) -> Result<()> {
    let untimed: usize = findings.iter().map(|finding| finding.untimed).sum();
    if untimed > 0 {
        console::note(format_args!("note: a larger --budget would time {untimed} more candidates"));
    }
    if json {
        return findings.iter().try_for_each(|finding| {
            let mut line = finding.line(true);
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
