//! The settings of compressed-tensors, and its format `pack-quantized`.

use nibblesmith_dsl::ir::types::Type;
use serde_json::Value;

use super::leave_out;
use super::module::{Module, likely_lengths, stated_length};
use super::settings::check_keys;
use crate::Result;
use crate::model::config::Config;
use crate::model::convert::Conversion;
use crate::model::gguf::quoted;
use crate::model::matrix::{Input, Matrix};
use crate::model::storage::numbers;
use crate::sys::error::ensure;

const FORMATS: [&str; 9] = [
    "dense",
    "mixed-precision",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
];
const GROUP_KEYS: &str = "targets weights input_activations output_activations format";
const WEIGHTS_KEYS: &str = "num_bits type symmetric group_size strategy block_structure dynamic \
    actorder scale_dtype zp_dtype observer observer_kwargs";

/// The settings of the weights in each of `config_groups`. A layer has one of them, and the shapes
/// of its tensors tell which.
pub(super) fn groups(config: &Config) -> Result<Vec<&Value>> {
    let groups = Vec::from_iter(config.setting("config_groups").as_object().into_iter().flatten());
    let formats =
        groups.iter().map(|(_, group)| &group["format"]).chain([config.setting("format")]);
    for format in formats.filter_map(Value::as_str).filter(|_| !groups.is_empty()) {
        if !FORMATS.contains(&format) {
            leave_out!("this version does not have the format {}", quoted(format));
        }
    }
    let mut all = Vec::new();
    for (_, group) in groups {
        check_keys(group, GROUP_KEYS)?;
        check_keys(&group["weights"], WEIGHTS_KEYS)?;
        all.extend(Some(&group["weights"]).filter(|it| it.is_object() && !all.contains(it)));
    }
    Ok(all)
}

/// The rows and the columns that share a scale under `weights`, for a matrix of `[n, k]`.
pub(super) fn block(weights: &Value, [n, k]: [usize; 2]) -> Option<[usize; 2]> {
    let (whole, structure) = (Value::from(-1), &weights["block_structure"]);
    if structure.is_array() {
        return Some([stated_length(&structure[0], n)?, stated_length(&structure[1], k)?]);
    }
    let group = weights.get("group_size").filter(|it| !it.is_null()).unwrap_or(&whole);
    Some([1, stated_length(group, k)?])
}

/// Whether a layer of integers has the tensors that `weights` needs.
pub(super) fn is_complete(module: &Module, weights: &Value) -> bool {
    let is_reordered =
        [Value::from("group"), "dynamic".into(), true.into()].contains(&weights["actorder"]);
    weights["type"].as_str().is_none_or(|ty| ty == "int")
        && (weights["symmetric"] != false || module.has(".weight_zero_point"))
        && (!is_reordered || module.has(".weight_g_idx"))
}

pub(super) fn read(module: &Module) -> Result<Matrix> {
    let shape @ [_, k] = shape(module)?;
    let (packed, scale) = (module.input(".weight_packed")?, module.input(".weight_scale")?);
    let (zeros, g_idx) =
        (module.optional(".weight_zero_point")?, module.optional(".weight_g_idx")?);
    let stated = groups(module.config)?;
    let mut candidates = Vec::new();
    for weights in stated.iter().filter(|weights| is_complete(module, weights)) {
        let width = weights["num_bits"].as_u64().unwrap_or(8) as usize;
        candidates.extend(block(weights, shape).filter(|it| it[0] == 1).map(|it| (width, it[1])));
    }
    if stated.is_empty() {
        let lengths = likely_lengths(k, scale.shape.get(1).copied().unwrap_or(1));
        candidates.extend((1..=8).flat_map(|width| lengths.iter().map(move |it| (width, *it))));
    }
    let mut readings = Vec::new();
    for (width, group) in candidates.into_iter().filter(|(width, _)| (1..=8).contains(width)) {
        // Before version 0.18, no code lay in two words.
        let padded = (32 % width != 0).then_some(Some(32 / width));
        for per_word in [None].into_iter().chain(padded) {
            let zeros =
                zeros.clone().map(|zeros| streamed(zeros, width, per_word, shape[0], &scale));
            let tensors = [
                ("weight_packed", Some(&packed)),
                ("weight_scale", Some(&scale)),
                ("weight_zero_point", zeros.as_ref()),
                ("weight_g_idx", g_idx.as_ref()),
            ];
            let settings = [("width", width), ("group", group)];
            let scheme = if per_word.is_some() { "PackQuantizedPadded" } else { "PackQuantized" };
            readings.push(module.reading(scheme, shape, &settings, &tensors));
        }
    }
    module.choose(readings)
}

fn shape(module: &Module) -> Result<[usize; 2]> {
    let size = match module.take(".weight_shape")?.dtype.as_str() {
        "i64" => 8,
        _ => 4,
    };
    let sides = Vec::from_iter(numbers(&module.read(".weight_shape")?, size));
    let [n, k] = sides.last_chunk().copied().unwrap_or_default();
    let fits = |side| (1..=i32::MAX as u64).contains(&side);
    ensure!(fits(n) && fits(k), InvalidFile, "`weight_shape` is not two sizes");
    Ok([n as usize, k as usize])
}

/// Zero points as a stream. If their shape is none that a writer gives them, they stay as they are,
/// and fail the check of shapes.
fn streamed(zeros: Input, width: usize, per_word: Option<usize>, n: usize, scale: &Input) -> Input {
    let groups = scale.shape.get(1).copied().unwrap_or(1);
    let per_word = match (zeros.ty, per_word) {
        (Type::Signed(8), _) if zeros.shape == scale.shape => None,
        (Type::Signed(32), Some(count)) if zeros.shape == [n.div_ceil(count), groups] => {
            Some(count)
        }
        _ => return zeros,
    };
    let conversion = Conversion::StreamZeros { width, shape: [n, groups], per_word };
    zeros.converted(conversion, Type::Unsigned(32), &[(n * width).div_ceil(32), groups])
}
