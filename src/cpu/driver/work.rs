//! How long a product takes, from which its number of threads follows.

use nibblesmith_dsl::cpu::variant::Isa;

use crate::sys::pool::Work;

/// What one fast core does in a nanosecond: the bytes of weights that it reads from the caches and
/// from memory, the activations that it prepares, and the sums that it finishes.
const CACHED_BYTES: f32 = 96.0;
const MEMORY_BYTES: f32 = 24.0;
const PREPARED: f32 = 6.0;
const FINISHED: f32 = 16.0;
/// The bytes of activations that one of its lanes multiplies in a nanosecond.
const LANE_BYTES: f32 = 24.0;
/// Weights that come round again within this many bytes are taken to be cached.
const CACHE_BYTES: usize = 32 << 20;

/// The work of multiplying and finishing, if activations have `value_bytes` each.
pub(crate) fn multiplying(isa: Isa, shape: [usize; 3], value_bytes: f32) -> Work {
    let [m, n, k] = shape.map(|size| size as f32);
    let lanes = if isa == Isa::Portable { 4 } else { isa.lanes() };
    Work::nanoseconds(m * n * (k * value_bytes / (lanes as f32 * LANE_BYTES) + 1.0 / FINISHED))
}

pub(crate) fn preparing([m, k]: [usize; 2]) -> Work {
    Work::nanoseconds(m as f32 * k as f32 / PREPARED)
}

/// Tells whether a caller's weights come from memory, where a second core helps a far smaller
/// product. It watches one matrix, and counts the bytes that are read until that one comes again.
#[derive(Default)]
pub(crate) struct WorkingSet {
    watched: usize,
    bytes_since: usize,
    is_large: bool,
}

impl WorkingSet {
    /// Notes that the weights at `address` are about to be read, and returns the work of that.
    pub fn reading<T>(&mut self, address: *const T, bytes: usize) -> Work {
        let is_back = address.addr() == self.watched && self.bytes_since <= CACHE_BYTES;
        if is_back || self.bytes_since > CACHE_BYTES || self.watched == 0 {
            let is_large = !is_back && self.watched != 0;
            *self = Self { watched: address.addr(), bytes_since: 0, is_large };
        }
        self.bytes_since += bytes;
        Work::nanoseconds(bytes as f32 / if self.is_large { MEMORY_BYTES } else { CACHED_BYTES })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_cached_only_while_few_others_come_between_their_uses() {
        let (mut set, matrices) = (WorkingSet::default(), [0_u8; 100]);
        let mut is_large_after_rounds_of = |count: usize| {
            for matrix in matrices[100 - count..].iter().cycle().take(300) {
                set.reading(matrix, 1 << 20);
            }
            set.is_large
        };
        assert_eq!(
            [1, 100, 20, 40, 1].map(&mut is_large_after_rounds_of),
            [false, true, false, true, false]
        );
    }
}
