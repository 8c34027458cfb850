//! Times cases one after another within a budget, and records all that happens.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use indicatif::ProgressBar;

use super::budget::plan::Costs;
use super::candidates::{CandidatePool, Preparer};
use super::recall::{self, Reuse};
use crate::base::console;
use crate::base::machine::{self, LoadMeter, clock};
use crate::base::statistics::mean;
use crate::db::store::Store;
use crate::problem::shard::Shard;
use crate::problem::variant::Variant;
use crate::search::{self, Measurement, Outcome, Phase, Stopwatch, Strategy};
use crate::target::backend::Toolchain;
use crate::target::candidate::Failure;
use crate::target::case::Case;
use crate::target::finding::Finding;
use crate::target::worker::{Footprint, Sample, TimeSetup, Worker};

/// How `tune` searches.
#[derive(Args, Clone, Copy)]
pub struct Searching {
    /// The order in which candidates are timed
    #[arg(long, ignore_case = true, default_value = "guided")]
    pub strategy: Strategy,
    /// Time candidates again that the database already has
    #[arg(long)]
    pub fresh: bool,
    /// Search only part I of N, and leave the lock file to `db merge` and `db lock`
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
}

pub struct Session<'a, 's> {
    store: &'s mut Store,
    /// Candidates for every case. Without a preparer, they are compiled and checked already.
    pools: &'s mut [CandidatePool<'a>],
    preparer: Option<Preparer<'a>>,
    weight_mib: u64,
    toolchain: &'s Toolchain,
    /// The last case's worker, which holds its weights.
    loaded: Option<(&'a Case<'a>, Worker, Footprint)>,
    /// `None` on a real GPU, whose times leave the host out.
    meter: Option<LoadMeter>,
    has_warned: bool,
    last_costs: Costs,
    spent: Duration,
    bar: ProgressBar,
}

