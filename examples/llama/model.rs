//! The transformer: its weights, and the way of tokens through them.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use nibblesmith::gguf::{Gguf, Tensor};
use nibblesmith::{Context, Epilogue, Packed};

use crate::attention::{Cache, Heads, LANES, Rotation};

#[derive(Epilogue)]
#[epilogue(y[m][n] + acc)]
struct Residual;

/// Ends the up projection, on an output that holds the gate.
#[derive(Epilogue)]
#[epilogue(silu(y[m][n]) * acc)]
struct Gated;

pub struct Model {
    sizes: Sizes,
    embedding: Packed,
    layers: Vec<Layer>,
    norm: Norm,
    /// Small models use the embedding instead.
    output: Option<Packed>,
    context: Context,
}

struct Layer {
    attention_norm: Norm,
    query: Packed,
    key: Packed,
    value: Packed,
    attention_output: Packed,
    feed_forward_norm: Norm,
    gate: Packed,
    up: Packed,
    down: Packed,
    cache: Cache,
}

#[derive(Clone, Copy)]
struct Sizes {
    layers: usize,
    width: usize,
    feed_forward: usize,
    heads: Heads,
    vocabulary: usize,
    longest_text: usize,
    rotation_base: f32,
    epsilon: f32,
}

impl Model {
    /// Reads `tokens` after those that came before. For each of the last `predictions` of them, it
    /// returns the logits of the token that follows.
    pub fn read(&mut self, tokens: &[usize], predictions: usize) -> Result<Vec<f32>> {
        let Self { sizes, context, .. } = self;
        let Sizes { width, heads, longest_text, .. } = *sizes;
        let start = self.layers[0].cache.length();
        let end = start + tokens.len();
        ensure!(end <= longest_text, "{end} tokens are more than the model's {longest_text}");
        let rotation = Rotation::new(start..end, heads.width, sizes.rotation_base);

        let rows = |length: usize| vec![0.0; tokens.len() * length];
        let [mut x, mut normed, mut q] = [width; 3].map(rows);
        let [mut k, mut v] = [heads.keys * heads.width; 2].map(rows);
        let mut hidden = rows(sizes.feed_forward);
        for (token, row) in tokens.iter().zip(x.chunks_mut(width)) {
            self.embedding.dequantize_row(*token, row)?;
        }

        for layer in &mut self.layers {
            layer.attention_norm.apply(&x, &mut normed);
            let products = [(&layer.query, &mut q), (&layer.key, &mut k), (&layer.value, &mut v)];
            context.matmul_each(&normed, products)?;
            rotation.apply(&mut q);
            rotation.apply(&mut k);
            layer.cache.extend(heads, &k, &v);
            layer.cache.attend(context, heads, &mut q);
            context.matmul_with(&layer.attention_output, &q, Residual, &mut x)?;

            layer.feed_forward_norm.apply(&x, &mut normed);
            context.matmul(&layer.gate, &normed, &mut hidden)?;
            context.matmul_with(&layer.up, &normed, Gated, &mut hidden)?;
            context.matmul_with(&layer.down, &hidden, Residual, &mut x)?;
        }

        let last = (tokens.len() - predictions) * width;
        self.norm.apply(&x[last..], &mut normed[last..]);
        let mut logits = vec![0.0; predictions * sizes.vocabulary];
        let output = self.output.as_ref().unwrap_or(&self.embedding);
        context.matmul(output, &normed[last..], &mut logits)?;
        Ok(logits)
    }

    /// Starts a new text.
    pub fn forget(&mut self) {
        self.layers.iter_mut().for_each(|layer| layer.cache = Cache::default());
    }

    pub fn vocabulary(&self) -> usize {
        self.sizes.vocabulary
    }

