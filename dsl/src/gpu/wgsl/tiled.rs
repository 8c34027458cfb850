//! The tiled family, which stages both sides in workgroup memory.

use std::fmt::{self, Display};

use super::{DEFAULT_SHARED_BYTES, MAX_THREADS, fragment_bytes, fragment_length, table_bytes};
use crate::gpu::family::numbers;
use crate::gpu::layout::{Layout, SEGMENT};
use crate::gpu::{Backend, Element, Family, Target};

/// A workgroup's tile, and each thread's part of it. Written `tiled_m64_n64_r4_c4_d32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tiled {
    /// Rows of the output in a workgroup.
    pub m: usize,
    /// Columns of the output in a workgroup.
    pub n: usize,
    /// Rows of the output in a thread's registers.
    pub mr: usize,
    /// Columns of the output in a thread's registers.
    pub nr: usize,
    /// Weights of a row that are staged at once.
    pub depth: usize,
}

impl Tiled {
    fn workgroup_bytes(self, layout: &Layout) -> usize {
        let fragments = (self.m + self.n) * (self.depth / fragment_length(layout));
        table_bytes(layout) + fragments * fragment_bytes(layout)
    }

    pub(super) fn default_for(layout: &Layout, m: usize) -> Self {
        let [m, n, mr, nr] = match m {
            ..=16 => [16, 64, 2, 4],
            17..=32 => [32, 64, 4, 4],
            _ if layout.is_integer() => [64, 64, 4, 4],
            _ => [64, 128, 4, 8],
        };
        let [shallow, deep, _] = depths(layout).map(|depth| Self { m, n, mr, nr, depth });
        if deep.workgroup_bytes(layout) <= DEFAULT_SHARED_BYTES { deep } else { shallow }
    }

    /// The tiles that are worth timing for `rows` of activations, a power of two.
    pub(super) fn candidates(layout: &Layout, rows: usize) -> Vec<Self> {
        let mut tiles = Vec::new();
        for (m, n) in [(rows, 64), (rows, 128), (rows / 2, 64), (rows / 2, 128)] {
            let shapes = match m {
                ..=8 => [(2, 2), (2, 4), (4, 2)],
                16 => [(2, 4), (4, 2), (4, 4)],
                32 => [(4, 4), (8, 2), (8, 4)],
                _ if m * n == 128 * 128 => [(8, 8); 3],
                _ => [(4, 4), (4, 8), (8, 4)],
            };
            for (mr, nr) in shapes {
                tiles.extend(depths(layout).map(|depth| Self { m, n, mr, nr, depth }));
            }
        }
        // Longer unrolled loops take long to compile.
        tiles.retain(|tile| tile.mr * tile.nr * tile.depth <= 2048);
        tiles
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let [m, n, mr, nr, depth] =
            numbers(text.strip_prefix("tiled_")?, ['m', 'n', 'r', 'c', 'd'])?;
        Some(Self { m, n, mr, nr, depth })
    }
}

fn depths(layout: &Layout) -> [usize; 3] {
    [1, 2, 4].map(|steps| steps * fragment_length(layout).max(SEGMENT))
}

impl Family for Tiled {
    fn runs_on(&self, target: &Target) -> bool {
        target.backend == Backend::Wgsl
    }

    fn suits(&self, layout: &Layout) -> bool {
        [8, 16, 32, 64, 128].contains(&self.m)
            && [32, 64, 128].contains(&self.n)
            && [2, 4, 8].contains(&self.mr)
            && [2, 4, 8].contains(&self.nr)
            && (64..=MAX_THREADS).contains(&self.threads())
            && depths(layout).contains(&self.depth)
    }

    fn shape(&self) -> [usize; 2] {
        [self.m, self.n]
    }

    fn threads(&self) -> usize {
        self.m / self.mr * (self.n / self.nr)
    }

    fn shared_bytes(&self, layout: &Layout, _: Element) -> usize {
        self.workgroup_bytes(layout)
    }
}

impl Display for Tiled {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { m, n, mr, nr, depth } = self;
        write!(f, "tiled_m{m}_n{n}_r{mr}_c{nr}_d{depth}")
    }
}
