//! The CUDA kernels' tunable values, what they cost in memory, and their defaults.

use std::fmt::{self, Display};

use super::layout::{Layout, MAX_RUN};
use super::levels::Table;
use super::variant::numbers;
use super::{Element, Problem};
use crate::ir::numerics::FloatFormat;
use crate::ir::record::PANEL;

/// The rows of activations in one matrix instruction.
pub const MMA_ROWS: usize = 8;

/// Shared memory that a kernel declares besides its stages: a table of levels, and a flag.
const STATIC_SHARED_BYTES: usize = 1024 + 16;

const MAX_SPLIT: usize = 32;

/// What is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tile {
    /// Rows of activations in a block.
    pub rows: usize,
    /// Panels that each warp works on.
    pub panels: usize,
    /// Warps in a block. They divide K in the matrix-vector kernel, and N in the other.
    pub warps: usize,
    /// Chunks in shared memory for the tensor-core kernel, or 0 for the matrix-vector kernel.
    pub stages: usize,
}

/// A tile and how it is launched. Written `matvec_m1_p1_w4` or `mma_m16_p2_w4_s4_k2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Config {
    /// The kernel.
    pub tile: Tile,
    /// The most blocks that share the K of one tile.
    pub split: usize,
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
            (_, Some(_)) | (Table::Given, _) => (Element::Bf16, 2),
            (Table::Floats(levels), _) => {
                let fit = levels.iter().all(|level| level.to_bits() & 0xffff == 0);
                (Element::Bf16, if fit { 1 } else { 2 })
            }
            _ => (if input == Element::F16 { input } else { Element::Bf16 }, 1),
        };
        Self { element, x_terms: if input == element { 1 } else { 2 }, level_terms }
    }
}

/// The share of the levels' bias that is applied through the activations' sums. Turning a narrow
/// code into a float subtracts a constant anyway, and that takes the bias in if `bf16` holds it.
pub fn unabsorbed_bias(layout: &Layout) -> i32 {
    let narrow = layout.levels.table == Table::None && layout.numerics().code_bits < 8;
    let bias = layout.levels.bias;
    if narrow && !layout.is_integer() && (-128..=0).contains(&bias) { 0 } else { bias }
}

/// Whether each run of activations comes with a scale and a sum.
pub fn has_runs(layout: &Layout) -> bool {
    let numerics = layout.numerics();
    layout.is_integer()
        || unabsorbed_bias(layout) != 0
        || numerics.zero.is_some()
        || numerics.float_zero.is_some()
        || numerics.offset.is_some()
}

impl Tile {
    /// Whether it is the tensor-core kernel.
    pub fn is_mma(self) -> bool {
        self.stages > 0
    }

    /// The panels of a block.
    pub fn block_panels(self) -> usize {
        if self.is_mma() { self.panels * self.warps } else { self.panels }
    }

    /// The rows of activations that are prepared side by side.
    pub fn interleaved_rows(self) -> usize {
        if self.is_mma() { MMA_ROWS } else { 1 }
    }

    /// The size of a chunk of that many rows.
    pub fn prepared_bytes(self, layout: &Layout, input: Element) -> usize {
        let value_bytes = match (layout.is_integer(), self.is_mma()) {
            (true, _) => 1,
            (false, true) => 2 * Operands::new(layout, input).x_terms,
            (false, false) => 4,
        };
        let runs = if has_runs(layout) { layout.chunk / layout.run } else { 0 };
        self.interleaved_rows() * (layout.chunk * value_bytes + runs * 8)
    }

    /// The dynamic shared memory of a block: its stages, which the sums take over at the end.
    pub fn shared_bytes(self, layout: &Layout, input: Element) -> usize {
        if !self.is_mma() {
            return 0;
        }
        let stage = self.rows / MMA_ROWS * self.prepared_bytes(layout, input)
            + self.block_panels() * layout.chunk_bytes();
        (self.stages * stage).max(self.rows * (self.block_panels() * PANEL + 4) * 4)
    }

    /// The tiles that cover an output of `m` by `n`.
    pub fn count(self, m: usize, n: usize) -> usize {
        m.div_ceil(self.rows).saturating_mul(n.div_ceil(self.block_panels() * PANEL))
    }

    fn all() -> impl Iterator<Item = Self> {
        let family = |rows: &'static [usize], warps: &'static [usize], stages: &'static [usize]| {
            rows.iter().flat_map(move |&rows| {
                warps.iter().flat_map(move |&warps| {
                    let tile =
                        move |&stages| [1, 2].map(|panels| Self { rows, panels, warps, stages });
                    stages.iter().flat_map(tile)
                })
            })
        };
        family(&[1, 2, 4], &[2, 4, 8, 16], &[0]).chain(family(
            &[8, 16, 32, 64],
            &[4, 8],
            &[2, 3, 4, 6],
        ))
    }
}

impl Config {
    /// The chunks of each block, and the blocks that this leaves for a tile.
    pub fn slices(self, chunks: usize) -> (usize, usize) {
        let each = chunks.div_ceil(self.split).max(1);
        (each, chunks.div_ceil(each).max(1))
    }

