//! The JSON files beside a safetensors model.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use serde_json::{Map, Value};

use super::files::require_regular;
use super::gguf::io_error;
use super::safetensors::cannot_read;
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// The files in which quantizers keep their settings apart: GPTQ's, AWQ's and ModelOpt's.
pub const QUANTIZERS_FILES: [&str; 3] =
    ["quantize_config.json", "quant_config.json", "hf_quant_config.json"];
/// The keys that hold those settings in a model's config. MLX writes the first, and may leave the
/// second behind from the model that it converted.
pub const QUANTIZATION_KEYS: [&str; 3] =
    ["quantization", "quantization_config", "compression_config"];
/// Where a model that also takes images or sound keeps the settings of its language model.
const NESTED: [&str; 6] =
    ["text_config", "llm_config", "language_config", "thinker_config", "ffn_config", "moe"];

/// The bits of a code, if they are stated, and the length of a group as it is written.
pub(super) type WidthAndGroup = (Option<usize>, Value);

#[derive(Default)]
pub(super) struct Config {
    /// `config.json`, or Mistral's `params.json`, or null.
    pub model: Value,
    /// The settings of the quantizer, from all files.
    pub quantization: Map<String, Value>,
    /// The keys to which two files give different values.
    pub disputed: Vec<String>,
    /// What is wrong with the settings. They may list every layer, so each is looked at only once.
    pub objection: OnceLock<Result<()>>,
    /// The widths and group lengths of GPTQ and AWQ that they state, for the same reason.
    pub gptq_groups: OnceLock<Result<Vec<WidthAndGroup>>>,
}

impl Config {
    pub fn beside(path: &Path) -> Result<Self> {
        let beside = |name| {
            let path = path.with_file_name(name);
            path.exists().then(|| read_json(&path))
        };
        let model = beside("config.json").or_else(|| beside("params.json")).transpose()?;
        let mut config = Self { model: model.unwrap_or_default(), ..Self::default() };
        let own = QUANTIZATION_KEYS.iter().find_map(|key| config.find(key)).cloned();
        config.add(own.unwrap_or_default());
        for file in QUANTIZERS_FILES.into_iter().filter_map(beside) {
            let file = file?;
            config.add(file.get("quantization").cloned().unwrap_or(file));
        }
        Ok(config)
    }

    fn add(&mut self, settings: Value) {
        let settings = match settings {
            Value::Object(settings) => settings,
            Value::Null => return,
            other => Map::from_iter([("quantization_config".into(), other)]),
        };
        for (key, value) in settings.into_iter().filter(|(_, value)| !value.is_null()) {
            let known = self.quantization.entry(&key).or_insert_with(|| value.clone());
            // Transformers writes AWQ's `GEMM` in lower case.
            if !known.to_string().eq_ignore_ascii_case(&value.to_string()) {
                self.disputed.push(key);
            }
        }
    }

    /// A setting of the model, or of its language model.
    pub fn find(&self, key: &str) -> Option<&Value> {
        find(&self.model, key)
    }

    /// A setting of the quantizer, or null.
    pub fn setting(&self, key: &str) -> &Value {
        self.quantization.get(key).unwrap_or(&Value::Null)
    }

    /// The first of these settings that is a word, in lower case.
    pub fn word(&self, keys: &[&str]) -> Option<String> {
        keys.iter().find_map(|key| self.setting(key).as_str()).map(str::to_lowercase)
    }

    pub fn method(&self) -> Option<String> {
        self.word(&["quant_method", "method"])
    }
}

/// The value of `key` in a model's config, or in that of its language model.
pub fn find<'v>(config: &'v Value, key: &str) -> Option<&'v Value> {
    let own = config.get(key).filter(|value| !value.is_null());
    own.or_else(|| NESTED.iter().find_map(|nested| find(config.get(nested)?, key)))
}

pub(super) fn read_json(path: &Path) -> Result<Value> {
    let parse = || {
        require_regular(path)?;
        let bytes = fs::read(path).map_err(io_error)?;
        ensure!(
            !bytes.contains(&0),
            InvalidFile,
            "it is not UTF-8 text; if it is UTF-16, save it as UTF-8"
        );
        let text = String::from_utf8_lossy(&bytes);
        let text = text.trim_start_matches('\u{feff}');
        // Python writes these, though JSON has none.
        let tamed = || text.replace("Infinity", "0").replace("NaN", "0");
        let parse = |text: &str| serde_json::from_slice(text.as_bytes());
        let value = parse(text).or_else(|_| parse(&tamed()));
        value.map_err(|error| ErrorKind::InvalidFile.error(error.to_string()))
    };
    parse().map_err(|error| cannot_read(error, path))
}
