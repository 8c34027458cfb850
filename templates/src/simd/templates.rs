//! The templates in `simd/`.

use std::sync::LazyLock;

use crate::engine::Engine;

macro_rules! templates {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../simd/", $name, ".rs.tera")))),*]
    };
}

/// These are rendered by name, and see the variables of their context.
const WHOLE: &[(&str, &str)] = templates![
    "conv",
    "expand",
    "f32/decode",
    "f32/expand",
    "f32/expanded",
    "f32/prepare",
    "f32/prepared",
    "header",
    "i16/decode",
    "i16/expand",
    "i16/expanded",
    "i16/prepare",
    "i16/prepared",
    "i8/expand",
    "i8/expanded",
    "i8/prepare",
    "i8/prepared",
    "library",
    "packed",
    "prepare",
    "quantized/decode",
    "quantized/expand",
    "quantized/expanded",
    "quantized/prepare",
    "quantized/prepared",
    "routines",
    "stream",
    "tile"
];

/// These define components, which see only their arguments.
const FRAGMENTS: &[(&str, &str)] = templates![
    "codebooks",
    "computed",
    "digits",
    "f32/block",
    "f32/multiply",
    "group_scale",
    "i16/block",
    "i16/fold",
    "i8/arm/by_lane",
    "i8/arm/codes",
    "i8/arm/in_chains",
    "i8/arm/row_pairs",
    "i8/block",
    "i8/fold",
    "i8/folded",
    "i8/moving_signs",
    "i8/products",
    "i8/partial",
    "prefetch",
    "quantized/block",
    "quantized/by_lane",
    "quantized/cancel",
    "quantized/multiply",
    "quantized/unbias",
    "transpose_rows",
    "winograd"
];

pub(super) static TEMPLATES: LazyLock<Engine> =
    LazyLock::new(|| Engine::new(&[WHOLE, FRAGMENTS].concat()));