impl<'a, 's> Session<'a, 's> {
    pub fn new(
        store: &'s mut Store,
        pools: &'s mut [CandidatePool<'a>],
        weight_mib: u64,
        toolchain: &'s Toolchain,
        budget: Duration,
    ) -> Self {
        let on_host = pools.iter().any(|pool| pool.backend.runs_on_host());
        let bar = console::progress("timing", budget.as_millis() as u64);
        Self {
            store,
            pools,
            preparer: None,
            weight_mib,
            toolchain,
            loaded: None,
            meter: on_host.then(LoadMeter::new),
            has_warned: false,
            last_costs: Costs::default(),
            spent: Duration::ZERO,
            bar,
        }
    }

    /// With a preparer, allowances are wall time. Without, they count only samples.
    pub fn prepared_by(self, preparer: Option<Preparer<'a>>) -> Self {
        Self { preparer, ..self }
    }

    /// The time spent measuring so far.
    pub fn spent(&self) -> Duration {
        self.spent
    }

    /// What the last case's weights took, and the slowest of its candidates to get ready.
    pub fn last_costs(&self) -> Costs {
        self.last_costs
    }

    pub fn weight_mib(&self) -> u64 {
        self.weight_mib
    }

    pub fn toolchain(&self) -> &Toolchain {
        self.toolchain
    }

    /// Runs `print` with the progress bar out of its way.
    pub fn aside<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bar.suspend(print)
    }

    /// Finds the fastest candidate. `None` if all have failed.
    pub fn tune(
        &mut self,
        case: &'a Case<'a>,
        candidates: &[Variant],
        incumbent: Option<Variant>,
        Searching { strategy, fresh, .. }: Searching,
        allowance: Duration,
    ) -> Result<Option<Finding<'a>>> {
        let found = self.measure(case, candidates, |recorder, working| {
            let has_busy_times = recall::has_busy_times(recorder.store, recorder.case_id)?;
            let reuse = match fresh {
                true => Reuse::None,
                false if has_busy_times && machine::is_busy(recorder.recent_load()) => Reuse::All,
                false => Reuse::Quiet,
            };
            let Recorder { store, case_id, pool, .. } = recorder;
            let (mut knowledge, busy_percent) =
                recall::knowledge(store, (case, case_id), pool, working, reuse)?;
            recorder.busy_percent = busy_percent;
            knowledge.incumbent = incumbent.filter(|variant| working.contains(variant));
            search::fastest(recorder, working, strategy, &knowledge, allowance)
        })?;
        if let Some(finding) = found.as_ref().filter(|_| case.has_variants()) {
            self.store.add_winner(finding)?;
        }
        Ok(found)
    }

    /// Times one variant. `None` if it has failed.
    pub fn bench(
        &mut self,
        case: &'a Case<'a>,
        variant: Variant,
        allowance: Duration,
    ) -> Result<Option<Finding<'a>>> {
        self.measure(case, &[variant], |stopwatch, _| {
            search::time_alone(stopwatch, variant, allowance)
        })
    }

    /// Runs `method` on those of `variants` that work, and again whenever one fails under it.
    fn measure(
        &mut self,
        case: &'a Case<'a>,
        variants: &[Variant],
        method: impl Fn(&mut Recorder, &[Variant]) -> Result<Outcome>,
    ) -> Result<Option<Finding<'a>>> {
        self.bar.set_message(format!(
            "{} {} threads={}",
            case.kernel.title(),
            case.size,
            case.threads
        ));
        let start = clock::now();
        self.last_costs = Costs::default();
        self.load(case)?;
        let (_, worker, footprint) = self.loaded.as_mut().expect("it was just loaded");
        let footprint = *footprint;
        let case_id = self.store.add_case(case, footprint)?;
        let pool = self.pools.iter_mut().find(|pool| pool.serves(case));
        let pool = pool.expect("the pools cover the cases");
        if self.preparer.is_some() {
            pool.promise(case, variants, self.toolchain)?;
        }
        let mut recorder = Recorder {
            case,
            case_id: &case_id,
            worker,
            pool,
            longest_preparation: &mut self.last_costs.preparing,
            store: self.store,
            preparer: self.preparer.as_mut(),
            meter: self.meter.as_mut(),
            loads: Vec::new(),
            stage_start: 0,
            busy_percent: None,
            bar: &self.bar,
            start,
            shown: Duration::ZERO,
            stages: 0,
            phase: Phase::Heat,
            baseline: None,
            spent: Duration::ZERO,
        };
        let found = loop {
            let works = |variant: &Variant| recorder.pool.working(*variant).is_some();
            let working: Vec<Variant> = variants.iter().copied().filter(works).collect();
            let Some(&baseline) = working.first() else { break None };
            recorder.phase = if working.len() == 1 { Phase::Alone } else { Phase::Heat };
            recorder.baseline = None;
            // A winner from the database has not been checked in this run.
            let checked = method(&mut recorder, &working)
                .and_then(|outcome| recorder.prepare(outcome.winner, &[]).map(|()| outcome));
            match checked {
                Err(error) if error.is::<Failure>() => {
                    recorder.store.commit_drafts()?;
                    recorder.next_stage();
                }
                Err(error) => {
                    self.spent += recorder.spent;
                    return Err(error);
                }
                Ok(outcome) => break Some((baseline, outcome)),
            }
        };
        self.spent += recorder.spent;
        let (busy_percent, load) = (recorder.busy_percent, mean(recorder.loads));
        if let Some(percent) = load.filter(|_| machine::is_busy(load) && !self.has_warned) {
            self.has_warned = true;
            self.aside(|| {
                console::note(format_args!(
                    "warning: this machine is busy (other programs take {percent:.0}% of its \
                     processors), so times may mislead"
                ))
            });
        }
        Ok(found.map(|(baseline, Outcome { winner, time, baseline_us, untimed })| {
            let default_us =
                (baseline == case.default_variant() && case.has_variants()).then_some(baseline_us);
            let variant = winner;
            Finding { case, case_id, footprint, variant, time, default_us, untimed, busy_percent }
        }))
    }

    fn load(&mut self, case: &'a Case<'a>) -> Result<()> {
        if self.loaded.as_ref().is_some_and(|(last, ..)| last.shares_weights_with(case)) {
            return Ok(());
        }
        // The old copies go first, so that memory need not hold both.
        let last = self.loaded.take().filter(|_| case.backend.keeps_worker());
        let setup = |tensor| TimeSetup {
            signature: case.kernel.signature.to_string(),
            n: case.shape().n,
            k: case.shape().k,
            conv: case.size.conv(),
            tensor,
            scheme: case.kernel.origin.clone().filter(|_| case.kernel.signature.numerics().repeats),
            weight_mib: self.weight_mib,
        };
        let mut worker = last.map_or_else(|| case.backend.worker(self.toolchain), |last| last.1);
        let start = clock::now();
        let footprint = match worker.load_weights(setup(case.tensor.clone())) {
            // One layer that cannot be read is no reason to leave its shape untuned.
            Err(error) if case.tensor.is_some() => {
                worker = case.backend.worker(self.toolchain);
                let footprint = worker.load_weights(setup(None))?;
                let note = format!("warning: {error:#}; its shape is timed on random weights");
                self.aside(|| console::note(note));
                footprint
            }
            loaded => loaded?,
        };
        self.last_costs.loading = (clock::now() - start).as_secs_f64();
        self.loaded = Some((case, worker, footprint));
        Ok(())
    }
}

