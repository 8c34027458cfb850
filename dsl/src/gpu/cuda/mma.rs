//! The `mma.sync` family, which stages both sides in shared memory for tensor cores.

use std::fmt::{self, Display};

use super::{Config, Dots, Feed, OLDEST_CAPABILITY, Scaling, SharedBook, Tile};
use crate::gpu::family::{MAX_SPLIT, numbers};
use crate::gpu::layout::{Layout, MAX_DOT_LENGTH};
use crate::gpu::levels::Table;
use crate::gpu::{Arithmetic, Element, Family, Problem, Target};
use crate::ir::numerics::{FloatFormat, Sum};
use crate::ir::record::PANEL;

/// The rows of activations in one matrix instruction.
pub const MMA_ROWS: usize = 8;

/// Shared memory that the kernel declares besides its stages: a table of levels, and a flag.
const STATIC_SHARED_BYTES: usize = 1024 + 16;

/// The sizes that tiles of one feed can have.
struct Sizes {
    rows: &'static [usize],
    /// Panels for each warp, and warps.
    widths: [[usize; 2]; 4],
    stages: &'static [usize],
}

const STAGED: Sizes = Sizes {
    rows: &[8, 16, 32, 64],
    widths: [[1, 4], [2, 4], [1, 8], [2, 8]],
    stages: &[2, 3, 4, 6],
};
const SCALED: Sizes =
    Sizes { rows: &[16, 32, 64, 128], widths: [[2, 4], [4, 4], [1, 8], [2, 8]], stages: &[2, 3] };
const DIRECT: Sizes = Sizes { rows: &[8, 16], stages: &[2, 3, 4], ..SCALED };

/// A tile on tensor cores. Written `mma_m16_p2_w4_s4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mma {
    /// Rows of activations in a block.
    pub rows: usize,
    /// Panels that each warp works on.
    pub panels: usize,
    /// Warps in a block. They divide N, or in a direct tile K.
    pub warps: usize,
    /// The depth of the pipeline: chunks in shared memory.
    pub stages: usize,
    /// How it gets its activations. A direct tile takes them as floats.
    pub feed: Feed,
}

/// How a product of floats is fed to tensor cores. What their 16 bits cannot hold is the sum of
/// two terms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operands {
    /// `F16` or `Bf16`.
    pub element: Element,
    /// Terms of an activation.
    pub x_terms: usize,
    /// Terms of a level.
    pub level_terms: usize,
}

impl Operands {
    /// The cheapest form that keeps 16 bits of both sides.
    pub fn new(layout: &Layout, input: Element) -> Self {
        let (element, level_terms) = match (&layout.levels.table, layout.plain()) {
            (_, Some(FloatFormat::F16)) if input == Element::F16 => (input, 1),
            (_, Some(FloatFormat::Bf16)) => (Element::Bf16, 1),
            (_, Some(_)) | (Table::Given | Table::Rows, _) => (Element::Bf16, 2),
            _ if !layout.numerics().has_byte_codes() => {
                // A sum of bytes is an integer that `f16` holds.
                let sum = layout.decoding().computed().map(|computed| computed.sum);
                let fits = matches!(sum, Some(Sum::Bytes(_))) && input == Element::F16;
                if fits { (input, 1) } else { (Element::Bf16, 2) }
            }
            (Table::Floats(levels), _) => {
                let fit = levels.iter().all(|level| level.to_bits() & 0xffff == 0);
                (Element::Bf16, if fit { 1 } else { 2 })
            }
            _ => (if input == Element::F16 { input } else { Element::Bf16 }, 1),
        };
        Self { element, x_terms: if input == element { 1 } else { 2 }, level_terms }
    }
}

impl Mma {
    /// The name of the family's body.
    pub const BODY: &str = "cuda_mma";

    /// The same, with scales on the weights.
    pub const SCALED_BODY: &str = "cuda_scaled_mma";

    /// Whether scales multiply the weights, rather than the sums.
    pub fn is_scaled(self) -> bool {
        self.feed.arithmetic == Arithmetic::Scaled
    }

    /// How it feeds tensor cores, unless it quantizes `x`.
    pub fn operands(self, layout: &Layout, input: Element) -> Option<Operands> {
        if self.is_scaled() {
            return Some(Operands { element: input, x_terms: 1, level_terms: 1 });
        }
        (!Dots::new(layout, self.feed.arithmetic).is_integer).then(|| Operands::new(layout, input))
    }

    /// The size of one row's prepared activations for a chunk: bytes, or else terms of 16 bits.
    pub fn prepared_row_bytes(self, layout: &Layout, input: Element) -> usize {
        if self.is_scaled() {
            return 2 * layout.chunk;
        }
        let x_terms = Operands::new(layout, input).x_terms;
        Dots::new(layout, self.feed.arithmetic).prepared_row_bytes(layout, 2 * x_terms)
    }

