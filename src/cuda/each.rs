//! One set of activations times several matrices.

use super::buffers::Argument;
use super::context::inputs;
use super::{Context, Input, Output, Packed};
use crate::Result;
use crate::gpu::{Fused, Matmul, Tensor};

impl Context {
    /// Queues multiplying `x` by several matrices, such as Q, K and V, each into an output of its own.
    ///
    /// They may differ in format, mode and `n`. Up to four share their launches, and `x` is
    /// prepared once for those that take it in the same form.
    ///
    /// # Errors
    /// If the matrices differ in `k`, and as [`matmul`](Self::matmul) does for any of them. No
    /// output is touched then.
    pub fn matmul_each<'w, 'x, 'y>(
        &mut self,
        x: impl Into<Tensor<Input<'x>>>,
        products: impl IntoIterator<Item = (&'w Packed, impl Into<Tensor<Output<'y>>>)>,
    ) -> Result<()> {
        self.matmul_each_with(x, products.into_iter().map(|(w, y)| (w, Fused::none(), y)))
    }

    /// Like [`matmul_each`](Self::matmul_each), with an epilogue for each product, such as its bias.
    pub fn matmul_each_with<'w, 'x, 'y>(
        &mut self,
        x: impl Into<Tensor<Input<'x>>>,
        products: impl IntoIterator<
            Item = (&'w Packed, Fused<Input<'x>>, impl Into<Tensor<Output<'y>>>),
        >,
    ) -> Result<()> {
        let (x, products) =
            (x.into(), products.into_iter().map(|(w, epilogue, y)| ((w, epilogue), y.into())));
        let (sides, ys): (Vec<_>, Vec<_>) = products.unzip();
        let products = sides.iter().zip(&ys).map(|((w, epilogue), y)| (&w.matmul, epilogue, y));
        let plans = Matmul::plan_each(&x, &Vec::from_iter(products))?;
        let weights = sides.iter().flat_map(|(w, _)| &w.shards);
        let inputs = inputs(x, sides.iter().map(|(_, epilogue)| epilogue));
        let mut outputs = Vec::from_iter(ys.into_iter().map(|y| Argument::of("y", y)));
        self.launch_all(&plans, weights, &inputs, &mut outputs)
    }

    /// Queues `y = f(x * gate^T) * g(x * up^T)`, where `f` and `g` are the epilogues beside the two
    /// matrices. With `silu(acc)` and [`Fused::none`] that is SwiGLU.
    ///
    /// # Errors
    /// As [`Matmul::plan_gated`] and [`matmul`](Self::matmul).
    pub fn matmul_gated<'a>(
        &mut self,
        x: impl Into<Tensor<Input<'a>>>,
        (gate, f): (&Packed, Fused<Input<'a>>),
        (up, g): (&Packed, Fused<Input<'a>>),
        y: impl Into<Tensor<Output<'a>>>,
    ) -> Result<()> {
        let (x, y) = (x.into(), y.into());
        let plans = Matmul::plan_gated(&x, (&gate.matmul, &f), (&up.matmul, &g), &y)?;
        let weights = gate.shards.iter().chain(&up.shards);
        self.launch_all(&plans, weights, &inputs(x, [&f, &g]), &mut [Argument::of("y", y)])
    }
}
