//! How often a matrix is multiplied. A file does not say, so this goes by the names that llama.cpp
//! and Hugging Face's Transformers use.

use nibblesmith::model::{Matrix, Model, internal};

/// Parts of the last word of the name of a matrix whose rows are looked up.
const LOOKED_UP: [&str; 9] =
    ["embd", "embed", "_emb", "token_types", "rel_b", "wte", "wpe", "attention_bias", "position"];
/// The last word of the name of a token embedding that can serve as the output layer.
const EMBEDDINGS: [&str; 5] = ["token_embd", "embed_tokens", "embed", "wte", "shared"];
const OUTPUTS: [&str; 4] = ["output", "lm_head", "embed_out", "head"];
/// The starts of words that name the parts of a model which see images or sound, or guess later tokens.
const ASIDE: [&str; 10] = [
    "vision",
    "visual",
    "image",
    "audio",
    "mtp",
    "nextn",
    "multi_modal",
    "mm_proj",
    "embed_vision",
    "embed_audio",
];
/// The same in GGUF, as the first word.
const ASIDE_IN_GGUF: [&str; 3] = ["v", "a", "mm"];

#[derive(Clone, Copy)]
pub enum Role {
    /// `held` of `matrices` alike, of which each token meets `used`: experts, heads, or just one.
    Layer { held: usize, matrices: usize, used: usize },
    /// It gives logits, which only the last token of a batch needs.
    Output,
    /// It does not run for the tokens of a text.
    Aside,
}

pub struct Roles {
    is_tied: bool,
    experts_used: Option<usize>,
    /// How many there are, if each has tensors of its own.
    experts: usize,
    /// The layers that every token passes, if the model says. Later ones guess further tokens.
    layers: Option<usize>,
    /// Whether some matrix is not aside. An image model on its own has none.
    has_text: bool,
}

impl Roles {
    pub fn of(model: &Model) -> Self {
        let modules =
            || model.tensors().iter().filter_map(|it| Some(it.name().rsplit_once('.')?.0));
        let setting = |key| internal::find(model.config()?, key);
        let may_tie = setting("tie_word_embeddings").is_none_or(|tied| tied != false);
        let layers = match model.gguf() {
            None => setting("num_hidden_layers")
                .filter(|_| setting("num_nextn_predict_layers").is_some())
                .and_then(|count| count.as_u64()?.try_into().ok()),
            Some(file) => file.get::<&str>("general.architecture").ok().and_then(|architecture| {
                let count = |key| file.get::<usize>(&format!("{architecture}.{key}")).ok();
                count("block_count")?.checked_sub(count("nextn_predict_layers")?)
            }),
        };
        Self {
            is_tied: may_tie && !modules().any(is_output),
            experts_used: model.experts_per_token(),
            experts: modules().filter_map(expert).max().map_or(1, |last| usize::from(last) + 1),
            layers,
            has_text: model.matrices().iter().any(|matrix| !is_aside(matrix.name())),
        }
    }

    /// `None` if its rows are only looked up.
    pub fn role(&self, matrix: &Matrix) -> Option<Role> {
        let module = module(matrix);
        let (word, held) = (last_word(module), matrix.experts().unwrap_or(1));
        let is_embedding = EMBEDDINGS.contains(&word);
        let is_later =
            module.split('.').find_map(|word| word.parse::<usize>().ok()).zip(self.layers);
        let is_aside =
            self.has_text && is_aside(module) || is_later.is_some_and(|(at, count)| at >= count);
        if !is_aside && (is_output(module) || is_embedding && self.is_tied) {
            return Some(Role::Output);
        }
        let is_table = LOOKED_UP.iter().any(|part| word.contains(part)) && !word.contains("proj");
        if is_embedding || is_table && held == 1 {
            return None;
        } else if is_aside {
            return Some(Role::Aside);
        }
        let matrices = if expert(module).is_some() { self.experts } else { held };
        let used = self.experts_used.filter(|_| is_routed(matrix)).unwrap_or(matrices);
        Some(Role::Layer { held, matrices, used: used.clamp(1, matrices) })
    }

    /// Whether a router chooses among `matrix` and its like, but the model does not say how many.
    pub fn lacks_routing(&self, matrix: &Matrix) -> bool {
        self.experts_used.is_none() && is_routed(matrix)
    }
}

impl Role {
    /// The M of its matmuls for a batch of tokens, and how many there are on average, if tokens
    /// spread evenly over experts.
    pub fn rows_and_calls(self, tokens: usize) -> (usize, f64) {
        match self {
            Self::Output => (1, 1.0),
            Self::Aside => (tokens, 0.0),
            Self::Layer { held, matrices, used } => {
                let rows = tokens.saturating_mul(used);
                (rows.div_ceil(matrices), rows.min(matrices) as f64 * held as f64 / matrices as f64)
            }
        }
    }
}

fn module(matrix: &Matrix) -> &str {
    matrix.name().strip_suffix(".weight").unwrap_or(matrix.name())
}

/// The last that is no number.
fn last_word(module: &str) -> &str {
    module.rsplit('.').find(|word| word.parse::<usize>().is_err()).unwrap_or(module)
}

fn is_output(module: &str) -> bool {
    OUTPUTS.contains(&module) || last_word(module) == "lm_head"
}

fn is_aside(module: &str) -> bool {
    module.split('.').next().is_some_and(|first| ASIDE_IN_GGUF.contains(&first))
        || module.split('.').any(|word| ASIDE.iter().any(|start| word.starts_with(start)))
}

/// A stack in an attention layer has heads, all of which every token meets.
fn is_routed(matrix: &Matrix) -> bool {
    let module = module(matrix);
    let has_heads =
        (module.contains("attn") || module.contains("attention")) && !module.contains("expert");
    matrix.experts().is_some_and(|count| count > 1) && !has_heads || expert(module).is_some()
}

/// 7 for `layers.0.mlp.experts.7.up_proj`.
fn expert(module: &str) -> Option<u16> {
    module.split_once(".experts.")?.1.split('.').next()?.parse().ok()
}
