//! The tiles of convolutions whose weights are plain numbers. They know no scheme, so one copy
//! in the runtime serves all kernels. They expect its `Job` in scope.

use nibblesmith_dsl::cpu::variant::Isa;

use super::operations::Operations;
use super::templates::TEMPLATES;
use super::{only_on, target_feature};
use crate::engine::{context, indent, variables};

context! {
    struct Kind {
        name: &'static str,
        summary: &'static str,
        integers: bool,
        quads: bool,
        depthwise: bool,
        widths: Vec<Width>,
    }
    // Tiles of one width, in vectors. The last is one row high, and finishes what the others leave.
    struct Width {
        width: usize,
        vectors: Vec<usize>,
        /// What takes a pointer from the first vector's weights to each one's.
        columns: Vec<String>,
        tiles: Vec<Tile>,
        /// A quarter of a step's weights.
        quarter_bytes: usize,
        /// Whether products and additions are apart, and so have an order worth keeping.
        in_order: bool,
    }
    struct Tile { height: usize, rows: Vec<usize>, starts: Vec<String>, prefetches: bool }
    struct Module {
        isa: &'static str,
        target_feature: String,
        lanes: usize,
        byte_dot: bool,
        kinds: Vec<Kind>,
    }
}

/// The sets with tiles of their own. Any other uses those of one that it includes.
pub const SETS: [Isa; 7] =
    [Isa::Portable, Isa::Avx2, Isa::AvxVnni, Isa::Avx512, Isa::Avx512Vnni, Isa::Neon, Isa::Simd128];

/// A module for each of [`SETS`], named after it.
pub fn modules() -> String {
    let module =
        |isa: Isa| format!("{}mod {isa} {{\nuse super::Job;\n{}}}\n", only_on(isa), source(isa));
    SETS.map(module).concat()
}

/// `integers`, `floats`, `depthwise` and `depthwise_codes` for `isa`.
pub fn source(isa: Isa) -> String {
    let integers = match isa.has_byte_dot() {
        true => {
            "Sums products of bytes, four to a step, less the zero point times their weights' total."
        }
        false => "Sums products of `i16`, two to a step, in `i32`.",
    };
    let mut kinds = vec![
        kind(isa, "integers", integers),
        kind(isa, "floats", "Sums products of `f32`, in order."),
        kind(isa, "depthwise", "Like `floats`, but each lane has activations of its own."),
    ];
    if isa.has_byte_dot() {
        let summary = "Like `integers`, but each lane has activations of its own.";
        kinds.push(kind(isa, "depthwise_codes", summary));
    }
    let module = Module {
        isa: isa.name(),
        target_feature: target_feature(isa),
        lanes: isa.lanes(),
        byte_dot: isa.has_byte_dot(),
        kinds,
    };
    let kernels = TEMPLATES.render("conv", &variables(&module));
    let operations = Operations::used_by(&kernels, isa).source();
    indent(&(kernels + &operations))
}

fn kind(isa: Isa, name: &'static str, summary: &'static str) -> Kind {
    let (integers, depthwise) =
        (matches!(name, "integers" | "depthwise_codes"), name.starts_with("depthwise"));
    let quads = integers && isa.has_byte_dot();
    let (heights, vectors): (&[usize], &[usize]) = match isa {
        Isa::Portable => (&[4, 1], &[1]),
        _ if depthwise => (&[4, 1], &[2, 1]),
        // Byte products are so fast that loads count, and a tile takes all registers.
        _ if quads && isa.is_avx512() => (&[6, 2, 1], &[4, 2, 1]),
        _ if quads => (&[6, 2, 1], &[2, 1]),
        // Eight sums hide the latency of a multiply-add, and more were no faster.
        _ => (&[4, 1], &[2, 1]),
    };
    let tile = |&height: &usize| Tile {
        height,
        rows: (0..height).collect(),
        starts: moves(height, "x_stride"),
        prefetches: integers && !depthwise && height == heights[0],
    };
    let of_width = |&width: &usize| Width {
        width,
        vectors: (0..width).collect(),
        columns: moves(width, "w_stride"),
        tiles: heights.iter().map(tile).collect(),
        quarter_bytes: width * isa.lanes(),
        in_order: integers && width == 2 && isa == Isa::Avx2,
    };
    let widths = vectors.iter().map(of_width).collect();
    Kind { name, summary, integers, quads, depthwise, widths }
}

/// The calls that move a pointer by each multiple of `stride` below `count`.
fn moves(count: usize, stride: &str) -> Vec<String> {
    let by = |times| match times {
        0 => String::new(),
        1 => format!(".add({stride})"),
        _ => format!(".add({times} * {stride})"),
    };
    (0..count).map(by).collect()
}
