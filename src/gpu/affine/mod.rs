//! Plans for affine quantization.

mod dispatch;
mod operands;
mod parameters;
mod program;

use super::{Backend, Element, Plan, Target, Tensor};
use crate::Result;
use crate::sys::error::ensure;
use crate::values::affine::internal::{Direction, Quantizer, check_values};
use crate::values::affine::{Affine, Burn, Precision, Storage};
use dispatch::{Place, Work};
pub use operands::Scales;
use program::Specialization;

impl<Q: Storage> Affine<Q> {
    /// Plans [`quantize`](Self::quantize) on a GPU. The inputs are `x`, then the scales and the
    /// zero points if given, and the output is the codes. Without `scales`, the plan carries this
    /// value's own, of which there must be just one.
    ///
    /// # Errors
    /// As on the CPU, and for `f64` in WGSL.
    pub fn plan_quantize<B>(
        &self,
        target: &Target,
        x: &Tensor<B>,
        shape: &[usize],
        scales: Option<&Scales<B>>,
    ) -> Result<Plan> {
        let scales = scales.map_or(Source::Own, |scales| Source::Inputs(scales.without_buffers()));
        plan(self.quantizer(), target, (Direction::Quantize, x.without_buffer()), shape, scales, 0)
    }

    /// Plans [`dequantize`](Self::dequantize) in the same way: the first input is the codes, and the output
    /// is `y`.
    pub fn plan_dequantize<B, C>(
        &self,
        target: &Target,
        shape: &[usize],
        scales: Option<&Scales<B>>,
        y: &Tensor<C>,
    ) -> Result<Plan> {
        let scales = scales.map_or(Source::Own, |scales| Source::Inputs(scales.without_buffers()));
        plan(
            self.quantizer(),
            target,
            (Direction::Dequantize, y.without_buffer()),
            shape,
            scales,
            0,
        )
    }
}

impl Burn {
    /// Plans [`quantize`](Self::quantize) on a GPU. The inputs are `x`, the scale, and the zero
    /// point if given. The output is the packed tensor, aligned to 4 bytes.
    pub fn plan_quantize<B>(
        self,
        target: &Target,
        x: &Tensor<B>,
        scale: &Scales<B>,
    ) -> Result<Plan> {
        ensure!(
            self == Self::Affine || scale.zero_points.is_none(),
            "a zero point was given, but Burn's symmetric tensors have none"
        );
        let (call, source) =
            ((Direction::Quantize, x.without_buffer()), Source::Inputs(scale.without_buffers()));
        plan(
            self.affine(1.0, 0).quantizer(),
            target,
            call,
            &[x.len],
            source,
            self.packed_len(0) / 4,
        )
    }

    /// Plans [`dequantize`](Self::dequantize) on a GPU. The input is the packed tensor, aligned to
    /// 4 bytes, and the output is `y`.
    pub fn plan_dequantize<B>(self, target: &Target, y: &Tensor<B>) -> Result<Plan> {
        let call = (Direction::Dequantize, y.without_buffer());
        plan(self.affine(1.0, 0).quantizer(), target, call, &[y.len], Source::Trailer(self), 0)
    }
}

/// Where the scales and zero points come from.
enum Source {
    Own,
    Inputs(Scales<()>),
    Trailer(Burn),
}

fn plan(
    quantizer: &Quantizer,
    target: &Target,
    (direction, values): (Direction, Tensor<()>),
    shape: &[usize],
    source: Source,
    trailer_words: usize,
) -> Result<Plan> {
    let tiling = quantizer.tiling(shape)?;
    check_values(values.len, &tiling, shape)?;
    let job = quantizer.job::<f32>(values.precision("values")?);

    let buffer =
        |input, element, first| Place::Buffer { input, bits: operands::bits(element), first };
    let (scales, zeros, places) = match source {
        Source::Own => {
            let (scale, zero) = quantizer.only_parameters(&tiling, shape, direction)?;
            let wide = job.arithmetic == Precision::F64;
            let scale = if wide { scale.to_bits() } else { (scale as f32).to_bits().into() };
            (None, None, [scale, zero.cast_unsigned()].map(Place::Word))
        }
        Source::Inputs(Scales { scales, zero_points }) => {
            quantizer.check_counts(
                scales.len,
                zero_points.map(|zeros| zeros.len),
                &tiling,
                shape,
            )?;
            let zeros = zero_points.map(|zeros| zeros.integer("zero points")).transpose()?;
            let zero_place = zeros.map_or(Place::Word(0), |zeros| buffer(2, zeros, 0));
            (Some(scales.precision("scales")?), zeros, [buffer(1, scales.element, 0), zero_place])
        }
        Source::Trailer(burn) => {
            let scale_at = burn.packed_len(values.len) / 4 - 1;
            let zeros = (burn == Burn::Affine).then_some(Element::I32);
            let zero_place = zeros.map_or(Place::Word(0), |zeros| buffer(0, zeros, scale_at - 1));
            (Some(Precision::F32), zeros, [buffer(0, Element::F32, scale_at), zero_place])
        }
    };
    let backend = target.backend();
    for (what, precision) in
        [("values", Some(job.real)), ("scales", scales), ("arithmetic", Some(job.arithmetic))]
    {
        ensure!(
            backend != Backend::Wgsl || precision != Some(Precision::F64),
            "WGSL has no f64, which is the type of the {what}"
        );
    }

    // Dequantizing is the same under every convention, and shares one program.
    let quantizes = direction == Direction::Quantize;
    let kernel = Specialization {
        backend,
        direction,
        real: job.real,
        encoding: job.encoding,
        arithmetic: job.arithmetic,
        divides: quantizes && job.divides,
        adds_first: quantizes && job.adds_first,
        rounding: job.rounding.filter(|_| quantizes),
        scales,
        zeros,
        rank: if tiling.parameters == 1 { 0 } else { tiling.axes.len() },
        huge: backend == Backend::Cuda && tiling.elements > i32::MAX as usize,
        trailer_words,
    };
    let binding_bytes = target.checked()?.binding_bytes;
    let work = Work { kernel, tiling: &tiling, range: job.limits, places, binding_bytes };
    Ok(Plan { dispatches: work.dispatches()?, program: kernel.program(), scratch_bytes: 0 })
}
