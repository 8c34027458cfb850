//! The WGSL kernels' tunable values, what they cost in memory, and their defaults.

use std::fmt::{self, Display};

use super::Problem;
use super::layout::{Layout, MAX_RUN, SLOT, VECTOR_BYTES};
use super::levels::Table;
use super::variant::numbers;
use crate::ir::numerics::QUAD;
use crate::ir::record::PANEL;

/// The body that reads weights, which every source has.
pub const WEIGHTS_BODY: &str = "wgsl_weights";

/// The body with all of a product but its tile.
pub const PRODUCT_BODY: &str = "wgsl_product";

/// The body that takes the activations of a product from the rows of `x`.
pub const ROWS_BODY: &str = "wgsl_rows";

/// The body with the geometry of a convolution.
pub const WINDOW_BODY: &str = "wgsl_window";

/// The body that takes the activations of a product from patches of images.
pub const PATCHES_BODY: &str = "wgsl_patches";

/// The body with all else of a depthwise convolution.
pub const DEPTHWISE_BODY: &str = "wgsl_depthwise";

/// The body that dequantizes.
pub const DEQUANTIZE_BODY: &str = "wgsl_dequantize";

/// Prepared rows, and slices of K, are multiples of this. Every piece and depth divides it.
pub const STRIDE: usize = 128;

/// WebGPU's default limit on workgroup memory.
pub const DEFAULT_SHARED_BYTES: usize = 16 << 10;

/// WebGPU's default limit on the threads of a workgroup.
pub const MAX_THREADS: usize = 256;

const MAX_SPLIT: usize = 32;

/// Whose compiler reads the source. They differ in how subgroups are enabled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// Native wgpu's, which refuses `enable subgroups;`.
    Wgpu,
    /// A browser's or Dawn's, which requires it.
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

/// The matrix-vector kernel, which reads weights straight into registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Matvec {
    /// Rows of activations in a workgroup.
    pub rows: usize,
    /// Panels in a workgroup. A thread has one row of each.
    pub panels: usize,
    /// The vector width: slots of a row that a thread loads at once.
    pub slots: usize,
    /// Threads in a workgroup. They divide K.
    pub threads: usize,
}

/// The kernel that stages both sides in workgroup memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tiled {
    /// Rows of the output in a workgroup.
    pub m: usize,
    /// Columns of the output in a workgroup.
    pub n: usize,
    /// Rows in a thread.
    pub rows: usize,
    /// Columns in a thread.
    pub columns: usize,
    /// Weights of a row that are staged at once.
    pub depth: usize,
}

/// What is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tile {
    /// For a few rows.
    Matvec(Matvec),
    /// For many.
    Tiled(Tiled),
}

/// A tile and how it is launched. Written `matvec_m1_p1_v8_t256_k1` or `tiled_m64_n64_r4_c4_d32_k2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Config {
    /// The kernel.
    pub tile: Tile,
    /// The most workgroups that share the K of one tile.
    pub split: usize,
}

/// The values in a *span*, which is what kernels multiply at a time.
pub fn span(layout: &Layout) -> usize {
    if layout.is_integer() { MAX_RUN } else { QUAD }
}

/// The vectors in which a span of integers has two floats for each run.
pub fn run_vectors(layout: &Layout) -> usize {
    (MAX_RUN / layout.run / 2) | 1
}

/// The size of a span.
pub fn span_bytes(layout: &Layout) -> usize {
    VECTOR_BYTES * if layout.is_integer() { 2 + run_vectors(layout) } else { 1 }
}

pub(super) fn menu(layout: &Layout) -> Vec<String> {
    let shared = [WEIGHTS_BODY, PRODUCT_BODY, ROWS_BODY, DEQUANTIZE_BODY].map(String::from);
    let tiles = [1, 2, 4, 16, 32, 64].map(|m| Tile::default_for(layout, m).body());
    let convolving = [WINDOW_BODY, PATCHES_BODY, DEPTHWISE_BODY].map(String::from);
    shared.into_iter().chain(convolving).chain(tiles).collect()
}

impl Tile {
    /// The rows and columns of the output in a workgroup.
    pub fn shape(self) -> [usize; 2] {
        match self {
            Self::Matvec(tile) => [tile.rows, tile.panels * PANEL],
            Self::Tiled(tile) => [tile.m, tile.n],
        }
    }

