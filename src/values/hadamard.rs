//! The block Hadamard transform, in plain Rust that vectorizes. It has the reference's bits.

use nibblesmith_dsl::ir::transform::Side;

/// Butterflies of a shorter stride than this stay within one vector.
const LANES: usize = 16;

/// Multiplies each run of `side.block` values by `H`, and then all by `factors`, if there are any.
#[inline(always)]
pub(crate) fn hadamard(side: &Side, values: &mut [f32], factors: Option<&[f32]>) {
    let (block, norm) = (side.block, side.norm());
    if block >= LANES {
        let vectors = values.as_chunks_mut::<LANES>().0;
        across_vectors(vectors, block / LANES);
        for vector in vectors {
            let sums = within::<1>(within::<2>(within::<4>(within::<8>(*vector))));
            *vector = sums.map(|sum| sum * norm);
        }
    } else if block > 1 {
        butterflies(values, 1, block);
        values.iter_mut().for_each(|value| *value *= norm);
    }
    values.iter_mut().zip(factors.unwrap_or_default()).for_each(|(value, factor)| *value *= factor);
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
