//! The second stage: the loops around the micro-kernel.

use std::ops::Range;

use nibblesmith_dsl::cpu::panel::LINE;
use nibblesmith_dsl::cpu::space::MAX_PANELS;
use nibblesmith_dsl::ir::record::PANEL;

use super::{Blocking, Plan, ThreadScratch, chunks};
use crate::cpu::panels::Panels;
use crate::sys::memory::prefetch;
use crate::sys::plain::bytes_mut;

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
        bytes_mut(sums).fill(0);
        let last_panel = (columns.end - 1) / PANEL;
        for slab in chunks(0..blocking.blocks, blocking.slab) {
            // A slab starts where fields are stored, so its start is the size of what is before it.
            let (slab_start, slab_end) = (layout.bytes_of(slab.start), layout.bytes_of(slab.end));
            let slab_bytes = slab_end - slab_start;
            for strip in columns.clone().step_by(tile.n) {
                // Past the last panel a tile reads that one again, into columns that nobody finishes.
                let packed = |index: usize| {
                    &data[last_panel.min(strip / PANEL + index) * panel_bytes + slab_start..]
                        [..slab_bytes]
                };
                let panels = self.readable(std::array::from_fn(packed), slab.len(), expanded);
                // Direct tiles prefetch as they go. For the others, what is expanded next arrives
                // in shares while they multiply.
                let next = if strip + tile.n < columns.end {
                    (strip + tile.n) / PANEL * panel_bytes + slab_start
                } else if slab.end < blocking.blocks {
                    columns.start / PANEL * panel_bytes + slab_end
                } else {
                    (strip + tile.n) / PANEL * panel_bytes
                };
                let upcoming = if tile.expanded { tile.n / PANEL } else { 0 };
                let skip = next.wrapping_sub(strip / PANEL * panel_bytes + slab_end) as isize;
                let share = slab_bytes.div_ceil(tiles).next_multiple_of(LINE);
                for index in 0..tiles {
                    for start in
                        (0..upcoming).map(|panel| next + panel * panel_bytes + index * share)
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
