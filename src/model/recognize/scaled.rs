//! Layers that are one tensor of codes and one of scales: FP8, int8, MX, NVFP4 and BitNet. Many
//! writers have them, under as many names.

use nibblesmith_dsl::ir::types::Type;
use serde_json::Value as Json;

use super::module::{Module, WHOLE, likely_lengths, stated_length};
use super::{axes, compressed, leave_out};
use crate::Result;
use crate::model::convert::Conversion;
use crate::model::gguf::quoted;
use crate::model::matrix::{Field, Input, Matrix};
use crate::scheme::tensor::internal::Value;
use crate::sys::error::ensure;

/// The names of the scales. All multiply, even those that are called inverse.
const SCALES: [&str; 11] = [
    ".weight_scale",
    ".weight_scale_inv",
    "._weight_scale",
    ".scale",
    ".scales",
    ".qscale_weight",
    ".scale_weight",
    "_scale",
    "_weight_scale",
    "_scale_inv",
    "_scales",
];

/// The classes of torchao whose tensors are plain rows.
const TORCHAO_CLASSES: [&str; 5] =
    ["Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor", "MXTensor", "NVFP4Tensor"];

/// The side of a block of FP8 where a config gives none.
const USUAL_BLOCK: usize = 128;

const BYTE: Type = Type::Unsigned(8);

pub(super) fn read(module: &Module) -> Result<Matrix> {
    let is_own = |suffix: &str| module.is_parameter() || suffix.starts_with('.');
    let Some(name) = SCALES.into_iter().find(|suffix| is_own(suffix) && module.has(suffix)) else {
        let dtype = module.codes.dtype.escape_debug();
        leave_out!("it holds {dtype}, and its layer has no scales under a known name");
    };
    let (mut codes, mut scale) = (module.input(module.codes_suffix())?, module.input(name)?);
    let is_swizzled = is_swizzled(module, &scale)?;
    if let [rows, _, _] = codes.shape[..] {
        codes = codes.bytes(rows);
    }
    // ModelOpt keeps a dimension of 1 for each side of a block.
    if let [rows, 1, columns, 1] = scale.shape[..] {
        scale.shape = vec![rows, columns];
    }
    let is_bitnet = module
        .config
        .method()
        .map_or(codes.ty == BYTE && scale.elements() == 1, |it| it == "bitnet");
    if is_bitnet {
        return bitnet(module, &codes, name);
    }
    let is_packed = !codes.ty.is_float() && (codes.ty == BYTE || scale.ty.width() == 8);
    if is_swizzled {
        let [n, bytes] = codes.sides()?;
        let group_bytes = if scale.ty == Type::E4M3 {
            8
        } else if is_packed {
            16
        } else {
            32
        };
        scale = unswizzled(scale, [n, bytes / group_bytes])?;
    }
    if is_packed { four_bits(module, codes, &scale) } else { eight_bits(module, codes, scale) }
}

/// What torchao wrote about a layer in the file's metadata.
fn torchao_class(module: &Module) -> Json {
    let text = module.model.metadata.get(&module.matrix_name());
    text.and_then(|text| serde_json::from_slice(text.as_bytes()).ok()).unwrap_or_default()
}

/// Whether the scales lie in tiles. Their shape does not tell.
fn is_swizzled(module: &Module, scale: &Input) -> Result<bool> {
    if module.codes_suffix() != "._weight_qdata" {
        return Ok(false);
    }
    let class = torchao_class(module);
    match class["_type"].as_str() {
        Some(name) if !TORCHAO_CLASSES.contains(&name) => {
            leave_out!("this version does not have torchao's {}", quoted(name))
        }
        None if scale.ty.width() == 8 => {
            leave_out!("the file does not say how torchao ordered its scales")
        }
        _ if class["_data"]["elem_dtype"].to_string().contains("fp6") => {
            leave_out!("this version does not have torchao's MXFP6")
        }
        _ => Ok(class["_data"]["is_swizzled_scales"] == true),
    }
}

fn unswizzled(scale: Input, shape @ [rows, columns]: [usize; 2]) -> Result<Input> {
    let (ty, needed) = (scale.ty, rows.next_multiple_of(128) * columns.next_multiple_of(4));
    ensure!(
        ty.width() == 8 && scale.elements() == needed && columns > 0,
        InvalidFile,
        "its swizzled scales are {:?} of {ty}, not {needed} bytes",
        scale.shape
    );
    Ok(scale.converted(Conversion::Unswizzle(shape), ty, &shape))
}

