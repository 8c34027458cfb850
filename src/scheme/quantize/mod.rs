//! One quantizer for every block scheme, driven by the scheme's [`Encoding`].
//!
//! | stage | modules |
//! |---|---|
//! | work out what the scheme leaves to choose | `plan` |
//! | search for each group's best scale and offset | `fit`, on the levels of `grid` and `steps`, under `parities`, or on the rows of `codebooks` or `indices` |
//! | pick the stored values, then the codes | `batch`, with `choice` |
//! | write the bits | `writer` |
//! | refuse weights that the scheme cannot hold | `range` for one weight, `loss` for the matrix |
//!
//! `row` makes one block of a row that has a header, and `plain` rounds weights that are floats.
//! `viterbi` is for the trellises of tensor schemes.

mod batch;
mod choice;
mod codebooks;
mod fit;
mod grid;
mod indices;
mod lanes;
mod loss;
mod parities;
mod plain;
mod plan;
mod range;
mod row;
mod steps;
mod viterbi;
mod writer;

use std::sync::{Arc, Mutex, PoisonError};

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::encoding::{CodeWriter, Encoding, Values};
use nibblesmith_dsl::ir::wire::Wire;

use super::blocks::Sizes;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::pool::Pool;
use crate::sys::settings::{active_isa, default_threads};
use crate::sys::vectors::Vectors;
use crate::{Error, Result};
pub use batch::stepwise::{Column, Panel, Stepwise};
use batch::{Batch, OutOfRange};
use fit::Search;
use lanes::LANES;
pub(crate) use loss::{Estimate, Loss};
use plan::Plan;
pub(crate) use range::{Range, peak};
pub(crate) use viterbi::{Target, Viterbi};

/// Enough to outweigh setting a task up, and few enough to share a small matrix out.
const TASK_WEIGHTS: usize = 1 << 15;

/// What a column without importance counts for, beside its block's most important one.
const LEAST_IMPORTANCE: f32 = 1.0 / 1_048_576.0;

/// About the most memory that a thread's batch takes, for each weight of a block.
const BATCH_BYTES: usize = 384;

const BYTES: &str = "the quantized weights";
const SEARCH: &str = "the quantizer's search";

/// The quantizer of one scheme.
pub struct Quantizer<'a> {
    name: &'a str,
    encoding: Encoding,
    derive: Option<fn(&mut [u8])>,
    vectors: Vectors,
    pool: Arc<Pool>,
}

/// One sweep over a matrix.
#[derive(Clone, Copy)]
struct Sweep<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    importance: Option<&'a [f32]>,
    range: Range,
    /// Whether it finds the exact loss, which is slower, or only an estimate.
    is_exact: bool,
}

/// What a sweep finds out. It leaves one of the two empty.
type Findings = (Estimate, Loss);

/// Fills some bytes with the blocks from a given one on.
type Task<'a> = &'a (dyn Fn(usize, &mut [u8]) -> Result<Findings, OutOfRange> + Sync);

impl<'a> Quantizer<'a> {
    /// From the hidden constants of a [`Scheme`](crate::Scheme), on the process's shared threads.
    pub fn new(name: &'a str, encoding: &[u8], derive: Option<fn(&mut [u8])>) -> Result<Self> {
        let encoding = Encoding::from_bytes(encoding)
            .ok_or_else(|| Error::new(format!("{name} was not made by `#[derive(Scheme)]`")))?;
        Ok(Self { derive, ..Self::of(name, encoding)? })
    }

    /// For an encoding without derived fields.
    pub fn of(name: &'a str, encoding: Encoding) -> Result<Self> {
        let (isa, _) = (active_isa()?, default_threads()?);
        let is_empty =
            |values: &Values| matches!(values, Values::Table(table) if table.values.is_empty());
        ensure!(
            !encoding.levels.values.is_empty(),
            Unsupported,
            "{name} can be read but not written: it has no finite level that every weight can store \
             whatever its neighbours have"
        );
        ensure!(
            !encoding.values.iter().any(is_empty),
            "a factor of {name} has no finite value that may be written"
        );
        if let CodeWriter::Codebooks(all, levels) = &encoding.writer {
            codebooks::check(name, all, levels, &encoding.parameters)?;
        }
        parities::check(name, &encoding)?;
        let (vectors, pool) = (Vectors::of(isa), Pool::global().clone());
        Ok(Self { name, encoding, derive: None, vectors, pool })
    }

