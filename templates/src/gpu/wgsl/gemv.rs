//! The unrolled loop of a GEMV tile.

use nibblesmith_dsl::gpu::layout::{Layout, SEGMENT};
use nibblesmith_dsl::gpu::wgsl::{Gemv, fragment_length};
use nibblesmith_dsl::ir::numerics::QUAD;
use nibblesmith_dsl::ir::record::PANEL;

use crate::engine::{context, indent, render};

context! {
    struct GemvBody {
        integer: bool,
        rows: usize,
        panels: usize,
        threads: usize,
        is_fused: bool,
        /// The quads of `x` that a thread of a fused tile stages at once.
        quads: usize,
        /// The weights of a row that a thread loads at once.
        k_step: usize,
        /// The vectors that are loaded ahead. Without any, each segment is loaded on its own.
        vectors: usize,
        segments: Vec<Segment>,
        fragments: Vec<Fragment>,
    }

    /// The vectors that a segment's codes start and end in, and their first bit.
    struct Segment { low: usize, high: usize, shift: usize }

    /// Where a fragment starts. Naming the first weight of its dot product lets a compiler
    /// share the factors.
    struct Fragment { index: usize, segment: usize, quad: usize, dot_start: usize }
}

pub(super) fn body(
    layout: &Layout,
    Gemv { rows, panels, segments, threads, is_fused }: Gemv,
) -> String {
    let segment = |segment| {
        let ranges: Vec<_> = layout.bit_ranges(segment).collect();
        let (low, high) = (ranges[0], ranges[ranges.len() - 1]);
        Segment { low: low.vector, high: high.vector, shift: low.stored_bit }
    };
    let fragment = |(index, k): (usize, usize)| Fragment {
        index,
        segment: k / SEGMENT,
        quad: k % SEGMENT / QUAD,
        dot_start: k - k % layout.dot_length,
    };
    let k_step = segments * SEGMENT;
    let body = GemvBody {
        integer: layout.is_integer(),
        rows,
        panels,
        threads,
        is_fused,
        quads: k_step / PANEL / QUAD,
        k_step,
        vectors: if layout.plain().is_some() { 0 } else { layout.vectors(k_step) },
        segments: (0..segments).map(segment).collect(),
        fragments: (0..k_step).step_by(fragment_length(layout)).enumerate().map(fragment).collect(),
    };
    let staging = is_fused.then(|| render("wgsl/fused.wgsl", &body) + "\n");
    indent(&(staging.unwrap_or_default() + &render("wgsl/gemv.wgsl", &body)))
}