fn bitnet(module: &Module, codes: &Input, scale: &str) -> Result<Matrix> {
    let scale = match module.config.word(&["linear_class"]).as_deref() {
        // MLX drops the class from the config, and only its own model of BitNet loads without it.
        None if module.is_by_mlx() && module.config.method().is_none() => {
            if module.config.model["model_type"] != "bitnet" {
                leave_out!("nothing tells whether BitNet's `weight_scale` multiplies or divides");
            }
            module.number(scale, |scale| scale)?
        }
        None | Some("bitlinear") => module.number(scale, f32::recip)?,
        Some("autobitlinear") => module.number(scale, |scale| scale)?,
        Some(other) => {
            leave_out!("this version does not know the `linear_class` {}", quoted(other))
        }
    };
    ensure!(codes.ty == BYTE, InvalidFile, "BitNet's `weight` is {}, not u8", codes.ty);
    let [rows, k] = codes.sides()?;
    let reading = module.reading("BitNet", [4 * rows, k], &[], &[("weight", Some(codes))]);
    module.choose(vec![reading.with("scale", scale)])
}

/// MXFP4 and NVFP4.
fn four_bits(module: &Module, codes: Input, scale: &Input) -> Result<Matrix> {
    compressed::groups(module.config)?;
    let ([n, _], [_, groups]) = (codes.sides()?, scale.sides()?);
    let codes = codes.bytes(n);
    let bytes = codes.shape[1];
    if module.codes_suffix().is_empty() && axes::is_transposed(module, [n, 2 * bytes])? {
        leave_out!("its codes of 4 bits are grouped along its outputs");
    }
    if bytes == 16 * groups && [BYTE, Type::E8M0].contains(&scale.ty) {
        return microscaled(module, "MxE2m1", &codes, scale, None);
    } else if bytes != 8 * groups || ![BYTE, Type::E4M3].contains(&scale.ty) {
        leave_out!(
            "no known format has {bytes} bytes in a row with {groups} scales of {}",
            scale.ty
        );
    }
    let number = |suffix| module.number(suffix, |scale| scale);
    if module.has(".weight_global_scale") {
        let divisor = ("global_scale", number(".weight_global_scale")?);
        return microscaled(module, "Nvfp4Divided", &codes, scale, Some(divisor));
    }
    let names = [".weight_scale_2", "_scale_2", "_weight_scale_2", "._weight_per_tensor_scale"];
    let overall = match names.into_iter().find(|name| module.has(name)) {
        Some(name) => number(name)?,
        None if module.codes_suffix() == "._weight_qdata" => Field::Value(Value::Float(1.0)),
        None => leave_out!("its layer has NVFP4's scales, but not the one of the whole tensor"),
    };
    microscaled(module, "Nvfp4Scaled", &codes, scale, Some(("per_tensor_scale", overall)))
}

