//! What every method is given, and how those with tiles of their own share out work and scratch.

use std::ops::Range;

use nibblesmith_dsl::cpu::panel::LINE;
use nibblesmith_dsl::ir::conv::{Axis, Geometry, Walk};

use super::patches::{Input, Segment};
use super::tiles::{Scales, Tiles, WIDTH};
use crate::cpu::driver::{Sums, chunks};
use crate::sys::plain::{Plain, bytes_mut, cast_mut};
use crate::sys::pool::{Disjoint, Pool};

/// Enough tasks that a thread which starts late or runs slowly holds up little.
const TASKS_PER_THREAD: usize = 4;
/// The least work that is worth handing to another thread: a few microseconds.
const TASK_PRODUCTS: usize = 256 << 10;

/// A checked call with a batch that is not empty.
pub(super) struct Call<'a> {
    pub geometry: &'a Geometry,
    pub input: Input<'a>,
    pub tiles: &'a Tiles,
    pub scales: Option<Scales<'a>>,
    pub pool: &'a Pool,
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
        self.pool.for_each(count, &|thread, index| {
            // SAFETY: a thread runs one task at a time.
            task(index, Room(unsafe { scratch.part(thread * bytes..(thread + 1) * bytes) }));
        });
    }

    /// Whether each output's patch is the channels of the input pixel with its own index.
    pub fn is_pointwise(&self) -> bool {
        let Geometry { filter, input, output, channels_last, .. } = self.geometry;
        let is_point = |axis: &Axis| (axis.taps, axis.stride, axis.padding[0]) == (1, 1, 0);
        *channels_last && input == output && filter.axes.iter().all(is_point)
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
        let first = (0..3).fold(segment.image, |row, at| {
            let Walk { first_output, output_step, .. } = walks[at];
            row * self.geometry.output[at] + first_output + segment.position[at] * output_step
        });
        let step = walks[2].output_step;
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

/// A product's rows cut into M blocks and its columns into ranges, with a task for each pair.
pub(super) struct Split {
    rows: usize,
    columns: usize,
    mc: usize,
    task_columns: usize,
}

impl Split {
    /// For `[rows, columns, depth]`, with M blocks of at most `most_rows`, which are whole tiles of
    /// `height`, and ranges of columns that are multiples of `unit`.
    pub fn new(
        [rows, columns, depth]: [usize; 3],
        [most_rows, height, unit]: [usize; 3],
        threads: usize,
    ) -> Self {
        let worthwhile = rows.saturating_mul(columns).saturating_mul(depth + WIDTH) / TASK_PRODUCTS;
        let tasks = if threads == 1 { 1 } else { worthwhile.clamp(1, threads * TASKS_PER_THREAD) };
        // Each M block reads all its weights again, and each range of columns gathers its patches
        // again. So the longer side is cut first.
        let column_tasks =
            if columns > rows { tasks.min(2 * threads).min(columns.div_ceil(unit)) } else { 1 };
        let m_blocks = rows.div_ceil(most_rows).max(if column_tasks < threads {
            tasks.min(rows / (4 * height))
        } else {
            1
        });
        let column_tasks = if m_blocks * column_tasks < threads {
            tasks.min(2 * threads).div_ceil(m_blocks)
        } else {
            column_tasks
        };
        let m_blocks = if column_tasks == 1 && tasks > 1 {
            m_blocks.next_multiple_of(threads)
        } else {
            m_blocks
        };
        let mc = rows.div_ceil(m_blocks).next_multiple_of(height);
        Self {
            rows,
            columns,
            mc,
            task_columns: columns.div_ceil(column_tasks).next_multiple_of(unit),
        }
    }

    pub fn tasks(&self) -> usize {
        self.rows.div_ceil(self.mc) * self.columns.div_ceil(self.task_columns)
    }

    /// A task's rows and columns.
    pub fn task(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let m_blocks = self.rows.div_ceil(self.mc);
        let (row, column) = (index % m_blocks * self.mc, index / m_blocks * self.task_columns);
        (row..self.rows.min(row + self.mc), column..self.columns.min(column + self.task_columns))
    }
}

/// The size of the parts when `total` is cut evenly into the fewest of at most `most`. Both that
/// and the result are multiples of `unit`.
pub(super) fn even_part(total: usize, most: usize, unit: usize) -> usize {
    total.div_ceil(total.div_ceil(most)).next_multiple_of(unit)
}
