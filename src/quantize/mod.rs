//! One quantizer for every block scheme, driven by the scheme's [`Encoding`].
//!
//! | stage | modules |
//! |---|---|
//! | work out what the scheme leaves to choose | `plan` |
//! | search for each group's best scale and offset | `fit`, on the levels of `grid` |
//! | pick the stored values, then the codes | `batch`, with `choice` |
//! | write the bits | `writer` |

mod batch;
mod choice;
mod fit;
mod grid;
mod lanes;
mod plan;
mod writer;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use nibblesmith_dsl::encoding::{Encoding, Values};
use nibblesmith_dsl::variant::Isa;

use crate::error::ensure;
use crate::pool::Pool;
use crate::scheme::matrix_bytes;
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
    plan: Plan,
    derive: Option<fn(&mut [u8])>,
    pool: Arc<Pool>,
}

impl<'a> Quantizer<'a> {
    /// From the hidden constants of a [`Scheme`](crate::Scheme), on the process's shared threads.
    pub fn new(name: &'a str, encoding: &[u8], derive: Option<fn(&mut [u8])>) -> Result<Self> {
        let (isa, _) = (active_isa()?, default_threads()?);
        let encoding = Encoding::from_bytes(encoding)
            .ok_or_else(|| Error::new(format!("{name} was not made by `#[derive(Scheme)]`")))?;
        let is_empty =
            |values: &Values| matches!(values, Values::Table(table) if table.values.is_empty());
        ensure!(
            !encoding.levels.values.is_empty(),
            "{name} has no finite level that every weight can store"
        );
        ensure!(
            !encoding.values.iter().any(is_empty),
            "a factor of {name} has no finite value that may be written"
        );
        let plan = Plan::new(encoding, Vectors::new(isa));
        Ok(Self { name, plan, derive, pool: Pool::global().clone() })
    }

    /// The same on threads of its own, and with the vectors of `isa` if the processor has them.
    pub fn on(mut self, isa: Isa, threads: usize) -> Self {
        self.plan.set_vectors(Vectors::new(isa));
        Self { pool: Arc::new(Pool::new(threads)), ..self }
    }

    /// As [`Scheme::quantize_weighted`](crate::Scheme::quantize_weighted), or without importance.
    pub fn quantize(
        &self,
        values: &[f32],
        [n, k]: [usize; 2],
        importance: Option<&[f32]>,
    ) -> Result<Vec<u8>> {
        let Encoding { block, block_bytes, .. } = self.plan.encoding;
        let length = matrix_bytes(self.name, block, block_bytes, [n, k])?;
        let given = values.len();
        ensure!(given == n * k, "a {n} x {k} matrix has {} values, but {given} were given", n * k);
        let importance = importance.map(|all| relative_importance(all, k, block)).transpose()?;
        let importance = importance.flatten();
        let search = Search::new(&self.plan, importance.is_some());

        let (mut bytes, failed) = (vec![0; length], AtomicBool::new(false));
        let blocks = (TASK_WEIGHTS / block).next_multiple_of(LANES);
        let parts: Vec<_> = bytes.chunks_mut(blocks * block_bytes).map(Mutex::new).collect();
        self.pool.for_each(parts.len(), &|_, task| {
            let mut part = parts[task].lock().unwrap_or_else(PoisonError::into_inner);
            if self.run(&search, values, importance.as_deref(), task * blocks, &mut part).is_err() {
                failed.store(true, Relaxed);
            }
        });
        if failed.into_inner()
            && let Some(at) = values.iter().position(|value| !value.is_finite())
        {
            let (row, column, value) = (at / k, at % k, values[at]);
            return Err(Error::new(format!(
                "the weight in row {row}, column {column} is {value}; {} takes finite weights",
                self.name
            )));
        }
        Ok(bytes)
    }

    /// Fills `bytes` with the blocks from `first` on.
    fn run(
        &self,
        search: &Search,
        values: &[f32],
        importance: Option<&[f32]>,
        first: usize,
        bytes: &mut [u8],
    ) -> Result<(), NotFinite> {
        let Encoding { block, block_bytes, .. } = self.plan.encoding;
        let mut batch = Batch::new(&self.plan, search);
        for (index, bytes) in bytes.chunks_mut(LANES * block_bytes).enumerate() {
            let (start, length) = ((first + index * LANES) * block, LANES * block);
            if let Some(all) = importance {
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
            if let Some(derive) = self.derive {
                bytes.chunks_exact_mut(block_bytes).for_each(derive);
            }
        }
        Ok(())
    }
}

/// Each column's importance as a positive share of the greatest in its block, unless all are 0.
/// The columns then start over for a batch, so that one from any block on is a slice.
fn relative_importance(importance: &[f32], k: usize, block: usize) -> Result<Option<Vec<f32>>> {
    let given = importance.len();
    ensure!(given == k, "the importance has {given} values, but the matrix has k = {k} columns");
    for (column, value) in importance.iter().enumerate() {
        ensure!(
            (0.0..f32::INFINITY).contains(value),
            "the importance of column {column} is {value}; it must be finite and not negative"
        );
    }
    let shares = importance.chunks(block).flat_map(|block| {
        let most = block.iter().copied().fold(0.0, f32::max);
        block.iter().map(move |&value| lanes::greater(value / most, LEAST_IMPORTANCE))
    });
    Ok(importance
        .iter()
        .any(|&value| value > 0.0)
        .then(|| shares.cycle().take(k + LANES * block).collect()))
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/quantize.md")]
struct Manual;
