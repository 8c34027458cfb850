//! The scale that a file gives a whole matrix, beside its scheme's own.

use std::ops::Range;
use std::sync::Arc;

use super::driver::Sums;

/// A scale for each equal run of rows. There are several if a stack of experts is one matrix.
#[derive(Clone)]
pub(crate) struct TensorScales {
    /// `None` if all are 1.
    scales: Option<Arc<[f32]>>,
    rows_each: usize,
}

impl TensorScales {
    /// For a matrix of `n` rows.
    pub fn new(scales: &[f32], n: usize) -> Self {
        let rows_each = (n / scales.len().max(1)).max(1);
        Self { scales: scales.iter().any(|&scale| scale != 1.0).then(|| scales.into()), rows_each }
    }

    /// For some rows of one run.
    pub fn part(&self, rows: Range<usize>) -> Self {
        let scale = self.scales.as_ref().and_then(|scales| scales.get(rows.start / self.rows_each));
        Self::new(&[*scale.unwrap_or(&1.0)], rows.len())
    }

    pub fn scale_row(&self, row: usize, weights: &mut [f32]) {
        let Some(scales) = &self.scales else { return };
        weights.iter_mut().for_each(|weight| *weight *= scales[row / self.rows_each]);
    }

    pub fn scale_sums(&self, sums: &mut Sums) {
        let Some(scales) = &self.scales else { return };
        let Range { start, end } = sums.columns;
        for run in start / self.rows_each..end.div_ceil(self.rows_each) {
            let columns = start.max(run * self.rows_each) - start
                ..end.min((run + 1) * self.rows_each) - start;
            for row in sums.values.chunks_mut(sums.stride).take(sums.rows.len()) {
                row[columns.clone()].iter_mut().for_each(|sum| *sum *= scales[run]);
            }
        }
    }
}
