//! Compiles and checks candidates when their turn comes, so that a budget can count the time.

use anyhow::Result;
use rayon::prelude::*;

use super::pool::Pool;
use crate::base::machine;
use crate::problem::variant::Variant;
use crate::target::candidate::Code;
use crate::target::case::Case;
use crate::target::compiler::{Compiler, cache};
use crate::target::gpu::{Cubins, Trial};
use crate::target::hardware::Set;
use crate::target::worker::Worker;

pub struct Supply<'a> {
    pub compiler: Option<Compiler>,
    cubins: Option<Cubins>,
    threads: Vec<usize>,
    /// The worker that checks, and a case that it serves.
    checker: Option<(&'a Case<'a>, Worker)>,
}

impl<'a> Supply<'a> {
    pub fn new(compiler: Option<Compiler>, cubins: Option<Cubins>, threads: &[usize]) -> Self {
        Self { compiler, cubins, threads: threads.to_vec(), checker: None }
    }

    /// Compiles and checks `variant`. Idle cores compile the first of `next` meanwhile.
    /// An error that is a `Failure` is the variant's.
    pub fn prepare(
        &mut self,
        case: &'a Case<'a>,
        pool: &Pool,
        variant: Variant,
        next: &[Variant],
    ) -> Result<()> {
        if self.is_uncompiled(pool, variant) {
            let cores = machine::cores();
            let mut wave = vec![variant];
            for &other in next {
                let is_new = wave.iter().all(|it| it.tile() != other.tile());
                if wave.len() < cores && is_new && self.is_uncompiled(pool, other) {
                    wave.push(other);
                }
            }
            let (compiler, cubins) = (self.compiler.as_ref(), self.cubins.as_ref());
            let (signature, trials) = (&pool.kernel.signature, &pool.trials);
            let compile = |variant: &Variant| match (variant.cpu(), compiler, cubins) {
                (Some(variant), Some(compiler), _) => compiler.compile_one(signature, variant.tile),
                (None, _, Some(cubins)) => {
                    Worker::for_compiling().compile(cubins, &Trial::Kernel(trials[variant].clone()))
                }
                _ => Ok(()),
            };
            // The others' failures come again in their own turn.
            wave.par_iter().map(compile).collect::<Vec<_>>().swap_remove(0)?;
        }
        let serves = |(last, _): &(&Case, _)| case.set.gpu().is_some() || pool.serves(last);
        let kept = self.checker.take().filter(serves).map(|(_, worker)| worker);
        let worker = kept.unwrap_or_else(|| match case.set {
            Set::Cpu(isa) => Worker::for_checks(isa, pool.check_setup(&self.threads)),
            Set::Gpu(gpu, _) => Worker::for_gpu(gpu, self.cubins.as_ref()),
        });
        let (_, worker) = self.checker.insert((case, worker));
        match pool.trials.get(&variant) {
            Some(trial) => worker.attempt(&Trial::Kernel(trial.clone())),
            None => worker.check(pool.working(variant).expect("failed variants get no turn")),
        }
    }

    fn is_uncompiled(&self, pool: &Pool, variant: Variant) -> bool {
        match (pool.working(variant).map(|candidate| &candidate.code), &self.cubins) {
            (Some(Ok(Code::Library(path))), _) => cache::read(path.as_ref()).is_none(),
            (Some(Ok(Code::Gpu)), Some(cubins)) => !cubins.has(&pool.trials[&variant]),
            _ => false,
        }
    }
}
