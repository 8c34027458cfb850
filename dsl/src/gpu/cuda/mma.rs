//! The `mma.sync` family, which stages both sides in shared memory for tensor cores.

use std::fmt::{self, Display};

use super::{Config, OLDEST_CAPABILITY, Tile, prepared_row_bytes};
use crate::gpu::family::{MAX_SPLIT, numbers};
use crate::gpu::layout::{Layout, MAX_DOT_LENGTH};
use crate::gpu::levels::Table;
use crate::gpu::{Element, Family, Problem, Target};
use crate::ir::numerics::{FloatFormat, Sum};
use crate::ir::record::PANEL;

/// The rows of activations in one matrix instruction.
pub const MMA_ROWS: usize = 8;

/// Shared memory that the kernel declares besides its stages: a table of levels, and a flag.
const STATIC_SHARED_BYTES: usize = 1024 + 16;

const ROWS: [usize; 4] = [8, 16, 32, 64];
const PANELS: [usize; 2] = [1, 2];
const WARPS: [usize; 2] = [4, 8];
const STAGES: [usize; 4] = [2, 3, 4, 6];

/// A tile on tensor cores. Written `mma_m16_p2_w4_s4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mma {
    /// Rows of activations in a block.
    pub rows: usize,
    /// Panels that each warp works on.
    pub panels: usize,
    /// Warps in a block. They divide N.
    pub warps: usize,
    /// The depth of the pipeline: chunks in shared memory.
    pub stages: usize,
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

    /// The size of one row's prepared activations for a chunk: bytes, or else terms of 16 bits.
    pub fn prepared_row_bytes(layout: &Layout, input: Element) -> usize {
        let x_terms = Operands::new(layout, input).x_terms;
        prepared_row_bytes(layout, if layout.is_integer() { 1 } else { 2 * x_terms })
    }

    /// The dynamic shared memory of a block: its stages, which the sums take over at the end.
    pub fn dynamic_shared_bytes(self, layout: &Layout, input: Element) -> usize {
        let [rows, columns] = self.shape();
        let stage =
            rows * Self::prepared_row_bytes(layout, input) + columns / PANEL * layout.chunk_bytes();
        (self.stages * stage).max(rows * (columns + 4) * 4)
    }

    /// With the split-K that gives each multiprocessor up to `blocks` blocks, each of at least 512
    /// weights a row.
    fn filling(self, problem: &Problem, blocks: usize) -> Config {
        let (tile, [m, n, k]) = (Tile::Mma(self), problem.shape);
        let wanted = problem.target.processors.saturating_mul(blocks) / self.count(m, n).max(1);
        let split = wanted.min(k / 512).clamp(1, MAX_SPLIT);
        Config { tile, split: Config { tile, split }.slices(k.div_ceil(problem.layout.chunk)).1 }
    }

    /// `None` if not even the smallest tile fits the device.
    pub(super) fn default_for(problem: &Problem) -> Option<Config> {
        let (layout, [m, n, _]) = (problem.layout, problem.shape);
        let large = Self { rows: 64, panels: 2, warps: 4, stages: 3 };
        // The large tile has no registers to spare for more scales or terms. And its split-K is
        // costly, so it needs a matrix that nearly fills the device.
        let Operands { x_terms, level_terms, .. } = Operands::new(layout, problem.input);
        let light = layout.is_integer() || x_terms * level_terms == 1;
        let fills = m > 32
            && n > 4 * PANEL
            && (light && layout.dot_length == MAX_DOT_LENGTH && layout.chunk == 128)
            && (1..=8).contains(&layout.vectors(layout.chunk))
            && large.count(m, n) >= problem.target.processors / 2;
        let rows = m.min(32).next_power_of_two().max(MMA_ROWS);
        let small = Self { rows, panels: 1, warps: if n > 4 * PANEL { 8 } else { 4 }, stages: 3 };
        let (tile, blocks) =
            if fills { (large, 2) } else { (small, if rows < 32 { 4 } else { 3 }) };
        let roomy = |tile: &Self| {
            blocks * (tile.shared_bytes(layout, problem.input) + STATIC_SHARED_BYTES)
                <= problem.target.shared_bytes
        };
        let least = Self { rows: MMA_ROWS, panels: 1, warps: 4, stages: 2 };
        let shallow = [tile, small, least].map(|tile| Self { stages: 2, ..tile });
        let mut tiles = Some(tile).filter(roomy).into_iter().chain(shallow);
        Some(tiles.find(|tile| tile.fits(problem))?.filling(problem, blocks))
    }

    /// The tiles of `wanted` rows and of half as many, each with a few splits.
    pub(super) fn candidates(problem: &Problem, wanted: usize) -> Vec<Config> {
        let mut configs = Vec::new();
        for rows in
            ROWS.into_iter().filter(|rows| [wanted.max(MMA_ROWS), wanted / 2].contains(rows))
        {
            for warps in WARPS {
                let tiles =
                    STAGES.map(|stages| PANELS.map(|panels| Self { rows, panels, warps, stages }));
                for tile in tiles.as_flattened() {
                    configs.extend([1, 2, 3, 4, 6].map(|blocks| tile.filling(problem, blocks)));
                }
            }
        }
        configs.dedup();
        configs
    }

    pub(super) fn parse(text: &str) -> Option<Config> {
        let [rows, panels, warps, stages, split] =
            numbers(text.strip_prefix("mma_")?, ['m', 'p', 'w', 's', 'k'])?;
        Some(Config { tile: Tile::Mma(Self { rows, panels, warps, stages }), split })
    }
}

impl Family for Mma {
    fn runs_on(&self, target: &Target) -> bool {
        target.has_capability(OLDEST_CAPABILITY)
    }

    fn suits(&self, _: &Layout) -> bool {
        ROWS.contains(&self.rows)
            && PANELS.contains(&self.panels)
            && WARPS.contains(&self.warps)
            && STAGES.contains(&self.stages)
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows, self.warps * self.panels * PANEL]
    }

    fn threads(&self) -> usize {
        32 * self.warps
    }

    fn shared_bytes(&self, layout: &Layout, input: Element) -> usize {
        self.dynamic_shared_bytes(layout, input) + STATIC_SHARED_BYTES
    }
}

impl Display for Mma {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, panels, warps, stages } = self;
        write!(f, "mma_m{rows}_p{panels}_w{warps}_s{stages}")
    }
}
