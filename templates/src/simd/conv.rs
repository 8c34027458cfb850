//! The tiles of convolutions whose weights are plain numbers. They know no scheme, so one copy
//! in the runtime serves all kernels. They expect its `Job`, `Requantize` and `Slide` in scope.

use std::collections::BTreeSet;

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
        in_runs: bool,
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
    struct Tile {
        height: usize,
        rows: Vec<usize>,
        /// What takes a pointer from the first row to each one.
        starts: Vec<String>,
        /// Their names, as a list.
        sums: String,
        prefetches: bool,
        /// Whether it avoids leaving a single row, whose sums would wait for each other.
        spares: bool,
    }
    // What stores the sums of byte products, for tiles of one size.
    struct Store { height: usize, width: usize, sums: Vec<Sum>, packs: Vec<Pack> }
    struct Sum { name: String, row: usize, vector: usize }
    // Rows whose codes share a vector, and the four sums that fill it. The last row may repeat.
    struct Pack { rows: Vec<usize>, sums: Vec<String> }
    struct Module {
        isa: &'static str,
        target_feature: String,
        lanes: usize,
        byte_dot: bool,
        kinds: Vec<Kind>,
        stores: Vec<Store>,
    }
}

/// The sets with tiles of their own. Any other uses those of one that it includes.
pub const SETS: [Isa; 7] =
    [Isa::Portable, Isa::Avx2, Isa::AvxVnni, Isa::Avx512, Isa::Avx512Vnni, Isa::Neon, Isa::Simd128];

/// A module for each of [`SETS`], named after it.
pub fn modules() -> String {
    let module = |isa: Isa| {
        let names = if isa.has_byte_dot() { "{Job, Requantize, Slide}" } else { "Job" };
        format!("{}mod {isa} {{\nuse super::{names};\n{}}}\n", only_on(isa), source(isa))
    };
    SETS.map(module).concat()
}

/// The routines of `isa`.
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
        let summary = "Like `integers`, for a list of rows that have only some taps.";
        kinds.push(kind(isa, "integers_in_runs", summary));
    }
    let widths = kinds.iter().filter(|kind| kind.quads).flat_map(|kind| &kind.widths);
    let sizes = widths.flat_map(|nr| nr.tiles.iter().map(|tile| (tile.height, nr.width)));
    let module = Module {
        stores: BTreeSet::from_iter(sizes).into_iter().map(store).collect(),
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
    let (depthwise, in_runs) = (name.starts_with("depthwise"), name.ends_with("in_runs"));
    let integers = name.starts_with("integers") || name == "depthwise_codes";
    let quads = integers && isa.has_byte_dot();
    let vectors: &[usize] = match isa {
        Isa::Portable => &[1],
        _ if quads && (depthwise || isa.is_avx512()) => &[4, 2, 1],
        _ => &[2, 1],
    };
    let heights = |width: usize| -> &[usize] {
        match (quads, depthwise, isa.is_avx512()) {
            // Byte products are so fast that loads count, and a tile takes all registers. The edges
            // of small images have few pixels.
            (true, false, true) if width == 4 && in_runs => &[6, 5, 4, 2, 1],
            (true, false, true) if width < 4 && !in_runs => &[8, 2, 1],
            (true, false, _) => &[6, 2, 1],
            (true, true, false) if width == 4 => &[2, 1],
            // Eight sums hide the latency of a multiply-add, and more were no faster.
            _ => &[4, 1],
        }
    };
    let tile = |height: usize, width: usize| {
        let (rows, tallest) = (Vec::from_iter(0..height), heights(width)[0]);
        let sums = (0..height * width).map(|at| sum_name(at / width, at % width));
        Tile {
            height,
            starts: moves(height, "x_stride"),
            sums: Vec::from_iter(sums).join(", "),
            rows,
            prefetches: integers && !depthwise && width == vectors[0] && height + 1 >= tallest,
            spares: height == tallest && heights(width).contains(&(height - 1)) && height > 2,
        }
    };
    let of_width = |&width: &usize| Width {
        width,
        vectors: (0..width).collect(),
        columns: moves(width, "w_stride"),
        tiles: heights(width).iter().map(|height| tile(*height, width)).collect(),
        quarter_bytes: width * isa.lanes(),
        in_order: integers && width == 2 && isa == Isa::Avx2,
    };
    let widths = vectors.iter().map(of_width).collect();
    Kind { name, summary, integers, quads, depthwise, in_runs, widths }
}

fn sum_name(row: usize, vector: usize) -> String {
    format!("y{row}_{vector}")
}

fn store((height, width): (usize, usize)) -> Store {
    let sum = |at: usize| Sum {
        name: sum_name(at / width, at % width),
        row: at / width,
        vector: at % width,
    };
    let pack = |rows: &[usize]| Pack {
        rows: rows.to_vec(),
        sums: (0..4)
            .map(|at| sum_name(rows[(at / width).min(rows.len() - 1)], at % width))
            .collect(),
    };
    let packs = Vec::from_iter(0..height).chunks(4 / width).map(pack).collect();
    Store { height, width, sums: (0..height * width).map(sum).collect(), packs }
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
