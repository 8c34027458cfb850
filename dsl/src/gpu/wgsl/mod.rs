//! The WGSL kernel families, and which of them runs if nothing was tuned.

mod gemv;
mod tiled;

use std::fmt::{self, Display};

pub use gemv::Gemv;
pub use tiled::Tiled;

use super::layout::{Layout, MAX_DOT_LENGTH, VECTOR_BYTES};
use super::levels::Table;
use super::{Family, Problem};
use crate::ir::numerics::QUAD;

/// Prepared rows, and the slices of a split-K, are multiples of this many values. Every tile's
/// step along K divides it.
pub const K_MULTIPLE: usize = 128;

/// WebGPU's default limit on workgroup memory.
pub const DEFAULT_SHARED_BYTES: usize = 16 << 10;

/// WebGPU's default limit on the threads of a workgroup.
pub const MAX_THREADS: usize = 256;

/// Whose compiler reads the source. They differ in how subgroups are enabled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// The compiler of native wgpu, which refuses `enable subgroups;`.
    Wgpu,
    /// The compiler of a browser or of Dawn, which requires it.
    Browser,
}

/// What a device adds to core WGSL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Features {
    /// Subgroups of at least four threads.
    pub subgroups: Option<Dialect>,
    /// `dot4I8Packed`.
    pub packed_dot: bool,
    /// `enable f16;`.
    pub f16: bool,
}

/// What is compiled: a kernel family, with its sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tile {
    /// For up to eight rows of activations.
    Gemv(Gemv),
    /// For more rows.
    Tiled(Tiled),
}

/// A tile and how it is launched. Written `matvec_m1_p1_v8_t256_k1` or `tiled_m64_n64_r4_c4_d32_k2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Config {
    /// The kernel.
    pub tile: Tile,
    /// Split-K: the most workgroups that share the K of one tile.
    pub split: usize,
}

/// The values in a *fragment*: what a thread multiplies at a time, of either side.
pub fn fragment_length(layout: &Layout) -> usize {
    if layout.is_integer() { MAX_DOT_LENGTH } else { QUAD }
}

/// The vectors in which a fragment of integers has a scale and a sum for each of its dot products.
pub fn scale_sum_vectors(layout: &Layout) -> usize {
    (MAX_DOT_LENGTH / layout.dot_length / 2) | 1
}

/// The size of a fragment.
pub fn fragment_bytes(layout: &Layout) -> usize {
    VECTOR_BYTES * if layout.is_integer() { 2 + scale_sum_vectors(layout) } else { 1 }
}

/// The workgroup memory of the table of levels.
fn table_bytes(layout: &Layout) -> usize {
    if layout.levels.table == Table::None { 0 } else { (4 << layout.numerics().code_bits).max(16) }
}

pub(super) fn default_bodies(layout: &Layout) -> Vec<String> {
    [1, 2, 4, 16, 32, 64].map(|m| Tile::default_for(layout, m).body()).into()
}

impl Tile {
    /// The tile, as its family describes it.
    pub fn family(&self) -> &dyn Family {
        match self {
            Self::Gemv(tile) => tile,
            Self::Tiled(tile) => tile,
        }
    }

    /// The name of its body. Each tile has its own, since its loops are unrolled ahead.
    pub fn body(self) -> String {
        format!("wgsl_{self}")
    }

    /// Whether it can do without the dispatch `prepare`.
    pub fn is_fused(self) -> bool {
        matches!(self, Self::Gemv(Gemv { is_fused: true, .. }))
    }

    /// The tile of a [body](Self::body).
    pub fn of_body(name: &str) -> Option<Self> {
        Self::parse(name.strip_prefix("wgsl_")?)
    }

    fn parse(text: &str) -> Option<Self> {
        Gemv::parse(text).map(Self::Gemv).or_else(|| Tiled::parse(text).map(Self::Tiled))
    }

    /// The default tile depends on no device, since a derive must know it.
    fn default_for(layout: &Layout, m: usize) -> Self {
        match m {
            ..=8 => Self::Gemv(Gemv::default_for(layout, m)),
            _ => Self::Tiled(Tiled::default_for(layout, m)),
        }
    }

    /// The least K that is worth a workgroup, and the workgroups that a multiprocessor gets by
    /// default.
    fn split_rule(self) -> (usize, usize) {
        match self {
            Self::Gemv(tile) => (tile.workgroup_k(), 1),
            Self::Tiled(_) => (2 * K_MULTIPLE, 8),
        }
    }
}

impl Config {
    /// The weights of a row that each workgroup takes, and the workgroups that this leaves for a tile.
    pub fn slices(self, k: usize) -> (usize, usize) {
        let each = k.div_ceil(self.split).max(1).next_multiple_of(K_MULTIPLE);
        (each, k.div_ceil(each))
    }

    pub(super) fn default_for(problem: &Problem) -> Self {
        let (layout, m) = (problem.layout, problem.shape[0]);
        let smaller = [m, m.min(32), m.min(16), m.min(4)].map(|m| Tile::default_for(layout, m));
        let fitting = smaller.into_iter().find(|tile| tile.family().fits(problem));
        let tile = fitting.unwrap_or(Tile::default_for(layout, 1));
        Self::filling(tile, problem, tile.split_rule().1)
    }

    pub(super) fn candidates(problem: &Problem) -> Vec<Self> {
        let (layout, rows) = (problem.layout, problem.shape[0].min(128).next_power_of_two());
        let gemv = Gemv::candidates(rows).into_iter().map(Tile::Gemv);
        let tiled = Tiled::candidates(layout, rows).into_iter().map(Tile::Tiled);
        let mut tiles =
            Vec::from_iter(gemv.chain(tiled).filter(|tile| tile.family().suits(layout)));
        // Fused tiles keep their order, in which the most promising is first.
        crate::sort_by_key(&mut tiles, |tile| Some(*tile).filter(|tile| !tile.is_fused()));
        tiles.dedup();
        let splits = |tile| [0, 8, 24].map(|workgroups| Self::filling(tile, problem, workgroups));
        let mut configs: Vec<Self> = tiles.into_iter().flat_map(splits).collect();
        configs.dedup();
        configs
    }

    /// With the split-K that gives each multiprocessor up to `workgroups`, none of them idle.
    fn filling(tile: Tile, problem: &Problem, workgroups: usize) -> Self {
        let (family, [m, n, k]) = (tile.family(), problem.shape);
        let wanted =
            problem.target.processors.saturating_mul(workgroups) / family.count(m, n).max(1);
        let split = wanted.min(k / tile.split_rule().0).clamp(1, family.max_split());
        Self { tile, split: Self { tile, split }.slices(k).1.max(1) }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let (tile, split) = text.rsplit_once("_k")?;
        Some(Self { tile: Tile::parse(tile)?, split: split.parse().ok()? })
    }
}

impl Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.family().fmt(f)
    }
}

impl Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}_k{}", self.tile, self.split)
    }
}
