//! How a product is cut up for caches and threads. K is never divided among threads, and its
//! K blocks are summed in order, so no choice here changes a result.
//!
//! The rows of a *pass* are prepared at once. They are cut into M blocks of `mc` rows, and those
//! into tiles of `mr`. A task's columns are cut into N blocks of `nc`, which are accumulated at
//! once, and those into micro-panels of a tile's `nr`. One call of a tile covers a K block. The
//! columns of a *span* are finished at once: some N blocks, and whole Hadamard blocks of a transform.

use super::Plan;
use super::split::{Side, Split};
use nibblesmith_dsl::cpu::space::MAX_ROWS;
use nibblesmith_dsl::ir::record::PANEL;

/// The prepared activations of a pass, unless one tile's are more.
const PASS_BYTES: usize = 8 << 20;
/// The activations that an M block may keep in the second-level cache.
const M_BLOCK_BYTES: usize = 192 << 10;
/// The most rows in an M block, which bounds the scratch for sums.
const MAX_MC: usize = 256;
/// Columns that reuse a K block of activations, when a whole M block does not stay in that cache.
const WIDE_NC: usize = 128;
/// Enough tasks that a thread which starts late or runs slowly holds up little.
const TASKS_PER_THREAD: usize = 8;
/// An M block reads and unpacks its weights again, which costs as much as this many more rows.
const M_BLOCK_ROWS: usize = 24;
/// A range of columns reads rows that another thread prepared, which costs as much as this many more
/// columns. It also shares a cache line of each output row, which costs this many products.
const RANGE_COLUMNS: usize = 32;
const RANGE_PRODUCTS: usize = 8 << 10;
/// Up to this K, finishing is much of the work, so M blocks are short and their sums stay near.
const SHALLOW: usize = 256;
const SHALLOW_MC: usize = 96;
/// The least work that is worth a task.
const TASK_PRODUCTS: usize = 48 << 10;
const TASK_ACTIVATIONS: usize = 8 << 10;
/// The least that is worth a second task for a thread. Nothing has prefetched the start of a task's
/// weights, so short tasks mostly wait for memory.
const LONG_TASK_PRODUCTS: usize = 1 << 20;

pub(super) struct Blocking {
    /// The scheme's blocks in a row, and in a K block.
    pub blocks: usize,
    pub kc_blocks: usize,
    /// The prepared activations of a tile's rows.
    pub tile_bytes: usize,
    /// An expanded K block of a micro-panel.
    pub expanded_bytes: usize,
    /// Tiles in a task of the first stage.
    pub prepare_tiles: usize,
    pub pass_rows: usize,
    pub nc: usize,
    pub span: usize,
    /// The tasks of a whole pass.
    pub split: Split,
}

impl Blocking {
    /// `m` and the weights' `n` are not zero.
    pub fn new(plan: &Plan, m: usize, threads: usize) -> Self {
        let (n, k, tile) = (plan.panels.n, plan.panels.places, plan.variant.tile);
        let blocks = k / plan.panels.block;
        let repeat = plan.panels.layout.repeat;
        let kc_blocks = repeat * even_part(blocks.div_ceil(repeat).max(1), most_k_groups(plan));
        let kc_blocks = kc_blocks.min(blocks.max(1));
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
        let has_one_k_block = kc_blocks == blocks.max(1);
        let most_rows = if k <= SHALLOW { SHALLOW_MC } else { MAX_MC };
        let cached_tiles = (M_BLOCK_BYTES / (kc_blocks * block_bytes)).min(most_rows / tile.m);
        let unit = unit_tiles(plan);
        let rows = Side { len: pass_tiles * tile.m, unit: tile.m, overhead: M_BLOCK_ROWS };
        let overhead = RANGE_COLUMNS + RANGE_PRODUCTS / k.max(1);
        let columns = Side { len: n, unit: unit * tile.n, overhead };
        let split = Split::new([rows, columns], cached_tiles * tile.m, [threads, tasks]);
        let [mc, task_columns] = split.longest();
        let (mc_tiles, task_tiles) = (mc / tile.m, task_columns / tile.n);
        // Wide spans are cheaper to finish, since they write longer pieces of each output row.
        let span_tiles = (even_part(task_tiles, WIDE_NC / tile.n) / unit).max(1) * unit;
        // One micro-panel at a time reads the weights as a single stream. With a single
        // K block, any number do.
        let nc_tiles = if mc_tiles * tile_bytes <= M_BLOCK_BYTES && !has_one_k_block {
            1
        } else {
            even_part(span_tiles, WIDE_NC / tile.n)
        };
        Self {
            blocks,
            kc_blocks,
            tile_bytes,
            expanded_bytes: tile.n / PANEL * kc_blocks * plan.routines.expanded_bytes,
            prepare_tiles: TASK_ACTIVATIONS.div_ceil(tile.m * k.max(1)),
            pass_rows: pass_tiles * tile.m,
            nc: nc_tiles * tile.n,
            span: span_tiles * tile.n,
            split,
        }
    }
}

/// The scratch that a call sets aside. Blocks are cut evenly, so a smaller shape can have longer
/// blocks. These bounds, unlike the blocks, never shrink as a shape grows.
pub(super) struct ScratchBounds {
    pub prepared_bytes: usize,
    pub sums: usize,
    pub expanded_bytes: usize,
}

impl ScratchBounds {
    pub fn new(plan: &Plan, m: usize) -> Self {
        let Plan { panels, variant, routines } = plan;
        let (blocks, rows) = (panels.places / panels.block, m.saturating_add(MAX_ROWS - 1));
        let row_bytes = blocks * routines.prepared_bytes;
        let kc_blocks = (most_k_groups(plan) * panels.layout.repeat).min(blocks).max(1);
        Self {
            prepared_bytes: rows
                .saturating_mul(row_bytes)
                .min(PASS_BYTES.max(MAX_ROWS * row_bytes)),
            sums: rows.min(MAX_MC) * WIDE_NC.max(unit_tiles(plan) * variant.tile.n),
            expanded_bytes: variant.tile.n / PANEL * kc_blocks * routines.expanded_bytes,
        }
    }
}

/// The fewest tiles whose columns are whole Hadamard blocks of the output.
fn unit_tiles(plan: &Plan) -> usize {
    (plan.panels.transform.output.block >> plan.variant.tile.n.trailing_zeros()).max(1)
}

/// The most groups in a K block. A group is the blocks that share their fields, and is never cut.
fn most_k_groups(plan: &Plan) -> usize {
    (plan.variant.depth / (plan.panels.block * plan.panels.layout.repeat)).max(1)
}

/// The size of the parts when `total` is cut evenly into the fewest of at most `most`.
fn even_part(total: usize, most: usize) -> usize {
    total.div_ceil(total.div_ceil(most.max(1)))
}
