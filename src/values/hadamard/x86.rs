//! The transform in x86-64's vectors. From plain Rust the compiler makes gathers, at a quarter of the speed.

use std::arch::x86_64::*;

/// Its methods, and the functions that are generic over it, need the vector's instruction set.
trait Vector: Copy {
    const LANES: usize = size_of::<Self>() / size_of::<f32>();

    /// The sum and the difference.
    unsafe fn butterfly(self, other: Self) -> [Self; 2];

    /// The butterflies among the lanes, and then the factor.
    unsafe fn within(self, norm: f32) -> Self;
}

#[target_feature(enable = "avx512f")]
pub(super) fn with_avx512(values: &mut [f32], block: usize, norm: f32) {
    // SAFETY: this function has the set.
    unsafe { hadamard::<__m512>(values, block, norm) }
}

#[target_feature(enable = "avx2")]
pub(super) fn with_avx2(values: &mut [f32], block: usize, norm: f32) {
    // SAFETY: this function has the set.
    unsafe { hadamard::<__m256>(values, block, norm) }
}

/// Multiplies each run of `block` values, which is at least a vector, by `H`.
#[inline(always)]
unsafe fn hadamard<V: Vector>(values: &mut [f32], block: usize, norm: f32) {
    let mut run = block / V::LANES;
    // SAFETY: as the caller promises.
    unsafe {
        while run > 8 {
            pass::<V, 8>(values, run, None);
            run /= 8;
        }
        match run {
            8 => pass::<V, 8>(values, run, Some(norm)),
            4 => pass::<V, 4>(values, run, Some(norm)),
            2 => pass::<V, 2>(values, run, Some(norm)),
            _ => pass::<V, 1>(values, 1, Some(norm)),
        }
    }
}

/// The longest strides of each `run` of vectors, on `WAYS` of them at once. The last pass has a `norm`.
#[inline(always)]
unsafe fn pass<V: Vector, const WAYS: usize>(values: &mut [f32], run: usize, norm: Option<f32>) {
    let stride = run / WAYS;
    for run in values.chunks_exact_mut(run * V::LANES) {
        let vectors = run.as_mut_ptr().cast::<V>();
        for first in 0..stride {
            // SAFETY: `first + way * stride` is less than the number of vectors in the run, and the
            // caller has the instruction set.
            unsafe {
                let mut held = [vectors.add(first).read_unaligned(); WAYS];
                for (way, vector) in held.iter_mut().enumerate() {
                    *vector = vectors.add(first + way * stride).read_unaligned();
                }
                butterflies::<V, 4>(&mut held);
                butterflies::<V, 2>(&mut held);
                butterflies::<V, 1>(&mut held);
                for (way, vector) in held.iter_mut().enumerate() {
                    if let Some(norm) = norm {
                        *vector = vector.within(norm);
                    }
                    vectors.add(first + way * stride).write_unaligned(*vector);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn butterflies<V: Vector, const STRIDE: usize>(held: &mut [V]) {
    for pair in 0..held.len() / (2 * STRIDE) * STRIDE {
        let low = pair + pair / STRIDE * STRIDE;
        // SAFETY: the caller has the instruction set.
        [held[low], held[low + STRIDE]] = unsafe { held[low].butterfly(held[low + STRIDE]) };
    }
}

impl Vector for __m512 {
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn butterfly(self, other: Self) -> [Self; 2] {
        [_mm512_add_ps(self, other), _mm512_sub_ps(self, other)]
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn within(self, norm: f32) -> Self {
        let step =
            |own, other, high| _mm512_mask_sub_ps(_mm512_add_ps(own, other), high, other, own);
        let v = step(self, _mm512_shuffle_f32x4::<0b01_00_11_10>(self, self), 0xff00);
        let v = step(v, _mm512_shuffle_f32x4::<0b10_11_00_01>(v, v), 0xf0f0);
        let v = step(v, _mm512_permute_ps::<0b01_00_11_10>(v), 0xcccc);
        let v = step(v, _mm512_permute_ps::<0b10_11_00_01>(v), 0xaaaa);
        _mm512_mul_ps(v, _mm512_set1_ps(norm))
    }
}

impl Vector for __m256 {
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn butterfly(self, other: Self) -> [Self; 2] {
        [_mm256_add_ps(self, other), _mm256_sub_ps(self, other)]
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn within(self, norm: f32) -> Self {
        // Adding a value whose sign is flipped is subtracting it.
        let step = |own, other, signs| _mm256_add_ps(other, _mm256_xor_ps(own, signs));
        let (p, m) = (0.0, -0.0);
        let v = step(
            self,
            _mm256_permute2f128_ps::<1>(self, self),
            _mm256_setr_ps(p, p, p, p, m, m, m, m),
        );
        let v =
            step(v, _mm256_permute_ps::<0b01_00_11_10>(v), _mm256_setr_ps(p, p, m, m, p, p, m, m));
        let v =
            step(v, _mm256_permute_ps::<0b10_11_00_01>(v), _mm256_setr_ps(p, m, p, m, p, m, p, m));
        _mm256_mul_ps(v, _mm256_set1_ps(norm))
    }
}