    /// The dynamic shared memory of a block: its stages, which the sums take over at the end.
    pub fn dynamic_shared_bytes(self, layout: &Layout, input: Element) -> usize {
        let (panels, rows) =
            (self.warps * self.panels, if self.feed.is_direct { 0 } else { self.rows });
        let stage = rows * self.prepared_row_bytes(layout, input) + panels * layout.chunk_bytes();
        // Decoding scaled weights reads a little past a chunk.
        let slack = if self.is_scaled() { 256 } else { 0 };
        (self.stages * stage + slack).max(self.rows * (panels * PANEL + 4) * 4)
    }

    fn sizes(feed: Feed) -> Sizes {
        match (feed.is_direct, feed.arithmetic) {
            (true, _) => DIRECT,
            (_, Arithmetic::Scaled) => SCALED,
            _ => STAGED,
        }
    }

    /// Whether its registers hold its activations, of which a direct tile has a part in each term.
    fn holds_terms(self, problem: &Problem) -> bool {
        let x_terms = self.operands(problem.layout, problem.input).map_or(1, |it| it.x_terms);
        !self.feed.is_direct || self.rows * self.panels * x_terms <= 64
    }

    /// Whether so many blocks fit a multiprocessor's shared memory.
    fn has_room(self, problem: &Problem, blocks: usize) -> bool {
        blocks
            .saturating_mul(self.shared_bytes(problem.layout, problem.input) + STATIC_SHARED_BYTES)
            <= problem.target.shared_bytes
    }

    /// The scaled blocks that should share a multiprocessor. Direct ones have 16 warps in all.
    pub(super) fn scaled_blocks(self) -> usize {
        match (self.feed.is_direct, self.rows) {
            (true, _) => 16usize.div_ceil(self.warps),
            (_, ..=32) => 3,
            _ => 2,
        }
    }

    /// With the split-K that gives each multiprocessor up to `blocks` blocks, each of at least 512
    /// weights a row.
    fn filling(self, problem: &Problem, blocks: usize) -> Config {
        let (tile, [m, n, k]) = (Tile::Mma(self), problem.shape);
        let wanted = problem.target.processors.saturating_mul(blocks) / self.count(m, n).max(1);
        let split = wanted.min(k / 512).clamp(1, self.max_split());
        Config { tile, split: Config { tile, split }.slices(k.div_ceil(problem.layout.chunk)).1 }
    }

    /// `None` if not even the smallest tile fits the device.
    pub(super) fn default_for(problem: &Problem, arithmetic: Arithmetic) -> Option<Config> {
        let (layout, [m, n, _]) = (problem.layout, problem.shape);
        let feed = Feed::prepared(arithmetic);
        let large = Self { rows: 64, panels: 2, warps: 4, stages: 3, feed };
        // The large tile has no registers to spare for more scales or terms. And its split-K is
        // costly, so it needs a matrix that nearly fills the device.
        let operands = large.operands(layout, problem.input);
        let light = operands.is_none_or(|it| it.x_terms * it.level_terms == 1);
        let fills = m > 32
            && n > 4 * PANEL
            && (light
                && Dots::new(layout, arithmetic).length == MAX_DOT_LENGTH
                && layout.chunk == 128)
            && (1..=8).contains(&layout.vectors(layout.chunk))
            && large.count(m, n) >= problem.target.processors / 2;
        let rows = m.min(32).next_power_of_two().max(MMA_ROWS);
        let small = Self { rows, panels: 1, warps: if n > 4 * PANEL { 8 } else { 4 }, ..large };
        let (tile, blocks) =
            if fills { (large, 2) } else { (small, if rows < 32 { 4 } else { 3 }) };
        let roomy = |tile: &Self| tile.has_room(problem, blocks);
        let least = Self { rows: MMA_ROWS, panels: 1, warps: 4, stages: 2, feed };
        let shallow = [tile, small, least].map(|tile| Self { stages: 2, ..tile });
        let mut tiles = Some(tile).filter(roomy).into_iter().chain(shallow);
        Some(tiles.find(|tile| tile.fits(problem))?.filling(problem, blocks))
    }

    /// The most panels that leave nearly every multiprocessor a block, since each block reads all
    /// of `x`. The pipeline leaves half of the shared memory to the next kernel, if it can.
    pub(super) fn direct_for(problem: &Problem, arithmetic: Arithmetic) -> Option<Config> {
        let (processors, [m, n, _]) = (problem.target.processors.max(1), problem.shape);
        let (rows, feed) = (m.next_power_of_two().max(MMA_ROWS), Feed::direct(arithmetic));
        // With few rows, reading x costs little, and more blocks even out the load.
        let wide = if m > 4 { [4, 4] } else { [2, 4] };
        let shared_out = |[panels, warps]: [usize; 2]| {
            let tiles = [4, 3, 2].map(|stages| Self { rows, panels, warps, stages, feed });
            let blocks = tiles[0].count(m, n);
            let roomy = |tile: &Self| {
                tile.stages == 2
                    || tile.has_room(problem, blocks.saturating_mul(2).div_ceil(processors).max(2))
            };
            let fills = panels == 1 || blocks >= processors.saturating_mul(6) / warps;
            let suits = fills && tiles[0].holds_terms(problem);
            tiles.into_iter().find(|tile| suits && roomy(tile) && tile.fits(problem))
        };
        let tile = [wide, [2, 4], [2, 8], [1, 8]].into_iter().find_map(shared_out)?;
        Some(tile.filling(problem, 1))
    }

