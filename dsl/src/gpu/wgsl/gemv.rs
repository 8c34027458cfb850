//! The GEMV family, which reads weights straight into registers.

use std::fmt::{self, Display};

use super::table_bytes;
use crate::gpu::family::numbers;
use crate::gpu::layout::{Layout, SEGMENT};
use crate::gpu::{Backend, Element, Family, Target};
use crate::ir::record::PANEL;

/// A GEMV tile. Written `matvec_m1_p1_v8_t256`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gemv {
    /// Rows of activations in a workgroup.
    pub rows: usize,
    /// Panels in a workgroup. A thread has one row of each.
    pub panels: usize,
    /// The vector width: segments of a row that a thread loads at once.
    pub segments: usize,
    /// Threads in a workgroup. They divide K.
    pub threads: usize,
}

impl Gemv {
    /// The weights of a row that all threads of a workgroup load at once.
    pub(super) fn workgroup_k(self) -> usize {
        self.threads / PANEL * self.segments * SEGMENT
    }

    pub(super) fn default_for(layout: &Layout, m: usize) -> Self {
        let rows = m.clamp(1, 4).next_power_of_two();
        // Two panels share each load of activations.
        let wide = Self { rows, panels: 2, segments: 4, threads: 256 };
        if rows > 1 && wide.suits(layout) { wide } else { Self { panels: 1, segments: 8, ..wide } }
    }

    /// The tiles that are worth timing for `rows` of activations, a power of two.
    pub(super) fn candidates(rows: usize) -> Vec<Self> {
        if rows > 16 {
            return Vec::new();
        }
        let tiles = [(1, 64), (1, 128), (1, 256), (2, 128), (2, 256)].map(|(panels, threads)| {
            [2, 4, 8].map(|segments| Self { rows: rows.min(8), panels, segments, threads })
        });
        let mut tiles = tiles.concat();
        // Longer unrolled loops take long to compile.
        tiles.retain(|tile| tile.rows * tile.panels * tile.segments * SEGMENT <= 512);
        tiles
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let [rows, panels, segments, threads] =
            numbers(text.strip_prefix("matvec_")?, ['m', 'p', 'v', 't'])?;
        Some(Self { rows, panels, segments, threads })
    }
}

impl Family for Gemv {
    fn runs_on(&self, target: &Target) -> bool {
        target.backend == Backend::Wgsl
    }

    fn suits(&self, layout: &Layout) -> bool {
        [1, 2, 4, 8].contains(&self.rows)
            && [1, 2].contains(&self.panels)
            && [64, 128, 256].contains(&self.threads)
            && [2, 4, 8].contains(&self.segments)
            // A thread loads whole vectors.
            && (self.segments * layout.numerics().code_bits as usize).is_multiple_of(8)
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows, self.panels * PANEL]
    }

    fn threads(&self) -> usize {
        self.threads
    }

    fn shared_bytes(&self, layout: &Layout, _: Element) -> usize {
        table_bytes(layout) + 4 * self.threads * self.rows * self.panels
    }
}

impl Display for Gemv {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, panels, segments, threads } = self;
        write!(f, "matvec_m{rows}_p{panels}_v{segments}_t{threads}")
    }
}
