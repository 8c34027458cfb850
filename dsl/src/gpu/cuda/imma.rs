//! The family for quantized activations, which multiplies their codes on integer tensor cores.

use std::fmt::{self, Display};

use super::{Config, OLDEST_CAPABILITY, Tile};
use crate::gpu::family::numbers;
use crate::gpu::layout::Layout;
use crate::gpu::{Element, Family, Problem, Target};
use crate::ir::record::PANEL;
use crate::ir::signature::Mode;

/// Shared memory that the kernel declares besides its stages: a table of levels, 16 bytes for each
/// row, and a scale for each column.
const STATIC_SHARED_BYTES: usize = 1024 + 128 * 16 + 128 * 4;

/// The rows and columns of each tile, and the warps that divide either.
const SHAPES: [([usize; 2], [usize; 2]); 6] = [
    ([128, 128], [2, 2]),
    ([128, 64], [2, 2]),
    ([64, 128], [1, 4]),
    ([64, 64], [2, 2]),
    ([32, 64], [1, 4]),
    ([16, 32], [1, 2]),
];
const STAGES: [usize; 4] = [2, 3, 4, 8];

/// A tile on integer tensor cores. Written `imma_m128_n64_s3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Imma {
    /// Rows of activations in a block.
    pub rows: usize,
    /// Rows of weights in a block.
    pub columns: usize,
    /// The depth of the pipeline: chunks in shared memory.
    pub stages: usize,
}

impl Imma {
    /// The name of the family's body.
    pub const BODY: &str = "cuda_imma";

    /// The warps that divide the rows, and those that divide the columns. `None` for a size that
    /// the family lacks.
    pub fn warps(self) -> Option<[usize; 2]> {
        SHAPES.into_iter().find(|(shape, _)| *shape == self.shape()).map(|(_, warps)| warps)
    }

    /// The blocks that a multiprocessor has the registers for.
    pub fn blocks(self) -> usize {
        match self.rows * self.columns / self.threads() {
            128.. => 2,
            64.. => 3,
            _ => 512 / self.threads(),
        }
    }

    /// The dynamic shared memory of a block: its stages, which the sums take over at the end.
    pub fn dynamic_shared_bytes(self, layout: &Layout) -> usize {
        let stage = self.rows * layout.chunk + self.columns / PANEL * layout.chunk_bytes();
        (self.stages * stage).max(self.rows * (self.columns + 4) * 4)
    }

    fn config(self) -> Config {
        Config { tile: Tile::Imma(self), split: 1 }
    }

    /// The tiles that the busiest multiprocessor gets.
    fn turns(self, problem: &Problem) -> usize {
        self.count(problem.shape[0], problem.shape[1]).div_ceil(problem.target.processors).max(1)
    }

    /// A guess at that multiprocessor's clocks for 128 of K: it makes about 2500 products in a clock,
    /// and gets 32 bytes from L2. With a short K the epilogue is most of the work, and it takes
    /// more than two blocks to hide its waits.
    fn clocks(self, problem: &Problem) -> usize {
        let tile = self.rows * self.columns / 20 + 4 * (self.rows + self.columns);
        let is_exposed = problem.shape[2] < 512 && self.blocks() == 2;
        self.turns(problem).saturating_mul(if is_exposed { 2 * tile } else { tile })
    }

    /// Each size of tile that fits the device, with two stages. The most promising is first.
    fn ranked(problem: &Problem) -> Vec<Self> {
        let tiles = SHAPES.map(|([rows, columns], _)| Self { rows, columns, stages: 2 });
        let mut tiles = Vec::from_iter(tiles.into_iter().filter(|tile| tile.fits(problem)));
        crate::sort_by_key(&mut tiles, |tile| tile.clocks(problem));
        tiles
    }

    /// As many stages as K can use, and as leave room for all the blocks of a multiprocessor.
    pub(super) fn default_for(problem: &Problem) -> Config {
        let least = Self { rows: 16, columns: 32, stages: 2 };
        let tile = Self::ranked(problem).first().copied().unwrap_or(least);
        let (layout, blocks) = (problem.layout, tile.turns(problem).min(tile.blocks()));
        let is_worthwhile = |tile: &Self| {
            tile.stages <= problem.shape[2].div_ceil(layout.chunk)
                && blocks * tile.shared_bytes(layout, problem.input) <= problem.target.shared_bytes
        };
        let deeper = STAGES.map(|stages| Self { stages, ..tile });
        deeper.into_iter().rfind(is_worthwhile).unwrap_or(tile).config()
    }

    /// The four most promising sizes, each with every depth.
    pub(super) fn candidates(problem: &Problem) -> Vec<Config> {
        let depths = |tile| STAGES.map(|stages| Self { stages, ..tile }.config());
        Self::ranked(problem).into_iter().take(4).flat_map(depths).collect()
    }

    pub(super) fn parse(text: &str) -> Option<Config> {
        let [rows, columns, stages] = numbers(text.strip_prefix("imma_")?, ['m', 'n', 's'])?;
        Some(Self { rows, columns, stages }.config())
    }
}

impl Family for Imma {
    fn runs_on(&self, target: &Target) -> bool {
        target.has_capability(OLDEST_CAPABILITY)
    }

    fn suits(&self, layout: &Layout) -> bool {
        layout.signature.mode() == Mode::Quantized
            && self.warps().is_some()
            && STAGES.contains(&self.stages)
    }

    fn takes_codes(&self) -> bool {
        true
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    fn threads(&self) -> usize {
        self.warps().map_or(0, |[down, across]| 32 * down * across)
    }

    fn shared_bytes(&self, layout: &Layout, _: Element) -> usize {
        self.dynamic_shared_bytes(layout) + STATIC_SHARED_BYTES
    }

    fn max_split(&self) -> usize {
        1
    }
}

impl Display for Imma {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, columns, stages } = self;
        write!(f, "imma_m{rows}_n{columns}_s{stages}")
    }
}