    /// The threads in a workgroup.
    pub fn threads(self) -> usize {
        match self {
            Self::Matvec(tile) => tile.threads,
            Self::Tiled(tile) => tile.m / tile.rows * (tile.n / tile.columns),
        }
    }

    /// The tiles that cover an output of `m` by `n`.
    pub fn count(self, m: usize, n: usize) -> usize {
        let [rows, columns] = self.shape();
        m.div_ceil(rows).saturating_mul(n.div_ceil(columns))
    }

    /// The workgroup memory that it declares.
    pub fn shared_bytes(self, layout: &Layout) -> usize {
        let has_table = layout.levels.table != Table::None;
        let table = if has_table { (4 << layout.numerics().code_bits).max(16) } else { 0 };
        table
            + match self {
                Self::Matvec(tile) => 4 * tile.threads * tile.rows * tile.panels,
                Self::Tiled(Tiled { m, n, depth, .. }) => {
                    (m + n) * (depth / span(layout)) * span_bytes(layout)
                }
            }
    }

    /// Whether the templates can spell it for `layout`.
    pub fn suits(self, layout: &Layout) -> bool {
        match self {
            Self::Matvec(Matvec { rows, panels, slots, threads }) => {
                [1, 2, 4, 8].contains(&rows)
                    && [1, 2].contains(&panels)
                    && [64, 128, 256].contains(&threads)
                    && [2, 4, 8].contains(&slots)
                    // A piece is whole vectors.
                    && (slots * layout.numerics().code_bits as usize).is_multiple_of(8)
            }
            Self::Tiled(Tiled { m, n, rows, columns, depth }) => {
                [8, 16, 32, 64, 128].contains(&m)
                    && [32, 64, 128].contains(&n)
                    && [2, 4, 8].contains(&rows)
                    && [2, 4, 8].contains(&columns)
                    && (64..=MAX_THREADS).contains(&self.threads())
                    && depths(layout).contains(&depth)
            }
        }
    }

    /// The name of its body.
    pub fn body(self) -> String {
        format!("wgsl_{self}")
    }

    /// The tile of a [body](Self::body).
    pub fn of_body(name: &str) -> Option<Self> {
        Self::parse(name.strip_prefix("wgsl_")?)
    }

    fn parse(text: &str) -> Option<Self> {
        match text.split_once('_')? {
            ("matvec", rest) => {
                let [rows, panels, slots, threads] = numbers(rest, ['m', 'p', 'v', 't'])?;
                Some(Self::Matvec(Matvec { rows, panels, slots, threads }))
            }
            ("tiled", rest) => {
                let [m, n, rows, columns, depth] = numbers(rest, ['m', 'n', 'r', 'c', 'd'])?;
                Some(Self::Tiled(Tiled { m, n, rows, columns, depth }))
            }
            _ => None,
        }
    }

    /// It depends on no device, since a derive must know it.
    fn default_for(layout: &Layout, m: usize) -> Self {
        let matvec =
            |rows, panels, slots| Self::Matvec(Matvec { rows, panels, slots, threads: 256 });
        let few = if m <= 2 { 2 } else { 4 };
        let [m, n, rows, columns] = match m {
            ..=1 => return matvec(1, 1, 8),
            // Two panels share each load of activations.
            2..=8 if matvec(few, 2, 4).suits(layout) => return matvec(few, 2, 4),
            2..=8 => return matvec(few, 1, 8),
            9..=16 => [16, 64, 2, 4],
            17..=32 => [32, 64, 4, 4],
            _ if layout.is_integer() => [64, 64, 4, 4],
            _ => [64, 128, 4, 8],
        };
        let [shallow, deep, _] =
            depths(layout).map(|depth| Self::Tiled(Tiled { m, n, rows, columns, depth }));
        if deep.shared_bytes(layout) <= DEFAULT_SHARED_BYTES { deep } else { shallow }
    }

    /// Longer unrolled loops take long to compile.
    fn is_compact(self) -> bool {
        match self {
            Self::Matvec(tile) => tile.rows * tile.panels * tile.slots * SLOT <= 512,
            Self::Tiled(tile) => tile.rows * tile.columns * tile.depth <= 2048,
        }
    }

