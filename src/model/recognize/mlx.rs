//! The layers of MLX. Their shapes tell neither the width nor K, so both come from the config.

use nibblesmith_dsl::ir::types::Type;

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
    let setting =
        |key| own.get(key).filter(|it| !it.is_null()).unwrap_or(module.config.setting(key));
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
    let tensors = [("weight", Some(&weight)), ("scales", Some(&scales)), ("biases", Some(&biases))];
    module.choose(vec![module.reading("Mlx", shape, &settings, &tensors)])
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
