//! Affine quantization on device buffers.

use super::buffers::Argument;
use super::{Context, Input, Output};
use crate::Result;
use crate::gpu::{Scales, Tensor};
use crate::values::affine::{Affine, Burn, Storage};

impl Context {
    /// Queues [`Affine::quantize`]. Without `scales`, it takes the only one that `affine` has.
    ///
    /// # Errors
    /// As [`Affine::plan_quantize`], if a buffer is too short, or if the device fails.
    pub fn quantize_affine<'a, Q: Storage>(
        &mut self,
        affine: &Affine<Q>,
        x: impl Into<Tensor<Input<'a>>>,
        shape: &[usize],
        scales: Option<Scales<Input<'a>>>,
        q: impl Into<Output<'a>>,
    ) -> Result<()> {
        let x = x.into();
        let plan = affine.plan_quantize(self.target(), &x, shape, scales.as_ref())?;
        let q = codes(q.into(), size_of::<Q::Element>());
        self.launch(&plan, &[], &inputs(Argument::of("x", x), scales), &mut [q])
    }

    /// Queues [`Affine::dequantize`], like [`quantize_affine`](Self::quantize_affine).
    pub fn dequantize_affine<'a, Q: Storage>(
        &mut self,
        affine: &Affine<Q>,
        q: impl Into<Input<'a>>,
        shape: &[usize],
        scales: Option<Scales<Input<'a>>>,
        y: impl Into<Tensor<Output<'a>>>,
    ) -> Result<()> {
        let y = y.into();
        let plan = affine.plan_dequantize(self.target(), shape, scales.as_ref(), &y)?;
        let q = codes(q.into(), size_of::<Q::Element>());
        self.launch(&plan, &[], &inputs(q, scales), &mut [Argument::of("y", y)])
    }

    /// Queues [`Burn::quantize`].
    pub fn quantize_burn<'a>(
        &mut self,
        burn: Burn,
        x: impl Into<Tensor<Input<'a>>>,
        scale: Scales<Input<'a>>,
        packed: impl Into<Output<'a>>,
    ) -> Result<()> {
        let x = x.into();
        let plan = burn.plan_quantize(self.target(), &x, &scale)?;
        self.launch(
            &plan,
            &[],
            &inputs(Argument::of("x", x), Some(scale)),
            &mut [codes(packed.into(), 4)],
        )
    }

    /// Queues [`Burn::dequantize`].
    pub fn dequantize_burn<'a>(
        &mut self,
        burn: Burn,
        packed: impl Into<Input<'a>>,
        y: impl Into<Tensor<Output<'a>>>,
    ) -> Result<()> {
        let y = y.into();
        let plan = burn.plan_dequantize(self.target(), &y)?;
        self.launch(&plan, &[], &[codes(packed.into(), 4)], &mut [Argument::of("y", y)])
    }
}

fn codes<B>(buffer: B, alignment: usize) -> Argument<'static, B> {
    Argument { name: "the tensor of codes", buffer, alignment: alignment as u64 }
}

fn inputs<B: Copy>(
    first: Argument<'static, B>,
    scales: Option<Scales<B>>,
) -> Vec<Argument<'static, B>> {
    let parameters = scales.iter().flat_map(Scales::named);
    [first].into_iter().chain(parameters.map(|(name, array)| Argument::of(name, *array))).collect()
}
