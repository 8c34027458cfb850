//! The second stage: the loops around the micro-kernel.

use std::ops::Range;

use nibblesmith_dsl::cpu::panel::LINE;
use nibblesmith_dsl::cpu::space::MAX_PANELS;
use nibblesmith_dsl::ir::record::PANEL;

use super::{Blocking, Plan, chunks};
use crate::cpu::panels::Panels;
use crate::sys::memory::prefetch;

impl Plan<'_> {
    /// Adds the products of the first `rows` rows of `prepared_rows` and one N block of columns to
    /// `sums`, which start with that block in whole tiles of a span's rows.
    pub(super) fn accumulate(
        &self,
        blocking: &Blocking,
        (sums, expanded): (&mut [f32], &mut [u8]),
        prepared_rows: &[u8],
        rows: usize,
        columns: Range<usize>,
    ) {
        let (Panels { data, layout, panel_bytes, .. }, tile) = (self.panels, self.variant.tile);
        let (data, tiles) = (&data[..], rows.div_ceil(tile.m));
        let expanded = &mut expanded[..blocking.expanded_bytes];
        let last_panel = (columns.end - 1) / PANEL;
        for k_block in chunks(0..blocking.blocks, blocking.kc_blocks) {
            // A K block starts where fields are stored, so its start is the size of what is before it.
            let (k_start, k_end) = (layout.bytes_of(k_block.start), layout.bytes_of(k_block.end));
            let k_bytes = k_end - k_start;
            for column in columns.clone().step_by(tile.n) {
                // Past the last panel a tile reads that one again, into columns that nobody finishes.
                let packed = |index: usize| {
                    &data[last_panel.min(column / PANEL + index) * panel_bytes + k_start..]
                        [..k_bytes]
                };
                let panels =
                    self.readable(std::array::from_fn(packed), column, k_block.len(), expanded);
                // Direct tiles prefetch as they go. For expanded tiles, what is expanded next arrives
                // in shares while they multiply.
                let next = if column + tile.n < columns.end {
                    (column + tile.n) / PANEL * panel_bytes + k_start
                } else if k_block.end < blocking.blocks {
                    columns.start / PANEL * panel_bytes + k_end
                } else {
                    (column + tile.n) / PANEL * panel_bytes
                };
                let upcoming = if tile.expanded { tile.n / PANEL } else { 0 };
                let skip = next.wrapping_sub(column / PANEL * panel_bytes + k_end) as isize;
                let share = k_bytes.div_ceil(tiles).next_multiple_of(LINE);
                for index in 0..tiles {
                    for start in
                        (0..upcoming).map(|panel| next + panel * panel_bytes + index * share)
                    {
                        prefetch(data.get(start..start + share).unwrap_or_default());
                    }
                    let x = &prepared_rows[index * blocking.tile_bytes..][..blocking.tile_bytes];
                    let x = &x[k_block.start * tile.m * self.routines.prepared_bytes..];
                    let y = &mut sums[index * tile.m * blocking.span + column - columns.start..];
                    // SAFETY: `x` and `panels` hold the K block's blocks. `sums` has whole tiles of
                    // rows of `span`, which is a multiple of `nr`. See `new` for the rest.
                    unsafe {
                        (self.routines.multiply)(
                            x.as_ptr(),
                            panels.as_ptr(),
                            k_block.len(),
                            y.as_mut_ptr(),
                            blocking.span,
                            skip,
                            self.given(column),
                        )
                    };
                }
            }
        }
    }

    /// For the panel of this column, and those after it.
    fn given(&self, column: usize) -> *const u8 {
        self.panels.given[self.panels.given_at(column)..].as_ptr().cast()
    }

    /// Where the tile finds `blocks` blocks of each of its panels: in place, or expanded into `room`.
    fn readable(
        &self,
        packed: [&[u8]; MAX_PANELS],
        column: usize,
        blocks: usize,
        room: &mut [u8],
    ) -> [*const u8; MAX_PANELS] {
        let mut panels = packed.map(<[u8]>::as_ptr);
        if let Some(expand) = self.routines.expand {
            let rooms = room.chunks_exact_mut(blocks * self.routines.expanded_bytes);
            let columns = (column..column + self.variant.tile.n).step_by(PANEL);
            for ((panel, room), column) in panels.iter_mut().zip(rooms).zip(columns) {
                // SAFETY: both hold that many blocks; see `new` for the rest.
                unsafe { expand(*panel, blocks, room.as_mut_ptr(), self.given(column)) };
                *panel = room.as_ptr();
            }
        }
        panels
    }
}
