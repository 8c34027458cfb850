//! The chosen experts of a mixture-of-experts layer, in one call.

use wgpu::{Buffer, BufferSlice, BufferUsages};

use super::context::{argument, inputs};
use super::device::{allocate, checked};
use super::{Context, PackedExperts, Recorder};
use crate::Result;
use crate::gpu::internal::Store;
use crate::gpu::{Experts, Fused, Target, Tensor};

impl Context {
    /// Records multiplying each row of `x` by the experts that it chose, as ggml's `mul_mat_id` does.
    ///
    /// `y` has a row for each of the `choices`, which are `u32` or `i32`. The rows of `x` share them
    /// out evenly and in order, as [on the CPU](crate::Context::matmul_experts).
    ///
    /// Only the device reads the choices, so an earlier dispatch may write them. For a choice that is no expert, no weights
    /// are read, and its row of `y` keeps what it held.
    ///
    /// # Errors
    /// As [`Experts::plan`] and [`matmul`](Self::matmul).
    pub fn matmul_experts<'a>(
        &mut self,
        commands: &mut impl Recorder,
        experts: &PackedExperts,
        choices: Tensor<BufferSlice<'a>>,
        x: Tensor<BufferSlice<'a>>,
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        self.matmul_experts_with(commands, experts, choices, x, Fused::none(), y)
    }

    /// Like [`matmul_experts`](Self::matmul_experts), with an epilogue. Its `m` is the row of `y`, so
    /// `acc * weight[m]` applies the router's weights. A tensor by `[n]` may have `n` values for each expert.
    pub fn matmul_experts_with<'a>(
        &mut self,
        commands: &mut impl Recorder,
        experts: &PackedExperts,
        choices: Tensor<BufferSlice<'a>>,
        x: Tensor<BufferSlice<'a>>,
        epilogue: Fused<BufferSlice<'a>>,
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        let plan = experts.experts.plan(&choices, &x, &epilogue, &y)?;
        let mut inputs = inputs(&x, [&epilogue]);
        inputs.push(argument("choices", &choices));
        self.launch(commands, &plan, &experts.shards, &inputs, &[argument("y", &y)])
    }

    /// [`matmul_experts_with`](Self::matmul_experts_with) and [`matmul_gated`](Self::matmul_gated)
    /// in one: each choice takes the same expert of `gate` and of `up`.
    pub fn matmul_experts_gated<'a>(
        &mut self,
        commands: &mut impl Recorder,
        choices: Tensor<BufferSlice<'a>>,
        x: Tensor<BufferSlice<'a>>,
        (gate, f): (&PackedExperts, Fused<BufferSlice<'a>>),
        (up, g): (&PackedExperts, Fused<BufferSlice<'a>>),
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        let plans = Experts::plan_gated(&choices, &x, (&gate.experts, &f), (&up.experts, &g), &y)?;
        let (weights, mut inputs) = (gate.shards.iter().chain(&up.shards), inputs(&x, [&f, &g]));
        inputs.push(argument("choices", &choices));
        self.launch_all(commands, &plans, weights, &inputs, &[argument("y", &y)])
    }
}

impl Store for Context {
    type Buffer = Buffer;
    type Packed = PackedExperts;

    fn device(&self) -> &Target {
        self.target()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        allocate(
            &self.device,
            "experts",
            bytes as u64,
            BufferUsages::STORAGE | BufferUsages::COPY_DST,
        )
    }

    fn write(&self, buffer: &mut Buffer, at: usize, bytes: &[u8]) -> Result<()> {
        let write = || self.queue.write_buffer(buffer, at as u64, bytes);
        checked(&self.device, "copying an expert to the device", write)
    }

    fn packed(experts: Experts, shards: Vec<Buffer>) -> PackedExperts {
        PackedExperts { experts, shards }
    }
}
