//! Checks the operands of a derived epilogue, and cuts them to the part that a run needs.

use crate::Result;
use crate::error::ensure;

const MAX_RUN: usize = 256;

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

/// Cuts part of a row into runs that are no longer than the stand-ins for absent operands.
pub struct Runs<'a> {
    rest: Run<'a>,
}

impl<'a> Runs<'a> {
    /// Takes the arguments of [`Epilogue::finish`](super::Epilogue::finish).
    #[inline(always)]
    pub fn new(
        row: usize,
        first_column: usize,
        n: usize,
        acc: &'a [f32],
        y: &'a mut [f32],
    ) -> Self {
        debug_assert_eq!(acc.len(), y.len());
        Self { rest: Run { row, first_column, n, acc, y } }
    }
}

impl<'a> Iterator for Runs<'a> {
    type Item = Run<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Run<'a>> {
        let Run { row, first_column, n, acc, .. } = self.rest;
        if acc.is_empty() {
            return None;
        }
        let length = acc.len().min(MAX_RUN);
        let (acc, later_acc) = acc.split_at(length);
        let (y, later_y) = std::mem::take(&mut self.rest.y).split_at_mut(length);
        self.rest = Run { row, first_column: first_column + length, n, acc: later_acc, y: later_y };
        Some(Run { row, first_column, n, acc, y })
    }
}

/// Neighbouring elements in one row of the output.
pub struct Run<'a> {
    row: usize,
    first_column: usize,
    n: usize,
    /// The kernel's sums.
    pub acc: &'a [f32],
    /// The output, as long as `acc`.
    pub y: &'a mut [f32],
}

impl Run<'_> {
    /// This run's value of a `v[m]`.
    #[inline(always)]
    pub fn per_row(&self, values: &[f32]) -> f32 {
        values[self.row]
    }

    /// This run's part of a `v[n]`.
    #[inline(always)]
    pub fn per_column<'v>(&self, values: &'v [f32]) -> &'v [f32] {
        &values[self.first_column..][..self.acc.len()]
    }

    /// This run's part of a `t[m][n]`.
    #[inline(always)]
    pub fn per_element<'v>(&self, values: &'v [f32]) -> &'v [f32] {
        self.per_column(&values[self.row * self.n..])
    }
}
