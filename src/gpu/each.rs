//! One set of activations times several matrices, in as few launches as the device allows.
//!
//! Each product is planned as a plain one. The back end then joins their programs into one, whose
//! `prepare` and `multiply` hand each block to the product that it belongs to.

use std::sync::Arc;

use nibblesmith_dsl::gpu::cuda::{Dots, Operands};
use nibblesmith_dsl::gpu::joint::MAX_PRODUCTS;
use nibblesmith_dsl::gpu::{Arithmetic, Backend, Variant};

use super::call::Call;
use super::chooser::Chooser;
use super::kernel::ProgramKey;
use super::plan::{Earlier, Program};
use super::{Dispatch, Fused, Matmul, Plan, Tensor, cuda, wgsl};
use crate::sys::error::ensure;
use crate::{Error, Result};

/// One of the products of a call.
pub(super) struct Product<'a> {
    pub call: Call<'a>,
    pub chooser: &'a Chooser,
    earlier: Earlier,
}

/// A product whose plan is one `multiply`, after at most one `prepare`, so that it can be joined with others.
pub(super) struct Part<'a> {
    pub call: &'a Call<'a>,
    pub variant: Variant,
    pub program: Arc<Program>,
    pub prepare: Option<Dispatch>,
    pub multiply: Dispatch,
    /// The part that prepares its activations: itself, or an earlier one that would write the same bytes.
    pub preparer: usize,
}

impl Part<'_> {
    /// The `prepare` of a part that is not direct.
    pub fn prepare(&self) -> &Dispatch {
        self.prepare.as_ref().expect("the parts of a plan are all direct, or none is")
    }
}

impl Matmul {
    /// Plans multiplying `x` by several matrices, such as Q, K and V, each with its epilogue and
    /// its output. They may differ in format, mode and `n`.
    ///
    /// Up to four products share a plan and its launches, where the device allows it. Run the
    /// plans in order and on one scratch, since a later one may read what an earlier one prepared.
    /// Resources count the tensors, outputs and shards of all products in turn.
    ///
    /// # Errors
    /// If the matrices differ in `k`, and as [`plan`](Self::plan) for any of them.
    pub fn plan_each<B, C>(
        x: &Tensor<B>,
        products: &[(&Self, &Fused<B>, &Tensor<C>)],
    ) -> Result<Vec<Plan>> {
        let (mut all, mut earlier) = (Vec::<Product>::new(), Earlier::default());
        for (index, &(w, epilogue, y)) in products.iter().enumerate() {
            let check = || {
                let (first, k) = (&products[0].0.matrix, w.matrix.k);
                first.check_same_backend(&w.matrix)?;
                ensure!(
                    k == first.k,
                    "its weights have k = {k}, but the first have k = {}",
                    first.k
                );
                let call = Call::new(&w.matrix, w.operation(x, y)?, x, epilogue, y)?;
                let m = all.first().map_or(call.m, |first| first.call.m);
                ensure!(call.m == m, "y has {} rows, but the first has {m}", call.m);
                Ok(call)
            };
            let call =
                check().map_err(|error: Error| error.about(format_args!("product {index}")))?;
            let tensors = call.tensors.len();
            all.push(Product { call, chooser: &w.chooser, earlier });
            earlier.tensors += tensors;
            earlier.outputs += 1;
            earlier.shards += w.matrix.shard_count();
        }

        let (mut plans, mut rest) = (Vec::new(), &all[..]);
        // The product whose activations the last plan left at the start of scratch.
        let mut prepared: Option<(&Product, Vec<u32>)> = None;
        'plans: while let [product, others @ ..] = rest {
            for count in (2..=rest.len().min(MAX_PRODUCTS)).rev() {
                if let Some(plan) = joined(&rest[..count])? {
                    plans.push(plan);
                    (rest, prepared) = (&rest[count..], None);
                    continue 'plans;
                }
            }
            let mut plan = product.call.product(product.chooser)?.after(product.earlier);
            let own = wgsl_preparation(&product.call, &plan).map(|words| (product, words));
            if let (Some((before, words)), Some((_, own_words))) = (&prepared, &own)
                && words == own_words
                && prepare_alike(&before.call, &product.call, Arithmetic::Mode)
            {
                plan.dispatches.remove(0);
            }
            plans.push(plan);
            (rest, prepared) = (others, own);
        }
        Ok(plans)
    }
}

