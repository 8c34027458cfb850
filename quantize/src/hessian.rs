//! The second moments of a layer's inputs, and the factor of them that error feedback needs.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use faer::linalg::triangular_inverse::invert_upper_triangular;
use faer::{Mat, Side};

/// What is added to each entry of the diagonal: this part of the median entry, and this part of
/// itself. The mean would not do, since a few inputs of a language model are thousands of times the rest.
const DAMPING: [f32; 2] = [0.05, 0.003];
/// How often the damping grows tenfold, before a matrix counts as no Hessian.
const ATTEMPTS: i32 = 3;

/// `H`, the mean of `x xᵀ` over a layer's inputs. Errors `e` in a row add `e H eᵀ` to the mean
/// square of its output's error.
pub struct Hessian {
    diagonal: Vec<f32>,
    /// Row by row, unless only the diagonal is known.
    full: Option<Vec<f32>>,
    /// A factor is as large as the Hessian, so only the last is kept.
    last: Mutex<Option<Arc<Factor>>>,
}

/// The damped Hessian as `R⁻¹ D R⁻ᵀ`, with its columns in the order in which they are rounded.
pub(crate) struct Factor {
    pub block: usize,
    pub span: usize,
    /// The column of the matrix in each place. Blocks stay together, and so do spans.
    pub order: Vec<usize>,
    /// `R`: how much of the rounding error in a row's place is taken off each later one.
    pub carry: Mat<f32>,
    /// `D`: what a squared rounding error costs in each place, once it has been carried on.
    pub costs: Vec<f32>,
    /// The same by column, where nothing is carried within a span.
    pub importance: Vec<f32>,
}

impl Hessian {
    /// From all `k * k` entries.
    pub fn full(values: Vec<f32>, k: usize) -> Result<Self> {
        let given = values.len();
        ensure!(k.checked_mul(k) == Some(given), "a Hessian of {given} values is not {k} x {k}");
        ensure!(
            values.iter().all(|it| it.is_finite()),
            "the Hessian has a value that is not finite"
        );
        let hessian = Self::diagonal(values.iter().step_by(k + 1).copied().collect())?;
        let has_inputs = values.iter().any(|value| *value != 0.0);
        Ok(Self { full: has_inputs.then_some(values), ..hessian })
    }

    /// From the mean squares of the inputs alone. It weighs columns, and carries no error on.
    pub fn diagonal(mut values: Vec<f32>) -> Result<Self> {
        if let Some(column) = values.iter().position(|it| !(0.0..f32::INFINITY).contains(it)) {
            bail!("the mean square of input {column} is {}", values[column]);
        }
        // Of a layer that never ran, such as a rare expert, nothing is known.
        if values.iter().all(|value| *value == 0.0) {
            values.fill(1.0);
        }
        Ok(Self { diagonal: values, full: None, last: Mutex::default() })
    }

    /// The mean square of each input.
    pub fn importance(&self) -> &[f32] {
        &self.diagonal
    }

    /// All that it was made from.
    pub(crate) fn values(&self) -> &[f32] {
        self.full.as_ref().unwrap_or(&self.diagonal)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.full.is_some()
    }

    /// For a full Hessian, whose `k` is whole blocks, which are whole spans.
    pub(crate) fn factor(&self, block: usize, span: usize) -> Result<Arc<Factor>> {
        let last = self.last.lock().unwrap_or_else(PoisonError::into_inner).take();
        let last = last.filter(|factor| (factor.block, factor.span) == (block, span));
        let factor = last.map_or_else(|| self.decompose(block, span).map(Arc::new), Ok)?;
        *self.last.lock().unwrap_or_else(PoisonError::into_inner) = Some(factor.clone());
        Ok(factor)
    }

    /// The largest inputs go first, while the most columns remain to make up for their errors.
    fn order(&self, block: usize, span: usize) -> Vec<usize> {
        let by_size = |first: usize, length: usize, step: usize| {
            let size = |start: usize| self.diagonal[start..][..step].iter().sum::<f32>();
            let mut runs =
                Vec::from_iter((first..first + length).step_by(step).map(|it| (size(it), it)));
            runs.sort_by(|a, b| b.0.total_cmp(&a.0));
            runs.into_iter().map(|(_, start)| start)
        };
        let spans = by_size(0, self.diagonal.len(), block).flat_map(|it| by_size(it, block, span));
        spans.flat_map(|first| first..first + span).collect()
    }

    fn decompose(&self, block: usize, span: usize) -> Result<Factor> {
        let (k, order, full) = (self.diagonal.len(), self.order(block, span), self.values());
        let mut live = Vec::from_iter(self.diagonal.iter().copied().filter(|it| *it > 0.0));
        live.sort_by(f32::total_cmp);
        let median = live[live.len() / 2];
        // The Cholesky factor of the reversed matrix, reversed, is an upper one: H = G Gᵀ.
        let lower = (0..ATTEMPTS).find_map(|attempt| {
            let [common, own] = DAMPING.map(|part| part * 10f32.powi(attempt));
            let entry = |row: usize, column: usize| {
                let value = full[order[k - 1 - column] * k + order[k - 1 - row]] / median;
                if row == column { value + common + own * value } else { value }
            };
            Mat::from_fn(k, k, entry).llt(Side::Lower).ok()
        });
        let Some(lower) = lower else { bail!("the Hessian is far from positive semidefinite") };
        let upper = lower.L().reverse_rows_and_cols().to_owned();
        drop(lower);

        let mut carry = Mat::zeros(k, k);
        invert_upper_triangular(carry.as_mut(), upper.as_ref(), faer::get_global_parallelism());
        let pivots = Vec::from_iter((0..k).map(|place| upper[(place, place)]));
        let mut importance = vec![0.0; k];
        for place in 0..k {
            let column = carry.col_as_slice_mut(place);
            column.iter_mut().zip(&pivots).for_each(|(entry, pivot)| *entry *= pivot);
            let rest_of_span = place..(place + 1).next_multiple_of(span);
            importance[order[place]] = rest_of_span.map(|it| upper[(place, it)].powi(2)).sum();
        }
        let costs = pivots.iter().map(|pivot| median * pivot * pivot).collect();
        Ok(Factor { block, span, order, carry, costs, importance })
    }
}
