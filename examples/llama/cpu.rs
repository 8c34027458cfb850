//! The way of tokens through the transformer, on the CPU.

use anyhow::{Result, ensure};
use nibblesmith::model::Model;
use nibblesmith::{Context, Packed};

use crate::attention::{Cache, LANES, Rotation};
use crate::model::{Llama, Residual, Silu, Weights};
use crate::sizes::Sizes;

pub struct Cpu {
    weights: Weights<Packed, Vec<f32>>,
    /// Small models have one matrix for the embedding and the output.
    embedding: Option<Packed>,
    caches: Vec<Cache>,
    context: Context,
}

impl Cpu {
    /// `pack` is given the name of each matrix.
    pub fn load(file: &Model, mut pack: impl FnMut(&str) -> Result<Packed>) -> Result<Self> {
        let weights = Weights::load(file, &mut pack, Ok)?;
        let embedding = (!weights.output_is_embedding).then(|| pack(&weights.embedding));
        let caches = weights.layers.iter().map(|_| Cache::default()).collect();
        Ok(Self { embedding: embedding.transpose()?, weights, caches, context: Context::new() })
    }
}

impl Llama for Cpu {
    fn read(&mut self, tokens: &[usize], predictions: usize) -> Result<Vec<f32>> {
        let Self { weights, embedding, caches, context } = self;
        let sizes @ Sizes { width, heads, longest_text, epsilon, .. } = weights.sizes;
        let start = caches[0].length();
        let end = start + tokens.len();
        ensure!(end <= longest_text, "{end} tokens are more than the model's {longest_text}");
        let rotation = Rotation::new(start..end, heads.width, sizes.rotation_base);

        let rows = |length: usize| vec![0.0; tokens.len() * length];
        let [mut x, mut normed, mut q] = [width; 3].map(rows);
        let [mut k, mut v] = [heads.keys * heads.width; 2].map(rows);
        let mut hidden = rows(sizes.feed_forward);
        for (token, row) in tokens.iter().zip(x.chunks_mut(width)) {
            embedding.as_ref().unwrap_or(&weights.output).dequantize_row(*token, row)?;
        }

        for (layer, cache) in weights.layers.iter().zip(caches) {
            normalize(&x, &layer.attention_norm, epsilon, &mut normed);
            let products = [(&layer.query, &mut q), (&layer.key, &mut k), (&layer.value, &mut v)];
            context.matmul_each(&normed, products)?;
            rotation.apply(sizes.pairing, &mut q);
            rotation.apply(sizes.pairing, &mut k);
            cache.extend(heads, &k, &v);
            cache.attend(context, heads, &mut q);
            context.matmul_with(&layer.attention_output, &q, Residual, &mut x)?;

            normalize(&x, &layer.feed_forward_norm, epsilon, &mut normed);
            context.matmul_gated(&normed, (&layer.gate, Silu), (&layer.up, ()), &mut hidden)?;
            context.matmul_with(&layer.down, &hidden, Residual, &mut x)?;
        }

        let last = (tokens.len() - predictions) * width;
        normalize(&x[last..], &weights.norm, epsilon, &mut normed[last..]);
        let mut logits = vec![0.0; predictions * sizes.vocabulary];
        context.matmul(&weights.output, &normed[last..], &mut logits)?;
        Ok(logits)
    }

    fn forget(&mut self) {
        self.caches.fill_with(Cache::default);
    }

    fn vocabulary(&self) -> usize {
        self.weights.sizes.vocabulary
    }
}

/// Divides each row by its root mean square, and multiplies each column by a gain.
fn normalize(x: &[f32], gains: &[f32], epsilon: f32, y: &mut [f32]) {
    let width = gains.len();
    for (x, y) in x.chunks(width).zip(y.chunks_mut(width)) {
        let mut squares = [0.0; LANES];
        for lanes in x.as_chunks::<LANES>().0 {
            squares.iter_mut().zip(lanes).for_each(|(sum, x)| *sum += x * x);
        }
        let scale = (squares.iter().sum::<f32>() / width as f32 + epsilon).sqrt().recip();
        for ((y, x), gain) in y.iter_mut().zip(x).zip(gains) {
            *y = x * scale * gain;
        }
    }
}