    /// The tallest tile that M fills, since a weight is decoded once for all its rows.
    pub(super) fn scaled_for(problem: &Problem) -> Option<Config> {
        let (rows, feed) = (
            problem.shape[0].clamp(16, 128).next_power_of_two(),
            Feed::prepared(Arithmetic::Scaled),
        );
        let tiles = [(rows, 2, 4), (rows, 1, 8), (rows / 2, 1, 8)].map(|(rows, panels, warps)| {
            [3, 2].map(|stages| Self { rows, panels, warps, stages, feed })
        });
        let blocks = tiles[0][0].scaled_blocks();
        let chosen = |tile: &&Self| {
            (tile.stages == 2 || tile.has_room(problem, blocks)) && tile.fits(problem)
        };
        Some(tiles.as_flattened().iter().find(chosen)?.filling(problem, blocks))
    }

    /// The tiles that cover M, or half of it, each with a few splits.
    pub(super) fn candidates(problem: &Problem, feed: Feed) -> Vec<Config> {
        let (Sizes { rows, widths, stages }, m) = (Self::sizes(feed), problem.shape[0]);
        let tallest = if feed.is_direct { 64 } else { rows[rows.len() - 1] };
        let wanted = m.clamp(MMA_ROWS, tallest).next_power_of_two();
        let mut configs = Vec::new();
        for &rows in rows.iter().filter(|rows| [wanted, wanted / 2].contains(rows)) {
            for [panels, warps] in widths {
                for &stages in stages {
                    let tile = Self { rows, panels, warps, stages, feed };
                    if tile.holds_terms(problem) {
                        configs.extend([1, 2, 3, 4, 6].map(|blocks| tile.filling(problem, blocks)));
                    }
                }
            }
        }
        configs
    }

    pub(super) fn parse(text: &str) -> Option<Config> {
        let (feed, sizes) = Feed::parse(text.strip_prefix("mma_")?);
        let sizes = if feed.is_direct { &format!("{sizes}_k1") } else { sizes };
        let [rows, panels, warps, stages, split] = numbers(sizes, ['m', 'p', 'w', 's', 'k'])?;
        Some(Config { tile: Tile::Mma(Self { rows, panels, warps, stages, feed }), split })
    }
}

impl Family for Mma {
    fn runs_on(&self, target: &Target) -> bool {
        target.has_capability(OLDEST_CAPABILITY)
    }

    fn suits(&self, layout: &Layout) -> bool {
        let Sizes { rows, widths, stages } = Self::sizes(self.feed);
        // A direct tile holds a part of its activations too, the tallest loads them far ahead, and
        // plain floats are wide.
        let registers = || {
            let activations =
                if self.feed.is_direct { 2 * self.rows } else { self.rows / 128 * 32 };
            let codes = if layout.plain().is_some() { 24 } else { 0 };
            self.panels * (self.rows / 2 + Scaling::registers(layout) + codes) + activations + 48
        };
        rows.contains(&self.rows)
            && widths.contains(&[self.panels, self.warps])
            && stages.contains(&self.stages)
            && !(self.feed.is_direct && Dots::new(layout, self.feed.arithmetic).is_integer)
            && (!self.is_scaled() || Scaling::suits(layout) && registers() <= 255)
    }

    fn arithmetic(&self) -> Arithmetic {
        self.feed.arithmetic
    }

    fn convolves(&self) -> bool {
        !self.feed.is_direct && !self.is_scaled()
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows, if self.feed.is_direct { 1 } else { self.warps } * self.panels * PANEL]
    }

    fn threads(&self) -> usize {
        32 * self.warps
    }

    fn shared_bytes(&self, layout: &Layout, input: Element) -> usize {
        let codebooks = if self.is_scaled() { SharedBook::least_bytes(layout) } else { 0 };
        self.dynamic_shared_bytes(layout, input) + STATIC_SHARED_BYTES + codebooks
    }

    /// Nothing would clear the counts of a direct tile's slices.
    fn max_split(&self) -> usize {
        if self.feed.is_direct { 1 } else { MAX_SPLIT }
    }
}

impl Display for Mma {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, panels, warps, stages, feed } = self;
        write!(f, "mma_{feed}m{rows}_p{panels}_w{warps}_s{stages}")
    }
}
