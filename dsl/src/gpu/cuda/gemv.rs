//! The GEMV family, which reads weights straight into registers.

use std::fmt::{self, Display};

use super::{Config, Dots, Feed, OLDEST_CAPABILITY, SharedBook, Tile};
use crate::gpu::family::numbers;
use crate::gpu::joint::MAX_PRODUCTS;
use crate::gpu::layout::Layout;
use crate::gpu::{Arithmetic, Element, Family, Problem, Target};
use crate::ir::record::PANEL;

const ROWS: [usize; 3] = [1, 2, 4];
const PANELS: [usize; 2] = [1, 2];
const WARPS: [usize; 4] = [2, 4, 8, 16];
/// The panels and warps of a direct tile. Its panels share the work of preparing `x`.
const DIRECT: [[usize; 2]; 6] = [[1, 4], [1, 8], [2, 4], [2, 8], [4, 4], [4, 8]];
/// At least the shared memory that a direct tile declares: the warps' sums, and a table of levels.
const STATIC_SHARED_BYTES: usize = 8 * 2 * 4 * PANEL * 4 + 1024;
/// What the other products of a joint launch may declare.
pub(super) const JOINT_SHARED_BYTES: usize = (MAX_PRODUCTS - 1) * STATIC_SHARED_BYTES;

/// A GEMV tile. Written `matvec_m1_p1_w4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gemv {
    /// Rows of activations in a block.
    pub rows: usize,
    /// Panels in a block.
    pub panels: usize,
    /// Warps in a block. They divide K.
    pub warps: usize,
    /// How it gets its activations. Its weights are never scaled.
    pub feed: Feed,
}

impl Gemv {
    /// The name of the family's body.
    pub const BODY: &str = "cuda_gemv";

    /// The size of one row's prepared activations for a chunk: bytes, or else `f32`.
    pub fn prepared_row_bytes(self, layout: &Layout) -> usize {
        Dots::new(layout, self.feed.arithmetic).prepared_row_bytes(layout, 4)
    }

    /// The dynamic shared memory of a block. Each warp of a direct tile prepares two chunks there.
    pub fn dynamic_shared_bytes(self, layout: &Layout) -> usize {
        let chunks = if self.feed.is_direct { 2 * self.warps * self.rows } else { 0 };
        chunks * self.prepared_row_bytes(layout)
    }

    /// The direct blocks that should share a multiprocessor: 16 warps, to wait for weights together.
    pub(super) fn blocks(self) -> usize {
        16usize.div_ceil(self.warps)
    }

    /// Whether the problem has so few rows that tensor cores are slower.
    pub(super) fn is_for(problem: &Problem) -> bool {
        let m = problem.shape[0];
        m == 1 || m == 2 && problem.layout.is_integer()
    }

    /// Whether a lane has the registers for a chunk of several panels, and little else to do.
    fn is_light(self, layout: &Layout) -> bool {
        self.rows == 1
            && Dots::new(layout, self.feed.arithmetic).is_integer
            && (1..=8).contains(&layout.vectors(layout.chunk))
    }

    fn config(self) -> Config {
        Config { tile: Tile::Gemv(self), split: 1 }
    }

    /// Enough warps to load up to 4096 weights of a row at once, or half as many on two panels if
    /// panels are plenty.
    pub(super) fn default_for(problem: &Problem, arithmetic: Arithmetic) -> Config {
        Self::default_tile(problem, Feed::prepared(arithmetic)).config()
    }

    fn default_tile(problem: &Problem, feed: Feed) -> Self {
        let (layout, [m, n, k]) = (problem.layout, problem.shape);
        // A chunk of plain floats fills the registers that a thread of a larger block could have.
        let most = if layout.plain().is_some() { 8 } else { 2048 / layout.chunk };
        let warps = k.div_ceil(2 * layout.chunk).clamp(4, most).next_power_of_two();
        let tile = Self { rows: m.clamp(1, 4).next_power_of_two(), panels: 1, warps, feed };
        if tile.is_light(layout) && n / PANEL / 4 >= problem.target.processors {
            return Self { panels: 2, warps: (warps / 2).max(4), ..tile };
        }
        tile
    }

    /// The most panels that leave nearly every multiprocessor a block, and so few warps that the
    /// next kernel finds registers beside them.
    pub(super) fn direct_for(problem: &Problem) -> Option<Config> {
        let (processors, n) = (problem.target.processors, problem.shape[1]);
        let tiles = [4, 2, 1].map(|panels| {
            let warps = if n / PANEL / panels > processors { 4 } else { 8 };
            Self { panels, warps, ..Self::default_tile(problem, Feed::direct(Arithmetic::Mode)) }
        });
        let fills = |tile: &Self| tile.panels == 1 || tile.count(1, n) >= processors / 4 * 3;
        tiles.into_iter().find(|tile| fills(tile) && tile.fits(problem)).map(Self::config)
    }

    pub(super) fn candidates(rows: usize, arithmetic: Arithmetic) -> Vec<Config> {
        let tile = |feed, [panels, warps]: [usize; 2]| Self { rows, panels, warps, feed }.config();
        let prepared = WARPS.map(|warps| PANELS.map(|panels| [panels, warps])).concat();
        let prepared = prepared.into_iter().map(|sizes| tile(Feed::prepared(arithmetic), sizes));
        prepared.chain(DIRECT.map(|sizes| tile(Feed::direct(arithmetic), sizes))).collect()
    }

    pub(super) fn parse(text: &str) -> Option<Config> {
        let (feed, sizes) = Feed::parse(text.strip_prefix("matvec_")?);
        let [rows, panels, warps] = numbers(sizes, ['m', 'p', 'w'])?;
        Some(Self { rows, panels, warps, feed }.config())
    }
}

impl Family for Gemv {
    fn runs_on(&self, target: &Target) -> bool {
        target.has_capability(OLDEST_CAPABILITY)
    }

    fn suits(&self, layout: &Layout) -> bool {
        let has_sizes = match self.feed.is_direct {
            true => {
                // A lane holds a chunk of each panel. Decoding indices for four is too much code.
                let words = 4 * layout.vectors(layout.chunk) + layout.field_words;
                self.rows <= 2
                    && DIRECT.contains(&[self.panels, self.warps])
                    && (self.panels < 4 || layout.decoding().is_stored())
                    && (self.panels == 1 || self.panels * self.rows * words <= 96)
            }
            false => PANELS.contains(&self.panels) && WARPS.contains(&self.warps),
        };
        has_sizes && ROWS.contains(&self.rows) && self.feed.arithmetic != Arithmetic::Scaled
    }

    fn arithmetic(&self) -> Arithmetic {
        self.feed.arithmetic
    }

    fn convolves(&self) -> bool {
        !self.feed.is_direct
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows, self.panels * PANEL]
    }

    fn threads(&self) -> usize {
        32 * self.warps
    }

    /// Every device has enough for the static shared memory alone.
    fn shared_bytes(&self, layout: &Layout, _: Element) -> usize {
        if self.feed.is_direct {
            self.dynamic_shared_bytes(layout)
                + SharedBook::least_bytes(layout)
                + STATIC_SHARED_BYTES
        } else {
            0
        }
    }

    fn max_split(&self) -> usize {
        1
    }
}

impl Display for Gemv {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, panels, warps, feed } = self;
        write!(f, "matvec_{feed}m{rows}_p{panels}_w{warps}")
    }
}
