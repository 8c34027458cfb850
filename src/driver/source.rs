//! Where the first stage finds its rows of activations.

use crate::Float;

pub(super) trait Source: Sync {
    /// The length of the `room` that a row needs.
    fn room(&self) -> usize;

    /// A row of activations, which may have been written to `room`.
    fn row<'a>(&'a self, row: usize, room: &'a mut [f32]) -> &'a [f32];
}

/// Rows of `k` values that start `stride` apart.
pub(super) struct Matrix<'a, X> {
    pub values: &'a [X],
    pub stride: usize,
    pub k: usize,
}

impl<X: Float> Source for Matrix<'_, X> {
    fn room(&self) -> usize {
        if X::IS_NARROW { self.k } else { 0 }
    }

    fn row<'a>(&'a self, row: usize, room: &'a mut [f32]) -> &'a [f32] {
        X::widened(&self.values[row * self.stride..][..self.k], room)
    }
}