/// A scheme whose codes have a byte of scale for each 32, or with an `overall` scale for each 16.
pub(super) fn microscaled(
    module: &Module,
    scheme: &str,
    codes: &Input,
    scale: &Input,
    overall: Option<(&'static str, Field)>,
) -> Result<Matrix> {
    let ([n, groups], group) = (scale.sides()?, if overall.is_some() { 16 } else { 32 });
    let tensors = [("qdata", Some(codes)), ("scale", Some(scale))];
    let mut reading = module.reading(scheme, [n, groups * group], &[], &tensors);
    reading.fields.extend(overall);
    module.choose(vec![reading])
}

/// FP8 and int8.
fn eight_bits(module: &Module, mut codes: Input, mut scale: Input) -> Result<Matrix> {
    let mut zeros = zero_points(module, codes.ty)?;
    if axes::is_transposed(module, codes.sides()?)? && module.experts().is_some() {
        // FBGEMM keeps a scale for each output as a column, whichever way the codes lie.
        let [_, outputs] = codes.sides()?;
        let is_turned = |input: &Input| input.shape.len() == 2 && input.shape != [outputs, 1];
        let turned = |input: Input| if is_turned(&input) { input.transposed() } else { Ok(input) };
        (codes, scale, zeros) =
            (codes.transposed()?, turned(scale)?, zeros.map(turned).transpose()?);
    }
    let shape @ [n, k] = codes.sides()?;
    if scale.shape.len() < 2 {
        scale.shape = vec![scale.elements(), 1];
    }
    let counts @ [row_groups, groups] = scale.sides()?;
    let blocks = blocks(module, shape, counts, codes.ty)?;
    if [BYTE, Type::E8M0].contains(&scale.ty) {
        if counts == [n, k / 32] && k.is_multiple_of(32) {
            let scheme = if codes.ty == Type::E5M2 { "MxE5m2" } else { "MxE4m3" };
            return microscaled(module, scheme, &codes, &scale, None);
        }
        scale = Input { ty: Type::E8M0, ..scale }.widened();
    }
    let readings = match codes.ty {
        Type::E4M3 => {
            let tensors = [("qdata", Some(&codes)), ("scale", Some(&scale))];
            let reading = |[rows, group]: [usize; 2]| {
                module.reading("Fp8Block", shape, &[("rows", rows), ("group", group)], &tensors)
            };
            blocks.into_iter().map(reading).collect()
        }
        Type::Signed(8) if groups == 1 && zeros.is_none() && !blocks.is_empty() => {
            let scales = scale.widened();
            vec![module.reading(
                "Int8",
                shape,
                &[],
                &[("codes", Some(&codes)), ("scales", Some(&scales))],
            )]
        }
        Type::Signed(8) if [1, n].contains(&row_groups) => {
            let tensors = [
                ("codes", Some(&codes)),
                ("scales", Some(&scale)),
                ("zero_points", zeros.as_ref()),
            ];
            let reading = |[_, group]: [usize; 2]| {
                module.reading("Int8Grouped", shape, &[("group", group)], &tensors)
            };
            blocks.into_iter().map(reading).collect()
        }
        other => leave_out!("this version has no format of {other} with scales of {counts:?}"),
    };
    module.choose(readings)
}

/// `None` if there are none, or all are 0.
fn zero_points(module: &Module, codes: Type) -> Result<Option<Input>> {
    let names = [".weight_zero_point", "._weight_zero_point"];
    let Some(name) = names.into_iter().find(|name| module.has(name)) else { return Ok(None) };
    if module.read(name)?.iter().all(|&byte| byte == 0) {
        return Ok(None);
    }
    let zeros = module.input(name)?;
    if codes != Type::Signed(8) || zeros.ty != codes {
        leave_out!("this version has no format of {codes} with zero points of {}", zeros.ty);
    }
    Ok(Some(zeros))
}

/// The rows and the columns that may share a scale, where there are `counts` of them along each side.
fn blocks(
    module: &Module,
    shape: [usize; 2],
    counts: [usize; 2],
    codes: Type,
) -> Result<Vec<[usize; 2]>> {
    let (config, [n, k]) = (module.config, shape);
    let mut groups = compressed::groups(config)?;
    let has_groups = !groups.is_empty();
    groups.retain(|weights| codes.is_float() || compressed::is_complete(module, weights));
    if has_groups && groups.is_empty() {
        return Ok(Vec::new());
    }
    if counts[1] == 1 && [1, n].contains(&counts[0]) {
        return Ok(vec![[if counts[0] == 1 { WHOLE.max(n) } else { 1 }, WHOLE.max(k)]]);
    }
    let mut stated = Vec::from_iter(groups.iter().filter_map(|it| compressed::block(it, shape)));
    for sides in
        [config.setting("weight_block_size"), &torchao_class(module)["_data"]["block_size"]]
    {
        let last = sides.as_array().and_then(|sides| sides.last_chunk());
        stated.extend(last.and_then(|[a, b]| Some([stated_length(a, n)?, stated_length(b, k)?])));
    }
    if !stated.is_empty() {
        return Ok(stated);
    }
    let [rows, columns] = [0, 1].map(|axis| {
        let (total, count) = (shape[axis], counts[axis]);
        let is_usual = count > 1 && total.div_ceil(USUAL_BLOCK) == count;
        if is_usual { vec![USUAL_BLOCK] } else { likely_lengths(total, count) }
    });
    Ok(rows.iter().flat_map(|rows| columns.iter().map(|columns| [*rows, *columns])).collect())
}
