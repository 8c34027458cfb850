//! Blocks side by side, one in each lane, so that plain loops over lanes become vector code.
//!
//! Lanes never meet and no operation is fused, so the result does not depend on the vector width.

use std::ops::{Index, IndexMut};

use crate::sys::vectors::Vectors;

pub(super) const LANES: usize = 16;

/// Adding it leaves a small float's nearest integer in the lowest bits, with ties to even.
pub(super) const ROUNDER: f32 = 12_582_912.0;

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub(super) struct Lanes<T>(pub [T; LANES]);

pub(super) type Floats = Lanes<f32>;
pub(super) type Words = Lanes<u32>;

impl<T: Copy> Lanes<T> {
    #[inline(always)]
    pub fn splat(value: T) -> Self {
        Self([value; LANES])
    }
}

impl<T> Index<usize> for Lanes<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, lane: usize) -> &T {
        &self.0[lane]
    }
}

impl<T> IndexMut<usize> for Lanes<T> {
    #[inline(always)]
    fn index_mut(&mut self, lane: usize) -> &mut T {
        &mut self.0[lane]
    }
}

/// Runs statements for each lane. A closure might not be inlined, and an iterator is slow in an
/// unoptimized build.
macro_rules! for_lanes {
    ($lane:ident => $body:block) => {{
        let mut $lane = 0;
        while $lane < $crate::scheme::quantize::lanes::LANES {
            $body
            $lane += 1;
        }
    }};
}
pub(super) use for_lanes;

/// The value of an expression in each lane.
macro_rules! each {
    ($lane:ident => $value:expr) => {{
        let mut lanes = $crate::scheme::quantize::lanes::Lanes::splat(Default::default());
        $crate::scheme::quantize::lanes::for_lanes!($lane => { lanes.0[$lane] = $value; });
        lanes
    }};
}
pub(super) use each;

/// `b` if `a` is NaN. Unlike `f32::min`, it is one instruction, with one answer for two zeros.
#[inline(always)]
pub(super) fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// `b` if `a` is NaN.
#[inline(always)]
pub(super) fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
pub(super) fn select<T>(condition: bool, then: T, otherwise: T) -> T {
    std::hint::select_unpredictable(condition, then, otherwise)
}

/// Not `signum`, because processors disagree about the sign of a NaN.
#[inline(always)]
pub(super) fn sign(value: f32) -> f32 {
    select(value < 0.0, -1.0, 1.0)
}

/// `a / b`, or 0 where `b` is.
#[inline(always)]
pub(super) fn ratio(a: f32, b: f32) -> f32 {
    select(b == 0.0, 0.0, a / b)
}

/// Gives each lane of `out` one of the [`LANES`] blocks in `blocks`.
pub(super) fn transpose(vectors: Vectors, blocks: &[f32], out: &mut [Floats]) {
    if vectors != Vectors::Plain {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: all other vectors include AVX2, which was detected.
        return unsafe { transpose_with_avx2(blocks, out) };
    }
    for (lane, block) in blocks.chunks_exact(out.len()).enumerate() {
        out.iter_mut().zip(block).for_each(|(out, &weight)| out[lane] = weight);
    }
}

/// The one loop that the compiler leaves scalar.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn transpose_with_avx2(blocks: &[f32], out: &mut [Floats]) {
    use std::arch::x86_64::*;

    let (out, quads) = (out.as_chunks_mut::<4>().0, blocks.as_chunks::<4>().0);
    let (length, mut ahead) = (out.len(), blocks.as_ptr_range().end);
    for (half, quads) in quads.chunks_exact(8 * length).take(LANES / 8).enumerate() {
        let row = |lane: usize| &quads[lane * length..][..length];
        let rows = [row(0), row(1), row(2), row(3), row(4), row(5), row(6), row(7)];
        for (quad, out) in out.iter_mut().enumerate() {
            // The next blocks, since the processor does not foresee reads in this order.
            for _ in 0..2 {
                _mm_prefetch::<_MM_HINT_T1>(ahead.cast());
                ahead = ahead.wrapping_add(16);
            }
            let pair = |lane: usize| {
                let ([a, b, c, d], [e, f, g, h]) = (rows[lane][quad], rows[lane + 4][quad]);
                _mm256_setr_m128(_mm_setr_ps(a, b, c, d), _mm_setr_ps(e, f, g, h))
            };
            let [a, b, c, d] = [pair(0), pair(1), pair(2), pair(3)];
            let (low_ab, high_ab) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (low_cd, high_cd) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let columns = [
                _mm256_shuffle_ps::<0x44>(low_ab, low_cd),
                _mm256_shuffle_ps::<0xee>(low_ab, low_cd),
                _mm256_shuffle_ps::<0x44>(high_ab, high_cd),
                _mm256_shuffle_ps::<0xee>(high_ab, high_cd),
            ];
            for (out, column) in out.iter_mut().zip(columns) {
                // SAFETY: both types are eight floats.
                out.0.as_chunks_mut().0[half] =
                    unsafe { std::mem::transmute::<__m256, [f32; 8]>(column) };
            }
        }
    }
}
