//! Some rows and columns of a matrix, and the bytes of its tensors that they are read from.

use std::ops::Range;

/// Formulas still count rows and columns in the whole matrix, so a window may cut anywhere.
#[derive(Clone, Debug)]
pub(crate) struct Window {
    /// `[N, K]`.
    pub whole: [usize; 2],
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Window {
    pub fn all(whole @ [n, k]: [usize; 2]) -> Self {
        Self { whole, rows: 0..n, columns: 0..k }
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.columns.len()]
    }
}
