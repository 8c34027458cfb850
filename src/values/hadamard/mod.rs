//! The block Hadamard transform. It has the reference's bits.

#[cfg(target_arch = "x86_64")]
mod x86;

use nibblesmith_dsl::ir::transform::Side;

use crate::sys::vectors::Vectors;

/// Butterflies of a shorter stride than this stay within one vector.
const LANES: usize = 16;

/// Multiplies each run of `side.block` values by `H`.
pub(crate) fn hadamard(vectors: Vectors, side: &Side, values: &mut [f32]) {
    let (block, norm) = (side.block, side.norm());
    match vectors {
        _ if block == 1 => {}
        _ if block < LANES => {
            butterflies(values, 1, block);
            values.iter_mut().for_each(|value| *value *= norm);
        }
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `Vectors::of` detected the set.
        Vectors::Avx512 => unsafe { x86::with_avx512(values, block, norm) },
        #[cfg(target_arch = "x86_64")]
        // SAFETY: likewise.
        Vectors::Avx2 => unsafe { x86::with_avx2(values, block, norm) },
        Vectors::Plain => {
            let vectors = values.as_chunks_mut::<LANES>().0;
            across_vectors(vectors, block / LANES);
            for vector in vectors {
                let sums = within::<1>(within::<2>(within::<4>(within::<8>(*vector))));
                *vector = sums.map(|sum| sum * norm);
            }
        }
    }
}

/// The butterflies of each run of `block` items, where an item is `width` values side by side.
pub(crate) fn butterflies(values: &mut [f32], width: usize, block: usize) {
    for stride in (0..block.ilog2()).rev().map(|bit| width << bit) {
        for run in values.chunks_exact_mut(2 * stride) {
            let (low, high) = run.split_at_mut(stride);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}

/// [`butterflies`] for items that are vectors.
#[inline(always)]
fn across_vectors(vectors: &mut [[f32; LANES]], block: usize) {
    for stride in (0..block.ilog2()).rev().map(|bit| 1 << bit) {
        for run in vectors.chunks_exact_mut(2 * stride) {
            let (low, high) = run.split_at_mut(stride);
            for (low, high) in low.iter_mut().zip(high) {
                let (a, b) = (*low, *high);
                *low = std::array::from_fn(|lane| a[lane] + b[lane]);
                *high = std::array::from_fn(|lane| a[lane] - b[lane]);
            }
        }
    }
}

/// One shuffle and one addition. Adding a value whose sign is flipped is subtracting it.
#[inline(always)]
fn within<const STRIDE: usize>(vector: [f32; LANES]) -> [f32; LANES] {
    std::array::from_fn(|lane| {
        let sign = if lane & STRIDE == 0 { 0 } else { 1 << 31 };
        vector[lane ^ STRIDE] + f32::from_bits(vector[lane].to_bits() ^ sign)
    })
}
