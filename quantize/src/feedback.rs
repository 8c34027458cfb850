//! Error feedback (GPTQ, LDLQ): columns are rounded one after another, and those that remain move
//! to make up for each error, as far as their inputs are correlated.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use nibblesmith::Result;
use nibblesmith::internal::tensor::Steps;
use nibblesmith::internal::{Column, Panel};

use crate::hessian::Factor;

/// The rows of a [`Column`].
pub const PANEL: usize = size_of::<Column>() / size_of::<f32>();
/// The rows of one task. They share each pass over the factor.
pub const TASK_ROWS: usize = 4 * PANEL;
/// Within this many places errors are carried one by one, and beyond them by a matmul.
const CHUNK: usize = 16;

/// What rounds a panel of rows.
pub trait Rounder {
    /// Chooses the scales of the block `index`.
    fn fit(&mut self, index: usize, columns: &[Column], importance: &[f32]) -> Result<()>;
    /// Replaces the span from column `first` of that block on with the nearest that it can hold.
    fn round(&mut self, first: usize, span: &mut [Column]) -> Result<()>;
    /// Ends the block.
    fn write(&mut self);
}

/// Quantizes up to [`TASK_ROWS`] rows, with a rounder for each panel. Returns the sum of `e H eᵀ`
/// under the damped Hessian.
pub fn run(factor: &Factor, weights: &[f32], panels: &mut [impl Rounder]) -> Result<f64> {
    let Factor { block, span, ref order, ref carry, .. } = *factor;
    let (k, count) = (order.len(), panels.len());
    // Place by place. Each holds its weights as they have moved, and after rounding its errors.
    let mut places = vec![[0.0; PANEL]; k * count];
    for (row, weights) in weights.chunks(k).enumerate() {
        for (place, &column) in order.iter().enumerate() {
            places[place * count + row / PANEL][row % PANEL] = weights[column];
        }
    }
    let (mut columns, mut rounded) = (vec![[0.0; PANEL]; block], vec![[0.0; PANEL]; span * count]);
    let (chunk, mut loss) = (CHUNK.next_multiple_of(span), 0.0);
    for start in (0..k).step_by(block) {
        let (index, end) = (order[start] / block, start + block);
        catch_up(&mut places, carry.as_ref(), [0, start, end]);
        for (at, panel) in panels.iter_mut().enumerate() {
            (start..end).for_each(|it| columns[order[it] % block] = places[it * count + at]);
            panel.fit(index, &columns, &factor.importance[index * block..][..block])?;
        }
        for place in start..end {
            let chunk_start = place - (place - start) % chunk;
            let chunk_end = end.min(chunk_start + chunk);
            if place == chunk_start {
                catch_up(&mut places, carry.as_ref(), [start, place, chunk_end]);
            }
            if place.is_multiple_of(span) {
                for (at, (panel, span)) in
                    panels.iter_mut().zip(rounded.chunks_mut(span)).enumerate()
                {
                    (place..).zip(&mut *span).for_each(|(it, out)| *out = places[it * count + at]);
                    panel.round(order[place] % block, span)?;
                }
            }
            let (errors, later) = places[place * count..chunk_end * count].split_at_mut(count);
            for (errors, rounded) in errors.iter_mut().zip(rounded.chunks(span)) {
                errors.iter_mut().zip(rounded[place % span]).for_each(|(error, to)| *error -= to);
            }
            let errors = errors.as_flattened();
            for (other, later) in (place + 1..).zip(later.chunks_mut(count)) {
                let (share, later) = (carry[(place, other)], later.as_flattened_mut());
                later.iter_mut().zip(errors).for_each(|(weight, error)| *weight -= share * error);
            }
            let squares = errors[..weights.len() / k].iter().map(|error| error * error);
            loss += f64::from(factor.costs[place]) * f64::from(squares.sum::<f32>());
        }
        panels.iter_mut().for_each(Rounder::write);
    }
    Ok(loss)
}

/// Carries the errors of the places from `first` to `next` into those from `next` to `end`.
fn catch_up(places: &mut [Column], carry: MatRef<f32>, [first, next, end]: [usize; 3]) {
    if first == next {
        return;
    }
    let (places, k) = (places.as_flattened_mut(), carry.nrows());
    let rows = places.len() / k;
    let all = MatMut::from_column_major_slice_mut(places, rows, k);
    let (errors, later) = all.subcols_mut(first, end - first).split_at_col_mut(next - first);
    matmul(later, Accum::Add, errors, carry.get(first..next, next..end), -1.0, Par::Seq);
}

impl Rounder for Panel<'_> {
    fn fit(&mut self, index: usize, columns: &[Column], importance: &[f32]) -> Result<()> {
        Panel::fit(self, index, columns, importance)
    }

    fn round(&mut self, first: usize, span: &mut [Column]) -> Result<()> {
        Panel::round(self, first, span);
        Ok(())
    }

    fn write(&mut self) {
        Panel::write(self);
    }
}

/// Rows of a tensor scheme. Its groups may cross rows, so all scales were chosen beforehand, and a
/// row is one block.
pub struct TensorRows<'a> {
    pub steps: &'a Steps<'a>,
    pub first_row: usize,
    pub codes: &'a mut [u8],
}

impl Rounder for TensorRows<'_> {
    fn fit(&mut self, _: usize, _: &[Column], _: &[f32]) -> Result<()> {
        Ok(())
    }

    fn round(&mut self, column: usize, span: &mut [Column]) -> Result<()> {
        (self.steps.round)([self.first_row, column], span, self.codes)
    }

    fn write(&mut self) {}
}
