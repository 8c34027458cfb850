//! An [`Affine`](super::Affine) per tensor, checked and reduced to what a product needs of it.

use nibblesmith_dsl::variant::Isa;

use super::kernels::{Direction, Job, Kernel, Kernels, Parameters, STEP};
use super::quantizer::Quantizer;
use super::storage::Encoding;
use super::{Precision, Scaling};
use crate::{Error, Result};

/// What bytes stand for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Codec {
    pub scale: f32,
    pub zero_point: i32,
    pub signed: bool,
}

impl Codec {
    /// Codes of `i8` stand for themselves.
    pub const UNIT: Self = Self { scale: 1.0, zero_point: 0, signed: true };

    /// `name` is that of the tensor, for errors.
    pub fn new(quantizer: &Quantizer, name: &str) -> Result<Self> {
        check(quantizer, name, Direction::Dequantize).map(|()| Self::unchecked(quantizer))
    }

    /// It means nothing unless [`new`](Self::new) succeeds.
    pub fn unchecked(quantizer: &Quantizer) -> Self {
        let zero_point = quantizer.zero_points.iter().flatten().next();
        Self {
            scale: quantizer.scales.first().map_or(1.0, |scale| *scale as f32),
            zero_point: zero_point.map_or(0, |zero| *zero as i32),
            signed: quantizer.format.encoding == Encoding::I8,
        }
    }

    /// The byte that stands for zero.
    pub fn zero_byte(self) -> u8 {
        self.zero_point as u8
    }

    #[inline(always)]
    pub fn value(self, code: i32) -> f32 {
        (code - self.zero_point) as f32 * self.scale
    }
}

fn check(quantizer: &Quantizer, name: &str, direction: Direction) -> Result<()> {
    let checked = quantizer.check_per_tensor(direction);
    checked.map_err(|error| Error::new(format!("in the `Affine` of {name}: {error}")))
}

/// Turns `f32` into bytes, with the loop that `Affine::quantize` runs.
#[derive(Clone, Copy)]
pub(crate) struct Encoder {
    kernel: Kernel<f32>,
    job: Job<f32>,
    /// The scale or its reciprocal, and the zero point. The kernel is never told of a second block.
    factor: f32,
    zero: f32,
}

impl Encoder {
    /// `quantizer` stores bytes, and this processor has `isa`.
    pub fn new(quantizer: &Quantizer, name: &str, isa: Isa) -> Result<Self> {
        assert_eq!(quantizer.format.encoding.bits(), 8);
        check(quantizer, name, Direction::Quantize)?;
        let (Codec { scale, zero_point, .. }, job) =
            (Codec::unchecked(quantizer), quantizer.job(Precision::F32));
        let divides = quantizer.convention.scaling == Scaling::Divide;
        Ok(Self {
            kernel: f32::kernel(isa, &job, Direction::Quantize),
            job,
            factor: if divides { scale } else { 1.0 / scale },
            zero: zero_point as f32,
        })
    }

    /// Writes the codes of `values` to the start of `codes`.
    #[inline]
    pub fn encode(&self, values: &[f32], codes: &mut [u8]) {
        let (steps, rest) = values.as_chunks();
        let (code_steps, code_rest) = codes[..values.len()].as_chunks_mut();
        self.encode_steps(steps, code_steps);
        if !rest.is_empty() {
            let (mut step, mut codes) = ([[0.0; STEP]], [[0; STEP]]);
            step[0][..rest.len()].copy_from_slice(rest);
            self.encode_steps(&step, &mut codes);
            code_rest.copy_from_slice(&codes[0][..rest.len()]);
        }
    }

    #[inline]
    fn encode_steps(&self, values: &[[f32; STEP]], codes: &mut [[u8; STEP]]) {
        let (scales, zeros) = (&raw const self.factor, &raw const self.zero);
        let parameters = Parameters { scales, zeros, block: usize::MAX, left: usize::MAX };
        let (from, to) = (values.as_ptr().cast(), codes.as_mut_ptr().cast());
        // SAFETY: the kernel was picked for this job, from `f32` to bytes without streaming, and
        // for a set that the processor has. Both slices hold the steps, which are all in one block.
        unsafe { (self.kernel)(&self.job, parameters, from, to, values.len().min(codes.len())) };
    }
}
