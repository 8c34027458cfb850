//! Compiles and checks candidates when their turn comes, so that a budget can count the time.

use anyhow::Result;
use nibblesmith::internal::cache;
use rayon::prelude::*;

use super::CandidatePool;
use crate::base::machine;
use crate::problem::variant::Variant;
use crate::target::backend::{Backend, Toolchain};
use crate::target::candidate::Code;
use crate::target::case::Case;
use crate::target::gpu::Trial;
use crate::target::worker::Worker;

pub struct Preparer<'a> {
    toolchain: &'a Toolchain,
    threads: Vec<usize>,
    /// The worker that checks, and a case that it serves.
    checker: Option<(&'a Case<'a>, Worker)>,
}

impl<'a> Preparer<'a> {
    pub fn new(toolchain: &'a Toolchain, threads: &[usize]) -> Self {
        Self { toolchain, threads: threads.to_vec(), checker: None }
    }

    /// Compiles and checks `variant`. Idle cores compile the first of `next` meanwhile.
    /// An error that is a `Failure` is the variant's.
    pub fn prepare(
        &mut self,
        case: &'a Case<'a>,
        pool: &CandidatePool,
        variant: Variant,
        next: &[Variant],
    ) -> Result<()> {
        if self.is_uncompiled(pool, variant) {
            let cores = machine::cores();
            let mut batch = vec![variant];
            for &other in next {
                let is_new = batch.iter().all(|it| it.tile() != other.tile());
                if batch.len() < cores && is_new && self.is_uncompiled(pool, other) {
                    batch.push(other);
                }
            }
            let Toolchain { rustc, cubins } = self.toolchain;
            let (signature, trials) = (&pool.kernel.signature, &pool.trials);
            let compile = |variant: &Variant| match (variant.cpu(), rustc, cubins) {
                (Some(variant), Some(rustc), _) => rustc.compile_one(signature, variant.tile),
                (None, _, Some(cubins)) => {
                    Worker::for_compiling().compile(cubins, &Trial::Kernel(trials[variant].clone()))
                }
                _ => Ok(()),
            };
            // The others' failures come again in their own turn.
            batch.par_iter().map(compile).collect::<Vec<_>>().swap_remove(0)?;
        }
        let serves = |(last, _): &(&Case, _)| case.backend.keeps_worker() || pool.serves(last);
        let kept = self.checker.take().filter(serves).map(|(_, worker)| worker);
        let worker = kept.unwrap_or_else(|| match case.backend {
            Backend::Cpu(isa) => Worker::for_checks(isa, pool.check_setup(&self.threads)),
            Backend::Gpu(_) => case.backend.worker(self.toolchain),
        });
        let (_, worker) = self.checker.insert((case, worker));
        match pool.trials.get(&variant) {
            Some(trial) => worker.attempt(&Trial::Kernel(trial.clone())),
            None => worker.check(pool.working(variant).expect("failed variants get no turn")),
        }
    }

    fn is_uncompiled(&self, pool: &CandidatePool, variant: Variant) -> bool {
        match (pool.working(variant).map(|candidate| &candidate.code), &self.toolchain.cubins) {
            (Some(Ok(Code::Library(path))), _) => cache::read(path.as_ref()).is_none(),
            (Some(Ok(Code::Gpu)), Some(cubins)) => !cubins.has(&pool.trials[&variant]),
            _ => false,
        }
    }
}
