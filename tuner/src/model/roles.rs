//! What a tensor is used for. A file does not say, so this goes by llama.cpp's names.

use nibblesmith::gguf::{Gguf, Tensor};

/// Parts of the names of matrices that are looked up, convolved or applied elementwise.
const NOT_MULTIPLIED: [&str; 8] =
    ["token_embd", "position_embd", "pos_embd", "token_types", "norm", "conv", "rel_b", "lerp"];

#[derive(Clone, Copy)]
pub enum Role {
    /// A stack of matrices, of which each token meets `used`: experts, heads, or just one.
    Layer { matrices: usize, used: usize },
    /// It gives logits, which only the last token of a batch needs.
    Output,
}

impl Role {
    /// `None` for a tensor that is not the weights of a matmul.
    pub fn of(tensor: &Tensor, file: &Gguf) -> Option<Self> {
        let name = tensor.name().strip_suffix(".weight")?;
        let [stack @ .., _, _] = tensor.shape() else { return None };
        if tensor.shape().contains(&0) {
            return None;
        }
        let is_tied = name == "token_embd" && file.tensor("output.weight").is_none();
        if name == "output" || is_tied {
            return Some(Self::Output);
        }
        if NOT_MULTIPLIED.iter().any(|part| name.contains(part)) {
            return None;
        }
        let matrices = stack.iter().product();
        let routed = experts_used(file).filter(|_| name.ends_with("exps"));
        Some(Self::Layer { matrices, used: routed.unwrap_or(matrices).clamp(1, matrices) })
    }

    /// The M of its matmuls for a batch of tokens, and how many there are, if tokens spread
    /// evenly over experts.
    pub fn rows_and_calls(self, tokens: usize) -> (usize, usize) {
        match self {
            Self::Output => (1, 1),
            Self::Layer { matrices, used } => {
                let rows = tokens.saturating_mul(used);
                (rows.div_ceil(matrices), rows.min(matrices))
            }
        }
    }
}

fn experts_used(file: &Gguf) -> Option<usize> {
    let architecture = file.value("general.architecture")?.as_str()?;
    file.value(&format!("{architecture}.expert_used_count"))?.as_u64()?.try_into().ok()
}
