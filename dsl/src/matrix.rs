//! What a matrix adds to its numerics: all that is known only when it is packed.

use crate::numerics::{FloatFormat, Numerics};

/// In [`Matrix::columns`], a place that holds no weight. Its activation is zero, and its level is
/// finite if any is.
pub const PADDING: u32 = u32::MAX;

/// The greatest [`Matrix::repeat`]. A longer group stores its values again.
pub const MAX_REPEAT: usize = 32;

/// One matrix. Records and kernels count *places*, which are its columns unless those had to be
/// sorted by group, or padded so that no block holds two groups.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    /// Rows.
    pub n: usize,
    /// Columns, as the caller counts them.
    pub k: usize,
    /// The column in each place, whole blocks of them. Without it, the columns are in order, and
    /// padding fills the last block.
    pub columns: Option<Vec<u32>>,
    /// Under [`Numerics::repeats`], the blocks that share their values; a row's last may be fewer.
    /// Every record has the values all the same.
    pub repeat: usize,
    /// `F16`, `Bf16` or `F32`, for each of [`Numerics::floats`] whose format is given.
    pub formats: [FloatFormat; 3],
    /// The gain, if it is given.
    pub gain: f32,
    /// The level of each code, if they are given.
    pub levels: Vec<f32>,
}

impl Matrix {
    /// `[n, k]` weights in order.
    pub fn new([n, k]: [usize; 2]) -> Self {
        let formats = [FloatFormat::F32; 3];
        Self { n, k, columns: None, repeat: 1, formats, gain: 1.0, levels: Vec::new() }
    }

    /// The places in a row.
    pub fn places(&self, numerics: &Numerics) -> usize {
        self.columns.as_ref().map_or(self.k.next_multiple_of(numerics.block), Vec::len)
    }

    /// The column in `place`, unless it is padding.
    pub fn column(&self, place: usize) -> Option<usize> {
        match &self.columns {
            Some(columns) => (columns[place] != PADDING).then_some(columns[place] as usize),
            None => (place < self.k).then_some(place),
        }
    }
}
