//! From the caller's columns to the places of packed weights that are padded or sorted.

use std::ops::Range;

use nibblesmith_dsl::ir::matrix::{Matrix, PADDING};

use crate::Result;
use crate::sys::memory;

/// Below this mean length, copying runs is slower than moving single values.
const SHORTEST_RUNS: usize = 8;

#[derive(PartialEq, Eq)]
pub(crate) enum Placement {
    /// Consecutive columns, and the place of the first of each. The places between are padding.
    Runs(Vec<(Range<usize>, usize)>),
    /// The column in each place, or `PADDING`.
    Scattered(Vec<u32>),
}

impl Placement {
    /// `None` if the places of a valid `matrix` are its columns.
    pub fn new(matrix: Matrix, places: usize) -> Result<Option<Self>> {
        let Some(columns) = matrix.columns else {
            return Ok((matrix.k != places).then(|| Self::Runs(vec![(0..matrix.k, 0)])));
        };
        let all = columns.chunk_by(|a, b| *b != PADDING && a.checked_add(1) == Some(*b));
        let count = all.clone().filter(|run| run[0] != PADDING).count();
        if count <= 1 && matrix.k == places {
            return Ok(None);
        }
        if count * SHORTEST_RUNS > places {
            return Ok(Some(Self::Scattered(columns)));
        }
        let (mut runs, mut place) = (memory::reserved(count, "the order of columns")?, 0);
        for run in all {
            if run[0] != PADDING {
                runs.push((run[0] as usize..run[0] as usize + run.len(), place));
            }
            place += run.len();
        }
        Ok(Some(Self::Runs(runs)))
    }

    /// Puts each value of `row` in its place, and `zero` in the padding.
    pub fn gather<T: Copy>(&self, row: &[T], zero: T, places: &mut [T]) {
        match self {
            Self::Runs(runs) => {
                let mut end = 0;
                for (columns, place) in runs {
                    places[end..*place].fill(zero);
                    end = place + columns.len();
                    places[*place..end].copy_from_slice(&row[columns.clone()]);
                }
                places[end..].fill(zero);
            }
            Self::Scattered(columns) => {
                for (place, &column) in places.iter_mut().zip(columns) {
                    *place = row.get(column as usize).copied().unwrap_or(zero);
                }
            }
        }
    }

    /// The inverse of [`gather`](Self::gather).
    pub fn scatter(&self, places: &[f32], row: &mut [f32]) {
        match self {
            Self::Runs(runs) => {
                for (columns, place) in runs {
                    row[columns.clone()].copy_from_slice(&places[*place..][..columns.len()]);
                }
            }
            Self::Scattered(columns) => {
                for (value, &column) in places.iter().zip(columns) {
                    if let Some(out) = row.get_mut(column as usize) {
                        *out = *value;
                    }
                }
            }
        }
    }
}
