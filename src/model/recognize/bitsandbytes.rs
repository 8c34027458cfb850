//! The layers of bitsandbytes.

use serde_json::Value as Json;

use super::leave_out;
use super::module::Module;
use super::settings::check_keys;
use crate::model::matrix::{Field, Input, Matrix};
use crate::scheme::tensor::internal::Value;
use crate::{ErrorKind, Result};

const STATE_KEYS: &str =
    "quant_type blocksize dtype shape nested_blocksize nested_dtype nested_offset";

pub(super) fn four_bits(module: &Module) -> Result<Matrix> {
    let names = ["nf4", "fp4"].map(|kind| format!(".weight.quant_state.bitsandbytes__{kind}"));
    let state = module.read(names.iter().find(|name| module.has(name)).unwrap_or(&names[0]))?;
    let damaged = || ErrorKind::InvalidFile.error("its `quant_state` is damaged");
    let state: Json = serde_json::from_slice(&state).map_err(|_| damaged())?;
    check_keys(&state, STATE_KEYS)?;
    let size =
        |value: &Json| value.as_u64().and_then(|it| usize::try_from(it).ok()).ok_or_else(damaged);
    if !state["shape"][2].is_null() {
        leave_out!(
            "this version cannot read a stack of matrices that bitsandbytes quantized as one"
        );
    }
    let shape = [size(&state["shape"][0])?, size(&state["shape"][1])?];
    let group = ("group", size(&state["blocksize"])?);

    // For sharding, the bytes may be declared as floats.
    let codes = module.input(".weight")?.bytes(1);
    let part = |name| module.input(&format!(".weight.{name}")).map(Input::widened);
    let (absmax, quant_map) = (part("absmax")?, part("quant_map")?);
    let mut tensors =
        vec![("weight", Some(&codes)), ("absmax", Some(&absmax)), ("quant_map", Some(&quant_map))];
    if state["nested_blocksize"].is_null() {
        return module.choose(vec![module.reading("Bnb4", shape, &[group], &tensors)]);
    }
    let (absmax, quant_map) = (part("nested_absmax")?, part("nested_quant_map")?);
    tensors.extend([("nested_absmax", Some(&absmax)), ("nested_quant_map", Some(&quant_map))]);
    let settings = [group, ("nested_group", size(&state["nested_blocksize"])?)];
    let offset = Value::Float(state["nested_offset"].as_f64().ok_or_else(damaged)? as f32);
    let reading = module.reading("Bnb4Nested", shape, &settings, &tensors);
    module.choose(vec![reading.with("nested_offset", Field::Value(offset))])
}

/// LLM.int8. `SCB` has the largest magnitude of each row, which the code 127 stands for.
pub(super) fn eight_bits(module: &Module) -> Result<Matrix> {
    if module.has(".weight_format") && module.read(".weight_format")? != [0] {
        leave_out!("its `weight_format` is tiled for one kind of GPU");
    }
    let (codes, scales) = (module.input(".weight")?, module.input(".SCB")?.widened());
    let tensors = [("codes", Some(&codes)), ("scales", Some(&scales))];
    let matrix = module.choose(vec![module.reading("Int8", codes.sides()?, &[], &tensors)])?;
    Ok(Matrix { tensor_scales: vec![1.0 / 127.0], ..matrix })
}