    /// `pack` is given the name of each of the file's tensors.
    pub fn load(file: &Gguf, mut pack: impl FnMut(&str) -> Result<Packed>) -> Result<Self> {
        let sizes @ Sizes { width, feed_forward, heads, vocabulary, .. } = Sizes::read(file)?;
        let mut unused: HashSet<&str> = file.tensors().iter().map(Tensor::name).collect();
        let mut matrix = |name: &str, shape: [usize; 2]| {
            let name = format!("{name}.weight");
            let w = pack(&name)?;
            ensure!(w.shape() == shape, "{name} is {:?}, but should be {shape:?}", w.shape());
            unused.remove(&*name);
            Ok(w)
        };

        let mut layers = Vec::new();
        for index in 0..sizes.layers {
            let mut matrix = |name, shape| matrix(&format!("blk.{index}.{name}"), shape);
            layers.push(Layer {
                attention_norm: Norm::new(matrix("attn_norm", [1, width])?, sizes.epsilon)?,
                query: matrix("attn_q", [width, width])?,
                key: matrix("attn_k", [heads.keys * heads.width, width])?,
                value: matrix("attn_v", [heads.keys * heads.width, width])?,
                attention_output: matrix("attn_output", [width, width])?,
                feed_forward_norm: Norm::new(matrix("ffn_norm", [1, width])?, sizes.epsilon)?,
                gate: matrix("ffn_gate", [feed_forward, width])?,
                up: matrix("ffn_up", [feed_forward, width])?,
                down: matrix("ffn_down", [width, feed_forward])?,
                cache: Cache::default(),
            });
        }
        let embedding = matrix("token_embd", [vocabulary, width])?;
        let norm = Norm::new(matrix("output_norm", [1, width])?, sizes.epsilon)?;
        let output = file.tensor("output.weight").map(|_| matrix("output", [vocabulary, width]));
        let output = output.transpose()?;
        // Without its biases or scaled frequencies, a model would run and talk nonsense.
        if let Some(name) = unused.iter().min() {
            bail!("it has the tensor {name}, which a plain Llama lacks");
        }
        Ok(Self { sizes, embedding, layers, norm, output, context: Context::new() })
    }
}

impl Sizes {
    fn read(file: &Gguf) -> Result<Self> {
        let architecture: &str = file.get("general.architecture")?;
        ensure!(architecture == "llama", "its architecture is {architecture}, not llama");
        let scaling = file.get("llama.rope.scaling.type").unwrap_or("none");
        ensure!(scaling == "none", "it scales positions ({scaling}), and this example does not");
        let count = |name| {
            let count: usize = file.get(&format!("llama.{name}"))?;
            ensure!(count > 0, "llama.{name} is 0");
            Ok(count)
        };
        let (width, rotated) = (count("embedding_length")?, count("rope.dimension_count")?);
        let (queries, keys) = (count("attention.head_count")?, count("attention.head_count_kv")?);
        ensure!(queries % keys == 0, "{queries} heads cannot share {keys} keys evenly");
        ensure!(
            queries.checked_mul(rotated) == Some(width) && rotated % LANES == 0,
            "its {queries} heads must fill the width of {width} and each be a multiple of \
             {LANES}, but they rotate {rotated} channels each"
        );
        Ok(Self {
            layers: count("block_count")?,
            width,
            feed_forward: count("feed_forward_length")?,
            heads: Heads { queries, keys, width: rotated },
            vocabulary: file.get::<&[String]>("tokenizer.ggml.tokens")?.len(),
            longest_text: count("context_length")?,
            rotation_base: file.get("llama.rope.freq_base")?,
            epsilon: file.get("llama.attention.layer_norm_rms_epsilon")?,
        })
    }
}

/// Divides each row by its root mean square, and multiplies each column by a gain.
struct Norm {
    gains: Vec<f32>,
    epsilon: f32,
}

impl Norm {
    fn new(row: Packed, epsilon: f32) -> Result<Self> {
        let mut gains = vec![0.0; row.shape()[1]];
        row.dequantize_row(0, &mut gains)?;
        Ok(Self { gains, epsilon })
    }

    fn apply(&self, x: &[f32], y: &mut [f32]) {
        let width = self.gains.len();
        for (x, y) in x.chunks(width).zip(y.chunks_mut(width)) {
            let mut squares = [0.0; LANES];
            for lanes in x.as_chunks::<LANES>().0 {
                squares.iter_mut().zip(lanes).for_each(|(sum, x)| *sum += x * x);
            }
            let scale = (squares.iter().sum::<f32>() / width as f32 + self.epsilon).sqrt().recip();
            for ((y, x), gain) in y.iter_mut().zip(x).zip(&self.gains) {
                *y = x * scale * gain;
            }
        }
    }
}
