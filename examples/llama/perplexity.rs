//! Perplexity as `llama-perplexity` measures it.

use anyhow::{Result, ensure};

use crate::model::Llama;

/// Cuts the text into whole windows of `length` tokens. The first half of each is only context.
pub fn measure(model: &mut dyn Llama, tokens: &[usize], length: usize) -> Result<f64> {
    ensure!(tokens.len() >= length, "the text has {} tokens, and needs {length}", tokens.len());
    let mut surprises = Vec::new();
    for window in tokens.chunks_exact(length) {
        let answers = &window[length / 2 + 1..];
        model.forget();
        let logits = model.read(&window[..length - 1], answers.len())?;
        surprises.extend(logits.chunks(model.vocabulary()).zip(answers).map(surprise));
    }
    Ok((surprises.iter().sum::<f64>() / surprises.len() as f64).exp())
}

/// The negative logarithm of the probability of `answer`.
fn surprise((logits, answer): (&[f32], &usize)) -> f64 {
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
    total.ln() - f64::from(logits[*answer] - highest)
}
