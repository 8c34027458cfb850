//! A GPU's candidates: programs that workers compile from a variant's name.

use std::sync::Arc;

use anyhow::Result;
use nibblesmith::internal::gpu::GpuKernel;
use nibblesmith_dsl::gpu::Variant as GpuVariant;
use nibblesmith_dsl::lock::Lock;
use nibblesmith_dsl::stable_hash;

use super::CandidatePool;
use crate::db::store::Store;
use crate::problem::shape::Shape;
use crate::problem::variant::Variant;
use crate::target::backend::Toolchain;
use crate::target::candidate::{Candidate, Code};
use crate::target::case::Case;
use crate::target::gpu::{self, Check, Gpu, KernelTrial, Trial};

/// `variant` will be checked near the size of `case`, the first that could run it. `rendered` keeps
/// the kernel's text from one call to the next.
pub(super) fn promise(
    pool: &mut CandidatePool,
    case: &Case,
    gpu: &Gpu,
    variant: GpuVariant,
    rendered: &mut Option<Arc<GpuKernel>>,
) -> Result<()> {
    let (signature, shape) = (&pool.kernel.signature, case.shape());
    let shape = Shape { k: shape.k.next_multiple_of(case.kernel.block()), ..shape };
    let trial = KernelTrial::new(signature, Check::Ragged, variant, shape);
    let kernel = rendered.get_or_insert_with(|| gpu::kernel(signature, Lock::default()));
    let plan = trial.plan(kernel, &gpu.target)?;
    pool.candidates.push(candidate(gpu, &trial, plan.source()));
    pool.trials.insert(Variant::Gpu(variant), trial);
    Ok(())
}

pub(super) fn fill_and_check(
    gpu: &Gpu,
    toolchain: &Toolchain,
    wanted: &[(&Case, Vec<Variant>)],
    pools: &mut [CandidatePool],
    store: &mut Store,
) -> Result<()> {
    for (case, variants) in wanted {
        let pool = pools.iter_mut().find(|pool| pool.serves(case));
        pool.expect("the pools cover the cases").promise(case, variants, toolchain)?;
    }
    let mut waiting = Vec::new();
    for (index, pool) in pools.iter().enumerate() {
        waiting.extend(pool.trials.keys().map(|variant| (index, *variant)));
    }
    for is_first_try in [true, false] {
        let owners = std::mem::take(&mut waiting);
        let trial = |(pool, variant): &(usize, Variant)| {
            Trial::Kernel(pools[*pool].trials[variant].clone())
        };
        let trials = Vec::from_iter(owners.iter().map(trial));
        gpu::queue::run(gpu, toolchain.cubins.as_ref(), &trials, |trial, outcome| {
            let ((pool, variant), Err(failure)) = (owners[trial], outcome) else { return Ok(()) };
            if is_first_try && pools[pool].may_retry(variant, &failure) {
                waiting.push((pool, variant));
                return Ok(());
            }
            pools[pool].disqualify(store, None, variant, failure)
        })?;
    }
    Ok(())
}

pub fn candidate(gpu: &Gpu, trial: &KernelTrial, source: &str) -> Candidate {
    Candidate {
        variant: Variant::Gpu(trial.variant),
        source_hash: format!("{:016x}", stable_hash(source)),
        compiler: gpu.compiler.clone(),
        code: Ok(Code::Gpu),
    }
}
