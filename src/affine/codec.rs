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
    #[cfg(target_arch = "x86_64")]
    has_shortcut: bool,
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
            #[cfg(target_arch = "x86_64")]
            has_shortcut: isa.features().contains(&"avx2")
                && job.rounding == Some(super::Rounding::TiesToEven),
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
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the processor has AVX2; see `new`.
        if self.has_shortcut && unsafe { self.shortcut(values, codes) } {
            return;
        }
        let (scales, zeros) = (&raw const self.factor, &raw const self.zero);
        let parameters = Parameters { scales, zeros, block: usize::MAX, left: usize::MAX };
        let (from, to) = (values.as_ptr().cast(), codes.as_mut_ptr().cast());
        // SAFETY: the kernel was picked for this job, from `f32` to bytes without streaming, and
        // for a set that the processor has. Both slices hold the steps, which are all in one block.
        unsafe { (self.kernel)(&self.job, parameters, from, to, values.len().min(codes.len())) };
    }

    /// The same codes in half the operations, which counts where sums are short. Returns whether
    /// they are right: NaN, and values beyond `i16` in one direction or `i32` in the other, are
    /// left to the kernel.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn shortcut(&self, values: &[[f32; STEP]], codes: &mut [[u8; STEP]]) -> bool {
        use std::arch::x86_64::*;

        let Job { divides, adds_first, limits, encoding, .. } = self.job;
        // Signed codes are made unsigned until they are stored.
        let shift = if encoding == Encoding::I8 { 128 } else { 0 };
        let [low, high, flip] =
            [limits[0], limits[1], 0].map(|code| _mm256_set1_epi8((code + shift) as i8));
        let (factor, zero) = (_mm256_set1_ps(self.factor), _mm256_set1_ps(self.zero));
        let later = _mm256_set1_epi16(shift as i16 + if adds_first { 0 } else { self.zero as i16 });
        let (order, mut least) =
            (_mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7), _mm256_setzero_si256());
        for (values, codes) in values.iter().zip(codes) {
            let rounded = |part: usize| {
                // SAFETY: a step is four vectors.
                let v = unsafe { _mm256_loadu_ps(values[8 * part..].as_ptr()) };
                let v = if divides { _mm256_div_ps(v, factor) } else { _mm256_mul_ps(v, factor) };
                _mm256_cvtps_epi32(if adds_first { _mm256_add_ps(v, zero) } else { v })
            };
            let a = _mm256_packs_epi32(rounded(0), rounded(1));
            let b = _mm256_packs_epi32(rounded(2), rounded(3));
            least = _mm256_min_epi16(least, _mm256_min_epi16(a, b));
            let bytes =
                _mm256_packus_epi16(_mm256_adds_epi16(a, later), _mm256_adds_epi16(b, later));
            let bytes = _mm256_xor_si256(_mm256_min_epu8(_mm256_max_epu8(bytes, low), high), flip);
            let bytes = _mm256_permutevar8x32_epi32(bytes, order);
            // SAFETY: a step's codes are one vector.
            unsafe { _mm256_storeu_si256(codes.as_mut_ptr().cast(), bytes) };
        }
        _mm256_movemask_epi8(_mm256_cmpeq_epi16(least, _mm256_set1_epi16(i16::MIN))) == 0
    }
}
