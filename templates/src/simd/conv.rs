//! The tiles of convolutions whose weights are plain numbers. They know no scheme, so the runtime
//! compiles them once. They expect its `Job` in scope.

use nibblesmith_dsl::variant::Isa;

use super::{only_on, operations, target_feature};
use crate::engine::{context, indent, render};

context! {
    struct Kind { name: &'static str, summary: &'static str, pairs: bool, depthwise: bool }
    struct Tile { height: usize, rows: Vec<usize> }
    // Tiles of one width, in vectors. The last is one row high, and finishes what the others leave.
    struct Strip {
        width: usize,
        vectors: Vec<usize>,
        tiles: Vec<Tile>,
        /// A quarter of a step's weights.
        quarter_bytes: usize,
        /// Whether products and additions are apart, and so have an order worth keeping.
        in_order: bool,
    }
    struct Module {
        isa: &'static str,
        target_feature: String,
        lanes: usize,
        kinds: Vec<Kind>,
        strips: Vec<Strip>,
        row_starts: Vec<String>,
    }
}

/// The sets with tiles of their own. Any other uses those of one that it includes.
pub const SETS: [Isa; 6] = [Isa::Portable, Isa::Avx2, Isa::AvxVnni, Isa::Avx512Vnni, Isa::Neon, Isa::Simd128];

/// A module for each of [`SETS`], named after it.
pub fn modules() -> String {
    let module = |isa: Isa| format!("{}mod {isa} {{\nuse super::Job;\n{}}}\n", only_on(isa), source(isa));
    SETS.map(module).concat()
}

/// `pairs`, `floats` and `depthwise` for `isa`.
pub fn source(isa: Isa) -> String {
    // Eight sums hide the latency of a multiply-add, and more were no faster.
    let (height, widths): (usize, &[usize]) =
        if isa == Isa::Portable { (4, &[1]) } else { (4, &[2, 1]) };
    let tile = |height| Tile { height, rows: (0..height).collect() };
    let strip = |&width: &usize| Strip {
        width,
        vectors: (0..width).collect(),
        tiles: [height, 1].map(tile).into(),
        quarter_bytes: width * isa.lanes(),
        in_order: width == 2 && operations::has_narrow_partials(isa),
    };
    let kind = |name, summary| Kind {
        name,
        summary,
        pairs: name == "pairs",
        depthwise: name == "depthwise",
    };
    let row_start = |row| match row {
        0 => "x".into(),
        1 => "x.add(x_stride)".into(),
        _ => format!("x.add({row} * x_stride)"),
    };
    let module = Module {
        isa: isa.name(),
        target_feature: target_feature(isa),
        lanes: isa.lanes(),
        kinds: vec![
            kind("pairs", "Sums products of `i16`, two to a step, in `i32`."),
            kind("floats", "Sums products of `f32`, in order."),
            kind("depthwise", "Like `floats`, but each lane has activations of its own."),
        ],
        strips: widths.iter().map(strip).collect(),
        row_starts: (0..height).map(row_start).collect(),
    };
    let kernels = render("conv", &module);
    let operations = operations::used_by(&kernels, isa);
    indent(&format!("{kernels}// The operations of {isa}.\n\n{operations}"))
}
