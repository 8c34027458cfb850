//! The settings of quantizers that this reader knows. Any other may change what weights mean.

use serde_json::Value;

use super::module::Module;
use super::{families, leave_out};
use crate::Result;
use crate::model::Model;
use crate::model::gguf::quoted;

/// The values of `quant_method` whose tensors mean what their names and types say.
const METHODS: &str = "gptq awq auto-round intel/auto-round bitsandbytes bitsandbytes_4bit \
    bitsandbytes_8bit compressed-tensors compressed_tensors fp8 fbgemm_fp8 mxfp4 mxfp8 modelopt \
    modelopt_fp4 torchao bitnet";

/// The keys that the readers of formats look at.
const READ: &str = "quant_method method bits w_bit wbits group_size q_group_size dynamic \
    extra_config checkpoint_format format version packing_format backend desc_act static_groups \
    meta mode config_groups weight_block_size transform_config linear_class quantization_mode";

/// The keys that only repeat what the tensors show, list layers, or say how the weights were
/// calibrated, how to load them, or how to quantize activations and the cache.
const INERT: &str = "sym zero_point pack_dtype lm_head fmt scale_fmt expert_dtype quant_type \
    quant_algo qformat_weight store_dtype data_type scale_dtype quantization_status \
    global_compression_ratio moe_sparsity_config sparsity_config quantized_layers pre_quant_scale \
    \
    ignore ignored_layers exclude_modules modules_to_not_convert modules_to_convert \
    modules_in_block_to_quantize block_name_to_quantize module_name_preceding_first_block \
    to_quant_block_names quant_block_list supported_types include_input_output_embeddings \
    untie_embedding_weights packed_modules_mapping \
    \
    damp_percent damp_auto_increment true_sequential act_group_aware dataset tokenizer batch_size \
    model_seqlen pad_token_id cache_block_outputs mse iters lr minmax_lr nsamples seqlen amp \
    gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input \
    low_gpu_mem_usage train_bs use_quant_input \
    \
    autoround_version producer provider model_name_or_path model_file_base_name use_cuda_fp16 \
    use_exllama disable_exllama exllama_config max_input_length do_fuse fuse_max_seq_len \
    modules_to_fuse dequantize quant_type_kwargs rms_norm_eps \
    \
    load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype \
    bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_threshold \
    llm_int8_skip_modules llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight \
    \
    activation activation_scheme activation_scale_ub qscheme_act act_bits act_data_type \
    act_dynamic act_group_size act_sym kv_cache_scheme kv_cache_quant_algo \
    static_kv_dtype static_attention_dtype static_kv_granularity static_attention_granularity \
    weight_per_tensor act_per_tensor";

/// What two files must agree on.
const DECISIVE: &str = "quant_method bits group_size checkpoint_format desc_act version";

fn lists(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word) && !word.is_empty()
}

/// Whether a setting is switched off, and so needs no understanding.
pub(super) fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(list) => list.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        _ => false,
    }
}

/// Fails on the first key of `settings` that is switched on and not known.
pub(super) fn check_keys(settings: &Value, known: &str) -> Result<()> {
    let mut entries = settings.as_object().into_iter().flatten();
    match entries.find(|(key, value)| !is_off(value) && !lists(known, key)) {
        Some((key, _)) => unknown(key),
        None => Ok(()),
    }
}

fn unknown(key: &str) -> Result<()> {
    leave_out!("this version does not know the quantization setting {}", quoted(key))
}

/// [`check`] for the built-in schemes.
pub(super) fn check_once(model: &Model) -> Result<()> {
    model.config.objection.get_or_init(|| check(model, &[])).clone()
}

/// Whether quantized layers can be read. `own` has the method and the keys that a user's scheme names.
pub(super) fn check(model: &Model, own: &[&str]) -> Result<()> {
    let config = &model.config;
    let is_own = |word: &str| own.iter().any(|known| known.eq_ignore_ascii_case(word));
    let formats = ["format", "checkpoint_format"].into_iter().filter_map(|key| config.word(&[key]));
    for word in config.method().into_iter().chain(formats).filter(|it| !is_own(it)) {
        families::check_word(&word)?;
    }
    if let Some(method) = config.method().filter(|it| !lists(METHODS, it) && !is_own(it)) {
        leave_out!("this version does not know the quantization method {}", quoted(&method));
    }
    if let Some(key) = config.disputed.iter().find(|key| lists(DECISIVE, key) || is_own(key)) {
        leave_out!("the model's JSON files disagree on the quantization setting {}", quoted(key));
    }
    for (key, value) in config.quantization.iter().filter(|(_, value)| !is_off(value)) {
        // MLX lists the layers that have settings of their own.
        let is_layer = model.starting_with(&format!("{key}.")).next().is_some()
            || key.contains('.') && (value == true || value.get("bits").is_some());
        if !(is_layer || lists(READ, key) || lists(INERT, key) || is_own(key)) {
            return unknown(key);
        }
    }
    Ok(())
}

/// Fails where the model changes a layer's input or its weights at run time, which holds for layers
/// of floats too.
pub(super) fn check_inputs(module: &Module) -> Result<()> {
    let config = module.config;
    let transforms = config.setting("transform_config");
    let groups = transforms["config_groups"].as_object().into_iter().flatten();
    let steps = groups.flat_map(|(_, group)| group["apply"].as_array().into_iter().flatten());
    // These are folded into the weights, or turn queries and keys alike.
    let is_folded = |step: &&Value| {
        lists("weight_input weight_output q_attn k_cache", step["location"].as_str().unwrap_or(""))
    };
    let is_unclear = !is_off(transforms) && transforms.get("config_groups").is_none();
    if is_unclear || steps.filter(|step| !is_folded(step)).any(|step| may_target(step, module.name))
    {
        leave_out!("its `transform_config` rotates activations, which this version cannot do");
    }
    let is_online = config.word(&["quantization_mode"]).is_some_and(|mode| mode != "offline");
    if is_online && module.name.ends_with("proj") {
        leave_out!("its `quantization_mode` has the weights rounded only when they are used");
    }
    Ok(())
}

/// Only a pattern that is a plain ending, such as `re:.*down_proj$`, is known to spare a module.
fn may_target(step: &Value, module: &str) -> bool {
    let spares = |target: &Value| {
        let ending = target.as_str().and_then(|it| it.strip_prefix("re:.*")?.strip_suffix('$'));
        ending.is_some_and(|ending| {
            ending.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
                && !module.ends_with(ending)
        })
    };
    !step["targets"].as_array().is_some_and(|targets| targets.iter().all(spares))
}
