//! The layers of MLX. Their shapes tell neither the width nor K, so both come from the config.

use nibblesmith_dsl::ir::types::Type;
use serde_json::json;

use super::module::Module;
use super::settings::check_keys;
use super::{leave_out, scaled};
use crate::Result;
use crate::model::gguf::quoted;
use crate::model::matrix::{Field, Input, Matrix};
use crate::scheme::tensor::internal::Value;

pub(super) fn read(module: &Module) -> Result<Matrix> {
    let (weight, scales) = (module.input(".weight")?, module.input(".scales")?);
    let ([n, _], [_, groups]) = (weight.sides()?, scales.sides()?);
    let own = module.config.setting(module.name);
    check_keys(own, "bits group_size mode global_scale")?;
    // What a layer's own settings lack is MLX's default, not the model's.
    let defaults = json!({"bits": 4, "group_size": 64});
    let setting = |key| match own.is_object() {
        true => own.get(key).filter(|it| !it.is_null()).unwrap_or(&defaults[key]),
        false => module.config.setting(key),
    };
    if let Some(mode) = setting("mode").as_str()
        && !["affine", "mxfp4", "mxfp8", "nvfp4"].contains(&mode)
    {
        leave_out!("this version does not have MLX's mode {}", quoted(mode));
    }
    // Only the affine mode has scales of floats, and each of the others has one width and group.
    if scales.ty == Type::Unsigned(8) {
        return microscaled(module, weight.bytes(n), &scales);
    }
    let size = |key| setting(key).as_u64().filter(|it| (1..1 << 24).contains(it));
    let Some((width, group)) = size("bits").zip(size("group_size")) else {
        leave_out!("config.json does not give MLX's `bits` and `group_size`");
    };
    let settings = [("width", width as usize), ("group", group as usize)];
    let (biases, shape) = (module.input(".biases")?, [n, groups.saturating_mul(group as usize)]);
    if let Some(hidden) = hidden_input(module).filter(|_| !own.is_object())
        && hidden != shape[1]
        && [32, 64, 128].iter().any(|group| groups * group == hidden)
    {
        leave_out!("the config's `bits` and `group_size` give it another K than `hidden_size`");
    }
    let tensors = [("weight", Some(&weight)), ("scales", Some(&scales)), ("biases", Some(&biases))];
    module.choose(vec![module.reading("Mlx", shape, &settings, &tensors)])
}

/// The model's width, if that is this layer's K. The settings of a model may be wrong for a layer
/// that they do not name, and half the width in groups twice as long has the same shapes.
fn hidden_input(module: &Module) -> Option<usize> {
    let ends = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "embed_tokens", "lm_head"];
    let is_aside = ["vision", "visual", "audio", "mtp"].iter().any(|it| module.name.contains(it));
    let hidden = module.config.find("hidden_size")?.as_u64()?.try_into().ok()?;
    (!is_aside && ends.iter().any(|end| module.name.ends_with(end))).then_some(hidden)
}

fn microscaled(module: &Module, codes: Input, scales: &Input) -> Result<Matrix> {
    let ([_, bytes], [_, groups]) = (codes.sides()?, scales.sides()?);
    if bytes == 32 * groups {
        return scaled::microscaled(module, "MxE4m3", &codes, scales, None);
    } else if bytes != 8 * groups {
        return scaled::microscaled(module, "MxE2m1", &codes, scales, None);
    }
    // `global_scale` is the largest magnitude, which the largest scale and code stand for.
    let overall = match module.has(".global_scale") {
        true => module.number(".global_scale", |peak| peak / (448.0 * 6.0))?,
        false => Field::Value(Value::Float(1.0)),
    };
    scaled::microscaled(module, "Nvfp4Scaled", &codes, scales, Some(("per_tensor_scale", overall)))
}