/// The parameters of a WGSL plan's `prepare`, if it has only one. In CUDA that kernel also orders
/// the launches and clears the counts of a split-K, and so no plan can do without its own.
fn wgsl_preparation(call: &Call, plan: &Plan) -> Option<Vec<u32>> {
    let is_prepare = |dispatch: &Dispatch| dispatch.entry == "prepare";
    let (first, others) = plan.dispatches.split_first()?;
    (call.matrix.target.backend == Backend::Wgsl
        && is_prepare(first)
        && !others.iter().any(is_prepare))
    .then(|| first.parameters.clone())
}

/// One plan for all of `products`, if there is one.
fn joined(products: &[Product]) -> Result<Option<Plan>> {
    let target = &products[0].call.matrix.target;
    if products.iter().any(|product| product.call.matrix.target != *target) {
        return Ok(None);
    }
    let is_cuda = target.backend == Backend::Cuda;
    let variants =
        if is_cuda { cuda::joint_variants(products) } else { wgsl::joint_variants(products) };
    let Some(variants) = variants else { return Ok(None) };
    let mut parts = Vec::<Part>::new();
    for (Product { call, earlier, .. }, variant) in products.iter().zip(variants) {
        let Plan { program, mut dispatches, .. } = call.plan(variant)?.after(*earlier);
        let (multiply, prepare) = (dispatches.pop(), dispatches.pop());
        let is_joinable = dispatches.is_empty()
            && prepare.as_ref().is_none_or(|prepare| prepare.entry == "prepare")
            && parts.first().is_none_or(|first| first.prepare.is_some() == prepare.is_some());
        let Some(multiply) = multiply.filter(|it| is_joinable && it.entry == "multiply") else {
            return Ok(None);
        };
        let arithmetic = variant.config.family().arithmetic();
        let preparer = parts
            .iter()
            .position(|part| prepare_alike(part.call, call, arithmetic))
            .unwrap_or(parts.len());
        parts.push(Part { call, variant, program, prepare, multiply, preparer });
    }
    if is_cuda { cuda::join(&parts) } else { wgsl::join(&parts) }
}

/// Whether two products of one `x`, which in CUDA have one tile, prepare the same bytes.
fn prepare_alike(first: &Call, second: &Call, arithmetic: Arithmetic) -> bool {
    let form = |call: &Call| {
        let (matrix, layout) = (call.matrix, &call.matrix.kernel.layout);
        let dots = Dots::new(layout, arithmetic);
        let codes = dots.is_integer.then(|| (layout.signature.mode(), dots.length));
        let chunks = (matrix.target.backend == Backend::Cuda).then(|| {
            let Operands { element, x_terms, .. } =
                Operands::new(layout, matrix.problem(1, call.x.element).input);
            let terms = (!dots.is_integer).then_some((element, x_terms));
            (layout.chunk, dots.has_scale_sums.then_some(dots.length), terms)
        });
        (matrix.places, matrix.form, codes, chunks)
    };
    form(first) == form(second) && first.matrix.columns == second.matrix.columns
}

/// The program of `parts`, with the text that `write` gives. Only the first call writes it.
pub(super) fn program(
    parts: &[Part],
    write: impl FnOnce() -> Result<String>,
) -> Result<Arc<Program>> {
    let key = parts.iter().map(|part| (part.program.name.clone(), part.preparer)).collect();
    let Part { call, program: first, .. } = &parts[0];
    call.matrix.kernel.program(&ProgramKey::Joint(key), || {
        let (label, _hash) = first.name.rsplit_once('_').unwrap_or_default();
        Ok(Program::new(&format!("{label}_each{}", parts.len()), write()?))
    })
}