    pub(super) fn is_legal(self, problem: &Problem) -> bool {
        let Self { tile, split } = self;
        Tile::all().any(|known| known == tile)
            && (1..=if tile.is_mma() { MAX_SPLIT } else { 1 }).contains(&split)
            && fits(tile, problem)
    }

    /// The rules come from timing every candidate on an H200.
    pub(super) fn default_for(problem: &Problem) -> Self {
        let (layout, [m, n, _]) = (problem.layout, problem.shape);
        let matvec = Self { tile: default_matvec(problem), split: 1 };
        if m == 1 || m == 2 && layout.is_integer() {
            return matvec;
        }
        let large = Tile { rows: 64, panels: 2, warps: 4, stages: 3 };
        // It has no registers to spare for more scales or terms. And its split of K is costly, so
        // it needs a matrix that nearly fills the device.
        let Operands { x_terms, level_terms, .. } = Operands::new(layout, problem.input);
        let light = layout.is_integer() || x_terms * level_terms == 1;
        let fills = m > 32
            && n > 4 * PANEL
            && (light && layout.run == MAX_RUN && layout.chunk == 128)
            && (1..=8).contains(&layout.vectors(layout.chunk))
            && large.count(m, n) >= problem.target.processors / 2;
        let rows = m.min(32).next_power_of_two().max(MMA_ROWS);
        let small = Tile { rows, panels: 1, warps: if n > 4 * PANEL { 8 } else { 4 }, stages: 3 };
        let (tile, blocks) =
            if fills { (large, 2) } else { (small, if rows < 32 { 4 } else { 3 }) };
        let roomy = |tile: &Tile| {
            blocks * (tile.shared_bytes(layout, problem.input) + 2 * STATIC_SHARED_BYTES)
                <= problem.target.shared_bytes
        };
        let least = Tile { rows: MMA_ROWS, panels: 1, warps: 4, stages: 2 };
        let shallow = [tile, small, least].map(|tile| Tile { stages: 2, ..tile });
        let fitting = || shallow.into_iter().find(|tile| fits(*tile, problem));
        match Some(tile).filter(roomy).or_else(fitting) {
            Some(tile) => Self { tile, split: split_for(tile, problem, blocks) },
            None => matvec,
        }
    }

    pub(super) fn candidates(problem: &Problem) -> Vec<Self> {
        let rows = problem.shape[0].min(64).next_power_of_two();
        let mut configs = Vec::new();
        for tile in Tile::all() {
            if !tile.is_mma() && tile.rows == rows {
                configs.push(Self { tile, split: 1 });
            } else if tile.is_mma() && [rows.max(MMA_ROWS), rows / 2].contains(&tile.rows) {
                let splits = [1, 2, 3, 4, 6].map(|blocks| split_for(tile, problem, blocks));
                configs.extend(splits.map(|split| Self { tile, split }));
            }
        }
        configs.dedup();
        configs
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let [rows, panels, warps, stages, split] = match text.split_once('_')? {
            ("matvec", rest) => numbers(rest, ['m', 'p', 'w']).map(|[m, p, w]| [m, p, w, 0, 1])?,
            ("mma", rest) => numbers(rest, ['m', 'p', 'w', 's', 'k']).filter(|all| all[3] > 0)?,
            _ => return None,
        };
        Some(Self { tile: Tile { rows, panels, warps, stages }, split })
    }
}

/// Warps to load up to 4096 weights of a row at once, or half as many on two panels if panels are
/// plenty.
fn default_matvec(problem: &Problem) -> Tile {
    let (layout, [m, n, k]) = (problem.layout, problem.shape);
    // A chunk of plain floats fills the registers that a thread of a larger block could have.
    let most = if layout.plain().is_some() { 8 } else { 2048 / layout.chunk };
    let warps = k.div_ceil(2 * layout.chunk).clamp(4, most).next_power_of_two();
    let rows = m.clamp(1, 4).next_power_of_two();
    let light = rows == 1 && layout.is_integer() && (1..=8).contains(&layout.vectors(layout.chunk));
    if light && n / PANEL / 4 >= problem.target.processors {
        return Tile { rows, panels: 2, warps: (warps / 2).max(4), stages: 0 };
    }
    Tile { rows, panels: 1, warps, stages: 0 }
}

fn fits(tile: Tile, problem: &Problem) -> bool {
    !tile.is_mma()
        || tile.shared_bytes(problem.layout, problem.input) + STATIC_SHARED_BYTES
            <= problem.target.shared_bytes
}

/// The split that gives each multiprocessor up to `blocks` blocks, of at least 512 weights a row.
fn split_for(tile: Tile, problem: &Problem, blocks: usize) -> usize {
    let [m, n, k] = problem.shape;
    let wanted = problem.target.processors.saturating_mul(blocks) / tile.count(m, n).max(1);
    let split = wanted.min(k / 512).clamp(1, MAX_SPLIT);
    Config { tile, split }.slices(k.div_ceil(problem.layout.chunk)).1
}

impl Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, panels, warps, stages } = self;
        match stages {
            0 => write!(f, "matvec_m{rows}_p{panels}_w{warps}"),
            _ => write!(f, "mma_m{rows}_p{panels}_w{warps}_s{stages}"),
        }
    }
}

impl Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.tile.fmt(f)?;
        if self.tile.is_mma() { write!(f, "_k{}", self.split) } else { Ok(()) }
    }
}
