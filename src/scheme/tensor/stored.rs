//! A word for every row and each of some columns, worked out before packing starts.

use std::sync::OnceLock;

use half::f16;
use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::record::{PANEL, Words};
use nibblesmith_dsl::ir::tensor::Expr;

use super::bound::Bound;
use super::evaluate::{Evaluator, Outcome};
use super::groups::EVALUATING_BYTES;
use crate::Result;
use crate::sys::memory;
use crate::sys::pool::Pool;

/// The rows that are evaluated together, and share the work that only their columns need.
const BATCH_ROWS: usize = 4 * PANEL;

pub(super) struct Stored(Vec<RowBatch>);

#[derive(Clone)]
struct RowBatch {
    rows: usize,
    /// The rows of each column in turn, then zeros, so that a ragged panel can be read whole.
    words: Vec<u32>,
}

impl Stored {
    /// The bit patterns of `f32`s.
    pub fn floats(bound: &Bound, columns: &[u32], expr: &Expr) -> Result<Self> {
        Self::new(bound, columns, &|evaluator| Ok(words(&evaluator.floats(expr)?, f32::to_bits)))
    }

    /// In two's complement.
    pub fn integers(bound: &Bound, columns: &[u32], expr: &Expr) -> Result<Self> {
        Self::new(bound, columns, &|evaluator| Ok(words(&evaluator.all(expr)?, |all| all as u32)))
    }

    /// The bit patterns of a read.
    pub fn bits(bound: &Bound, columns: &[u32], read: usize) -> Result<Self> {
        Self::new(bound, columns, &|evaluator| {
            Ok(words(&evaluator.full(evaluator.bits(read)?)?, |bits| bits as u32))
        })
    }

    fn new(
        bound: &Bound,
        columns: &[u32],
        words: &(dyn Fn(&Evaluator) -> Outcome<Vec<u32>> + Sync),
    ) -> Result<Self> {
        let at_once = bound.n.min(Pool::global().threads() * BATCH_ROWS);
        let column_bytes =
            bound.n.saturating_mul(size_of::<u32>()).saturating_add(at_once * EVALUATING_BYTES);
        memory::require(columns.len(), column_bytes, "the values of the groups")?;
        let batches: Vec<OnceLock<Result<RowBatch>>> =
            vec![OnceLock::new(); bound.n.div_ceil(BATCH_ROWS)];
        Pool::global().for_each(batches.len(), &|_, batch| {
            let rows = batch * BATCH_ROWS..bound.n.min((batch + 1) * BATCH_ROWS);
            let evaluator = Evaluator::new(bound, rows.clone(), columns);
            batches[batch]
                .get_or_init(|| Ok(RowBatch { rows: rows.len(), words: words(&evaluator)? }));
        });
        batches.into_iter().filter_map(OnceLock::into_inner).collect::<Result<_>>().map(Self)
    }

    #[inline]
    pub fn get(&self, row: usize, column: usize) -> u32 {
        let RowBatch { rows, words } = &self.0[row / BATCH_ROWS];
        words[column * rows + row % BATCH_ROWS]
    }

    /// The words of `count` rows from `first` on. Those in the other lanes mean nothing.
    #[inline(always)]
    pub fn rows(&self, first: usize, count: usize, column: usize) -> Words {
        let RowBatch { rows, words } = &self.0[first / BATCH_ROWS];
        if first % BATCH_ROWS + count > BATCH_ROWS {
            return std::array::from_fn(|lane| self.get(first + lane.min(count - 1), column));
        }
        *words[column * rows + first % BATCH_ROWS..].first_chunk().expect("a batch ends in zeros")
    }

    /// The row and the index of the column of a word of which `test` holds.
    pub fn position(&self, test: impl Fn(u32) -> bool) -> Option<(usize, usize)> {
        self.0.iter().enumerate().find_map(|(batch, RowBatch { rows, words })| {
            let at = words.iter().position(|&word| test(word))?;
            Some((batch * BATCH_ROWS + at % rows, at / rows))
        })
    }

    /// The format that holds every float exactly.
    pub fn narrowest_format(&self) -> FloatFormat {
        let exceeds_f16 = |bits: u32| match bits << 1 >> 24 {
            // The exponents of its normal numbers.
            113..=142 => bits.trailing_zeros() < 13,
            _ => f16::from_f32(f32::from_bits(bits)).to_f32().to_bits() != bits,
        };
        if self.position(exceeds_f16).is_none() {
            FloatFormat::F16
        } else if self.position(|bits| bits.trailing_zeros() < 16).is_none() {
            FloatFormat::Bf16
        } else {
            FloatFormat::F32
        }
    }
}

fn words<T: Copy>(values: &[T], word: impl Fn(T) -> u32) -> Vec<u32> {
    values.iter().map(|&value| word(value)).chain([0; PANEL]).collect()
}
