//! WGSL. Its compilers guard loops and clamp indices, so a tile's inner loops are unrolled here,
//! and each tile has a body of its own. A plan joins that with the bodies that all tiles share.

mod gemv;
mod tiled;

use nibblesmith_dsl::gpu::layout::{Layout, SEGMENT, VECTOR_BYTES};
use nibblesmith_dsl::gpu::levels::Table;
use nibblesmith_dsl::gpu::wgsl::{self, Tile};
use nibblesmith_dsl::gpu::{Backend, Body};
use nibblesmith_dsl::ir::numerics::QUAD;

use super::decoding;
use super::weights::{self, Weights};
use crate::engine::{context, indent, render};

macro_rules! file {
    ($name:literal) => {
        include_str!(concat!("../../../wgsl/", $name, ".wgsl"))
    };
}

context! {
    struct WeightsBody {
        weights: Weights,
        decoding: String,
        /// A word for each code, in lines: its byte in `i8` mode, or else its level's bits.
        table: Vec<String>,
        given_levels: bool,
        header_vectors: usize,
        /// The level of code 0, if there is no table.
        lowest_level: i32,
    }

    struct Fragments {
        weights: Weights,
        dots: Vec<Dot>,
        scale_sum_vectors: usize,
        /// A fragment's array of scales and sums, from `pair0`, `pair1` and so on.
        joined_pairs: String,
    }

    /// One dot product of a fragment of integers. The strings are members of the fragment.
    struct Dot { first: usize, quads: Vec<String>, scale: String, sum: String }
}

pub(super) fn shared_body(layout: &Layout, body: Body) -> String {
    match body {
        Body::Elements => file!("elements").into(),
        Body::Weights => weights_body(layout),
        Body::Dequantize => file!("dequantize").into(),
        Body::Epilogue => file!("epilogue").into(),
        Body::Rows => [file!("rows"), file!("quads"), file!("in_order")].join("\n"),
        Body::Experts => [file!("experts"), file!("quads")].join("\n"),
        Body::Window => file!("window").into(),
        Body::Patches => [file!("patches"), file!("in_order")].join("\n"),
        Body::Depthwise => file!("depthwise").into(),
        Body::Hadamard => file!("hadamard").into(),
        Body::Pretransform => file!("pretransform").into(),
        Body::Posttransform => file!("posttransform").into(),
        Body::Unfold => file!("unfold").into(),
        Body::Product if layout.is_integer() => {
            [file!("divide"), file!("product"), &fragments(layout)].join("\n")
        }
        Body::Product => [file!("product"), &fragments(layout)].join("\n"),
    }
}

pub(super) fn tile_body(layout: &Layout, name: &str) -> Option<String> {
    Some(match Tile::of_body(name).filter(|tile| tile.family().suits(layout))? {
        Tile::Gemv(tile) => gemv::body(layout, tile),
        Tile::Tiled(tile) => tiled::body(layout, tile),
    })
}

fn weights_body(layout: &Layout) -> String {
    let levels = &layout.levels;
    let table: Vec<u32> = match &levels.table {
        Table::None | Table::Given | Table::Rows => Vec::new(),
        Table::Bytes(bytes) if layout.is_integer() => {
            bytes.iter().map(|byte| byte.cast_unsigned().into()).collect()
        }
        _ => {
            let codes = 0..=u8::MAX >> (8 - layout.numerics().code_bits);
            codes.map(|code| levels.level(code).to_bits()).collect()
        }
    };
    let body = WeightsBody {
        decoding: decoding::source(layout, Backend::Wgsl),
        weights: weights::describe(layout),
        table: weights::lines(&table),
        given_levels: levels.table == Table::Given,
        header_vectors: layout.shard_header().len() / VECTOR_BYTES,
        lowest_level: levels.bias - i32::from(levels.flip),
    };
    indent(&render("wgsl/weights.wgsl", &body))
}

fn fragments(layout: &Layout) -> String {
    const COMPONENTS: [char; 4] = ['x', 'y', 'z', 'w'];
    let (count, scale_sum_vectors) =
        (2 * SEGMENT / layout.dot_length, wgsl::scale_sum_vectors(layout));
    let dot = |index: usize| {
        let first = index * layout.dot_length;
        let quad =
            |k: usize| format!("{}.{}", ["low", "high"][k / SEGMENT], COMPONENTS[k / QUAD % 4]);
        let [scale, sum] = [0, 1]
            .map(|half| format!("scale_sums[{}].{}", index / 2, COMPONENTS[index % 2 * 2 + half]));
        let quads = (first..first + layout.dot_length).step_by(QUAD).map(quad).collect();
        Dot { first, quads, scale, sum }
    };
    let pair = |index| if index < count { format!("pair{index}") } else { "0.0, 0.0".into() };
    let vector = |index| format!("vec4f({}, {})", pair(2 * index), pair(2 * index + 1));
    let fragments = Fragments {
        weights: weights::describe(layout),
        dots: (0..count).map(dot).collect(),
        scale_sum_vectors,
        joined_pairs: format!(
            "array({})",
            Vec::from_iter((0..scale_sum_vectors).map(vector)).join(", ")
        ),
    };
    let template = if layout.is_integer() {
        "wgsl/integer_fragments.wgsl"
    } else {
        "wgsl/float_fragments.wgsl"
    };
    indent(&render(template, &fragments))
}
