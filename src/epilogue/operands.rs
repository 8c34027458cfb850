//! Checks the operands of a derived epilogue, and cuts them to the part that a run needs.

use std::ops::Range;

use crate::error::ensure;
use crate::{Operand, Result};

/// The most columns in a [`Block`].
pub const MAX_RUN: usize = 256;

// An absent operand reads one of these instead, so the loop needs no branch for it.
/// Leaves a sum as it is.
pub const NEGATIVE_ZEROS: &[f32; MAX_RUN] = &[-0.0; MAX_RUN];
/// Leaves a minuend as it is.
pub const ZEROS: &[f32; MAX_RUN] = &[0.0; MAX_RUN];
/// Leaves a product or a dividend as it is.
pub const ONES: &[f32; MAX_RUN] = &[1.0; MAX_RUN];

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

/// Part of an output with `n` columns, no wider than [`MAX_RUN`]. It is an iterator over its rows.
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

impl<'a> Iterator for Block<'a> {
    type Item = Run<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Run<'a>> {
        let (row, old) = (self.rows.next()?, self.old);
        let len = self.columns.len().min(MAX_RUN);
        let values = std::mem::take(&mut self.values);
        let (values, later) = values.split_at_mut(self.stride.min(values.len()));
        (self.values, self.old) = (later, old.get(self.stride..).unwrap_or_default());
        let (first_column, n, plane) = (self.columns.start, self.n, self.plane);
        Some(Run { row, first_column, n, plane, values: &mut values[..len], old })
    }
}

/// Neighbouring elements in one row of the output.
pub struct Run<'a> {
    row: usize,
    first_column: usize,
    n: usize,
    plane: usize,
    /// The kernel's sums, which the epilogue replaces with its results.
    pub values: &'a mut [f32],
    old: &'a [f32],
}

impl<'a> Run<'a> {
    /// This run's part of `y[m][n]`.
    #[inline(always)]
    pub fn old_output(&self) -> &'a [f32] {
        &self.old[..self.values.len()]
    }

    /// This run's value of a `v[m]`.
    #[inline(always)]
    pub fn per_row<'v>(&self, values: impl Into<Operand<'v>>) -> f32 {
        values.into().read(self.row, &mut [0.0])[0]
    }

    /// This run's part of a `v[n]`. Values that are not `f32` are converted in `room`.
    #[inline(always)]
    pub fn per_column<'v>(
        &self,
        values: impl Into<Operand<'v>>,
        room: &'v mut [f32; MAX_RUN],
    ) -> &'v [f32] {
        self.part(values.into(), self.first_column, room)
    }

    /// This run's part of a `t[m][n]`, likewise.
    #[inline(always)]
    pub fn per_element<'v>(
        &self,
        values: impl Into<Operand<'v>>,
        room: &'v mut [f32; MAX_RUN],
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
