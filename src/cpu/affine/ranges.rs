//! The range of the values in each block of a tensor.

use std::iter::repeat_n;
use std::sync::{Mutex, PoisonError};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::driver::byte_len;
use crate::Result;
use crate::sys::memory;
use crate::sys::plain::{Plain, bytes_mut};
use crate::sys::pool::Pool;
use crate::values::affine::Precision;
use crate::values::affine::internal::{Segment, Tiling};

/// The values that are converted to `f32` at a time.
const CHUNK: usize = 2048;
/// The fewest elements that are worth a thread.
const TASK: usize = 1 << 16;

/// The least and the greatest of each block's values and zero. NaN is passed over.
pub(super) fn ranges(
    pool: &Pool,
    tiling: &Tiling,
    real: Precision,
    x: &[u8],
) -> Result<Vec<[f32; 2]>> {
    // An empty tensor can have any number of blocks.
    let what = "the range of each block";
    let merged = Mutex::new(Ok(memory::collect(repeat_n([0.0f32; 2], tiling.parameters), what)?));
    let lock = || merged.lock().unwrap_or_else(PoisonError::into_inner);
    let share = tiling.elements.div_ceil(pool.threads()).max(TASK);
    pool.for_each(tiling.elements.div_ceil(share), &|_, task| {
        let elements = task * share..tiling.elements.min((task + 1) * share);
        let blocks = tiling.blocks_near(&elements);
        let mut ends = match memory::zeroed::<f32>(2 * blocks.len(), what) {
            Ok(ends) => ends,
            Err(error) => return *lock() = Err(error),
        };
        let (lows, highs) = ends.split_at_mut(blocks.len());
        let mut values = [0.0; CHUNK];
        for first in elements.clone().step_by(CHUNK) {
            let values = &mut values[..CHUNK.min(elements.end - first)];
            widen(real, &x[byte_len(first, real.bits())..], values);
            tiling.segments(first, values.len(), |Segment { offset, len, parameter, shared }| {
                let (values, at) = (&values[offset..][..len], parameter - blocks.start);
                if shared {
                    [lows[at], highs[at]] = extend([lows[at], highs[at]], values);
                } else {
                    extend_each(&mut lows[at..], &mut highs[at..], values);
                }
            });
        }
        let Ok(merged) = &mut *lock() else { return };
        for ([lo, hi], (low, high)) in merged[blocks].iter_mut().zip(lows.iter().zip(highs)) {
            (*lo, *hi) = (lo.min(*low), hi.max(*high));
        }
    });
    merged.into_inner().unwrap_or_else(PoisonError::into_inner)
}

/// Fills `values` from the start of `x`.
fn widen(real: Precision, x: &[u8], values: &mut [f32]) {
    fn copy<T: Plain>(x: &[u8], len: usize) -> [T; CHUNK] {
        let mut copy = [T::default(); CHUNK];
        bytes_mut(&mut copy[..len]).copy_from_slice(&x[..len * size_of::<T>()]);
        copy
    }
    let len = values.len();
    match real {
        Precision::F64 => {
            let doubles = x.as_chunks().0.iter().map(|bytes| f64::from_ne_bytes(*bytes));
            values.iter_mut().zip(doubles).for_each(|(value, x)| *value = x as f32);
        }
        Precision::F32 => bytes_mut(values).copy_from_slice(&x[..4 * len]),
        Precision::F16 => copy::<f16>(x, len)[..len].convert_to_f32_slice(values),
        Precision::Bf16 => copy::<bf16>(x, len)[..len].convert_to_f32_slice(values),
    }
}

fn extend(range: [f32; 2], values: &[f32]) -> [f32; 2] {
    // Independent lanes, which the compiler turns into vectors.
    let [mut lows, mut highs] = range.map(|end| [end; 16]);
    let (vectors, rest) = values.as_chunks::<16>();
    vectors.iter().for_each(|vector| extend_each(&mut lows, &mut highs, vector));
    extend_each(&mut lows, &mut highs, rest);
    [lows.into_iter().fold(0.0, f32::min), highs.into_iter().fold(0.0, f32::max)]
}

#[inline(always)]
fn extend_each(lows: &mut [f32], highs: &mut [f32], values: &[f32]) {
    for ((low, high), &value) in lows.iter_mut().zip(highs).zip(values) {
        *low = if value < *low { value } else { *low };
        *high = if value > *high { value } else { *high };
    }
}
