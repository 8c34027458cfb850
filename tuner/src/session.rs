//! Times cases one after another within a budget, and records all that happens.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::ProgressBar;

use crate::candidate::Failure;
use crate::case::{Case, Finding};
use crate::cli::Searching;
use crate::gpu::Cubins;
use crate::hardware::Set;
use crate::pool::Pool;
use crate::search::{self, Measurement, Outcome, Phase, Stopwatch};
use crate::store::Store;
use crate::supply::Supply;
use crate::variant::Variant;
use crate::worker::{Footprint, Sample, TimeSetup, Worker};
use crate::{console, machine, recall};

pub struct Session<'a, 's> {
    store: &'s mut Store,
    /// Candidates for every case. Without a supply, they are compiled and checked already.
    pools: &'s mut [Pool<'a>],
    supply: Option<Supply<'a>>,
    weight_mib: u64,
    cubins: Option<Cubins>,
    /// The last case's worker, which holds its weights.
    loaded: Option<(&'a Case<'a>, Worker, Footprint)>,
    spent: Duration,
    bar: ProgressBar,
}

impl<'a, 's> Session<'a, 's> {
    pub fn new(
        store: &'s mut Store,
        pools: &'s mut [Pool<'a>],
        weight_mib: u64,
        cubins: Option<Cubins>,
        budget: Duration,
    ) -> Self {
        // A GPU's times leave the host out.
        let on_cpu = pools.iter().any(|pool| pool.set.gpu().is_none());
        if on_cpu && let Some(percent) = machine::busy_percent() {
            console::note(format_args!(
                "warning: this machine is busy (other programs take {percent:.0}% of its \
                 processors), so times may mislead"
            ));
        }
        if cfg!(debug_assertions) && on_cpu {
            console::note("warning: this is a debug build, whose times mislead; use --release");
        }
        if pools.iter().any(|pool| pool.kernel.is_conv && pool.set.gpu().is_some()) {
            console::note("note: on a GPU, a convolution's time is that of its matmul alone");
        }
        let bar = console::progress("timing", budget.as_millis() as u64);
        Self {
            store,
            pools,
            supply: None,
            weight_mib,
            cubins,
            loaded: None,
            spent: Duration::ZERO,
            bar,
        }
    }

    /// With a supply, allowances are wall time. Without, they count only samples.
    pub fn supplied_by(self, supply: Option<Supply<'a>>) -> Self {
        Self { supply, ..self }
    }

    /// The time spent measuring so far.
    pub fn spent(&self) -> Duration {
        self.spent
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
        Searching { strategy, fresh, .. }: Searching,
        allowance: Duration,
    ) -> Result<Option<Finding<'a>>> {
        let found = self.measure(case, candidates, |recorder, working| {
            let Recorder { store, case_id, pool, .. } = recorder;
            let knowledge = recall::knowledge(store, (case, case_id), pool, working, fresh)?;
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
            case.kernel.name(),
            case.size(),
            case.threads
        ));
        let start = Instant::now();
        self.load(case)?;
        let (_, worker, footprint) = self.loaded.as_mut().expect("it was just loaded");
        let footprint = *footprint;
        let case_id = self.store.add_case(case, footprint)?;
        let pool = self.pools.iter_mut().find(|pool| pool.serves(case));
        let mut recorder = Recorder {
            case,
            case_id: &case_id,
            worker,
            pool: pool.expect("the pools cover the cases"),
            store: self.store,
            supply: self.supply.as_mut(),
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
                    recorder.stages += 1;
                }
                outcome => break Some((baseline, outcome?)),
            }
        };
        self.spent += recorder.spent;
        Ok(found.map(|(baseline, Outcome { winner, time, baseline_us, untimed })| {
            let default_us =
                (baseline == case.default_variant() && case.has_variants()).then_some(baseline_us);
            Finding { case, case_id, footprint, variant: winner, time, default_us, untimed }
        }))
    }

    fn load(&mut self, case: &'a Case<'a>) -> Result<()> {
        if self.loaded.as_ref().is_some_and(|(last, ..)| last.shares_weights_with(case)) {
            return Ok(());
        }
        // The old copies go first, so that memory need not hold both. A GPU stays open.
        let last = self.loaded.take().filter(|_| case.set.gpu().is_some());
        let setup = TimeSetup {
            signature: case.kernel.signature.to_string(),
            n: case.shape.n,
            k: case.shape.k,
            conv: case.conv,
            tensor: case.tensor.clone(),
            scheme: case.kernel.origin.clone().filter(|_| case.kernel.signature.numerics().repeats),
            weight_mib: self.weight_mib,
        };
        let mut worker = match (last, case.set) {
            (Some((_, worker, _)), _) => worker,
            (None, Set::Cpu(isa)) => Worker::for_cpu(isa),
            (None, Set::Gpu(gpu, _)) => Worker::for_gpu(gpu, self.cubins.as_ref()),
        };
        let footprint = worker.load_weights(setup)?;
        self.loaded = Some((case, worker, footprint));
        Ok(())
    }
}

/// The stopwatch of one case.
struct Recorder<'a, 'r> {
    case: &'a Case<'a>,
    case_id: &'r str,
    worker: &'r mut Worker,
    pool: &'r mut Pool<'a>,
    store: &'r mut Store,
    supply: Option<&'r mut Supply<'a>>,
    bar: &'r ProgressBar,
    start: Instant,
    /// How far this case has moved the bar.
    shown: Duration,
    stages: u32,
    /// What the samples of a stage count as if it is cut short.
    phase: Phase,
    /// The variant that was timed first, and its latest time.
    baseline: Option<(Variant, f64)>,
    spent: Duration,
}

impl Stopwatch for Recorder<'_, '_> {
    fn sample(&mut self, variant: Variant, length: Duration) -> Result<f64> {
        self.prepare(variant, &[])?;
        let candidate = self.pool.working(variant).context("only working variants are timed")?;
        let start = Instant::now();
        match self.worker.time(candidate, self.case.shape, self.case.threads, length) {
            Ok(Sample { microseconds, preparing }) => {
                self.spent += start.elapsed().saturating_sub(preparing);
                let now = self.spent + self.overhead();
                self.bar.inc((now.as_millis() - self.shown.as_millis()) as u64);
                self.shown = now;
                self.baseline.take_if(|(baseline, _)| *baseline == variant);
                let (_, baseline) = *self.baseline.get_or_insert((variant, microseconds));
                let stage = (self.case, self.case_id, self.stages);
                self.store.add_sample(stage, self.phase, candidate, [microseconds, baseline])?;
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
        self.supply.as_ref().map_or(Duration::ZERO, |_| self.start.elapsed() - self.spent)
    }

    fn is_ready(&self, variant: Variant) -> bool {
        self.supply.is_none() || self.pool.passed.contains(&variant)
    }

    fn prepare(&mut self, variant: Variant, next: &[Variant]) -> Result<()> {
        let is_ready = self.is_ready(variant);
        let Some(supply) = self.supply.as_mut().filter(|_| !is_ready) else { return Ok(()) };
        if let Err(error) = supply.prepare(self.case, self.pool, variant, next) {
            let failure: Failure = error.downcast()?;
            self.pool.disqualify(self.store, None, variant, failure.clone())?;
            return Err(failure.into());
        }
        self.pool.passed.insert(variant);
        Ok(())
    }

    fn record(&mut self, measurements: &[Measurement]) -> Result<()> {
        let rows =
            measurements.iter().filter_map(|row| Some((self.pool.working(row.variant)?, row)));
        self.store.add_stage((self.case, self.case_id, self.stages), rows)?;
        self.stages += 1;
        Ok(())
    }
}
