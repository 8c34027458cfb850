//! Where the first stage finds its rows of activations.

use crate::Float;
use crate::panels::Panels;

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

/// The rows of another source, with their columns where the weights have theirs.
pub(super) struct Placed<'a> {
    pub columns: &'a dyn Source,
    pub panels: &'a Panels,
}

impl Source for Placed<'_> {
    fn room(&self) -> usize {
        self.columns.room() + self.panels.placement.as_ref().map_or(0, |_| self.panels.places)
    }

    fn row<'a>(&'a self, row: usize, room: &'a mut [f32]) -> &'a [f32] {
        let Some(placement) = &self.panels.placement else { return self.columns.row(row, room) };
        let (places, room) = room.split_at_mut(self.panels.places);
        placement.gather(&self.columns.row(row, room)[..self.panels.k], places);
        places
    }
}
