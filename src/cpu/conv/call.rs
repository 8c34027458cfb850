//! What every method is given, and how those with tiles of their own share out work and scratch.

use std::ops::Range;

use nibblesmith_dsl::cpu::panel::LINE;
use nibblesmith_dsl::ir::conv::{Axis, Geometry, Walk};

use super::codes::Codes;
use super::patches::{Input, Segment};
use super::tiles::{Scales, Target, Tiles};
use crate::cpu::driver::split::{Side, Split};
use crate::cpu::driver::{Sums, chunks};
use crate::sys::plain::{Plain, bytes_mut, cast_mut};
use crate::sys::pool::{Disjoint, Team};

/// Enough tasks that a thread which starts late or runs slowly holds up little.
pub(super) const TASKS_PER_THREAD: usize = 4;
/// An M block reads its weights again, which costs as much as this many more rows.
const M_BLOCK_ROWS: usize = 4;
/// A range of columns gathers its patches again, which costs as much as this many more columns. It
/// also shares a cache line of each output row, which costs this many products.
const RANGE_COLUMNS: usize = 8;
const RANGE_PRODUCTS: usize = 16 << 10;

/// A checked call with a batch that is not empty.
pub(super) struct Call<'a> {
    pub geometry: &'a Geometry,
    pub input: Input<'a>,
    pub tiles: &'a Tiles,
    pub scales: Option<Scales<'a>>,
    pub team: Team<'a>,
    /// The output, if tiles write it themselves. Nothing is finished then.
    pub codes: Option<Codes<'a>>,
    /// Takes sums whose rows are output pixels, counted over all images, and whose columns are
    /// output channels. Each comes once.
    pub finish: &'a (dyn Fn(Sums) + Sync),
}

impl Call<'_> {
    /// Calls `task(index, room)` for every index below `count`. Each thread has `bytes` of room;
    /// `scratch` has what [`scratch_bytes`] says.
    pub fn for_each(
        &self,
        count: usize,
        (scratch, bytes): (&mut [u8], usize),
        task: &(dyn Fn(usize, Room) + Sync),
    ) {
        let (skip, bytes) = (scratch.as_ptr().addr().wrapping_neg() % LINE, apart(bytes));
        let scratch = Disjoint::new(&mut scratch[skip..]);
        self.team.for_each(count, &|thread, index| {
            // SAFETY: a thread runs one task at a time.
            task(index, Room(unsafe { scratch.part(thread * bytes..(thread + 1) * bytes) }));
        });
    }

    /// The tasks of each of `products` of `[rows, columns, depth]`, with M blocks of at most `most_rows`, which
    /// are whole tiles of `height`, and ranges of columns that are multiples of `unit`.
    pub fn split(
        &self,
        products: usize,
        [rows, columns, depth]: [usize; 3],
        [most_rows, height, unit]: [usize; 3],
    ) -> Split {
        let threads = self.team.threads().div_ceil(products);
        let tasks = if threads == 1 { 1 } else { threads * TASKS_PER_THREAD };
        let overhead = RANGE_COLUMNS + RANGE_PRODUCTS / depth.max(1);
        let rows = Side { len: rows, unit: height, overhead: M_BLOCK_ROWS };
        Split::new([rows, Side { len: columns, unit, overhead }], most_rows, [threads, tasks])
    }

    /// Whether each output's patch is the channels of the input pixel with its own index.
    pub fn is_pointwise(&self) -> bool {
        let Geometry { filter, input, output, channels_last, .. } = self.geometry;
        let is_point = |axis: &Axis| (axis.taps, axis.stride, axis.padding[0]) == (1, 1, 0);
        *channels_last && input == output && filter.axes.iter().all(is_point)
    }

    /// For `channels` of the matrix that starts at `first_channel`. Each element of the output is in
    /// one target only.
    pub fn target<'t>(
        &'t self,
        rows: Range<usize>,
        first_channel: usize,
        channels: Range<usize>,
        sums: &'t mut [f32],
    ) -> Target<'t> {
        let stride = channels.len().next_multiple_of(self.tiles.isa.lanes());
        let (scales, codes) = (self.scales, self.codes.as_ref());
        Target { rows, channels, first_channel, scales, codes, sums, stride }
    }

    /// Finishes its sums, if it has any.
    pub fn finish_target(&self, target: Target) {
        if target.codes.is_none() {
            let (rows, columns) = (target.rows.clone(), target.columns());
            (self.finish)(Sums { rows, columns, stride: target.stride, values: target.sums });
        }
    }

    /// The output pixel that a segment starts with.
    pub fn first_row(&self, walks: &[Walk; 3], segment: Segment) -> usize {
        (0..3).fold(segment.image, |row, at| {
            let Walk { first_output, output_step, .. } = walks[at];
            row * self.geometry.output[at] + first_output + segment.position[at] * output_step
        })
    }

    /// Finishes the sums of a segment, whose rows start `stride` apart.
    pub fn finish_segment(
        &self,
        walks: &[Walk; 3],
        segment: Segment,
        columns: Range<usize>,
        values: &mut [f32],
        stride: usize,
    ) {
        let (first, step) = (self.first_row(walks, segment), walks[2].output_step);
        for part in chunks(0..segment.count, if step == 1 { segment.count } else { 1 }) {
            let (row, values) = (first + part.start * step, &mut values[part.start * stride..]);
            let (rows, columns) = (row..row + part.len(), columns.clone());
            (self.finish)(Sums { rows, columns, stride, values });
        }
    }
}

/// The scratch in which each of `threads` has `bytes` of room.
pub(super) fn scratch_bytes(threads: usize, bytes: usize) -> usize {
    threads.saturating_mul(apart(bytes)).saturating_add(LINE)
}

/// Rounds up to whole cache lines and adds two, since a processor may fetch them in pairs.
fn apart(bytes: usize) -> usize {
    bytes.next_multiple_of(LINE) + 2 * LINE
}

/// `values` as numbers of another type, for which they are aligned.
pub(super) fn cast<A: Plain, B: Plain>(values: &mut [A]) -> &mut [B] {
    cast_mut(bytes_mut(values))
}

/// A thread's scratch. What it held before never reaches a result.
pub(super) struct Room<'a>(&'a mut [u8]);

impl<'a> Room<'a> {
    /// What [`take`](Self::take) uses up.
    pub fn bytes<T>(len: usize) -> usize {
        (len * size_of::<T>()).next_multiple_of(LINE)
    }

    /// At least `len` numbers that start a cache line.
    pub fn take<T: Plain>(&mut self, len: usize) -> &'a mut [T] {
        cast(self.0.split_off_mut(..Self::bytes::<T>(len)).expect("the room was measured"))
    }
}

/// The size of the parts when `total` is cut evenly into the fewest of at most `most`. Both that
/// and the result are multiples of `unit`.
pub(super) fn even_part(total: usize, most: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(most)).next_multiple_of(unit)
}
