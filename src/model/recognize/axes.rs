//! Which way round a layer's weights are stored. A safetensors file does not say.

use super::leave_out;
use super::module::Module;
use crate::Result;

/// The models whose `c_attn`, `c_fc`, `c_proj` and `q_attn` are `[K, N]`.
const CONV1D_MODELS: [&str; 5] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"];

/// The models whose fused experts are `[K, N]`.
const TRANSPOSED_EXPERTS: [&str; 7] =
    ["gpt_oss", "llama4", "llama4_text", "aria", "aria_text", "ergo", "openai_privacy_filter"];

/// Transformers has saved their experts both ways.
const EITHER_WAY: [&str; 2] = ["qwen3_vl_moe", "qwen3_vl_moe_text"];

/// Whether weights that are stored as `sides` are `[K, N]`.
pub(super) fn is_transposed(module: &Module, sides: [usize; 2]) -> Result<bool> {
    let model_type = module.config.model["model_type"].as_str().unwrap_or("");
    let word = module.name.rsplit('.').next().unwrap_or("");
    if module.experts().is_none() {
        let is_conv1d = word.starts_with("c_") || word == "q_attn";
        let by_type = || CONV1D_MODELS.contains(&model_type) && !module.is_by_mlx();
        return Ok(is_conv1d && by_bias(module).unwrap_or_else(by_type));
    }
    // A module's `weight` is a linear layer's, whatever the model that it was converted from.
    if !module.codes_suffix().is_empty() {
        return Ok(model_type.starts_with("aria") && word.starts_with("fc"));
    }
    if let Some(answer) = by_hidden_size(module, word, sides).or_else(|| by_pair(module, word)) {
        return Ok(answer);
    }
    if EITHER_WAY.contains(&model_type) {
        leave_out!("nothing tells which dimension of its experts is the input");
    }
    Ok(TRANSPOSED_EXPERTS.contains(&model_type) || word.ends_with("projs"))
}

/// For GPT-2, which converters may have turned. A bias has a value for each output, and `c_fc` is
/// not square.
fn by_bias(module: &Module) -> Option<bool> {
    let layer =
        module.name.rsplitn(3, '.').nth(2).map_or(String::new(), |layer| format!("{layer}."));
    // A described tensor has been turned, whichever way the others lie.
    let tensor = |kind| module.model.tensor(&format!("{layer}mlp.c_fc.{kind}"));
    let shape = |kind| Some(&tensor(kind).filter(|it| it.described.is_none())?.shape[..]);
    let ([rows, columns], [outputs]) = (shape("weight")?, shape("bias")?) else { return None };
    ((rows == outputs) != (columns == outputs)).then_some(columns == outputs)
}

/// The model's width is the input of an up projection, and the output of a down projection.
fn by_hidden_size(module: &Module, word: &str, [rows, columns]: [usize; 2]) -> Option<bool> {
    let size = |key| module.config.find(key)?.as_u64();
    let hidden = size("moe_latent_size").or_else(|| size("hidden_size"))?;
    let (in_rows, in_columns) = (rows as u64 == hidden, columns as u64 == hidden);
    (in_rows != in_columns)
        .then_some(in_rows != (word.starts_with("down") || word.starts_with("w2")))
}

/// A fused gate and up projection has twice as many outputs as the down projection has inputs.
fn by_pair(module: &Module, word: &str) -> Option<bool> {
    let experts = module.name.strip_suffix(word)?;
    let sides =
        |name| module.model.tensor(&format!("{experts}{name}"))?.shape.last_chunk().copied();
    let ([a, b], [c, d]) = (sides("gate_up_proj")?, sides("down_proj")?);
    let (is_plain, is_transposed) = ((a, b) == (2 * d, c), (a, b) == (d, 2 * c));
    (is_plain != is_transposed).then_some(is_transposed)
}
