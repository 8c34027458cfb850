//! The threaded driver: prepare activations, accumulate tiles into scratch, finish each row.
//!
//! Ragged edges are padded in scratch, so tiles have no edge cases. A call on several matrices or
//! experts is a `batch`, whose items share activations that they would prepare alike.

mod accumulate;
mod batch;
mod blocking;
mod finish;
mod rescale;
mod scratch;
pub(crate) mod source;
pub(crate) mod split;
mod transform;
pub(crate) mod work;

use std::ops::Range;

use nibblesmith_dsl::cpu::variant::{Isa, Variant};

use super::panels::Panels;
use crate::Result;
use crate::spec::Routines;
use crate::sys::error::ensure;
use crate::sys::plain::bytes_mut;
use crate::sys::pool::{Disjoint, Team, Work};
pub(crate) use batch::{BatchItem, run_batch};
use blocking::Blocking;
pub(crate) use finish::{Finisher, Output, Sums};
pub(crate) use scratch::Sizes;
use scratch::ThreadScratch;
pub(crate) use source::{Activations, Strided};
use work::WorkingSet;

/// Turns a block of sums into output. No two blocks overlap.
pub(crate) type Finish<'a> = &'a (dyn Fn(Sums) + Sync);

/// Weights with the code that multiplies by them.
#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    panels: &'a Panels,
    variant: Variant,
    routines: Routines,
}

impl<'a> Plan<'a> {
    /// # Safety
    /// `routines` were generated for the tile of `variant` and for the signature that `panels`
    /// were packed with, and this processor has their instruction set.
    pub unsafe fn new(panels: &'a Panels, variant: Variant, routines: Routines) -> Self {
        Self { panels, variant, routines }
    }

    /// The rows of its weights.
    pub fn n(&self) -> usize {
        self.panels.n
    }

    /// The instruction set of its tile, which this processor has.
    pub fn isa(&self) -> Isa {
        self.variant.tile.isa
    }

    /// Checks that its mode takes `x`.
    pub fn check_mode(&self, x: Activations) -> Result<()> {
        check_mode(self.panels.row_terms.is_some(), matches!(x, Activations::Codes(..)))
    }

    /// The scratch for `m` rows from a source that needs `source_room` bytes. It never shrinks as
    /// a shape grows.
    pub fn scratch_bytes(&self, m: usize, threads: usize, source_room: usize) -> usize {
        Sizes::new(self, m, source_room).total(threads)
    }

    /// The work of a product of `m` rows, whose weights join `recent`.
    pub fn work(&self, m: usize, recent: &mut WorkingSet) -> Work {
        let Panels { n, places, block, ref data, .. } = *self.panels;
        let value_bytes = self.routines.prepared_bytes as f32 / block as f32;
        work::preparing([m, places])
            .max(work::multiplying(self.isa(), [m, n, places], value_bytes))
            .max(recent.reading(data.as_ptr(), data.len()))
    }

    /// Passes the product of `m` rows to `finish`, block by block.
    ///
    /// # Panics
    /// If `scratch` is shorter than [`scratch_bytes`](Self::scratch_bytes).
    pub fn run_stages(
        &self,
        team: Team,
        scratch: &mut [u8],
        m: usize,
        x: Activations,
        finish: Finish,
    ) -> Result<()> {
        self.check_mode(x)?;
        let Some(item) = BatchItem::new(*self, m, team.threads(), finish) else { return Ok(()) };
        let (sizes, passes) = (Sizes::new(self, m, x.room()), chunks(0..m, item.most_rows()));
        if !item.blocking.split.has_whole_rows() {
            let mut items = [Some(item)];
            for pass in passes {
                items.iter_mut().flatten().for_each(|item| item.take(pass.clone(), pass.start));
                run_batch((team, scratch), sizes, x, &mut items);
            }
            return Ok(());
        }
        // An M block stays in cache if it is prepared just before its use, in a place used before.
        let (blocking, (prepared, threads)) = (&item.blocking, sizes.divide(scratch));
        let bytes_of = |rows: usize| rows.div_ceil(self.variant.tile.m) * blocking.tile_bytes;
        let places = Disjoint::new(prepared);
        for pass in passes {
            let split = blocking.split.of_rows(pass.len());
            let place_bytes = bytes_of(split.longest()[0]);
            let has_places = team.threads() * place_bytes <= sizes.prepared;
            team.for_each(split.tasks(), &|thread, index| {
                let [rows, columns] = split.task(index);
                let start = if has_places { thread * place_bytes } else { bytes_of(rows.start) };
                let rows = pass.start + rows.start..pass.start + rows.end;
                // SAFETY: a thread runs one task at a time, and no two that run at once have the
                // same place.
                let (own, prepared_rows) = unsafe {
                    (&mut threads.of(thread), places.part(start..start + bytes_of(rows.len())))
                };
                self.prepare(blocking, own.row, x, rows.clone(), prepared_rows);
                self.multiply(blocking, own, (x, prepared_rows), [rows, columns], finish);
            });
        }
        Ok(())
    }

