//! The threaded driver: prepare activations, accumulate tiles into scratch, finish each row.

mod accumulate;
mod blocking;
mod finish;
mod source;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nibblesmith_dsl::variant::Variant;

use crate::memory::aligned;
use crate::panels::Panels;
use crate::pool::{Disjoint, Pool};
use crate::rows::Geometry;
use crate::{Element, Epilogue, Float, Result, RowsMut};
use blocking::{Blocking, Room};
pub(crate) use finish::{Finisher, Sums};
use source::{Matrix, Placed, Source};

/// The entry points of one generated tile. `templates/simd` states their contracts.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Routines {
    /// `(x, blocks, out, rows)`
    pub prepare: unsafe extern "C" fn(*const f32, usize, *mut u8, usize),
    /// The size of a prepared block of one row.
    pub prepared_bytes: usize,
    /// `(panel, blocks, out, given)`, if the tile reads expanded panels.
    pub expand: Option<unsafe extern "C" fn(*const u8, usize, *mut u8, *const u8)>,
    /// The size of an expanded block of one panel.
    pub expanded_bytes: usize,
    /// `(x, panels, blocks, y, stride, skip, given)`
    pub multiply:
        unsafe extern "C" fn(*const u8, *const *const u8, usize, *mut f32, usize, isize, *const u8),
}

/// Memory that is kept from call to call. Its contents never reach a result.
#[derive(Default)]
pub(crate) struct Scratch {
    prepared: Vec<u8>,
    threads: Vec<Mutex<ThreadScratch>>,
}

/// Aligned, so that two threads' locks do not share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct ThreadScratch {
    sums: Vec<f32>,
    expanded: Vec<u8>,
    widened: Vec<f32>,
}

/// Turns a block of sums into output. No two blocks overlap.
type Finish<'a> = &'a (dyn Fn(Sums) + Sync);

/// Weights with the code that multiplies by them.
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

    /// Only the conversions and the last stage are compiled for each type and epilogue.
    pub fn run<X: Float, Y: Element>(
        &self,
        pool: &Pool,
        scratch: &mut Scratch,
        geometry: Geometry,
        x: &[X],
        y: RowsMut<Y>,
        epilogue: &impl Epilogue,
    ) -> Result<()> {
        let source = Matrix { values: x, stride: geometry.x_stride, k: self.panels.k };
        let shape = [geometry.m, self.panels.n];
        let finisher = Finisher::new(&y, epilogue, shape, self.variant.tile.isa)?;
        let y = Disjoint::new(y.data);
        self.run_stages(pool, scratch, geometry.m, &source, &|sums| {
            let Range { start, end } = sums.columns;
            // SAFETY: blocks do not overlap, and neither do the rows of `y`.
            finisher.block(sums, |row| unsafe {
                y.part(row * geometry.y_stride + start..row * geometry.y_stride + end)
            });
        });
        Ok(())
    }

    fn run_stages(
        &self,
        pool: &Pool,
        scratch: &mut Scratch,
        m: usize,
        source: &dyn Source,
        finish: Finish,
    ) {
        if m == 0 || self.panels.n == 0 {
            return;
        }
        let source = &Placed { columns: source, panels: self.panels };
        let blocking = Blocking::new(self, m, pool.threads());
        // All of it here, so that whether a call allocates does not depend on who takes a task.
        let room = Room::new(self, m);
        let prepared = aligned(&mut scratch.prepared, room.prepared_bytes);
        scratch.threads.resize_with(pool.threads(), Mutex::default);
        for thread in &mut scratch.threads {
            let thread = thread.get_mut().unwrap_or_else(PoisonError::into_inner);
            aligned(&mut thread.sums, room.sums);
            aligned(&mut thread.expanded, room.expanded_bytes);
            aligned(&mut thread.widened, source.room());
        }
        let threads = &scratch.threads[..];
        for pass in chunks(0..m, blocking.pass_rows) {
            let tiles = pass.len().div_ceil(self.variant.tile.m);
            let prepared = &mut prepared[..tiles * blocking.tile_bytes];
            self.prepare(pool, threads, &blocking, prepared, pass.clone(), source);
            let prepared = &*prepared;
            pool.for_each(blocking.tasks(pass.len()), &|thread, task| {
                let mut own = lock(&threads[thread]);
                let (rows, columns) = blocking.task(task, pass.len());
                let band = &prepared[rows.start / self.variant.tile.m * blocking.tile_bytes..];
                for columns in chunks(columns, blocking.window) {
                    let sums =
                        self.accumulate(&blocking, &mut own, band, rows.len(), columns.clone());
                    let rows = pass.start + rows.start..pass.start + rows.end;
                    finish(Sums { rows, columns, stride: blocking.window, values: sums });
                }
            });
        }
    }

    /// Lays `rows` out tile by tile. The last row is repeated to fill its tile.
    fn prepare(
        &self,
        pool: &Pool,
        threads: &[Mutex<ThreadScratch>],
        blocking: &Blocking,
        prepared: &mut [u8],
        rows: Range<usize>,
        source: &dyn Source,
    ) {
        if blocking.blocks == 0 {
            return;
        }
        let (height, prepared) = (self.variant.tile.m, Disjoint::new(prepared));
        let tiles = rows.len().div_ceil(height);
        pool.for_each(tiles.div_ceil(blocking.prepare_tiles), &|thread, task| {
            let mut own = lock(&threads[thread]);
            let room = aligned(&mut own.widened, source.room());
            for tile in (task * blocking.prepare_tiles..tiles).take(blocking.prepare_tiles) {
                // SAFETY: each tile belongs to one task.
                let out = unsafe {
                    prepared.part(tile * blocking.tile_bytes..(tile + 1) * blocking.tile_bytes)
                };
                for lane in 0..height {
                    let row = (rows.start + tile * height + lane).min(rows.end - 1);
                    let x = &source.row(row, room)[..self.panels.places];
                    let out = &mut out[lane * self.routines.prepared_bytes..];
                    // SAFETY: `x` is a whole row and `out` has a tile's room; see `new` for the rest.
                    unsafe {
                        (self.routines.prepare)(
                            x.as_ptr(),
                            blocking.blocks,
                            out.as_mut_ptr(),
                            height,
                        )
                    };
                }
            }
        });
    }
}

fn lock(scratch: &Mutex<ThreadScratch>) -> MutexGuard<'_, ThreadScratch> {
    scratch.lock().unwrap_or_else(PoisonError::into_inner)
}

fn chunks(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..start + len.min(range.end - start))
}

#[cfg(test)]
impl Scratch {
    pub fn poison(&mut self) {
        self.prepared.fill(0xff);
        for thread in &mut self.threads {
            let thread = thread.get_mut().unwrap();
            thread.sums.fill(f32::NAN);
            thread.expanded.fill(0xff);
            thread.widened.fill(f32::NAN);
        }
    }
}
