//! The GEMV family, which reads weights straight into registers.

use std::fmt::{self, Display};

use super::{fragment_bytes, fragment_length, table_bytes};
use crate::gpu::family::{MAX_SPLIT, numbers};
use crate::gpu::layout::{Layout, SEGMENT};
use crate::gpu::{Backend, Element, Family, Target};
use crate::ir::numerics::QUAD;
use crate::ir::record::PANEL;

/// A GEMV tile. Written `matvec_m1_p1_v8_t256`, or if it is fused `fused_m1_p2_v8_t256`.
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
    /// Whether each workgroup prepares its own row of activations, which saves a dispatch. It is
    /// no default, since it has not run on a GPU.
    pub is_fused: bool,
}

impl Gemv {
    /// The weights of a row that all threads of a workgroup load at once.
    pub(super) fn workgroup_k(self) -> usize {
        self.threads / PANEL * self.segments * SEGMENT
    }

    pub(super) fn default_for(layout: &Layout, m: usize) -> Self {
        let rows = m.clamp(1, 4).next_power_of_two();
        // Two panels share each load of activations.
        let wide = Self { rows, panels: 2, segments: 4, threads: 256, is_fused: false };
        if rows > 1 && wide.suits(layout) { wide } else { Self { panels: 1, segments: 8, ..wide } }
    }

    /// The tiles that are worth timing for `rows` of activations, a power of two.
    pub(super) fn candidates(rows: usize) -> Vec<Self> {
        if rows > 16 {
            return Vec::new();
        }
        let tiles = [(1, 64), (1, 128), (1, 256), (2, 128), (2, 256)].map(|(panels, threads)| {
            [2, 4, 8].map(|segments| Self {
                rows: rows.min(8),
                panels,
                segments,
                threads,
                is_fused: false,
            })
        });
        let mut tiles = tiles.concat();
        if rows == 1 {
            // Every workgroup stages all of x, so more panels share that work.
            let fused =
                [(2, 8, 256), (4, 8, 256), (4, 4, 256), (2, 4, 256), (2, 8, 128), (1, 8, 256)];
            tiles.extend(fused.map(|(panels, segments, threads)| Self {
                rows,
                panels,
                segments,
                threads,
                is_fused: true,
            }));
        }
        // Longer unrolled loops take long to compile.
        tiles.retain(|tile| tile.rows * tile.panels * tile.segments * SEGMENT <= 512);
        tiles
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let (family, sizes) =
            text.split_once('_').filter(|it| ["matvec", "fused"].contains(&it.0))?;
        let [rows, panels, segments, threads] = numbers(sizes, ['m', 'p', 'v', 't'])?;
        Some(Self { rows, panels, segments, threads, is_fused: family == "fused" })
    }
}

impl Family for Gemv {
    fn runs_on(&self, target: &Target) -> bool {
        target.backend == Backend::Wgsl
    }

    fn suits(&self, layout: &Layout) -> bool {
        // A thread stages whole quads, and a workgroup whole groups.
        let group = if layout.is_integer() { layout.signature.mode().group() } else { None };
        let stages = self.rows == 1
            && self.segments >= 4
            && self.workgroup_k().is_multiple_of(group.unwrap_or(1));
        [1, 2, 4, 8].contains(&self.rows)
            && (stages || !self.is_fused)
            && [1, 2, if self.is_fused { 4 } else { 2 }].contains(&self.panels)
            && [64, 128, 256].contains(&self.threads)
            && [2, 4, 8].contains(&self.segments)
            // A thread loads whole vectors.
            && (self.segments * layout.numerics().code_bits as usize).is_multiple_of(8)
    }

    fn convolves(&self) -> bool {
        !self.is_fused
    }

    fn shape(&self) -> [usize; 2] {
        [self.rows, self.panels * PANEL]
    }

    fn threads(&self) -> usize {
        self.threads
    }

    fn shared_bytes(&self, layout: &Layout, _: Element) -> usize {
        // A pass's fragments, and on the way to integers a word of codes and a scale for each quad.
        let staged = if self.is_fused { self.workgroup_k() } else { 0 };
        let quads = if layout.is_integer() { 8 * staged / QUAD } else { 0 };
        let fragments = staged / fragment_length(layout) * fragment_bytes(layout);
        table_bytes(layout) + 4 * self.threads * self.rows * self.panels + fragments + quads
    }

    fn max_split(&self) -> usize {
        if self.is_fused { 1 } else { MAX_SPLIT }
    }
}

impl Display for Gemv {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { rows, panels, segments, threads, is_fused } = *self;
        let family = if is_fused { "fused" } else { "matvec" };
        write!(f, "{family}_m{rows}_p{panels}_v{segments}_t{threads}")
    }
}