/// The stopwatch of one case.
struct Recorder<'a, 'r> {
    case: &'a Case<'a>,
    case_id: &'r str,
    worker: &'r mut Worker,
    pool: &'r mut CandidatePool<'a>,
    store: &'r mut Store,
    preparer: Option<&'r mut Preparer<'a>>,
    /// The most seconds that a candidate has taken to get ready.
    longest_preparation: &'r mut f64,
    meter: Option<&'r mut LoadMeter>,
    /// The meter's percentage at each sample, and where those of this stage start.
    loads: Vec<f64>,
    stage_start: usize,
    /// The load behind the outcome: this search's once it has had a final, and until then the database's.
    busy_percent: Option<f64>,
    bar: &'r ProgressBar,
    start: Duration,
    /// How far this case has moved the bar.
    shown: Duration,
    stages: u32,
    /// What the samples of a stage count as if it is cut short.
    phase: Phase,
    /// The variant that was timed first, and its latest time.
    baseline: Option<(Variant, f64)>,
    spent: Duration,
}

impl Recorder<'_, '_> {
    fn recent_load(&mut self) -> Option<f64> {
        self.meter.as_mut()?.recent(self.worker.id().map(|id| (id, self.case.threads)))
    }

    fn next_stage(&mut self) {
        (self.stages, self.stage_start) = (self.stages + 1, self.loads.len());
    }
}

impl Stopwatch for Recorder<'_, '_> {
    fn sample(&mut self, variant: Variant, length: Duration) -> Result<f64> {
        self.prepare(variant, &[])?;
        let candidate = self.pool.working(variant).context("only working variants are timed")?;
        let mut start = Duration::ZERO;
        let sample = self.pool.attempt(variant, || {
            loop {
                start = clock::now();
                let pauses = clock::pauses();
                let sample =
                    self.worker.time(candidate, self.case.shape(), self.case.threads, length);
                // The worker's own clock ran on through a pause.
                if sample.is_err() || clock::pauses() == pauses {
                    break sample;
                }
            }
        });
        match sample {
            Ok(Sample { microseconds, preparing }) => {
                self.spent += (clock::now() - start).saturating_sub(preparing);
                let timing = self.worker.id().map(|id| (id, self.case.threads));
                let load = self.meter.as_mut().and_then(|meter| meter.poll(timing));
                self.loads.extend(load);
                let now = self.spent + self.overhead();
                self.bar.inc((now.as_millis() - self.shown.as_millis()) as u64);
                self.shown = now;
                self.baseline.take_if(|(baseline, _)| *baseline == variant);
                let (_, baseline) = *self.baseline.get_or_insert((variant, microseconds));
                let stage = (self.case, self.case_id, self.stages);
                self.store.add_sample(
                    stage,
                    self.phase,
                    candidate,
                    [microseconds, baseline],
                    load,
                )?;
                Ok(microseconds)
            }
            Err(error) => {
                let failure: Failure = error.downcast()?;
                self.pool.disqualify(self.store, Some(self.case_id), variant, failure.clone())?;
                Err(failure.into())
            }
        }
    }

    fn spent(&self) -> Duration {
        self.spent
    }

    fn overhead(&self) -> Duration {
        self.preparer.as_ref().map_or(Duration::ZERO, |_| clock::now() - self.start - self.spent)
    }

    fn is_ready(&self, variant: Variant) -> bool {
        self.preparer.is_none() || self.pool.passed.contains(&variant)
    }

    fn prepare(&mut self, variant: Variant, next: &[Variant]) -> Result<()> {
        let is_ready = self.is_ready(variant);
        let Some(preparer) = self.preparer.as_mut().filter(|_| !is_ready) else { return Ok(()) };
        self.meter.iter_mut().for_each(|meter| meter.discard_window());
        let start = clock::now();
        let prepare = || preparer.prepare(self.case, self.pool, variant, next);
        if let Err(error) = self.pool.attempt(variant, prepare) {
            let failure: Failure = error.downcast()?;
            self.pool.disqualify(self.store, None, variant, failure.clone())?;
            return Err(failure.into());
        }
        *self.longest_preparation =
            self.longest_preparation.max((clock::now() - start).as_secs_f64());
        self.pool.passed.insert(variant);
        Ok(())
    }

    fn record(&mut self, measurements: &[Measurement]) -> Result<()> {
        let is_decisive = measurements.iter().any(|row| row.phase != Phase::Heat);
        if is_decisive {
            let load = self.recent_load();
            self.loads.extend(load);
        }
        let since = |first: usize| mean(self.loads[first..].iter().copied()).map(f64::round);
        let in_stage = since(self.stage_start);
        if is_decisive {
            // A busy final spoils the figures, and busy heats the choice.
            self.busy_percent = in_stage.into_iter().chain(since(0)).reduce(f64::max);
        }
        let rows =
            measurements.iter().filter_map(|row| Some((self.pool.working(row.variant)?, row)));
        self.store.add_stage((self.case, self.case_id, self.stages), rows, in_stage)?;
        self.next_stage();
        Ok(())
    }
}
