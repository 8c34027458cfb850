//! The threaded driver: prepare activations, accumulate tiles into scratch, finish each row.

mod accumulate;
mod blocking;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use nibblesmith_dsl::variant::Variant;

use crate::Epilogue;
use crate::memory::aligned;
use crate::panels::Panels;
use crate::pool::{Disjoint, Pool};
use crate::rows::Geometry;
use blocking::{Blocking, Room};

/// The entry points of one generated tile. `templates/simd` states their contracts.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Routines {
    /// `(x, blocks, out, rows)`
    pub prepare: unsafe extern "C" fn(*const f32, usize, *mut u8, usize),
    /// The size of a prepared block of one row.
    pub prepared_bytes: usize,
    /// `(panel, blocks, out)`, if the tile reads expanded panels.
    pub expand: Option<unsafe extern "C" fn(*const u8, usize, *mut u8)>,
    /// The size of an expanded block of one panel.
    pub expanded_bytes: usize,
    /// `(x, panels, blocks, y, stride)`
    pub multiply: unsafe extern "C" fn(*const u8, *const *const u8, usize, *mut f32, usize),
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
}

/// Turns a run of one row's sums into output: `(row, first column, sums, y)`.
type Finish<'a> = &'a (dyn Fn(usize, usize, &[f32], &mut [f32]) + Sync);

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

    /// Only the last stage is compiled for each epilogue.
    pub fn run(
        &self,
        pool: &Pool,
        scratch: &mut Scratch,
        geometry: Geometry,
        x: &[f32],
        y: &mut [f32],
        epilogue: &impl Epilogue,
    ) {
        self.run_stages(pool, scratch, geometry, x, y, &|row, column, sums, y| {
            #[cfg(target_arch = "x86_64")]
            if self.variant.tile.isa.features().contains(&"avx2") {
                // SAFETY: the processor has the tile's instruction set; see `new`.
                return unsafe {
                    finish_with_avx2(epilogue, [row, column, self.panels.n], sums, y)
                };
            }
            epilogue.finish(row, column, self.panels.n, sums, y);
        });
    }

    fn run_stages(
        &self,
        pool: &Pool,
        scratch: &mut Scratch,
        geometry: Geometry,
        x: &[f32],
        y: &mut [f32],
        finish: Finish,
    ) {
        if geometry.m == 0 || self.panels.n == 0 {
            return;
        }
        let blocking = Blocking::new(self, geometry.m, pool.threads());
        // All of it here, so that whether a call allocates does not depend on who takes a task.
        let room = Room::new(self, geometry.m);
        let prepared = aligned(&mut scratch.prepared, room.prepared_bytes);
        scratch.threads.resize_with(pool.threads(), Mutex::default);
        for thread in &mut scratch.threads {
            let thread = thread.get_mut().unwrap_or_else(PoisonError::into_inner);
            aligned(&mut thread.sums, room.sums);
            aligned(&mut thread.expanded, room.expanded_bytes);
        }
        let y = Disjoint::new(y);
        for pass in chunks(0..geometry.m, blocking.pass_rows) {
            let tiles = pass.len().div_ceil(self.variant.tile.m);
            let prepared = &mut prepared[..tiles * blocking.tile_bytes];
            self.prepare(pool, &blocking, prepared, pass.clone(), &|row| {
                &x[row * geometry.x_stride..][..self.panels.k]
            });
            let prepared = &*prepared;
            pool.for_each(blocking.tasks(pass.len()), &|thread, task| {
                let mut own =
                    scratch.threads[thread].lock().unwrap_or_else(PoisonError::into_inner);
                let (rows, columns) = blocking.task(task, pass.len());
                let band = &prepared[rows.start / self.variant.tile.m * blocking.tile_bytes..];
                for columns in chunks(columns, blocking.window) {
                    let sums =
                        self.accumulate(&blocking, &mut own, band, rows.len(), columns.clone());
                    for (row, sums) in
                        rows.clone().map(|row| pass.start + row).zip(sums.chunks(blocking.window))
                    {
                        let start = row * geometry.y_stride + columns.start;
                        // SAFETY: tasks cover different rows or columns, and rows do not overlap.
                        finish(row, columns.start, &sums[..columns.len()], unsafe {
                            y.part(start..start + columns.len())
                        });
                    }
                }
            });
        }
    }

    /// Lays `rows` out tile by tile. The last row is repeated to fill its tile.
    fn prepare<'x>(
        &self,
        pool: &Pool,
        blocking: &Blocking,
        prepared: &mut [u8],
        rows: Range<usize>,
        source: &(dyn Fn(usize) -> &'x [f32] + Sync),
    ) {
        if blocking.blocks == 0 {
            return;
        }
        let (height, prepared) = (self.variant.tile.m, Disjoint::new(prepared));
        let tiles = rows.len().div_ceil(height);
        pool.for_each(tiles.div_ceil(blocking.prepare_tiles), &|_, task| {
            for tile in (task * blocking.prepare_tiles..tiles).take(blocking.prepare_tiles) {
                // SAFETY: each tile belongs to one task.
                let out = unsafe {
                    prepared.part(tile * blocking.tile_bytes..(tile + 1) * blocking.tile_bytes)
                };
                for lane in 0..height {
                    let x = &source((rows.start + tile * height + lane).min(rows.end - 1))
                        [..self.panels.k];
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

/// The same arithmetic in wider vectors.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn finish_with_avx2(
    epilogue: &impl Epilogue,
    [row, column, n]: [usize; 3],
    sums: &[f32],
    y: &mut [f32],
) {
    epilogue.finish(row, column, n, sums, y);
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
        }
    }
}
