//! Gets code for the variants that a command wants, and checks it. Each back end has a module.

pub mod cpu;
pub mod gpu;
mod preparer;

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;

use anyhow::Result;

pub use self::preparer::Preparer;
use crate::base::machine::clock;
use crate::carried;
use crate::db::store::Store;
use crate::problem::kernel::Kernel;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::target::backend::{Backend, Toolchain};
use crate::target::candidate::{Candidate, Failure, FailureKind};
use crate::target::case::Case;
use crate::target::gpu::KernelTrial;

/// The candidates of one kernel in one set.
pub struct CandidatePool<'a> {
    pub kernel: &'a Kernel,
    pub backend: Backend,
    pub wanted: BTreeSet<Variant>,
    /// The variants that lock files give its cases today.
    pub incumbents: BTreeSet<Variant>,
    /// Problems to check besides the usual ones.
    pub sizes: Vec<Size>,
    /// The wanted variants for which there is code, or a failure in its place.
    pub candidates: Vec<Candidate>,
    /// How each variant of a GPU is checked.
    pub trials: BTreeMap<Variant, KernelTrial>,
    /// The variants that have passed, where candidates are checked one at a time.
    pub passed: BTreeSet<Variant>,
}

impl<'a> CandidatePool<'a> {
    pub fn new(
        kernel: &'a Kernel,
        backend: Backend,
        wanted: impl IntoIterator<Item = Variant>,
    ) -> Self {
        let wanted = wanted.into_iter().collect();
        let (incumbents, sizes, candidates, trials, passed) = Default::default();
        Self { kernel, backend, wanted, incumbents, sizes, candidates, trials, passed }
    }

    /// Pools that hold the variants wanted for each case.
    pub fn covering(wanted: &[(&'a Case<'a>, Vec<Variant>)]) -> Vec<Self> {
        let mut pools: Vec<Self> = Vec::new();
        for (case, variants) in wanted {
            match pools.iter_mut().find(|pool| pool.serves(case)) {
                Some(pool) => pool.wanted.extend(variants),
                None => pools.push(Self::new(case.kernel, case.backend, variants.iter().copied())),
            }
        }
        pools
    }

    pub fn serves(&self, case: &Case) -> bool {
        ptr::eq(self.kernel, case.kernel) && self.backend == case.backend
    }

    /// The candidate for `variant`, unless it has failed or there is none.
    pub fn working(&self, variant: Variant) -> Option<&Candidate> {
        self.candidates.iter().find(|found| found.variant == variant && found.code.is_ok())
    }

    /// Whether `variant` gets another try after `failure`. A crash or a hang may be the machine's
    /// fault, and one alone must not cost an entry of the lock file.
    fn may_retry(&self, variant: Variant, failure: &Failure) -> bool {
        self.incumbents.contains(&variant)
            && matches!(failure.kind, FailureKind::Crash | FailureKind::Hang)
    }

    /// Does `work` with `variant`, and once more if it may be retried. A worker starts a new process
    /// after such a failure.
    pub fn attempt<T>(&self, variant: Variant, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        work().or_else(|error| match error.downcast_ref() {
            Some(failure) if self.may_retry(variant, failure) => work(),
            _ => Err(error),
        })
    }

    /// Records a failure, and keeps the candidate from running again.
    pub fn disqualify(
        &mut self,
        store: &mut Store,
        case_id: Option<&str>,
        variant: Variant,
        failure: Failure,
    ) -> Result<()> {
        // Waiting for the tile to hang with its other K blocks too would take long.
        let whole_tile = matches!(failure.kind, FailureKind::Hang);
        let is_hit = |other: Variant| {
            other == variant
                || whole_tile && other.tile() == variant.tile() && !self.incumbents.contains(&other)
        };
        let working = self.candidates.iter_mut().filter(|found| found.code.is_ok());
        for candidate in working.filter(|found| is_hit(found.variant)) {
            store.add_failure(self.kernel, case_id, candidate, &failure)?;
            candidate.code = Err(failure.clone());
        }
        Ok(())
    }

    /// A line for each candidate that has failed.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.candidates.iter().filter_map(|candidate| {
            let failure = candidate.code.as_ref().err()?;
            let (name, mode) = (self.kernel.title(), self.kernel.activations().name());
            Some(format!("{name} {mode}: {} {failure}", candidate.variant))
        })
    }

    /// Whether this program carries every wanted tile.
    pub fn is_carried(&self) -> bool {
        let signature = &self.kernel.signature;
        self.wanted
            .iter()
            .all(|it| it.cpu().is_some_and(|it| carried::routines(signature, it.tile).is_some()))
    }

    /// Lists the candidates of a case, and leaves compiling and checking them for later.
    pub fn promise(
        &mut self,
        case: &Case,
        variants: &[Variant],
        toolchain: &Toolchain,
    ) -> Result<()> {
        let mut rendered = None;
        for &variant in variants {
            if self.candidates.iter().any(|candidate| candidate.variant == variant) {
                continue;
            }
            clock::time_left()?;
            match (variant, self.backend) {
                (Variant::Gpu(variant), Backend::Gpu(set)) => {
                    gpu::promise(self, case, set.gpu, variant, &mut rendered)?
                }
                _ => cpu::promise(self, variant, toolchain),
            }
        }
        Ok(())
    }
}

/// Compiles and checks all that is `wanted` at once. `pools` cover it, and are on one device.
pub fn fill_and_check(
    wanted: &[(&Case, Vec<Variant>)],
    pools: &mut [CandidatePool],
    threads: &[usize],
    toolchain: &Toolchain,
    store: &mut Store,
) -> Result<()> {
    match pools[0].backend {
        Backend::Cpu(_) => {
            cpu::fill(pools, toolchain.rustc.as_ref())?;
            cpu::check(pools, threads, store)
        }
        Backend::Gpu(set) => gpu::fill_and_check(set.gpu, toolchain, wanted, pools, store),
    }
}