    /// Those that are worth timing for `m` rows.
    fn candidates(layout: &Layout, m: usize) -> Vec<Self> {
        let (rows, mut tiles) = (m.min(128).next_power_of_two(), Vec::new());
        if rows <= 16 {
            for (panels, threads) in [(1, 64), (1, 128), (1, 256), (2, 128), (2, 256)] {
                let tile = |slots| Matvec { rows: rows.min(8), panels, slots, threads };
                tiles.extend([2, 4, 8].map(tile).map(Self::Matvec));
            }
        }
        for (m, n) in [(rows, 64), (rows, 128), (rows / 2, 64), (rows / 2, 128)] {
            let shapes = match m {
                ..=8 => [(2, 2), (2, 4), (4, 2)],
                16 => [(2, 4), (4, 2), (4, 4)],
                32 => [(4, 4), (8, 2), (8, 4)],
                _ if m * n == 128 * 128 => [(8, 8); 3],
                _ => [(4, 4), (4, 8), (8, 4)],
            };
            for (rows, columns) in shapes {
                let tile = |depth| Self::Tiled(Tiled { m, n, rows, columns, depth });
                tiles.extend(depths(layout).map(tile));
            }
        }
        tiles.retain(|tile| tile.suits(layout) && tile.is_compact());
        tiles.sort();
        tiles.dedup();
        tiles
    }
}

fn depths(layout: &Layout) -> [usize; 3] {
    [1, 2, 4].map(|steps| steps * span(layout).max(SLOT))
}

impl Config {
    /// The weights of a row in each workgroup, and the workgroups that this leaves for a tile.
    pub fn slices(self, k: usize) -> (usize, usize) {
        let each = k.div_ceil(self.split).max(1).next_multiple_of(STRIDE);
        (each, k.div_ceil(each))
    }

    pub(super) fn is_legal(self, problem: &Problem) -> bool {
        self.tile.suits(problem.layout)
            && (1..=MAX_SPLIT).contains(&self.split)
            && self.tile.shared_bytes(problem.layout) <= problem.target.shared_bytes
    }

    pub(super) fn default_for(problem: &Problem) -> Self {
        let (layout, m) = (problem.layout, problem.shape[0]);
        let fits = |tile: &Tile| tile.shared_bytes(layout) <= problem.target.shared_bytes;
        let smaller = [m, m.min(32), m.min(16), m.min(4)].map(|m| Tile::default_for(layout, m));
        let tile = smaller.into_iter().find(fits).unwrap_or(Tile::default_for(layout, 1));
        Self::filling(tile, problem, if matches!(tile, Tile::Matvec(_)) { 1 } else { 8 })
    }

    pub(super) fn candidates(problem: &Problem) -> Vec<Self> {
        let tiles = Tile::candidates(problem.layout, problem.shape[0]).into_iter();
        let splits = |tile| [0, 8, 24].map(|workgroups| Self::filling(tile, problem, workgroups));
        let mut configs: Vec<Self> = tiles.flat_map(splits).collect();
        configs.dedup();
        configs
    }

    /// With the split that gives each multiprocessor up to `workgroups`, none of them idle.
    fn filling(tile: Tile, problem: &Problem, workgroups: usize) -> Self {
        let [m, n, k] = problem.shape;
        let least = match tile {
            Tile::Matvec(tile) => tile.threads / PANEL * tile.slots * SLOT,
            Tile::Tiled(_) => 2 * STRIDE,
        };
        let wanted = problem.target.processors.saturating_mul(workgroups) / tile.count(m, n).max(1);
        let split = wanted.min(k / least).clamp(1, MAX_SPLIT);
        Self { tile, split: Self { tile, split }.slices(k).1.max(1) }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let (tile, split) = text.rsplit_once("_k")?;
        Some(Self { tile: Tile::parse(tile)?, split: split.parse().ok()? })
    }
}

impl Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Matvec(Matvec { rows, panels, slots, threads }) => {
                write!(f, "matvec_m{rows}_p{panels}_v{slots}_t{threads}")
            }
            Self::Tiled(Tiled { m, n, rows, columns, depth }) => {
                write!(f, "tiled_m{m}_n{n}_r{rows}_c{columns}_d{depth}")
            }
        }
    }
}

impl Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}_k{}", self.tile, self.split)
    }
}
