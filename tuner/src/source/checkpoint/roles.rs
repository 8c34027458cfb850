//! What a tensor is used for. A file does not say, so this goes by the names that llama.cpp and
//! Hugging Face's Transformers use.

use serde_json::Value;

use super::files::{Files, Settings};

/// Parts of the names of matrices that are looked up, convolved or applied elementwise.
const NOT_MULTIPLIED: [&str; 13] = [
    "token_embd",
    "position_embd",
    "pos_embd",
    "token_types",
    "norm",
    "conv",
    "rel_b",
    "lerp",
    "embed_",
    "embedding",
    "wte",
    "wpe",
    "relative_attention_bias",
];
/// The last word of the name of a token embedding that can serve as the output layer.
const EMBEDDINGS: [&str; 4] = ["token_embd", "embed_tokens", "wte", "shared"];
const OUTPUTS: [&str; 3] = ["output", "lm_head", "embed_out"];

#[derive(Clone, Copy)]
pub enum Role {
    /// `held` of `matrices` alike, of which each token meets `used`: experts, heads, or just one.
    Layer { held: usize, matrices: usize, used: usize },
    /// It gives logits, which only the last token of a batch needs.
    Output,
}

pub struct Roles<'a> {
    files: &'a Files,
    is_tied: bool,
    experts_used: Option<usize>,
    /// How many there are, if each has tensors of its own.
    experts: usize,
}

impl<'a> Roles<'a> {
    pub fn of(files: &'a Files) -> Self {
        let modules = || files.tensors.iter().filter_map(|it| Some(it.name.rsplit_once('.')?.0));
        let (may_tie, experts_used) = match &files.settings {
            Settings::Gguf { experts_used } => (true, *experts_used),
            Settings::Safetensors { config, .. } => (
                setting(config, "tie_word_embeddings") != false,
                setting(config, "num_experts_per_tok").as_u64().map(|count| count as usize),
            ),
        };
        let experts = modules().filter_map(expert).max().map_or(1, |last| usize::from(last) + 1);
        Self { files, is_tied: may_tie && !modules().any(is_output), experts_used, experts }
    }

    /// The role of a module with `held` matrices; `None` if they are not the weights of a matmul.
    pub fn role(&self, module: &str, held: usize) -> Option<Role> {
        let is_embedding = EMBEDDINGS.contains(&last_word(module));
        if is_output(module) || is_embedding && self.is_tied {
            return Some(Role::Output);
        }
        if is_embedding || NOT_MULTIPLIED.iter().any(|part| module.contains(part)) {
            return None;
        }
        let is_stack = module.ends_with("exps")
            || held > 1 && (module.contains("experts") || module.contains("switch_mlp"));
        let matrices = if expert(module).is_some() { self.experts } else { held };
        let routed = self.experts_used.filter(|_| is_stack || expert(module).is_some());
        // Elsewhere in safetensors, more than two dimensions are a convolution's.
        let is_matmul = held == 1 || is_stack || self.files.quantization().is_none();
        let used = routed.unwrap_or(matrices).clamp(1, matrices);
        is_matmul.then_some(Role::Layer { held, matrices, used })
    }

    /// Whether the module's floats are stored as `[K, N]`.
    pub fn is_transposed(&self, module: &str) -> bool {
        let Settings::Safetensors { config, .. } = &self.files.settings else { return false };
        match config["model_type"].as_str() {
            Some("gpt2" | "openai-gpt") => last_word(module).starts_with("c_"),
            Some("gpt_oss" | "llama4" | "llama4_text") => module.contains(".experts."),
            _ => false,
        }
    }
}

impl Role {
    /// The M of its matmuls for a batch of tokens, and how many there are on average, if tokens
    /// spread evenly over experts.
    pub fn rows_and_calls(self, tokens: usize) -> (usize, f64) {
        match self {
            Self::Output => (1, 1.0),
            Self::Layer { held, matrices, used } => {
                let rows = tokens.saturating_mul(used);
                (rows.div_ceil(matrices), rows.min(matrices) as f64 * held as f64 / matrices as f64)
            }
        }
    }
}

/// A model that also takes images has its language model's settings one level down.
fn setting<'a>(config: &'a Value, key: &str) -> &'a Value {
    config.get(key).unwrap_or(&config["text_config"][key])
}

fn last_word(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

fn is_output(module: &str) -> bool {
    OUTPUTS.contains(&module) || last_word(module) == "lm_head"
}

/// 7 for `layers.0.mlp.experts.7.up_proj`.
fn expert(module: &str) -> Option<u16> {
    module.split_once(".experts.")?.1.split('.').next()?.parse().ok()
}
