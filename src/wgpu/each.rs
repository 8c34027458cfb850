//! One set of activations times several matrices.

use wgpu::BufferSlice;

use super::context::{argument, inputs};
use super::{Context, Packed, Recorder};
use crate::Result;
use crate::gpu::{Fused, Matmul, Tensor};

impl Context {
    /// Records multiplying `x` by several matrices, such as Q, K and V, each into a buffer of its own.
    ///
    /// They may differ in format, mode and `n`. For up to 8 rows of `x`, as many share their
    /// dispatches as the device can bind. `x` is prepared once for neighbours that take it in the same form.
    ///
    /// # Errors
    /// If the matrices differ in `k`, and as [`matmul`](Self::matmul) does for any of them.
    /// Nothing is recorded then.
    pub fn matmul_each<'w, 'y>(
        &mut self,
        commands: &mut impl Recorder,
        x: Tensor<BufferSlice>,
        products: impl IntoIterator<Item = (&'w Packed, Tensor<BufferSlice<'y>>)>,
    ) -> Result<()> {
        self.matmul_each_with(commands, x, products.into_iter().map(|(w, y)| (w, Fused::none(), y)))
    }

    /// Like [`matmul_each`](Self::matmul_each), with an epilogue for each product, such as its bias.
    pub fn matmul_each_with<'w, 'x, 'y>(
        &mut self,
        commands: &mut impl Recorder,
        x: Tensor<BufferSlice<'x>>,
        products: impl IntoIterator<
            Item = (&'w Packed, Fused<BufferSlice<'x>>, Tensor<BufferSlice<'y>>),
        >,
    ) -> Result<()> {
        let products = Vec::from_iter(products);
        let planned = products.iter().map(|(w, epilogue, y)| (&w.matmul, epilogue, y));
        let plans = Matmul::plan_each(&x, &Vec::from_iter(planned))?;
        let weights = products.iter().flat_map(|(w, ..)| &w.shards);
        let inputs = inputs(&x, products.iter().map(|(_, epilogue, _)| epilogue));
        let outputs = Vec::from_iter(products.iter().map(|(.., y)| argument("y", y)));
        self.launch_all(commands, &plans, weights, &inputs, &outputs)
    }

    /// Records `y = f(x * gate^T) * g(x * up^T)`, where `f` and `g` are the epilogues beside the
    /// two matrices. With `silu(acc)` and [`Fused::none`] that is SwiGLU.
    ///
    /// # Errors
    /// As [`Matmul::plan_gated`] and [`matmul`](Self::matmul).
    pub fn matmul_gated<'a>(
        &mut self,
        commands: &mut impl Recorder,
        x: Tensor<BufferSlice<'a>>,
        (gate, f): (&Packed, Fused<BufferSlice<'a>>),
        (up, g): (&Packed, Fused<BufferSlice<'a>>),
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        let plans = Matmul::plan_gated(&x, (&gate.matmul, &f), (&up.matmul, &g), &y)?;
        let weights = gate.shards.iter().chain(&up.shards);
        self.launch_all(commands, &plans, weights, &inputs(&x, [&f, &g]), &[argument("y", &y)])
    }
}
