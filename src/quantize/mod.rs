//! One quantizer for every block scheme, driven by the scheme's [`Encoding`].
//!
//! | stage | modules |
//! |---|---|
//! | work out what the scheme leaves to choose | `plan` |
//! | search for each group's best scale and offset | `fit`, on the levels of `grid` or the rows of `books` |
//! | pick the stored values, then the codes | `batch`, with `choice` |
//! | write the bits | `writer` |
//!
//! `row` makes one block of a row that has a header, and `plain` rounds weights that are floats.

mod batch;
mod books;
mod choice;
mod fit;
mod grid;
mod lanes;
mod plain;
mod plan;
mod row;
mod writer;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use nibblesmith_dsl::encoding::{Codebook, Encoding, Values};
use nibblesmith_dsl::variant::Isa;

use crate::blocks::Sizes;
use crate::error::ensure;
use crate::pool::Pool;
use crate::settings::{active_isa, default_threads};
use crate::{Error, Result};
use batch::{Batch, NotFinite};
use fit::Search;
use lanes::{LANES, Vectors};
use plan::Plan;

/// Enough to outweigh setting a task up, and few enough to share a small matrix out.
const TASK_WEIGHTS: usize = 1 << 15;

/// What a column without importance counts for, beside its block's most important one.
const LEAST_IMPORTANCE: f32 = 1.0 / 1_048_576.0;

/// The quantizer of one scheme.
pub struct Quantizer<'a> {
    name: &'a str,
    encoding: Encoding,
    derive: Option<fn(&mut [u8])>,
    vectors: Vectors,
    pool: Arc<Pool>,
}

/// Fills some bytes with the blocks from a given one on.
type Task<'a> = &'a (dyn Fn(usize, &mut [u8]) -> Result<(), NotFinite> + Sync);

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
            "{name} has no finite level that every weight can store"
        );
        ensure!(
            encoding.map.iter().all(|level| level.is_finite()),
            "a codebook of {name} has a level that is not finite"
        );
        ensure!(
            !encoding.values.iter().any(is_empty),
            "a factor of {name} has no finite value that may be written"
        );
        ensure!(
            encoding.books.iter().all(|Codebook { book, .. }| {
                encoding.knobs.iter().all(|knob| knob.group.is_multiple_of(book.dimension))
            }),
            "a factor of {name} changes within a row of its codebook"
        );
        let (vectors, pool) = (Vectors::new(isa), Pool::global().clone());
        Ok(Self { name, encoding, derive: None, vectors, pool })
    }

    /// The same on threads of its own, and with the vectors of `isa` if the processor has them.
    pub fn on(self, isa: Isa, threads: usize) -> Self {
        Self { vectors: Vectors::new(isa), pool: Arc::new(Pool::new(threads)), ..self }
    }

    /// As [`Scheme::quantize_weighted`](crate::Scheme::quantize_weighted), or without importance.
    pub fn quantize(
        &self,
        values: &[f32],
        [n, k]: [usize; 2],
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>> {
        let encoding @ &Encoding { block, block_bytes, header_bytes, .. } = &self.encoding;
        let sizes = Sizes { block, block_bytes: block_bytes - header_bytes, header_bytes };
        let (length, given) = (sizes.bytes(self.name, [n, k])?, values.len());
        ensure!(given == n * k, "a {n} x {k} matrix has {} values, but {given} were given", n * k);
        importance.map(|all| check_importance(all, k)).transpose()?;
        if values.is_empty() {
            return Ok(vec![0; length]);
        }
        let bytes = if let Some(format) = encoding.plain() {
            self.share_out(encoding, given, &|first, bytes| {
                plain::round(
                    self.vectors,
                    format,
                    &values[first..][..bytes.len() / block_bytes],
                    bytes,
                )
            })
        } else if header_bytes == 0 {
            self.blocks(encoding.clone(), self.derive, values, importance)
        } else {
            let joined = self.blocks(row::join(encoding, k / block), None, values, importance);
            joined.map(|joined| row::split(encoding, k / block, self.derive, joined))
        };
        bytes.map_err(|NotFinite| {
            let at = values.iter().position(|value| !value.is_finite()).unwrap_or(0);
            let (row, column, value) = (at / k, at % k, values[at]);
            Error::new(format!(
                "the weight in row {row}, column {column} is {value}; {} takes finite weights",
                self.name
            ))
        })
    }

    fn blocks(
        &self,
        encoding: Encoding,
        derive: Option<fn(&mut [u8])>,
        values: &[f32],
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>, NotFinite> {
        let Encoding { block, block_bytes, .. } = encoding;
        let importance = importance.and_then(|all| relative_importance(all, block));
        let plan = Plan::new(encoding, self.vectors);
        let search = Search::new(&plan, importance.is_some());
        self.share_out(&plan.encoding, values.len(), &|first, bytes| {
            let mut batch = Batch::new(&plan, &search);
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
            }
            Ok(())
        })
    }

    fn share_out(
        &self,
        encoding: &Encoding,
        weights: usize,
        task: Task,
    ) -> Result<Vec<u8>, NotFinite> {
        let Encoding { block, block_bytes, .. } = *encoding;
        let (mut bytes, failed) = (vec![0; weights / block * block_bytes], AtomicBool::new(false));
        let blocks = TASK_WEIGHTS.div_ceil(block).next_multiple_of(LANES);
        let parts: Vec<_> = bytes.chunks_mut(blocks * block_bytes).map(Mutex::new).collect();
        self.pool.for_each(parts.len(), &|_, index| {
            let mut part = parts[index].lock().unwrap_or_else(PoisonError::into_inner);
            failed.fetch_or(task(index * blocks, &mut part).is_err(), Relaxed);
        });
        if failed.into_inner() { Err(NotFinite) } else { Ok(bytes) }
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
fn relative_importance(importance: &[f32], block: usize) -> Option<Vec<f32>> {
    let shares = importance.chunks(block).flat_map(|block| {
        let most = block.iter().copied().fold(0.0, f32::max);
        block.iter().map(move |&value| lanes::greater(value / most, LEAST_IMPORTANCE))
    });
    let length = importance.len() + LANES * block;
    importance.iter().any(|&value| value > 0.0).then(|| shares.cycle().take(length).collect())
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/quantize.md")]
struct Manual;
