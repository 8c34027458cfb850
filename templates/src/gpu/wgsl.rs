//! WGSL. Its compilers guard loops and clamp indices, so a tile's inner loops are unrolled here,
//! and each tile has a body of its own. A plan joins that with the bodies that all tiles share.

use nibblesmith_dsl::gpu::codebooks;
use nibblesmith_dsl::gpu::layout::{Layout, SLOT, VECTOR_BYTES};
use nibblesmith_dsl::gpu::levels::Table;
use nibblesmith_dsl::gpu::wgsl::{self, Matvec, Tile, Tiled};
use nibblesmith_dsl::ir::numerics::QUAD;

use super::weights::{self, Weights};
use crate::engine::{context, indent, render};

macro_rules! file {
    ($name:literal) => {
        include_str!(concat!("../../wgsl/", $name, ".wgsl"))
    };
}

context! {
    struct Format {
        weights: Weights,
        /// A word for each code, in lines: its byte in `i8` mode, or else its level's bits.
        table: Vec<String>,
        given_levels: bool,
        header_vectors: usize,
        /// Without a table.
        lowest_level: i32,
    }

    struct Spans {
        weights: Weights,
        runs: Vec<Run>,
        run_vectors: usize,
        /// The array of a span, from `run0`, `run1` and so on.
        joined_runs: String,
    }

    /// One run of a span of integers. The strings are members of the span.
    struct Run { first: usize, quads: Vec<String>, scale: String, sum: String }

    struct MatvecBody {
        integer: bool,
        rows: usize,
        panels: usize,
        threads: usize,
        piece: usize,
        /// Those that are loaded ahead. Without any, each slot is loaded on its own.
        vectors: usize,
        slots: Vec<Slot>,
        spans: Vec<Span>,
    }

    /// The vectors that a slot's codes start and end in, and their first bit.
    struct Slot { low: usize, high: usize, shift: usize }

    /// Where a span starts. Naming its run's first weight lets a compiler share the factors.
    struct Span { index: usize, slot: usize, quad: usize, run_start: usize }

    struct TiledBody {
        integer: bool,
        m: usize,
        n: usize,
        rows: usize,
        columns: usize,
        depth: usize,
        spans: usize,
        /// For each quad of a slot.
        run_starts: Vec<usize>,
        x_rounds: Vec<Round>,
        w_rounds: Vec<Round>,
    }

    /// Each thread stages one item, unless there are too few left.
    struct Round { first: usize, guard: String }
}

pub(super) fn body(layout: &Layout, name: &str) -> Option<String> {
    Some(match name {
        wgsl::WEIGHTS_BODY => [file!("elements"), &format(layout)].join("\n"),
        wgsl::DEQUANTIZE_BODY => file!("dequantize").into(),
        wgsl::ROWS_BODY => file!("rows").into(),
        wgsl::WINDOW_BODY => file!("window").into(),
        wgsl::PATCHES_BODY => file!("patches").into(),
        wgsl::DEPTHWISE_BODY => {
            [file!("elements"), file!("epilogue"), file!("depthwise")].join("\n")
        }
        wgsl::PRODUCT_BODY if layout.is_integer() => {
            [file!("epilogue"), file!("divide"), file!("product"), &spans(layout)].join("\n")
        }
        wgsl::PRODUCT_BODY => [file!("epilogue"), file!("product"), &spans(layout)].join("\n"),
        _ => match Tile::of_body(name).filter(|tile| tile.suits(layout))? {
            Tile::Matvec(tile) => matvec(layout, tile),
            Tile::Tiled(tile) => tiled(layout, tile),
        },
    })
}

fn format(layout: &Layout) -> String {
    let levels = &layout.levels;
    let table: Vec<u32> = match &levels.table {
        Table::None | Table::Given => Vec::new(),
        Table::Bytes(bytes) if layout.is_integer() => {
            bytes.iter().map(|byte| byte.cast_unsigned().into()).collect()
        }
        _ => {
            let codes = 0..=u8::MAX >> (8 - layout.numerics().code_bits);
            codes.map(|code| levels.level(code).to_bits()).collect()
        }
    };
    let format = Format {
        weights: weights::describe(layout),
        table: weights::lines(&table),
        given_levels: levels.table == Table::Given,
        header_vectors: codebooks::header(layout).len() / VECTOR_BYTES,
        lowest_level: levels.bias - i32::from(levels.flip),
    };
    indent(&render("wgsl/weights", &format))
}

fn spans(layout: &Layout) -> String {
    const COMPONENTS: [char; 4] = ['x', 'y', 'z', 'w'];
    let (count, run_vectors) = (2 * SLOT / layout.run, wgsl::run_vectors(layout));
    let run = |index: usize| {
        let first = index * layout.run;
        let quad = |k: usize| format!("{}.{}", ["low", "high"][k / SLOT], COMPONENTS[k / QUAD % 4]);
        let [scale, sum] =
            [0, 1].map(|half| format!("runs[{}].{}", index / 2, COMPONENTS[index % 2 * 2 + half]));
        let quads = (first..first + layout.run).step_by(QUAD).map(quad).collect();
        Run { first, quads, scale, sum }
    };
    let pair = |index| if index < count { format!("run{index}") } else { "0.0, 0.0".into() };
    let vector = |index| format!("vec4f({}, {})", pair(2 * index), pair(2 * index + 1));
    let spans = Spans {
        weights: weights::describe(layout),
        runs: (0..count).map(run).collect(),
        run_vectors,
        joined_runs: format!("array({})", Vec::from_iter((0..run_vectors).map(vector)).join(", ")),
    };
    let template = if layout.is_integer() { "wgsl/integer_spans" } else { "wgsl/float_spans" };
    indent(&render(template, &spans))
}

fn matvec(layout: &Layout, Matvec { rows, panels, slots, threads }: Matvec) -> String {
    let slot = |slot| {
        let pieces: Vec<_> = layout.pieces(slot).collect();
        let (low, high) = (pieces[0], pieces[pieces.len() - 1]);
        Slot { low: low.vector, high: high.vector, shift: low.stored_bit }
    };
    let span = |(index, k): (usize, usize)| Span {
        index,
        slot: k / SLOT,
        quad: k % SLOT / QUAD,
        run_start: k - k % layout.run,
    };
    let piece = slots * SLOT;
    let body = MatvecBody {
        integer: layout.is_integer(),
        rows,
        panels,
        threads,
        piece,
        vectors: if layout.plain().is_some() { 0 } else { layout.vectors(piece) },
        slots: (0..slots).map(slot).collect(),
        spans: (0..piece).step_by(wgsl::span(layout)).enumerate().map(span).collect(),
    };
    indent(&render("wgsl/matvec", &body))
}

fn tiled(layout: &Layout, tile: Tiled) -> String {
    let (Tiled { m, n, rows, columns, depth }, threads) = (tile, Tile::Tiled(tile).threads());
    let rounds = |items: usize| {
        let round = |first| {
            let left = items - first;
            let guard = if left < threads { format!("if thread < {left}u ") } else { "".into() };
            Round { first, guard }
        };
        (0..items).step_by(threads).map(round).collect()
    };
    let span = wgsl::span(layout);
    let body = TiledBody {
        integer: layout.is_integer(),
        m,
        n,
        rows,
        columns,
        depth,
        spans: depth / span,
        run_starts: (0..SLOT).step_by(QUAD).map(|k| k - k % layout.run).collect(),
        x_rounds: rounds(m * depth / span),
        w_rounds: rounds(n * depth / span.max(SLOT)),
    };
    indent(&render("wgsl/tiled", &body))
}
