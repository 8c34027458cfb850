//! The chosen experts of a mixture-of-experts layer, in one call.

use cudarc::driver::CudaSlice;

use super::buffers::Argument;
use super::context::inputs;
use super::device::failed;
use super::{Context, Input, Output, PackedExperts};
use crate::Result;
use crate::gpu::internal::Store;
use crate::gpu::{Experts, Fused, Target, Tensor};

impl Context {
    /// Queues multiplying each row of `x` by the experts that it chose, as ggml's `mul_mat_id` does.
    ///
    /// `y` has a row for each of the `choices`, which are `u32` or `i32`. The rows of `x` share them
    /// out evenly and in order, as [on the CPU](crate::Context::matmul_experts).
    ///
    /// Only the device reads the choices, so nothing waits, and a captured graph can be
    /// replayed with other choices. For a choice that is no expert, no weights
    /// are read, and its row of `y` keeps what it held.
    ///
    /// # Errors
    /// As [`Experts::plan`] and [`matmul`](Self::matmul).
    pub fn matmul_experts<'a>(
        &mut self,
        experts: &PackedExperts,
        choices: impl Into<Tensor<Input<'a>>>,
        x: impl Into<Tensor<Input<'a>>>,
        y: impl Into<Tensor<Output<'a>>>,
    ) -> Result<()> {
        self.matmul_experts_with(experts, choices, x, Fused::none(), y)
    }

    /// Like [`matmul_experts`](Self::matmul_experts), with an epilogue. Its `m` is the row of `y`, so
    /// `acc * weight[m]` applies the router's weights. A tensor by `[n]` may have `n` values for each expert.
    pub fn matmul_experts_with<'a>(
        &mut self,
        experts: &PackedExperts,
        choices: impl Into<Tensor<Input<'a>>>,
        x: impl Into<Tensor<Input<'a>>>,
        epilogue: Fused<Input<'a>>,
        y: impl Into<Tensor<Output<'a>>>,
    ) -> Result<()> {
        let (choices, x, y) = (choices.into(), x.into(), y.into());
        let plan = experts.experts.plan(&choices, &x, &epilogue, &y)?;
        let mut inputs = inputs(x, [&epilogue]);
        inputs.push(Argument::of("choices", choices));
        self.launch(&plan, &experts.shards, &inputs, &mut [Argument::of("y", y)])
    }

    /// [`matmul_experts_with`](Self::matmul_experts_with) and [`matmul_gated`](Self::matmul_gated)
    /// in one: each choice takes the same expert of `gate` and of `up`.
    pub fn matmul_experts_gated<'a>(
        &mut self,
        choices: impl Into<Tensor<Input<'a>>>,
        x: impl Into<Tensor<Input<'a>>>,
        (gate, f): (&PackedExperts, Fused<Input<'a>>),
        (up, g): (&PackedExperts, Fused<Input<'a>>),
        y: impl Into<Tensor<Output<'a>>>,
    ) -> Result<()> {
        let (choices, x, y) = (choices.into(), x.into(), y.into());
        let plans = Experts::plan_gated(&choices, &x, (&gate.experts, &f), (&up.experts, &g), &y)?;
        let (weights, mut inputs) = (gate.shards.iter().chain(&up.shards), inputs(x, [&f, &g]));
        inputs.push(Argument::of("choices", choices));
        self.launch_all(&plans, weights, &inputs, &mut [Argument::of("y", y)])
    }
}

impl Store for Context {
    type Buffer = CudaSlice<u8>;
    type Packed = PackedExperts;

    fn device(&self) -> &Target {
        self.target()
    }

    fn allocate(&self, bytes: usize) -> Result<CudaSlice<u8>> {
        let action = format!("allocating {bytes} bytes of experts");
        self.stream.alloc_zeros(bytes).map_err(failed(&action))
    }

    fn write(&self, buffer: &mut CudaSlice<u8>, at: usize, bytes: &[u8]) -> Result<()> {
        let copied = self.stream.memcpy_htod(bytes, &mut buffer.slice_mut(at..at + bytes.len()));
        copied.map_err(failed("copying an expert to the device"))
    }

    fn packed(experts: Experts, shards: Vec<CudaSlice<u8>>) -> PackedExperts {
        PackedExperts { experts, shards }
    }
}
