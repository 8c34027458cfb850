//! The second stage: the loops around the micro-kernel.

use std::ops::Range;

use nibblesmith_dsl::panel::{LINE, PANEL};
use nibblesmith_dsl::space::MAX_PANELS;

use super::{Blocking, Plan, ThreadScratch, chunks};
use crate::memory::prefetch;
use crate::panels::Panels;

impl Plan<'_> {
    /// The sums of the first `rows` rows of `band` and one window of columns. Their rows lie a
    /// window apart.
    pub(super) fn accumulate<'s>(
        &self,
        blocking: &Blocking,
        scratch: &'s mut ThreadScratch,
        band: &[u8],
        rows: usize,
        columns: Range<usize>,
    ) -> &'s mut [f32] {
        let (Panels { data, layout, panel_bytes, .. }, tile) = (self.panels, self.variant.tile);
        let (data, tiles) = (&data[..], rows.div_ceil(tile.m));
        let sums = &mut scratch.sums[..tiles * tile.m * blocking.window];
        let expanded = &mut scratch.expanded[..blocking.expanded_bytes];
        sums.fill(0.0);
        // A slab starts where fields are stored, so its start is the size of what is before it.
        let offset = |panel: usize, block: usize| panel * panel_bytes + layout.bytes_of(block);
        let last_panel = (columns.end - 1) / PANEL;
        for slab in chunks(0..blocking.blocks, blocking.slab) {
            let slab_bytes = layout.bytes_of(slab.len());
            for strip in columns.clone().step_by(tile.n) {
                // Past the last panel a tile reads that one again, into columns that nobody finishes.
                let packed = |index: usize| {
                    &data[offset(last_panel.min(strip / PANEL + index), slab.start)..][..slab_bytes]
                };
                let panels = self.readable(std::array::from_fn(packed), slab.len(), expanded);
                // Direct tiles prefetch as they go. For the others, what is expanded next arrives
                // in shares while they multiply.
                let (next_strip, next_block) = following(blocking, &columns, strip + tile.n, &slab);
                let upcoming =
                    (next_strip / PANEL..).take(if tile.expanded { tile.n / PANEL } else { 0 });
                let skip = offset(next_strip / PANEL, next_block)
                    .wrapping_sub(offset(strip / PANEL, slab.end))
                    as isize;
                let share = slab_bytes.div_ceil(tiles).next_multiple_of(LINE);
                for index in 0..tiles {
                    for start in
                        upcoming.clone().map(|panel| offset(panel, next_block) + index * share)
                    {
                        prefetch(data.get(start..start + share).unwrap_or_default());
                    }
                    let x = &band[index * blocking.tile_bytes..][..blocking.tile_bytes];
                    let x = &x[slab.start * tile.m * self.routines.prepared_bytes..];
                    let y = &mut sums[index * tile.m * blocking.window + strip - columns.start..];
                    // SAFETY: `x` and `panels` hold the slab's blocks. `sums` has whole tiles of
                    // rows of a window, which is whole strips. See `new` for the rest.
                    unsafe {
                        (self.routines.multiply)(
                            x.as_ptr(),
                            panels.as_ptr(),
                            slab.len(),
                            y.as_mut_ptr(),
                            blocking.window,
                            skip,
                            self.given(),
                        )
                    };
                }
            }
        }
        sums
    }

    fn given(&self) -> *const u8 {
        std::sync::Arc::as_ptr(&self.panels.given).cast()
    }

    /// Where the tile finds `blocks` blocks of each of its panels: in place, or expanded into `room`.
    fn readable(
        &self,
        packed: [&[u8]; MAX_PANELS],
        blocks: usize,
        room: &mut [u8],
    ) -> [*const u8; MAX_PANELS] {
        let mut panels = packed.map(<[u8]>::as_ptr);
        if let Some(expand) = self.routines.expand {
            let rooms = room.chunks_exact_mut(blocks * self.routines.expanded_bytes);
            for (panel, room) in panels[..self.variant.tile.n / PANEL].iter_mut().zip(rooms) {
                // SAFETY: both hold that many blocks; see `new` for the rest.
                unsafe { expand(*panel, blocks, room.as_mut_ptr(), self.given()) };
                *panel = room.as_ptr();
            }
        }
        panels
    }
}

/// The first column and block of what follows the strip that ends at `strip_end`.
fn following(
    blocking: &Blocking,
    columns: &Range<usize>,
    strip_end: usize,
    slab: &Range<usize>,
) -> (usize, usize) {
    if strip_end < columns.end {
        (strip_end, slab.start)
    } else if slab.end < blocking.blocks {
        (columns.start, slab.end)
    } else {
        (strip_end, 0)
    }
}
