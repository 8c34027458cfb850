//! The GEMV family, which reads weights straight into registers.

use std::fmt::{self, Display};

use super::{Config, OLDEST_CAPABILITY, Tile, prepared_row_bytes};
use crate::gpu::family::numbers;
use crate::gpu::layout::Layout;
use crate::gpu::{Element, Family, Problem, Target};
use crate::ir::record::PANEL;

const ROWS: [usize; 3] = [1, 2, 4];
const PANELS: [usize; 2] = [1, 2];
const WARPS: [usize; 4] = [2, 4, 8, 16];

/// A GEMV tile. Written `matvec_m1_p1_w4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gemv {
    /// Rows of activations in a block.
    pub rows: usize,
    /// Panels in a block.
    pub panels: usize,
    /// Warps in a block. They divide K.
    pub warps: usize,
}

impl Gemv {
    /// The name of the family's body.
    pub const BODY: &str = "cuda_gemv";

    /// The size of one row's prepared activations for a chunk: bytes, or else `f32`.
    pub fn prepared_row_bytes(layout: &Layout) -> usize {
        prepared_row_bytes(layout, if layout.is_integer() { 1 } else { 4 })
    }

    fn config(self) -> Config {
        Config { tile: Tile::Gemv(self), split: 1 }
    }

    /// Enough warps to load up to 4096 weights of a row at once, or half as many on two panels if
    /// panels are plenty.
    pub(super) fn default_for(problem: &Problem) -> Config {
        let (layout, [m, n, k]) = (problem.layout, problem.shape);
        // A chunk of plain floats fills the registers that a thread of a larger block could have.
        let most = if layout.plain().is_some() { 8 } else { 2048 / layout.chunk };
        let warps = k.div_ceil(2 * layout.chunk).clamp(4, most).next_power_of_two();
        let rows = m.clamp(1, 4).next_power_of_two();
        let light =
            rows == 1 && layout.is_integer() && (1..=8).contains(&layout.vectors(layout.chunk));
        if light && n / PANEL / 4 >= problem.target.processors {
            return Self { rows, panels: 2, warps: (warps / 2).max(4) }.config();
        }
        Self { rows, panels: 1, warps }.config()
    }

    pub(super) fn candidates(rows: usize) -> Vec<Config> {
        WARPS.map(|warps| PANELS.map(|panels| Self { rows, panels, warps }.config())).concat()
    }

    pub(super) fn parse(text: &str) -> Option<Config> {
        let [rows, panels, warps] = numbers(text.strip_prefix("matvec_")?, ['m', 'p', 'w'])?;
        Some(Self { rows, panels, warps }.config())
    }
}

impl Family for Gemv {
    fn runs_on(&self, target: &Target) -> bool {
        target.has_capability(OLDEST_CAPABILITY)
    }

    fn suits(&self, _: &Layout) -> bool {
        ROWS.contains(&self.rows) && PANELS.contains(&self.panels) && WARPS.contains(&self.warps)
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows, self.panels * PANEL]
    }

    fn threads(&self) -> usize {
        32 * self.warps
    }

    /// The warps' sums are static shared memory, of which every device has enough.
    fn shared_bytes(&self, _: &Layout, _: Element) -> usize {
        0
    }

    fn max_split(&self) -> usize {
        1
    }
}

impl Display for Gemv {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, panels, warps } = self;
        write!(f, "matvec_m{rows}_p{panels}_w{warps}")
    }
}
