//! Requantizes the results of a product.

use nibblesmith_dsl::cpu::variant::Isa;

use super::kernels::{Job, Kernel, Parameters, STEP, single};
use crate::Result;
#[cfg(target_arch = "x86_64")]
use crate::sys::vectors::Vectors;
use crate::values::affine::internal::{Codec, Direction, Quantizer, check};
use crate::values::affine::{Precision, Scaling};

/// Turns `f32` into bytes, with the loop that `Affine::quantize` runs.
#[derive(Clone, Copy)]
pub(crate) struct Encoder {
    kernel: Kernel<f32>,
    job: Job<f32>,
    /// The scale or its reciprocal, and the zero point. The kernel is never told of a second block.
    factor: f32,
    zero: f32,
    /// The vectors of the shortcut. With plain vectors there is no shortcut.
    #[cfg(target_arch = "x86_64")]
    shortcut: Vectors,
}

impl Encoder {
    /// `quantizer` stores bytes, and this processor has `isa`.
    #[inline] // So that only a program whose outputs are codes compiles the loops.
    pub fn new(quantizer: &Quantizer, name: &str, isa: Isa) -> Result<Self> {
        assert_eq!(quantizer.format.encoding.width(), 8);
        check(quantizer, name, Direction::Quantize)?;
        let (Codec { scale, zero_point, .. }, job) =
            (Codec::unchecked(quantizer), quantizer.job(Precision::F32));
        let divides = quantizer.convention.scaling == Scaling::Divide;
        Ok(Self {
            kernel: single::<f32, true>(isa, &job),
            job,
            factor: if divides { scale } else { 1.0 / scale },
            zero: zero_point as f32,
            #[cfg(target_arch = "x86_64")]
            shortcut: match job.rounding {
                Some(crate::values::affine::Rounding::TiesToEven) => Vectors::of(isa),
                _ => Vectors::Plain,
            },
        })
    }

    /// Writes the codes of `values` to the start of `codes`.
    #[inline]
    pub fn encode(&self, values: &[f32], codes: &mut [u8]) {
        if self.try_rows([(values, &mut *codes)]) {
            return;
        }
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

    /// Encodes rows of any length in place of a call for each, if the processor can mask vectors and
    /// the values are ordinary. Returns whether it did; if not, the codes may be anything.
    #[inline(always)]
    pub fn try_rows<'a, 'b>(
        &self,
        rows: impl IntoIterator<Item = (&'a [f32], &'b mut [u8])>,
    ) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.shortcut == Vectors::Avx512 {
            // SAFETY: the processor has AVX-512; see `new`.
            return unsafe { self.wide_shortcut(rows.into_iter()) };
        }
        drop(rows);
        false
    }

    #[inline]
    fn encode_steps(&self, values: &[[f32; STEP]], codes: &mut [[u8; STEP]]) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the processor has AVX2; see `new`.
        if self.shortcut == Vectors::Avx2 && unsafe { self.shortcut(values, codes) } {
            return;
        }
        let (scales, zeros) = (&raw const self.factor, &raw const self.zero);
        let parameters = Parameters { scales, zeros, block: usize::MAX, left: usize::MAX };
        let (from, to) = (values.as_ptr().cast(), codes.as_mut_ptr().cast());
        // SAFETY: the kernel was picked for this job, from `f32` to bytes without streaming, and
        // for a set that the processor has. Both slices hold the steps, which are all in one block.
        unsafe { (self.kernel)(&self.job, parameters, from, to, values.len().min(codes.len())) };
    }

    /// What a shortcut adds after rounding, and then the least code, the greatest, and the bits to
    /// flip: signed codes are made unsigned until they are stored.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn integers(&self) -> (i16, [i8; 3]) {
        let Job { adds_first, limits: [low, high], encoding, .. } = self.job;
        let shift = if encoding == nibblesmith_dsl::ir::types::Type::I8 { 128 } else { 0 };
        let later = shift as i16 + if adds_first { 0 } else { self.zero as i16 };
        (later, [(low + shift) as i8, (high + shift) as i8, shift as i8])
    }

    /// The same codes in half the operations, which counts where sums are short. Returns whether
    /// they are right: NaN, and values beyond `i16` in one direction or `i32` in the other, are
    /// left to the kernel.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn shortcut(&self, values: &[[f32; STEP]], codes: &mut [[u8; STEP]]) -> bool {
        use std::arch::x86_64::*;

        let (Job { divides, adds_first, .. }, (later, bytes)) = (self.job, self.integers());
        let [low, high, flip] = bytes.map(|byte| _mm256_set1_epi8(byte));
        let (factor, zero) = (_mm256_set1_ps(self.factor), _mm256_set1_ps(self.zero));
        let later = _mm256_set1_epi16(later);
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

    /// Like [`shortcut`](Self::shortcut), in steps of 64 of which the last is masked.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn wide_shortcut<'a, 'b>(&self, rows: impl Iterator<Item = (&'a [f32], &'b mut [u8])>) -> bool {
        use std::arch::x86_64::*;

        let (Job { divides, adds_first, .. }, (later, [low, high, flip])) =
            (self.job, self.integers());
        let (low, high, flip) =
            (_mm512_set1_epi8(low), _mm512_set1_epi8(high), _mm512_set1_epi8(flip));
        let (factor, zero) = (_mm512_set1_ps(self.factor), _mm512_set1_ps(self.zero));
        let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
        let (later, mut least) = (_mm512_set1_epi16(later), _mm512_setzero_si512());
        let mut step = |parts: [__m512; 4]| {
            let rounded = |v| {
                let v = if divides { _mm512_div_ps(v, factor) } else { _mm512_mul_ps(v, factor) };
                _mm512_cvtps_epi32(if adds_first { _mm512_add_ps(v, zero) } else { v })
            };
            let a = _mm512_packs_epi32(rounded(parts[0]), rounded(parts[1]));
            let b = _mm512_packs_epi32(rounded(parts[2]), rounded(parts[3]));
            least = _mm512_min_epi16(least, _mm512_min_epi16(a, b));
            let bytes =
                _mm512_packus_epi16(_mm512_adds_epi16(a, later), _mm512_adds_epi16(b, later));
            let bytes = _mm512_xor_si512(_mm512_min_epu8(_mm512_max_epu8(bytes, low), high), flip);
            _mm512_permutexvar_epi32(order, bytes)
        };
        for (values, codes) in rows {
            let (steps, rest) = values.as_chunks::<64>();
            let (code_steps, code_rest) = codes[..values.len()].as_chunks_mut::<64>();
            for (values, codes) in steps.iter().zip(code_steps) {
                // SAFETY: a step is four vectors, and its codes are one.
                unsafe {
                    let bytes = step(values.as_ptr().cast::<[__m512; 4]>().read_unaligned());
                    _mm512_storeu_si512(codes.as_mut_ptr().cast(), bytes);
                }
            }
            if !rest.is_empty() {
                let mask: u64 = (1 << rest.len()) - 1;
                // SAFETY: the mask leaves out all that the two slices lack.
                unsafe {
                    let part = |at: usize| {
                        _mm512_maskz_loadu_ps((mask >> at) as u16, rest.as_ptr().wrapping_add(at))
                    };
                    let bytes = step([part(0), part(16), part(32), part(48)]);
                    _mm512_mask_storeu_epi8(code_rest.as_mut_ptr().cast(), mask, bytes);
                }
            }
        }
        _mm512_cmpeq_epi16_mask(least, _mm512_set1_epi16(i16::MIN)) == 0
    }
}
