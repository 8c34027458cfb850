//! A word for every row and each of some columns, worked out before packing starts.

use std::sync::{Mutex, OnceLock};

use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::record::{PANEL, Words};
use nibblesmith_dsl::ir::tensor::Expr;

use super::bound::Bound;
use super::evaluate::{Evaluator, Outcome};
use super::groups::EVALUATING_BYTES;
use crate::Result;
use crate::scheme::moves::{for_lanes, vectors};
use crate::scheme::packing::{Lines, f16_bits};
use crate::sys::memory;
use crate::sys::pool::Pool;

/// Rows are evaluated in batches, which share the work that only their columns need. A batch has at
/// least so many rows, and so many values.
const BATCH_ROWS: usize = 4 * PANEL;
const BATCH_VALUES: usize = 4096;

pub(super) struct Stored {
    columns: usize,
    /// The columns of each panel in turn. Lanes past the last row are zero.
    words: Lines,
}

impl Stored {
    /// The bit patterns of `f32`s.
    pub fn floats(bound: &Bound, columns: &[u32], expr: &Expr) -> Result<Self> {
        Self::new(bound, columns, &|evaluator, panels| {
            deal(&evaluator.floats(expr)?, columns.len(), f32::to_bits, panels);
            Ok(())
        })
    }

    /// In two's complement.
    pub fn integers(bound: &Bound, columns: &[u32], expr: &Expr) -> Result<Self> {
        Self::of_integers(bound, columns, &|evaluator| evaluator.all(expr))
    }

    /// The bit patterns of a read.
    pub fn bits(bound: &Bound, columns: &[u32], read: usize) -> Result<Self> {
        Self::of_integers(bound, columns, &|evaluator| evaluator.full(evaluator.bits(read)?))
    }

    fn of_integers(
        bound: &Bound,
        columns: &[u32],
        values: &(dyn Fn(&Evaluator) -> Outcome<Vec<i64>> + Sync),
    ) -> Result<Self> {
        Self::new(bound, columns, &|evaluator, panels| {
            deal(&values(evaluator)?, columns.len(), |value| value as u32, panels);
            Ok(())
        })
    }

    fn new(bound: &Bound, columns: &[u32], write: WriteBatch) -> Result<Self> {
        let (what, pool) = ("the values of the groups", Pool::global());
        let batch_rows =
            BATCH_ROWS.max(BATCH_VALUES.div_ceil(columns.len()).next_multiple_of(PANEL));
        let mut words = Lines::new(bound.n.div_ceil(PANEL).saturating_mul(columns.len()), what)?;
        let batches = words.get_mut().chunks_mut(batch_rows / PANEL * columns.len());
        let batches =
            memory::collect(batches.map(|panels| (Mutex::new(panels), OnceLock::new())), what)?;
        let at_once = bound.n.min(pool.threads() * batch_rows);
        memory::require(columns.len(), at_once * EVALUATING_BYTES, what)?;
        pool.for_each(batches.len(), &|_, batch| {
            let rows = batch * batch_rows..bound.n.min((batch + 1) * batch_rows);
            let (panels, failure) = &batches[batch];
            let mut panels = panels.lock().expect("each batch is taken once");
            if let Err(stop) = write(&Evaluator::new(bound, rows, columns), &mut panels) {
                failure.get_or_init(|| stop);
            }
        });
        match batches.into_iter().find_map(|(_, failure)| failure.into_inner()) {
            Some(stop) => Err(stop.into()),
            None => Ok(Self { columns: columns.len(), words }),
        }
    }

    #[inline]
    pub fn get(&self, row: usize, column: usize) -> u32 {
        self.words.get()[row / PANEL * self.columns + column][row % PANEL]
    }

    /// The words of `count` rows from `first` on. Those in the other lanes mean nothing.
    #[inline(always)]
    pub fn rows(&self, first: usize, count: usize, column: usize) -> Words {
        if first.is_multiple_of(PANEL) {
            self.words.get()[first / PANEL * self.columns + column]
        } else {
            self.straddling_rows(first, count, column)
        }
    }

    #[cold]
    fn straddling_rows(&self, first: usize, count: usize, column: usize) -> Words {
        std::array::from_fn(|lane| self.get(first + lane.min(count - 1), column))
    }

    /// The row and the index of the column of a word of which `test` holds. It does not hold of 0.
    pub fn position(&self, test: impl Fn(u32) -> bool) -> Option<(usize, usize)> {
        let mut found = None;
        vectors().run(
            #[inline(always)]
            || {
                for (at, words) in self.words.get().iter().enumerate() {
                    // Without a branch for each lane, this is vector code.
                    let mut holds = false;
                    for_lanes!(lane in PANEL => holds |= test(words[lane]));
                    if holds {
                        found = Some(at);
                        break;
                    }
                }
            },
        );
        let at = found?;
        let lane = self.words.get()[at].into_iter().position(test)?;
        Some((at / self.columns * PANEL + lane, at % self.columns))
    }

    /// The format that holds every float exactly.
    pub fn narrowest_format(&self) -> FloatFormat {
        if self.position(exceeds_f16).is_none() {
            FloatFormat::F16
        } else if self.position(|bits| bits.trailing_zeros() < 16).is_none() {
            FloatFormat::Bf16
        } else {
            FloatFormat::F32
        }
    }
}

/// Evaluates some rows, and writes their panels.
type WriteBatch<'a> = &'a (dyn Fn(&Evaluator, &mut [Words]) -> Outcome<()> + Sync);

/// Deals `values`, which are the rows of each column in turn, out to `panels`.
fn deal<T: Copy>(values: &[T], columns: usize, word: impl Fn(T) -> u32, panels: &mut [Words]) {
    for (column, rows) in values.chunks_exact(values.len() / columns).enumerate() {
        let (whole, rest) = rows.as_chunks();
        for (panel, rows) in whole.iter().enumerate() {
            panels[panel * columns + column] = rows.map(&word);
        }
        for (lane, &value) in rest.iter().enumerate() {
            panels[whole.len() * columns + column][lane] = word(value);
        }
    }
}

/// Whether no `f16` has the value of these bits of an `f32`. A conversion would alter a signalling NaN.
#[inline(always)]
fn exceeds_f16(bits: u32) -> bool {
    let is_signalling = (0x7f80_0001..0x7fc0_0000).contains(&(bits << 1 >> 1));
    is_signalling | (FloatFormat::F16.value(f16_bits(bits)).to_bits() != bits)
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn floats_are_narrowed_as_the_half_crate_does() {
        let halves = (0..=u16::MAX).map(|bits| FloatFormat::F16.value(bits.into()).to_bits());
        let upper_halves = (0..=u16::MAX).map(|bits| u32::from(bits) << 16);
        for bits in halves.chain(upper_halves).flat_map(|bits| [bits, bits ^ 1, bits ^ 0x1000]) {
            let half = f16::from_f32(f32::from_bits(bits));
            assert_eq!(exceeds_f16(bits), half.to_f32().to_bits() != bits, "{bits:#x}");
            assert!(exceeds_f16(bits) || f16_bits(bits) == u32::from(half.to_bits()), "{bits:#x}");
        }
    }
}
