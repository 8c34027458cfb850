//! Affine quantization on device buffers.

use wgpu::BufferSlice;

use super::buffers::Argument;
use super::{Context, Recorder};
use crate::Result;
use crate::gpu::{Scales, Tensor};
use crate::values::affine::{Affine, Burn, Storage};

impl Context {
    /// Records [`Affine::quantize`]. Without `scales`, it takes the only one that `affine` has.
    ///
    /// Each slice must reach to the end of its last word, but only the tensor's own bytes change.
    ///
    /// # Errors
    /// As [`Affine::plan_quantize`], if a buffer cannot be bound, or if the device fails.
    pub fn quantize_affine<'a, Q: Storage>(
        &mut self,
        commands: &mut impl Recorder,
        affine: &Affine<Q>,
        x: Tensor<BufferSlice<'a>>,
        shape: &[usize],
        scales: Option<Scales<BufferSlice<'a>>>,
        q: BufferSlice,
    ) -> Result<()> {
        let plan = affine.plan_quantize(self.target(), &x, shape, scales.as_ref())?;
        self.launch(commands, &plan, &[], &inputs(values(x), scales), &[codes(q)])
    }

    /// Records [`Affine::dequantize`], like [`quantize_affine`](Self::quantize_affine).
    pub fn dequantize_affine<'a, Q: Storage>(
        &mut self,
        commands: &mut impl Recorder,
        affine: &Affine<Q>,
        q: BufferSlice<'a>,
        shape: &[usize],
        scales: Option<Scales<BufferSlice<'a>>>,
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        let plan = affine.plan_dequantize(self.target(), shape, scales.as_ref(), &y)?;
        self.launch(commands, &plan, &[], &inputs(codes(q), scales), &[values(y)])
    }

    /// Records [`Burn::quantize`].
    pub fn quantize_burn<'a>(
        &mut self,
        commands: &mut impl Recorder,
        burn: Burn,
        x: Tensor<BufferSlice<'a>>,
        scale: Scales<BufferSlice<'a>>,
        packed: BufferSlice,
    ) -> Result<()> {
        let plan = burn.plan_quantize(self.target(), &x, &scale)?;
        self.launch(commands, &plan, &[], &inputs(values(x), Some(scale)), &[codes(packed)])
    }

    /// Records [`Burn::dequantize`].
    pub fn dequantize_burn(
        &mut self,
        commands: &mut impl Recorder,
        burn: Burn,
        packed: BufferSlice,
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        let plan = burn.plan_dequantize(self.target(), &y)?;
        self.launch(commands, &plan, &[], &[codes(packed)], &[values(y)])
    }
}

fn codes(buffer: BufferSlice<'_>) -> Argument<'_> {
    Argument { name: "the tensor of codes", buffer }
}

fn values(array: Tensor<BufferSlice<'_>>) -> Argument<'_> {
    Argument { name: "the tensor of values", buffer: array.buffer }
}

fn inputs<'a>(first: Argument<'a>, scales: Option<Scales<BufferSlice<'a>>>) -> Vec<Argument<'a>> {
    let parameters = scales.iter().flat_map(Scales::named);
    let parameters = parameters.map(|(name, array)| Argument { name, buffer: array.buffer });
    [first].into_iter().chain(parameters).collect()
}
