//! Threads, edges and the walk over parameters, around the inner loops.
//!
//! A tensor is treated as one run of elements, cut into steps wherever its rows and blocks end. So
//! packed codes never share a byte between calls, and there is one ragged edge.

use std::ops::Range;

use super::kernels::{Job, Kernel, Parameters, Pick, STEP, fence};
use crate::Result;
use crate::sys::pool::{Disjoint, Pool};
use crate::sys::settings::active_isa;
use crate::values::affine::internal::{Axis, Direction, Float, Segment, Table, Tiling};

/// The elements of a task: several microseconds of work.
const TASK: usize = 1 << 16;
/// The fewest elements that are worth a call of their own. Shorter runs have their parameters
/// spread out, one for each element, this many at a time.
const SHORT: usize = 128;
const SPREAD: usize = 512;
/// Spreading writes this many at once.
const VECTOR: usize = 8;
/// From this much memory read and written, a result would not stay in the caches anyway.
const STREAM_BYTES: usize = 24 << 20;

/// # Panics
/// Unless the slices are as long as the tiling and the job's types say.
pub(super) fn run<T: Float>(
    pool: &Pool,
    (direction, pick, mut job): (Direction, Pick<T>, Job<T>),
    (tiling, table): (&Tiling, Table<T>),
    from: &[u8],
    to: &mut [u8],
) -> Result<()> {
    let (mut from_bits, mut to_bits) = (job.real.bits(), job.encoding.width() as usize);
    if direction == Direction::Dequantize {
        (from_bits, to_bits) = (to_bits, from_bits);
    }
    job.streams = from.len() + to.len() >= STREAM_BYTES
        && to.as_ptr().addr().is_multiple_of(16)
        && crate::sys::detect::streams_well();
    let repeated = repeat_short_period(tiling, table);
    let (tiling, table) = match &repeated {
        Some((tiling, [scales, zeros])) => (tiling, Table { scales, zeros }),
        None => (tiling, table),
    };
    let kernel = pick(active_isa()?, &job);
    let walk = Walk { kernel, job, tiling, table, from_bits, to_bits };

    let to = Disjoint::new(to);
    pool.for_each(tiling.elements.div_ceil(TASK), &|_, task| {
        let elements = task * TASK..tiling.elements.min((task + 1) * TASK);
        // SAFETY: tasks have elements of their own, and all but the last end on whole bytes.
        let to = unsafe { to.part(bytes_of(&elements, to_bits)) };
        walk.convert(elements.clone(), &from[bytes_of(&elements, from_bits)], to);
    });
    Ok(())
}

fn bytes_of(elements: &Range<usize>, bits: usize) -> Range<usize> {
    byte_len(elements.start, bits)..byte_len(elements.end, bits)
}

pub(crate) fn byte_len(elements: usize, bits: usize) -> usize {
    usize::try_from((elements as u64 * bits as u64).div_ceil(8)).unwrap_or(usize::MAX)
}

/// Where the parameters repeat after few elements, as for the channels of an image's pixels: an
/// equivalent tiling with long rows, and its scales and zero points.
fn repeat_short_period<T: Float>(
    tiling: &Tiling,
    table: Table<T>,
) -> Option<(Tiling, [Vec<T>; 2])> {
    let outer = tiling.axes[1..].last().filter(|outer| outer.block == outer.len)?;
    let period = tiling.elements / outer.len;
    if period >= SPREAD {
        return None;
    }
    let whole_steps = period * (STEP >> period.trailing_zeros().min(STEP.ilog2()));
    let len = (2 * SPREAD).next_multiple_of(whole_steps);
    let rows = Some(tiling.elements.div_ceil(len)).filter(|rows| *rows > 2)?;
    let [mut scales, mut zeros] = [0; 2].map(|_| vec![T::default(); len + VECTOR]);
    spread(tiling, table, 0..len, &mut scales, &mut zeros);
    let axes = vec![Axis { len, block: 1, stride: 1 }, Axis { len: rows, block: rows, stride: 0 }];
    Some((Tiling { elements: tiling.elements, parameters: len, axes }, [scales, zeros]))
}