    /// Lays `rows` out tile by tile. The last row is repeated to fill its tile.
    fn prepare(
        &self,
        blocking: &Blocking,
        room: &mut [u8],
        source: Activations,
        rows: Range<usize>,
        out: &mut [u8],
    ) {
        if blocking.blocks == 0 {
            return;
        }
        let mr = self.variant.tile.m;
        let tiles = out.chunks_exact_mut(blocking.tile_bytes);
        for (first, out) in rows.clone().step_by(mr).zip(tiles) {
            for lane in 0..mr {
                let row = (first + lane).min(rows.end - 1);
                let x = source.placed(self.panels, self.isa(), row, room);
                let out = out[lane * self.routines.prepared_bytes..].as_mut_ptr();
                // SAFETY: `x` is a whole row, of the type that `check_mode` found the mode to take,
                // and `out` has a tile's room; see `new` for the rest.
                unsafe { (self.routines.prepare)(x.as_ptr(), blocking.blocks, out, mr) };
            }
        }
    }

    /// Accumulates and finishes `rows`, which `prepared_rows` holds prepared, a span at a time.
    fn multiply(
        &self,
        blocking: &Blocking,
        scratch: &mut ThreadScratch,
        (x, prepared_rows): (Activations, &[u8]),
        [rows, columns]: [Range<usize>; 2],
        finish: Finish,
    ) {
        let ThreadScratch { sums, expanded, .. } = scratch;
        let values = &mut sums[..rows.len().next_multiple_of(self.variant.tile.m) * blocking.span];
        for columns in chunks(columns, blocking.span) {
            bytes_mut(values).fill(0);
            for n_block in chunks(columns.clone(), blocking.nc) {
                let own = &mut values[n_block.start - columns.start..];
                self.accumulate(blocking, (own, expanded), prepared_rows, rows.len(), n_block);
            }
            let mut sums = Sums { rows: rows.clone(), columns, stride: blocking.span, values };
            if let (Activations::Codes(_, codec), Some(terms)) = (x, &self.panels.row_terms) {
                // SAFETY: the processor has the tile's instruction set; see `new`.
                unsafe { rescale::rescale(self.variant.tile.isa, &mut sums, terms, codec) };
            }
            self.panels.tensor_scales.scale_sums(&mut sums);
            if self.panels.transform.output.is_some() {
                transform::output(self.isa(), &self.panels.transform.output, &mut sums);
            }
            finish(sums);
        }
    }
}

/// Checks that a kernel gets codes if, and only if, its mode is `quantized`.
pub(crate) fn check_mode(is_quantized: bool, has_codes: bool) -> Result<()> {
    ensure!(
        has_codes || !is_quantized,
        "this kernel has `activations = quantized`, but x is floats; pass codes from \
         `Affine::view` to `Context::matmul` or to a convolution"
    );
    ensure!(
        !has_codes || is_quantized,
        "x is codes, which only a kernel with `activations = quantized` takes"
    );
    Ok(())
}

pub(crate) fn chunks(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..start + len.min(range.end - start))
}