    /// The same on threads of its own, and with the vectors of `isa` if the processor has them.
    pub fn on(self, isa: Isa, threads: usize) -> Self {
        Self { vectors: Vectors::of(isa), pool: Arc::new(Pool::new(threads)), ..self }
    }

    /// As [`Scheme::quantize_weighted`](crate::Scheme::quantize_weighted), or without importance.
    pub fn quantize(
        &self,
        values: &[f32],
        shape: [usize; 2],
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>> {
        let sweep = Sweep { values, shape, importance, range: self.range(), is_exact: false };
        let (bytes, (estimate, _)) = self.run(sweep)?;
        if estimate.is_harmless() {
            return Ok(bytes);
        }
        drop(bytes);
        let (bytes, (_, loss)) = self.run(Sweep { is_exact: true, ..sweep })?;
        loss.check(self.name, values.len()).map(|()| bytes)
    }

    /// Like [`quantize`](Self::quantize), but it takes all finite weights, however much is lost.
    pub fn saturate(
        &self,
        values: &[f32],
        shape: [usize; 2],
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>> {
        self.saturate_with_estimate(values, shape, importance).map(|(bytes, _)| bytes)
    }

    /// For a part of a matrix, whose caller judges the whole.
    pub(crate) fn saturate_with_estimate(
        &self,
        values: &[f32],
        shape: [usize; 2],
        importance: Option<&[f32]>,
    ) -> Result<(Vec<u8>, Estimate)> {
        let sweep = Sweep { values, shape, importance, range: Range::FINITE, is_exact: false };
        self.run(sweep).map(|(bytes, (estimate, _))| (bytes, estimate))
    }

    pub(crate) fn range(&self) -> Range {
        Range::of(&self.encoding)
    }

    fn run(&self, sweep: Sweep) -> Result<(Vec<u8>, Findings)> {
        let Sweep { values, shape: [n, k], importance, range, .. } = sweep;
        let encoding @ &Encoding { block, block_bytes, header_bytes, .. } = &self.encoding;
        let sizes = Sizes { block, block_bytes: block_bytes - header_bytes, header_bytes };
        let (length, given) = (sizes.bytes(self.name, [n, k])?, values.len());
        ensure!(given == n * k, "a {n} x {k} matrix has {} values, but {given} were given", n * k);
        importance.map(|all| check_importance(all, k)).transpose()?;
        if values.is_empty() {
            return Ok((memory::zeroed(length, BYTES)?, Findings::default()));
        }
        if let Some(format) = encoding.plain() {
            self.share_out(encoding, sweep, &|first, bytes| {
                let values = &values[first..][..bytes.len() / block_bytes];
                plain::round(self.vectors, format, range.limit(), values, bytes)?;
                // Rounding loses little, and saturating at most half.
                Ok(Findings::default())
            })
        } else if header_bytes == 0 {
            self.blocks(encoding.clone(), self.derive, sweep)
        } else {
            memory::require(k, BATCH_BYTES, SEARCH)?;
            let (joined, findings) = self.blocks(row::join(encoding, k / block), None, sweep)?;
            Ok((row::split(encoding, k / block, self.derive, joined)?, findings))
        }
    }

    fn blocks(
        &self,
        encoding: Encoding,
        derive: Option<fn(&mut [u8])>,
        sweep: Sweep,
    ) -> Result<(Vec<u8>, Findings)> {
        let (block, block_bytes, values) = (encoding.block, encoding.block_bytes, sweep.values);
        let importance = relative_importance(sweep.importance.unwrap_or_default(), block)?;
        let plan = Plan::new(encoding, self.vectors);
        let search = Search::new(&plan, importance.is_some());
        self.share_out(&plan.encoding, sweep, &|first, bytes| {
            let mut batch = Batch::new(&plan, &search, sweep.range.limit(), sweep.is_exact);
            let mut loss = Loss::default();
            for (index, bytes) in bytes.chunks_mut(LANES * block_bytes).enumerate() {
                let (start, length) = ((first + index * LANES) * block, LANES * block);
                if let Some(all) = &importance {
                    batch.weigh(&all[start % (all.len() - length)..][..length]);
                }
                match values[start..].get(..length) {
                    Some(blocks) => batch.quantize(blocks, bytes)?,
                    None => {
                        let mut padded = values[start..].to_vec();
                        padded.resize(length, 0.0);
                        batch.quantize(&padded, bytes)?;
                    }
                }
                if let Some(derive) = derive {
                    bytes.chunks_exact_mut(block_bytes).for_each(derive);
                }
                if sweep.is_exact {
                    loss.measure((values, start), batch.decoded(), sweep.importance);
                }
            }
            Ok((batch.estimate(), loss))
        })
    }

    /// Tasks are cut and added up alike on any number of threads, so the verdict is the same too.
    fn share_out(
        &self,
        encoding: &Encoding,
        sweep: Sweep,
        task: Task,
    ) -> Result<(Vec<u8>, Findings)> {
        let Encoding { block, block_bytes, .. } = *encoding;
        let mut bytes = memory::zeroed(sweep.values.len() / block * block_bytes, BYTES)?;
        let blocks = TASK_WEIGHTS.div_ceil(block).next_multiple_of(LANES);
        let parts = bytes.chunks_mut(blocks * block_bytes).map(|part| (part, Err(OutOfRange)));
        let parts = memory::collect(parts.map(Mutex::new), SEARCH)?;
        // A block can be as long as a row.
        memory::require(parts.len().min(self.pool.threads()) * block, BATCH_BYTES, SEARCH)?;
        self.pool.for_each(parts.len(), &|_, index| {
            let (part, result) = &mut *parts[index].lock().unwrap_or_else(PoisonError::into_inner);
            *result = task(index * blocks, part);
        });
        let (mut estimate, mut loss) = Findings::default();
        for (index, part) in parts.into_iter().enumerate() {
            let (_, result) = part.into_inner().unwrap_or_else(PoisonError::into_inner);
            let Ok(findings) = result else {
                sweep.range.check(
                    self.name,
                    sweep.values,
                    sweep.shape[1],
                    index * blocks * block,
                )?;
                unreachable!("a task fails only for a weight beyond the limit");
            };
            estimate += findings.0;
            loss += findings.1;
        }
        Ok((bytes, (estimate, loss)))
    }
}

pub(crate) fn check_importance(importance: &[f32], k: usize) -> Result<()> {
    let given = importance.len();
    ensure!(given == k, "the importance has {given} values, but the matrix has k = {k} columns");
    for (column, value) in importance.iter().enumerate() {
        ensure!(
            (0.0..f32::INFINITY).contains(value),
            "the importance of column {column} is {value}; it must be finite and not negative"
        );
    }
    Ok(())
}

/// Each column's importance as a positive share of the greatest in its block, unless all are 0.
/// The columns then start over for a batch, so that one from any block on is a slice.
fn relative_importance(importance: &[f32], block: usize) -> Result<Option<Vec<f32>>> {
    if importance.iter().all(|&value| value == 0.0) {
        return Ok(None);
    }
    let shares = importance.chunks(block).flat_map(|block| {
        let most = block.iter().copied().fold(0.0, f32::max);
        block.iter().map(move |&value| lanes::greater(value / most, LEAST_IMPORTANCE))
    });
    let length = importance.len() + LANES * block;
    let mut repeated = memory::reserved(length, "the importance")?;
    repeated.extend(shares.cycle().take(length));
    Ok(Some(repeated))
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/quantize.md")]
struct Manual;
