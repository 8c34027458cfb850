//! The transformer's weights on any device, and what can be done with them.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use nibblesmith::Epilogue;
use nibblesmith::model::Model;

use crate::sizes::Sizes;

pub trait Llama {
    /// Reads `tokens` after those that came before. For each of the last `predictions` of them, it
    /// returns the logits of the token that follows.
    fn read(&mut self, tokens: &[usize], predictions: usize) -> Result<Vec<f32>>;

    /// Starts a new text.
    fn forget(&mut self);

    fn vocabulary(&self) -> usize;
}

#[derive(Epilogue)]
#[epilogue(y[m][n] + acc)]
pub struct Residual;

#[derive(Epilogue)]
#[epilogue(silu(acc))]
pub struct Silu;

/// `M` is a matrix, and `G` the gains of a norm.
pub struct Weights<M, G> {
    pub sizes: Sizes,
    /// The embedding's name. It is read on the CPU, wherever the rest runs.
    pub embedding: String,
    pub layers: Vec<Layer<M, G>>,
    pub norm: G,
    pub output: M,
    pub output_is_embedding: bool,
}

pub struct Layer<M, G> {
    pub attention_norm: G,
    pub query: M,
    pub key: M,
    pub value: M,
    pub attention_output: M,
    pub feed_forward_norm: G,
    pub gate: M,
    pub up: M,
    pub down: M,
}

impl<M, G> Weights<M, G> {
    /// `pack` is given the name of each matrix, and `store` the gains of each norm.
    pub fn load(
        file: &Model,
        mut pack: impl FnMut(&str) -> Result<M>,
        store: impl Fn(Vec<f32>) -> Result<G>,
    ) -> Result<Self> {
        let sizes @ Sizes { width, feed_forward, heads, vocabulary, .. } = Sizes::read(file)?;
        if let Some(skipped) = file.skipped().first() {
            bail!("cannot use {}: {}", skipped.name(), skipped.reason());
        }
        // Each module has one name in GGUF, and another in Transformers.
        let style = usize::from(file.gguf().is_none());
        let mut used = HashSet::new();
        let mut name = |prefix: &str, names: [&str; 2]| {
            let module = format!("{prefix}{}", names[style]);
            used.insert(module.clone());
            module + ".weight"
        };
        let check = |name: &str, shape: [usize; 2]| {
            let Some(matrix) = file.matrix(name) else { bail!("it has no matrix {name}") };
            let found = matrix.shape();
            ensure!(found == shape, "{name} is {found:?}, but should be {shape:?}");
            Ok(())
        };
        let mut matrix = |name: String, shape| check(&name, shape).and_then(|()| pack(&name));
        let norm = |name: String| {
            let gains = file.dequantize(&name)?;
            ensure!(gains.len() == width, "{name} has {} gains, not {width}", gains.len());
            store(gains)
        };

        let mut layers = Vec::new();
        let (square, narrow) = ([width, width], [heads.keys * heads.width, width]);
        for index in 0..sizes.layers {
            let prefix = format!("{}.{index}.", ["blk", "model.layers"][style]);
            let mut name = |gguf, transformers| name(&prefix, [gguf, transformers]);
            layers.push(Layer {
                attention_norm: norm(name("attn_norm", "input_layernorm"))?,
                query: matrix(name("attn_q", "self_attn.q_proj"), square)?,
                key: matrix(name("attn_k", "self_attn.k_proj"), narrow)?,
                value: matrix(name("attn_v", "self_attn.v_proj"), narrow)?,
                attention_output: matrix(name("attn_output", "self_attn.o_proj"), square)?,
                feed_forward_norm: norm(name("ffn_norm", "post_attention_layernorm"))?,
                gate: matrix(name("ffn_gate", "mlp.gate_proj"), [feed_forward, width])?,
                up: matrix(name("ffn_up", "mlp.up_proj"), [feed_forward, width])?,
                down: matrix(name("ffn_down", "mlp.down_proj"), [width, feed_forward])?,
            });
        }
        let norm = norm(name("", ["output_norm", "model.norm"]))?;
        let embedding = name("", ["token_embd", "model.embed_tokens"]);
        check(&embedding, [vocabulary, width])?;
        let output = name("", ["output", "lm_head"]);
        let output_is_embedding = sizes.is_tied && file.matrix(&output).is_none();
        let output = if output_is_embedding { embedding.clone() } else { output };
        let output = matrix(output, [vocabulary, width])?;

        check_complete(file, &used)?;
        Ok(Self { sizes, embedding, layers, norm, output, output_is_embedding })
    }
}

/// Without its biases or scaled frequencies, a model would run and talk nonsense.
fn check_complete(file: &Model, modules: &HashSet<String>) -> Result<()> {
    for name in file.tensors().iter().map(|tensor| tensor.name()) {
        let is_used = if name.ends_with(".bias") {
            // Some quantizers give every layer a bias of zeros.
            file.dequantize(name)?.iter().all(|bias| *bias == 0.0)
        } else {
            // Old checkpoints store frequencies, which Transformers computes anew as we do.
            name.ends_with(".rotary_emb.inv_freq")
                || name.match_indices('.').any(|(at, _)| modules.contains(&name[..at]))
        };
        ensure!(is_used, "it has the tensor {name}, which a plain Llama lacks");
    }
    Ok(())
}
