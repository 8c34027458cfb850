//! Checks the operands of a derived epilogue, and cuts them to the part that a segment needs.

use crate::sys::error::ensure;
use crate::{Operand, Result};

/// The most columns in a [`Segment`]: whole vectors on every instruction set.
pub const LANES: usize = 16;

/// A value for each column of a [`Segment`]. Those past its end mean nothing.
pub type Lanes = [f32; LANES];

// An absent operand is one of these instead.
/// Leaves a sum as it is.
pub const NEGATIVE_ZEROS: Lanes = [-0.0; LANES];
/// Leaves a minuend as it is.
pub const ZEROS: Lanes = [0.0; LANES];
/// Leaves a product or a dividend as it is.
pub const ONES: Lanes = [1.0; LANES];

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

/// Up to [`LANES`] neighbouring elements in one row of an output with `n` columns.
#[derive(Clone, Copy)]
pub struct Segment {
    pub(crate) row: usize,
    pub(crate) column: usize,
    pub(crate) len: usize,
    pub(crate) n: usize,
    /// The rows that a `t[m][n]` holds side by side for each column: 1, or the pixels of an image
    /// whose channels come first.
    pub(crate) plane: usize,
}

impl Segment {
    /// This segment's value of a `v[m]`.
    #[inline(always)]
    pub fn per_row<'v>(self, values: impl Into<Operand<'v>>) -> f32 {
        values.into().read(self.row, 1)[0]
    }

    /// This segment's part of a `v[n]`.
    #[inline(always)]
    pub fn per_column<'v>(self, values: impl Into<Operand<'v>>) -> Lanes {
        values.into().read(self.column, self.len)
    }

    /// This segment's part of a `t[m][n]`.
    #[inline(always)]
    pub fn per_element<'v>(self, values: impl Into<Operand<'v>>) -> Lanes {
        let Self { row, column, len, n, plane } = self;
        if plane == 1 {
            return values.into().read(row * n + column, len);
        }
        values.into().gather((row / plane * n + column) * plane + row % plane, plane, len)
    }
}

/// The formula `clamp(acc + bias[n], low, high)`, which some tiles apply themselves.
#[derive(Clone, Copy)]
pub struct Clamped<'a> {
    pub(crate) bias: Option<Operand<'a>>,
    pub(crate) limits: [f32; 2],
}

impl<'a> Clamped<'a> {
    /// A limit that the formula lacks is infinite.
    pub fn new(bias: Option<impl Into<Operand<'a>>>, limits: [f32; 2]) -> Self {
        Self { bias: bias.map(Into::into), limits }
    }
}
