//! GPTQ and AWQ, whose tensors have the same names. AutoRound writes both.

use serde_json::Value;

use super::leave_out;
use super::module::{Module, likely_lengths, stated_length};
use super::settings::check_keys;
use crate::Result;
use crate::model::config::{Config, WidthAndGroup};
use crate::model::convert::Conversion;
use crate::model::gguf::quoted;
use crate::model::matrix::{Field, Input, Matrix};

const WIDTHS: [usize; 4] = [2, 3, 4, 8];

/// What `dynamic` and `extra_config` may set for some layers.
const OVERRIDES: &str = "bits group_size sym desc_act mse damp_percent data_type act_bits \
    act_data_type act_dynamic act_group_size act_sym scale_dtype";

pub(super) fn read(module: &Module) -> Result<Matrix> {
    let [qweight, qzeros, scales] = [".qweight", ".qzeros", ".scales"].map(|it| module.input(it));
    let (qweight, qzeros, scales) = (qweight?, qzeros?, scales?);
    if qweight.ty.width() != 32 {
        leave_out!("its codes are packed in {}, not in words of 32 bits", qweight.ty);
    }
    let ([_, columns], [_, n], config) = (qweight.sides()?, scales.sides()?, module.config);
    let format = match config.method().as_deref() {
        Some("awq") => config.word(&["version", "format"]).unwrap_or("gemm".into()),
        Some(method) if method.ends_with("auto-round") => auto_round_format(config).into(),
        None if columns * 8 == n => config.word(&["version"]).unwrap_or("gemm".into()),
        None | Some("gptq") => {
            config.word(&["checkpoint_format", "format"]).unwrap_or("gptq".into())
        }
        Some(method) => leave_out!("it has GPTQ's tensors, but the method {}", quoted(method)),
    };
    match format.as_str() {
        // The last two name kernels, which repack the same tensors when they load them.
        "gemm" | "exllama" | "ipex" => awq(module, [&qweight, &qzeros, &scales]),
        "gptq" => gptq(module, [&qweight, &qzeros, &scales], true),
        "gptq_v2" => gptq(module, [&qweight, &qzeros, &scales], false),
        other => leave_out!("this version does not have the layout {}", quoted(other)),
    }
}

fn auto_round_format(config: &Config) -> &'static str {
    match config.word(&["packing_format", "backend"]).unwrap_or("gptq".into()) {
        packing if packing.contains("awq") => "gemm",
        packing if packing.contains("marlin") => "marlin",
        packing if packing.contains("gptq") && !packing.contains("gptqmodel") => "gptq",
        _ => "gptq_v2",
    }
}

fn awq(module: &Module, [qweight, qzeros, scales]: [&Input; 3]) -> Result<Matrix> {
    let ([k, _], [groups, n]) = (qweight.sides()?, scales.sides()?);
    let tensors = [("qweight", Some(qweight)), ("qzeros", Some(qzeros)), ("scales", Some(scales))];
    let mut readings = Vec::new();
    for (width, group) in stated(module.config)? {
        if width.is_none_or(|width| width == 4) {
            let reading = |group| module.reading("Awq", [n, k], &[("group", group)], &tensors);
            readings.extend(lengths(group, k, groups).into_iter().map(reading));
        }
    }
    module.choose(readings)
}

/// `is_first_format` says that the zero points are stored less 1.
fn gptq(
    module: &Module,
    [qweight, qzeros, scales]: [&Input; 3],
    is_first_format: bool,
) -> Result<Matrix> {
    let ([rows, _], [groups, n], config) = (qweight.sides()?, scales.sides()?, module.config);
    let g_idx = module.optional(".g_idx")?;
    if g_idx.is_none()
        && config.setting("desc_act") == true
        && config.setting("static_groups") != true
    {
        leave_out!("`desc_act` is set, but its layer has no `g_idx`");
    }
    let mut readings = Vec::new();
    for (stated, group) in stated(config)? {
        for width in WIDTHS.into_iter().filter(|width| stated.is_none_or(|it| it == *width)) {
            let mut zeros = qzeros.clone();
            if is_first_format {
                let (row_words, carries) =
                    (qzeros.sides()?[1], width != 3 && !is_by_auto_gptq(config));
                let add_one = Conversion::AddOne { width, row_words, carries };
                zeros = zeros.converted(add_one, qzeros.ty, &qzeros.shape);
            }
            let k = g_idx.as_ref().map_or(rows * 32 / width, Input::elements);
            let tensors = [
                ("qweight", Some(qweight)),
                ("qzeros", Some(&zeros)),
                ("scales", Some(scales)),
                ("g_idx", g_idx.as_ref()),
            ];
            let reading = |group| {
                let settings = [("width", width), ("group", group), ("zero_bias", 0)];
                module.reading("Gptq", [n, k], &settings, &tensors)
            };
            if g_idx.is_some() {
                // The length only describes the format, since `g_idx` has the groups.
                readings
                    .push(reading(likely_lengths(k, groups).pop().unwrap_or(k.div_ceil(groups))));
            } else {
                let fitting =
                    lengths(group, k, groups).into_iter().filter(|it| k.div_ceil(*it) == groups);
                readings.extend(fitting.map(|it| reading(it).with("g_idx", Field::Groups(it))));
            }
        }
    }
    module.choose(readings)
}

/// GPTQModel, through which Transformers loads, subtracts from whole words, so that a zero point of 0
/// borrows from the next. AutoGPTQ reads each zero point by itself.
fn is_by_auto_gptq(config: &Config) -> bool {
    let writers =
        config.setting("meta")["quantizer"].to_string().to_lowercase().replace(['_', '-'], "");
    writers.contains("autogptq") && !writers.contains("gptqmodel")
}

/// The width and the group length of the model, and those of layers that have their own.
fn stated(config: &Config) -> Result<impl Iterator<Item = (Option<usize>, &Value)>> {
    let all =
        config.gptq_groups.get_or_init(|| find_stated(config)).as_ref().map_err(Clone::clone)?;
    Ok(all.iter().map(|(width, group)| (*width, group)))
}

fn find_stated(config: &Config) -> Result<Vec<WidthAndGroup>> {
    let first = |keys: &[&str]| keys.iter().map(|key| config.setting(key)).find(|it| !it.is_null());
    let (width, group) =
        (first(&["bits", "w_bit", "wbits"]), first(&["group_size", "q_group_size"]));
    let overrides = ["dynamic", "extra_config"].map(|key| config.setting(key).as_object());
    let mut all = Vec::new();
    for own in
        [&Value::Null].into_iter().chain(overrides.into_iter().flatten().flat_map(|it| it.values()))
    {
        check_keys(own, OVERRIDES)?;
        let width = own
            .get("bits")
            .or(width)
            .map(|it| it.as_f64().filter(|it| it.fract() == 0.0).unwrap_or(0.0) as usize);
        let pair = (width, own.get("group_size").or(group).cloned().unwrap_or_default());
        all.extend(Some(pair).filter(|pair| !all.contains(pair)));
    }
    Ok(all)
}

fn lengths(stated: &Value, k: usize, groups: usize) -> Vec<usize> {
    if stated.is_null() {
        likely_lengths(k, groups)
    } else {
        Vec::from_iter(stated_length(stated, k))
    }
}
