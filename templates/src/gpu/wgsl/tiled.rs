//! The unrolled loops of a tile that is staged in workgroup memory.

use nibblesmith_dsl::gpu::Family;
use nibblesmith_dsl::gpu::layout::{Layout, SEGMENT};
use nibblesmith_dsl::gpu::wgsl::{Tiled, fragment_length};
use nibblesmith_dsl::ir::numerics::QUAD;

use crate::engine::{context, indent, render};

context! {
    struct TiledBody {
        integer: bool,
        m: usize,
        n: usize,
        mr: usize,
        nr: usize,
        depth: usize,
        fragments: usize,
        /// For each quad of a segment, the first weight of its dot product.
        dot_starts: Vec<usize>,
        x_loads: Vec<Load>,
        w_loads: Vec<Load>,
    }

    /// Each thread stages one item, unless there are too few left.
    struct Load { first: usize, guard: String }
}

pub(super) fn body(layout: &Layout, tile: Tiled) -> String {
    let (Tiled { m, n, mr, nr, depth }, threads) = (tile, tile.threads());
    let loads = |items: usize| {
        let load = |first| {
            let left = items - first;
            let guard = if left < threads { format!("if thread < {left}u ") } else { "".into() };
            Load { first, guard }
        };
        (0..items).step_by(threads).map(load).collect()
    };
    let fragment = fragment_length(layout);
    let body = TiledBody {
        integer: layout.is_integer(),
        m,
        n,
        mr,
        nr,
        depth,
        fragments: depth / fragment,
        dot_starts: (0..SEGMENT).step_by(QUAD).map(|k| k - k % layout.dot_length).collect(),
        x_loads: loads(m * depth / fragment),
        w_loads: loads(n * depth / fragment.max(SEGMENT)),
    };
    indent(&render("wgsl/tiled.wgsl", &body))
}
