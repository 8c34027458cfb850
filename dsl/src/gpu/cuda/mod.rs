//! The CUDA kernel families, and which of them runs if nothing was tuned.

mod gemv;
mod imma;
mod mma;
mod wgmma;

use std::fmt::{self, Display};

pub use gemv::Gemv;
pub use imma::Imma;
pub use mma::{MMA_ROWS, Mma, Operands};
pub use wgmma::{Scaling, Wgmma};

use super::layout::Layout;
use super::levels::Table;
use super::{Family, Problem};
use crate::ir::signature::Mode;

/// The first compute capability with `cp.async`, and with `bf16` on tensor cores. Every CUDA
/// source needs it.
pub const OLDEST_CAPABILITY: u32 = 80;

/// The body of each family that can serve `layout`. A tile is only constants in front of it, so a
/// lock file that is read at run time can choose any.
pub(super) fn bodies(layout: &Layout) -> Vec<String> {
    let for_codes = (layout.signature.mode() == Mode::Quantized).then_some(Imma::BODY);
    [Gemv::BODY, Mma::BODY, Wgmma::BODY].into_iter().chain(for_codes).map(String::from).collect()
}

/// What is compiled: a kernel family, with its sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tile {
    /// For one or two rows of activations.
    Gemv(Gemv),
    /// For more rows, on tensor cores.
    Mma(Mma),
    /// For 16-bit activations on Hopper. It is no default, since it has not run on a GPU.
    Wgmma(Wgmma),
    /// For the codes of quantized activations, on integer tensor cores.
    Imma(Imma),
}

/// A tile and how it is launched. Written `matvec_m1_p1_w4` or `mma_m16_p2_w4_s4_k2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Config {
    /// The kernel.
    pub tile: Tile,
    /// Split-K: the most blocks that share the K of one tile.
    pub split: usize,
}

/// The share of the levels' bias that is applied through the activations' sums. Turning a narrow
/// code into a float subtracts a constant anyway, and that takes the bias in if `bf16` holds it.
pub fn unabsorbed_bias(layout: &Layout) -> i32 {
    let narrow = layout.levels.table == Table::None && layout.numerics().code_bits < 8;
    let bias = layout.levels.bias;
    if narrow && !layout.is_integer() && (-128..=0).contains(&bias) { 0 } else { bias }
}

/// Whether the activations of each dot product are prepared with their scale and their sum.
pub fn has_scale_sums(layout: &Layout) -> bool {
    let numerics = layout.numerics();
    layout.is_integer()
        || unabsorbed_bias(layout) != 0
        || numerics.zero.is_some()
        || numerics.float_zero.is_some()
        || numerics.offset.is_some()
}

/// The size of one row's prepared activations for a chunk, at `value_bytes` a value.
fn prepared_row_bytes(layout: &Layout, value_bytes: usize) -> usize {
    let scale_sums = if has_scale_sums(layout) { layout.chunk / layout.dot_length } else { 0 };
    layout.chunk * value_bytes + scale_sums * 8
}

impl Tile {
    /// The tile, as its family describes it.
    pub fn family(&self) -> &dyn Family {
        match self {
            Self::Gemv(tile) => tile,
            Self::Mma(tile) => tile,
            Self::Wgmma(tile) => tile,
            Self::Imma(tile) => tile,
        }
    }

    /// The name of its family's body.
    pub fn body(self) -> &'static str {
        match self {
            Self::Gemv(_) => Gemv::BODY,
            Self::Mma(_) => Mma::BODY,
            Self::Wgmma(_) => Wgmma::BODY,
            Self::Imma(_) => Imma::BODY,
        }
    }
}

impl Config {
    /// The chunks that each block takes, and the blocks that this leaves for a tile.
    pub fn slices(self, chunks: usize) -> (usize, usize) {
        let each = chunks.div_ceil(self.split).max(1);
        (each, chunks.div_ceil(each).max(1))
    }

    /// The families' rules come from timing every candidate on an H200.
    pub(super) fn default_for(problem: &Problem) -> Self {
        if problem.has_codes() {
            return Imma::default_for(problem);
        }
        let m = problem.shape[0];
        let is_narrow = m == 1 || m == 2 && problem.layout.is_integer();
        let mma = if is_narrow { None } else { Mma::default_for(problem) };
        mma.unwrap_or_else(|| Gemv::default_for(problem))
    }

    pub(super) fn candidates(problem: &Problem) -> Vec<Self> {
        if problem.has_codes() {
            return Imma::candidates(problem);
        }
        let rows = problem.shape[0].min(64).next_power_of_two();
        [Gemv::candidates(rows), Mma::candidates(problem, rows), Wgmma::candidates(problem)]
            .concat()
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        [Gemv::parse, Mma::parse, Wgmma::parse, Imma::parse]
            .into_iter()
            .find_map(|parse| parse(text))
    }
}

impl Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.family().fmt(f)
    }
}

impl Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.tile.fmt(f)?;
        if self.tile.family().max_split() > 1 { write!(f, "_k{}", self.split) } else { Ok(()) }
    }
}