/// Writes out the parameters of each element. It may write `VECTOR` more.
fn spread<T: Float>(
    tiling: &Tiling,
    table: Table<T>,
    elements: Range<usize>,
    scales: &mut [T],
    zeros: &mut [T],
) {
    tiling.segments(
        elements.start,
        elements.len(),
        |Segment { offset, len, parameter, shared }| {
            for (to, from) in [(&mut *scales, table.scales), (&mut *zeros, table.zeros)] {
                if shared {
                    let vectors = to[offset..][..len.next_multiple_of(VECTOR)].as_chunks_mut().0;
                    vectors.fill([from[parameter]; VECTOR]);
                } else {
                    to[offset..][..len].copy_from_slice(&from[parameter..][..len]);
                }
            }
        },
    );
}

struct Walk<'a, T> {
    /// The loop for the job, and for an instruction set that was detected.
    kernel: Kernel<T>,
    /// It streams only if the output is aligned for that.
    job: Job<T>,
    tiling: &'a Tiling,
    table: Table<'a, T>,
    from_bits: usize,
    to_bits: usize,
}

impl<T: Float> Walk<'_, T> {
    /// Converts `elements`, which begin on a step, and are all that `from` and `to` hold.
    fn convert(&self, elements: Range<usize>, mut from: &[u8], mut to: &mut [u8]) {
        let [mut scales, mut zeros] = [[T::default(); SPREAD + VECTOR]; 2];
        let mut at = elements.start;
        while at < elements.end {
            let left = elements.end - at;
            let (count, parameters) = self.in_place(at, left).unwrap_or_else(|| {
                // Where rows are long, only the step in which one ends needs this.
                let Axis { len, block, .. } = self.tiling.axes[0];
                let rare = len >= 2 * SHORT && (block == 1 || block >= STEP);
                let count = if rare { STEP } else { SPREAD };
                let count = count.min(if left < STEP { left } else { left / STEP * STEP });
                spread(self.tiling, self.table, at..at + count, &mut scales, &mut zeros);
                let (scales, zeros) = (scales.as_ptr(), zeros.as_ptr());
                (count, Parameters { scales, zeros, block: 1, left: 1 })
            });
            let (source, target);
            (source, from) = from.split_at(byte_len(count, self.from_bits));
            (target, to) = to.split_at_mut(byte_len(count, self.to_bits));
            // SAFETY: the slices were just cut to `count` elements, for which there are
            // parameters, and scratch has them for a whole step. Streamed steps are multiples of
            // 16 bytes, so they stay aligned, and the fence follows.
            unsafe {
                if count < STEP {
                    self.convert_tail(parameters, count, source, target);
                } else {
                    let (source, target) = (source.as_ptr(), target.as_mut_ptr());
                    (self.kernel)(&self.job, parameters, source, target, count / STEP);
                }
            }
            at += count;
        }
        if self.job.streams {
            fence();
        }
    }

    /// How many elements from `at` on, in whole steps, can read their parameters from the table.
    fn in_place(&self, at: usize, left: usize) -> Option<(usize, Parameters<T>)> {
        let Axis { len, block, .. } = self.tiling.axes[0];
        let (row, column) = (at / len, at % len);
        let (first, phase) = (self.tiling.row_start(row) + column / block, column % block);
        let supported = block >= STEP || matches!(block, 1 | 8 | 16) && phase == 0;
        let count = left.min(len - column) / STEP * STEP;
        (supported && count >= SHORT).then(|| {
            let used = first..=first + (phase + count - 1) / block;
            let (scales, zeros) = (&self.table.scales[used.clone()], &self.table.zeros[used]);
            let (scales, zeros) = (scales.as_ptr(), zeros.as_ptr());
            (count, Parameters { scales, zeros, block, left: block - phase })
        })
    }

    /// Converts the `count` elements of a last, short step.
    ///
    /// # Safety
    /// There are parameters for a whole step.
    unsafe fn convert_tail(
        &self,
        parameters: Parameters<T>,
        count: usize,
        from: &[u8],
        to: &mut [u8],
    ) {
        let [mut source, mut target] = [[0; STEP * size_of::<f64>()]; 2];
        source[..from.len()].copy_from_slice(from);
        let job = Job { streams: false, ..self.job };
        // SAFETY: both hold a step of the widest type, and the caller vouches for the parameters.
        unsafe { (self.kernel)(&job, parameters, source.as_ptr(), target.as_mut_ptr(), 1) };
        to.copy_from_slice(&target[..to.len()]);
        if let Some(last) = to.last_mut() {
            *last &= u8::MAX >> ((8 - count * self.to_bits % 8) % 8);
        }
    }
}
