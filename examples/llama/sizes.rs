//! What a file says about its transformer. A setting that this example lacks is an error.

use anyhow::{Context, Result, ensure};
use nibblesmith::gguf::Gguf;
use nibblesmith::model::Model;
use serde_json::{Value, json};

use crate::attention::{Heads, LANES, Pairing};

#[derive(Clone, Copy)]
pub struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub feed_forward: usize,
    pub heads: Heads,
    pub vocabulary: usize,
    pub longest_text: usize,
    pub rotation_base: f32,
    pub pairing: Pairing,
    pub epsilon: f32,
    /// Whether the embedding may stand in for a missing output matrix.
    pub is_tied: bool,
}

impl Sizes {
    pub fn read(file: &Model) -> Result<Self> {
        let sizes = match file.gguf() {
            Some(gguf) => Self::from_gguf(gguf)?,
            None => Self::from_config(file.config().context("it has no config.json")?)?,
        };
        let Self { width, heads: Heads { queries, keys, width: rotated }, .. } = sizes;
        ensure!(queries % keys == 0, "{queries} heads cannot share {keys} keys evenly");
        ensure!(
            queries.checked_mul(rotated) == Some(width) && rotated % LANES == 0,
            "its {queries} heads must fill the width of {width} and each be a multiple of \
             {LANES}, but they rotate {rotated} channels each"
        );
        Ok(sizes)
    }

    fn from_gguf(file: &Gguf) -> Result<Self> {
        let architecture: &str = file.get("general.architecture")?;
        ensure!(architecture == "llama", "its architecture is {architecture}, not llama");
        let scaling = file.get("llama.rope.scaling.type").unwrap_or("none");
        ensure!(scaling == "none", "it scales positions ({scaling}), and this example does not");
        // Without a type, llama.cpp scales linearly by these.
        for key in ["llama.rope.scaling.factor", "llama.rope.scale_linear"] {
            let factor: f32 = file.get(key).unwrap_or(1.0);
            ensure!(factor == 1.0, "{key} is {factor}, and this example does not scale positions");
        }
        let count = |name| {
            let count: usize = file.get(&format!("llama.{name}"))?;
            ensure!(count > 0, "llama.{name} is 0");
            Ok(count)
        };
        Ok(Self {
            layers: count("block_count")?,
            width: count("embedding_length")?,
            feed_forward: count("feed_forward_length")?,
            heads: Heads {
                queries: count("attention.head_count")?,
                keys: count("attention.head_count_kv")?,
                width: count("rope.dimension_count")?,
            },
            vocabulary: file.get::<&[String]>("tokenizer.ggml.tokens")?.len(),
            longest_text: count("context_length")?,
            rotation_base: file.get("llama.rope.freq_base")?,
            pairing: Pairing::Neighbours,
            epsilon: file.get("llama.attention.layer_norm_rms_epsilon")?,
            is_tied: true,
        })
    }

    /// The defaults are those of Transformers.
    fn from_config(config: &Value) -> Result<Self> {
        let architecture = &config["model_type"];
        ensure!(architecture == "llama", "its architecture is {architecture}, not llama");
        let rope = json!({ "rope_type": "default", "type": "default", "partial_rotary_factor": 1 });
        let implemented = json!({
            "architectures": ["LlamaForCausalLM"],
            "auto_map": null,
            "attention_bias": false,
            "mlp_bias": false,
            "hidden_act": "silu",
            "sliding_window": null,
            "partial_rotary_factor": 1,
            "rope_interleaved": false,
            "rope_traditional": false,
            "rope_scaling": rope,
            "rope_parameters": rope,
        });
        check_settings("config.json", config, &implemented)?;

        let count = |key: &str, default: Option<usize>| {
            let value = &config[key];
            let count = if value.is_null() { default } else { value.as_u64().map(|n| n as usize) };
            let count = count.filter(|count| *count > 0);
            count.with_context(|| format!("config.json: {key} is {value}, not a count"))
        };
        // The first of the places that has a value counts.
        let float = |places: &[&str], default: f32| {
            let mut found = places.iter().filter_map(|place| Some((place, config.pointer(place)?)));
            found.next().map_or(Ok(default), |(place, value)| {
                let number = value.as_f64().filter(|number| *number > 0.0).map(|it| it as f32);
                number.with_context(|| format!("config.json: {place} is {value}, not above 0"))
            })
        };
        let (width, queries) = (count("hidden_size", None)?, count("num_attention_heads", None)?);
        let bases = ["/rope_scaling/rope_theta", "/rope_parameters/rope_theta", "/rope_theta"];
        Ok(Self {
            layers: count("num_hidden_layers", None)?,
            width,
            feed_forward: count("intermediate_size", None)?,
            heads: Heads {
                queries,
                keys: count("num_key_value_heads", Some(queries))?,
                width: count("head_dim", Some(width / queries))?,
            },
            vocabulary: count("vocab_size", None)?,
            longest_text: count("max_position_embeddings", Some(2048))?,
            rotation_base: float(&bases, 10000.0)?,
            pairing: Pairing::Halves,
            epsilon: float(&["/rms_norm_eps"], 1e-6)?,
            is_tied: config["tie_word_embeddings"] == true,
        })
    }
}

/// Each setting that `implemented` has must be absent from `found`, or be the same there.
pub fn check_settings(name: &str, found: &Value, implemented: &Value) -> Result<()> {
    if let (Value::Object(_), Value::Object(settings)) = (found, implemented) {
        let check = |(key, value)| check_settings(&format!("{name}: {key}"), &found[key], value);
        return settings.iter().try_for_each(check);
    }
    let is_same_number = found.is_number() && found.as_f64() == implemented.as_f64();
    ensure!(
        found.is_null() || found == implemented || is_same_number,
        "{name} is {found}, and this example implements only {implemented}"
    );
    Ok(())
}
