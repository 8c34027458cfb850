//! Quantizing in steps, for error feedback: a block's scales are chosen first, and the caller may
//! then change each weight until it is rounded.

use nibblesmith_dsl::ir::numerics::QUAD;

use super::super::fit::Search;
use super::super::grid::Group;
use super::super::lanes::{Floats, LANES, Lanes, Words, each};
use super::super::plan::Plan;
use super::super::{BATCH_BYTES, BYTES, Quantizer, SEARCH, peak, relative_importance, row};
use super::{Batch, OutOfRange};
use crate::scheme::blocks::Sizes;
use crate::sys::memory;
use crate::{Error, Result};

/// One weight of each row of a panel.
pub type Column = [f32; LANES];

/// A quantizer for rows of one length.
pub struct Stepwise<'a> {
    quantizer: &'a Quantizer<'a>,
    plan: Plan,
    search: Search,
    k: usize,
}

/// Sixteen rows on their way to bytes. Blocks are taken in any order, and so are a block's spans.
pub struct Panel<'a> {
    stepwise: &'a Stepwise<'a>,
    batch: Batch<'a>,
    /// The block that is being rounded.
    index: usize,
    /// Its weights and its bytes, row by row.
    weights: Vec<f32>,
    blocks: Vec<u8>,
    /// Room for codes that nobody reads.
    codes: Vec<Words>,
    bytes: Vec<u8>,
}

impl Quantizer<'_> {
    /// For the `[n, k]` matrix `values`, whose range it checks. `None` if the scheme has no steps,
    /// as plain floats have none.
    pub fn stepwise(&self, values: &[f32], [n, k]: [usize; 2]) -> Result<Option<Stepwise<'_>>> {
        let encoding = &self.encoding;
        let (block, header_bytes) = (encoding.block, encoding.header_bytes);
        let block_bytes = encoding.block_bytes - header_bytes;
        Sizes { block, block_bytes, header_bytes }.bytes(self.name, [n, k])?;
        if encoding.plain().is_some() || values.is_empty() {
            return Ok(None);
        }
        let (range, peak) = (self.range(), peak(values));
        if peak.is_nan() || peak > range.limit() {
            range.check(self.name, values, k, 0)?;
        }
        memory::require(k, BATCH_BYTES, SEARCH)?;
        let whole =
            if header_bytes == 0 { encoding.clone() } else { row::join(encoding, k / block) };
        let plan = Plan::new(whole, self.vectors);
        let search = Search::new(&plan, true);
        Ok(Some(Stepwise { quantizer: self, plan, search, k }))
    }
}

impl Stepwise<'_> {
    /// The weights whose scales are chosen together: a block, or a row if it has a header.
    pub fn block(&self) -> usize {
        self.plan.encoding.block
    }

    /// The weights that are rounded together.
    pub fn span(&self) -> usize {
        self.plan.grid.span().unwrap_or(1)
    }

    /// Starts sixteen rows.
    pub fn panel(&self) -> Result<Panel<'_>> {
        let encoding = &self.plan.encoding;
        Ok(Panel {
            stepwise: self,
            batch: Batch::new(&self.plan, &self.search, f32::MAX, false),
            index: 0,
            weights: vec![0.0; LANES * encoding.block],
            blocks: vec![0; LANES * encoding.block_bytes],
            codes: vec![Words::default(); encoding.codes.len()],
            bytes: memory::zeroed(LANES * self.k / encoding.block * encoding.block_bytes, BYTES)?,
        })
    }
}

impl Panel<'_> {
    /// Chooses the scales of the block `index` for these weights, whose importance is positive.
    pub fn fit(&mut self, index: usize, columns: &[Column], importance: &[f32]) -> Result<()> {
        for (lane, row) in self.weights.chunks_mut(columns.len()).enumerate() {
            row.iter_mut().zip(columns).for_each(|(weight, column)| *weight = column[lane]);
        }
        let shares = relative_importance(importance, columns.len())?;
        self.batch.weigh(&shares.expect("the importance is positive")[..self.weights.len()]);
        self.index = index;
        let fitted = self.batch.quantize(&self.weights, &mut self.blocks);
        fitted.map_err(|OutOfRange| Error::new("error feedback made a weight infinite"))
    }

    /// Rounds the span that starts at weight `first` of the block, and leaves what it decodes to.
    pub fn round(&mut self, first: usize, span: &mut [Column]) {
        let (batch, bias) = (&mut self.batch, self.stepwise.plan.bias);
        for (weight, column) in batch.weights[first..].iter_mut().zip(&*span) {
            *weight = each!(l => column[l] - bias);
        }
        let (plan, run) = (batch.plan, batch.run(first, span.len()));
        // The grid rounds lone weights four at a time.
        let quad = [run.weights[0]; QUAD];
        let run =
            if span.len() == 1 { Group { weights: &quad, importance: None, ..run } } else { run };
        let line = batch.line(&plan.offset, first / plan.cell);
        plan.grid.codes(
            run,
            &line,
            &mut self.codes,
            0,
            #[inline(always)]
            |at, _, decoded: &Floats| {
                if let Some(column) = span.get_mut(at) {
                    let Lanes(biased) = each!(l => decoded[l] + bias);
                    *column = biased;
                }
                at + 1
            },
        );
    }

    /// Writes the block, all of whose spans have been rounded.
    pub fn write(&mut self) {
        let (batch, row_bytes) = (&mut self.batch, self.bytes.len() / LANES);
        batch.plan.vectors.run_up_to_avx2(
            #[inline(always)]
            || batch.round(),
        );
        batch.writer.write(&batch.codes, &batch.chosen, &mut self.blocks);
        let blocks = self.blocks.chunks(self.blocks.len() / LANES);
        for (row, block) in self.bytes.chunks_mut(row_bytes).zip(blocks) {
            row[self.index * block.len()..][..block.len()].copy_from_slice(block);
        }
    }

    /// Its first `rows` as a file has them, once every block is written.
    pub fn into_bytes(self, rows: usize) -> Result<Vec<u8>> {
        let (Stepwise { quantizer, k, .. }, mut bytes) = (self.stepwise, self.bytes);
        let Quantizer { encoding, derive, .. } = quantizer;
        bytes.truncate(bytes.len() / LANES * rows);
        if encoding.header_bytes > 0 {
            return row::split(encoding, k / encoding.block, *derive, bytes);
        }
        if let Some(derive) = derive {
            bytes.chunks_exact_mut(encoding.block_bytes).for_each(derive);
        }
        Ok(bytes)
    }
}
