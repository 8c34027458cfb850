//! Checks the operands of a derived epilogue, and cuts them to the part that a segment needs.

use std::ops::Range;

use crate::sys::error::ensure;
use crate::{Operand, Result};

/// The most columns in a [`Block`].
pub const MAX_SEGMENT: usize = 256;

// An absent operand reads one of these instead, so the loop needs no branch for it.
/// Leaves a sum as it is.
pub const NEGATIVE_ZEROS: &[f32; MAX_SEGMENT] = &[-0.0; MAX_SEGMENT];
/// Leaves a minuend as it is.
pub const ZEROS: &[f32; MAX_SEGMENT] = &[0.0; MAX_SEGMENT];
/// Leaves a product or a dividend as it is.
pub const ONES: &[f32; MAX_SEGMENT] = &[1.0; MAX_SEGMENT];

/// Which of the output's indices an operand varies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Extent {
    /// `s`
    Scalar,
    /// `v[m]`
    PerRow,
    /// `v[n]`
    PerColumn,
    /// `t[m][n]`
    PerElement,
}

/// Checks the length of a slice, unless it is absent.
pub fn check_slice<'a>(
    name: &str,
    values: impl Into<Option<&'a [f32]>>,
    extent: Extent,
    m: usize,
    n: usize,
) -> Result<()> {
    values.into().map_or(Ok(()), |values| check_length(name, values.len(), extent, m, n))
}

/// Checks the length and the `Affine` of an [`Operand`], unless it is absent.
pub fn check_operand<'a>(
    name: &str,
    operand: impl Into<Option<Operand<'a>>>,
    extent: Extent,
    m: usize,
    n: usize,
) -> Result<()> {
    let Some(operand) = operand.into() else { return Ok(()) };
    check_length(name, operand.checked_len(name)?, extent, m, n)
}

/// Checks the length of an operand against an output of `m` rows and `n` columns.
pub fn check_length(name: &str, length: usize, extent: Extent, m: usize, n: usize) -> Result<()> {
    let elements = m as u128 * n as u128;
    match extent {
        Extent::Scalar => {}
        Extent::PerRow => {
            ensure!(length == m, "`{name}` has {length} values, but the output has m = {m} rows");
        }
        Extent::PerColumn => {
            ensure!(
                length == n,
                "`{name}` has {length} values, but the output has n = {n} columns"
            );
        }
        Extent::PerElement => ensure!(
            length as u128 == elements,
            "`{name}` has {length} values, but the output has m * n = {m} * {n} = {elements}"
        ),
    }
    Ok(())
}

/// Part of an output with `n` columns, no wider than [`MAX_SEGMENT`].
pub struct Block<'a> {
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
    pub(crate) n: usize,
    /// The rows that a `t[m][n]` holds side by side for each column: 1, or the pixels of an image
    /// whose channels come first.
    pub(crate) plane: usize,
    /// How far apart the rows of `values` and of `old` start.
    pub(crate) stride: usize,
    pub(crate) values: &'a mut [f32],
    /// Empty, unless the epilogue reads the output.
    pub(crate) old: &'a [f32],
}

impl<'a> Block<'a> {
    /// Its rows. A formula that `ignores_rows` gets several narrow ones in a segment, since the compiler's
    /// loops are fast only in steps of 64 values.
    #[inline(always)]
    pub fn segments(self, ignores_rows: bool) -> RowSegments<'a> {
        let width = self.columns.len();
        let is_narrow = width == self.stride && width < 64;
        let joins = ignores_rows && is_narrow && self.values.len() > 2 * MAX_SEGMENT;
        RowSegments {
            joined: if joins { MAX_SEGMENT / width } else { 1 },
            first_row: self.rows.start,
            block: self,
        }
    }
}

/// What is left of a [`Block`].
pub struct RowSegments<'a> {
    block: Block<'a>,
    first_row: usize,
    /// The rows in a segment.
    joined: usize,
}

impl<'a> Iterator for RowSegments<'a> {
    type Item = RowSegment<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<RowSegment<'a>> {
        let Self { block, first_row, joined } = self;
        let (row, old, step) = (block.rows.next()?, block.old, *joined * block.stride);
        block.rows.start += *joined - 1;
        let (width, values) = (block.columns.len(), std::mem::take(&mut block.values));
        let (values, later) = values.split_at_mut(step.min(values.len()));
        (block.values, block.old) = (later, old.get(step..).unwrap_or_default());
        let len = (*joined * width).min(values.len()).min(MAX_SEGMENT);
        Some(RowSegment {
            row,
            first_column: block.columns.start,
            n: block.n,
            plane: block.plane,
            period: (*joined > 1).then_some(width),
            is_first: row == *first_row,
            values: &mut values[..len],
            old,
        })
    }
}

/// Neighbouring elements in one row of the output, or in several that are joined.
pub struct RowSegment<'a> {
    row: usize,
    first_column: usize,
    n: usize,
    plane: usize,
    /// The length of a row, if they are joined.
    period: Option<usize>,
    is_first: bool,
    /// The kernel's sums, which the epilogue replaces with its results.
    pub values: &'a mut [f32],
    old: &'a [f32],
}

impl<'a> RowSegment<'a> {
    /// This segment's part of `y[m][n]`.
    #[inline(always)]
    pub fn old_output(&self) -> &'a [f32] {
        &self.old[..self.values.len()]
    }

    /// This segment's value of a `v[m]`.
    #[inline(always)]
    pub fn per_row<'v>(&self, values: impl Into<Operand<'v>>) -> f32 {
        values.into().read(self.row, &mut [0.0])[0]
    }

    /// This segment's part of a `v[n]`. Values that are not `f32` are converted in `room`, which must be
    /// the same for all of a block's segments.
    #[inline(always)]
    pub fn per_column<'v>(
        &self,
        values: impl Into<Operand<'v>>,
        room: &'v mut [f32; MAX_SEGMENT],
    ) -> &'v [f32] {
        let Some(period) = self.period else {
            return self.part(values.into(), self.first_column, room);
        };
        let room = &mut room[..self.values.len()];
        if self.is_first {
            repeat(values.into(), self.first_column, period, room);
        }
        room
    }

    /// This segment's part of a `t[m][n]`. Values that are not `f32`, or not adjacent, are put in `room`.
    #[inline(always)]
    pub fn per_element<'v>(
        &self,
        values: impl Into<Operand<'v>>,
        room: &'v mut [f32; MAX_SEGMENT],
    ) -> &'v [f32] {
        let Self { row, first_column, n, plane, .. } = *self;
        if plane == 1 {
            return self.part(values.into(), row * n + first_column, room);
        }
        let room = &mut room[..self.values.len()];
        values.into().gather((row / plane * n + first_column) * plane + row % plane, plane, room);
        room
    }

    #[inline(always)]
    fn part<'v>(&self, operand: Operand<'v>, start: usize, room: &'v mut [f32]) -> &'v [f32] {
        operand.read(start, &mut room[..self.values.len()])
    }
}

/// Fills `room` with copies of `period` values from `start`.
fn repeat(operand: Operand, start: usize, period: usize, room: &mut [f32]) {
    let (spare, later) = room.split_at_mut(period);
    later[..period].copy_from_slice(operand.read(start, spare));
    room.copy_within(period..2 * period, 0);
    let mut filled = 2 * period;
    while filled < room.len() {
        let more = filled.min(room.len() - filled);
        room.copy_within(..more, filled);
        filled += more;
    }
}
