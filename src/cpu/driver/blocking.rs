//! How a product is cut up for caches and threads. K is never divided among threads, and its
//! slabs are summed in order, so no choice here changes a result.
//!
//! Rows: a *pass* is prepared at once, and has *bands*, which have tiles. Columns: a task's
//! *share* has *windows*, which are accumulated at once and have *strips* of a tile's width.

use std::ops::Range;

use super::Plan;
use nibblesmith_dsl::cpu::space::MAX_ROWS;
use nibblesmith_dsl::ir::record::PANEL;

/// The prepared activations of a pass, unless one tile's are more.
const PASS_BYTES: usize = 8 << 20;
/// The activations that a band may keep in the second-level cache.
const BAND_BYTES: usize = 192 << 10;
/// The most rows in a band, which bounds the scratch for sums.
const BAND_ROWS: usize = 256;
/// Columns that reuse a slab of activations when a band's do not all stay in that cache.
const WIDE_WINDOW: usize = 128;
/// Enough that a thread which starts late or runs slowly holds up little.
const TASKS_PER_THREAD: usize = 16;
/// Enough that bands alone can be tasks, if preparing them is much of the work: up to `NARROW`
/// columns.
const BANDS_PER_THREAD: usize = 4;
const NARROW: usize = 512;
/// Up to this K, finishing is much of the work, so bands are short and their sums stay near.
const SHALLOW: usize = 256;
const SHALLOW_BAND_ROWS: usize = 96;
/// The least work that is worth a task: about two microseconds.
const TASK_PRODUCTS: usize = 48 << 10;
const TASK_ACTIVATIONS: usize = 8 << 10;
/// The least that is worth a second task for a thread. Nothing has prefetched the start of a task's
/// weights, so short ones mostly wait for memory.
const LONG_TASK_PRODUCTS: usize = 1 << 20;

pub(super) struct Blocking {
    /// Blocks in a row, and in a slab.
    pub blocks: usize,
    pub slab: usize,
    /// The prepared activations of a tile's rows.
    pub tile_bytes: usize,
    /// An expanded slab of a strip.
    pub expanded_bytes: usize,
    /// Tiles in a task of the first stage.
    pub prepare_tiles: usize,
    pub pass_rows: usize,
    pub band_rows: usize,
    pub window: usize,
    share: usize,
    n: usize,
}

impl Blocking {
    /// `m` and the weights' `n` are not zero.
    pub fn new(plan: &Plan, m: usize, threads: usize) -> Self {
        let (n, k, tile) = (plan.panels.n, plan.panels.places, plan.variant.tile);
        let blocks = k / plan.panels.block;
        let repeat = plan.panels.layout.repeat;
        let slab = repeat * even_part(blocks.div_ceil(repeat).max(1), slab_groups(plan));
        let slab = slab.min(blocks.max(1));
        let block_bytes = tile.m * plan.routines.prepared_bytes;
        let tile_bytes = blocks * block_bytes;
        let pass_tiles = even_part(m.div_ceil(tile.m), PASS_BYTES / tile_bytes.max(1));

        let products = (pass_tiles * tile.m).saturating_mul(n).saturating_mul(k);
        let tasks = if threads == 1 {
            1
        } else {
            let each = (products / threads / LONG_TASK_PRODUCTS).clamp(1, TASKS_PER_THREAD);
            (products / TASK_PRODUCTS).clamp(1, threads * each)
        };
        let strips = n.div_ceil(tile.n);
        // Rows are divided for the cache, and further only if the columns cannot occupy every thread.
        let has_one_slab = slab == blocks.max(1);
        let most_rows = if k <= SHALLOW { SHALLOW_BAND_ROWS } else { BAND_ROWS };
        let cached_tiles = (BAND_BYTES / (slab * block_bytes)).min(most_rows / tile.m);
        let thread_tiles = pass_tiles.div_ceil(tasks.min(2 * threads).div_ceil(strips));
        let band_tiles = even_part(pass_tiles, cached_tiles.min(thread_tiles));
        let bands = pass_tiles.div_ceil(band_tiles);
        // Where bands are enough, each is prepared and used by one thread, in its own cache.
        let (band_tiles, shares) = if bands >= BANDS_PER_THREAD * threads && n <= NARROW {
            (pass_tiles.div_ceil(bands.next_multiple_of(threads)), 1)
        } else {
            (band_tiles, tasks.div_ceil(bands))
        };
        let share_strips = strips.div_ceil(shares);
        // One strip at a time reads the weights as a single stream, as any number does that have
        // one slab. Wider windows are cheaper to finish.
        let window_strips = if band_tiles * tile_bytes <= BAND_BYTES && !has_one_slab {
            1
        } else {
            even_part(share_strips, WIDE_WINDOW / tile.n)
        };
        Self {
            blocks,
            slab,
            tile_bytes,
            expanded_bytes: tile.n / PANEL * slab * plan.routines.expanded_bytes,
            prepare_tiles: TASK_ACTIVATIONS.div_ceil(tile.m * k.max(1)),
            pass_rows: pass_tiles * tile.m,
            band_rows: band_tiles * tile.m,
            window: window_strips * tile.n,
            share: share_strips * tile.n,
            n,
        }
    }

    /// Whether the columns are not divided among tasks.
    pub fn bands_have_one_task(&self) -> bool {
        self.share >= self.n
    }

    /// The number of tasks in a pass of `rows` rows.
    pub fn tasks(&self, rows: usize) -> usize {
        rows.div_ceil(self.band_rows) * self.n.div_ceil(self.share)
    }

    /// A task's rows, counted from the start of the pass, and its columns.
    pub fn task(&self, index: usize, rows: usize) -> (Range<usize>, Range<usize>) {
        let bands = rows.div_ceil(self.band_rows);
        let (row, column) = (index % bands * self.band_rows, index / bands * self.share);
        (row..rows.min(row + self.band_rows), column..self.n.min(column + self.share))
    }
}

/// The scratch that a call sets aside. Parts are cut evenly, so a smaller shape can have longer
/// ones. These bounds, unlike the parts, never shrink as a shape grows.
pub(super) struct Room {
    pub prepared_bytes: usize,
    pub sums: usize,
    pub expanded_bytes: usize,
}

impl Room {
    pub fn new(plan: &Plan, m: usize) -> Self {
        let Plan { panels, variant, routines } = plan;
        let (blocks, rows) = (panels.places / panels.block, m.saturating_add(MAX_ROWS - 1));
        let row_bytes = blocks * routines.prepared_bytes;
        let slab = (slab_groups(plan) * panels.layout.repeat).min(blocks).max(1);
        Self {
            prepared_bytes: rows
                .saturating_mul(row_bytes)
                .min(PASS_BYTES.max(MAX_ROWS * row_bytes)),
            sums: rows.min(BAND_ROWS) * WIDE_WINDOW,
            expanded_bytes: variant.tile.n / PANEL * slab * routines.expanded_bytes,
        }
    }
}

/// The most groups in a slab. A group is the blocks that share their fields, and is never cut.
fn slab_groups(plan: &Plan) -> usize {
    (plan.variant.depth / (plan.panels.block * plan.panels.layout.repeat)).max(1)
}

/// The size of the parts when `total` is cut evenly into the fewest of at most `most`.
fn even_part(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most.max(1)))
}
