//! Weights and activations to check and time with.

use anyhow::Result;
use fastrand::Rng;
use nibblesmith::internal::Words;
use nibblesmith_dsl::numerics::Numerics;
use nibblesmith_dsl::panel::PANEL;
use nibblesmith_dsl::record::RecordLayout;

use super::protocol::TimeSetup;
use crate::shape::Shape;

/// Drawing every block of a large matrix would take longer than timing it.
const DISTINCT_BLOCKS: usize = 61;

/// Writes the record of one block of a matrix into a lane: `(row, block, lane, words)`.
pub type Records = Box<dyn Fn(usize, usize, usize, &mut [Words]) + Sync>;

/// The model's, or else random ones.
pub fn weights_to_time(numerics: &Numerics, setup: &TimeSetup) -> Result<Records> {
    let Some(tensor) = &setup.tensor else { return Ok(random_weights(numerics)) };
    let weights = tensor.weights()?;
    Ok(Box::new(move |row, block, lane, words| weights.read(row, block, lane, words)))
}

pub fn random_weights(numerics: &Numerics) -> Records {
    let (layout, mut random) = (RecordLayout::new(numerics), Rng::with_seed(0));
    let mut blocks = vec![layout.storage(); DISTINCT_BLOCKS];
    for words in &mut blocks {
        (0..PANEL).for_each(|lane| layout.synthesize(words, lane, |max| random.u32(..=max)));
    }
    Box::new(move |row, block, lane, words| {
        for (word, source) in words.iter_mut().zip(&blocks[(row / PANEL + block) % DISTINCT_BLOCKS])
        {
            word[lane] = source[row % PANEL];
        }
    })
}

/// Random rows among rows of the greatest and least codes.
pub fn extreme_weights(numerics: &Numerics) -> Records {
    let layout = RecordLayout::new(numerics);
    Box::new(move |row, block, lane, words| {
        let mut random = Rng::with_seed((row as u64) << 32 | block as u64);
        let constant = random.u32(..);
        layout.synthesize(words, lane, |max| match row % 7 {
            1 => max,
            2 => 0,
            3 => max * random.u32(..=1),
            // A table's extremes may be at any code.
            4 => constant % (max + 1),
            _ => random.u32(..=max),
        });
    })
}

/// Random rows among large, zero and wide-ranging ones.
pub fn extreme_activations(Shape { m, k, .. }: Shape) -> Vec<f32> {
    let mut random = Rng::with_seed(0);
    let activation = |index: usize| match index / k % 7 {
        1 => 4096.0,
        2 => -4096.0,
        3 => [-1.0, 1.0][random.usize(..2)],
        4 => 0.0,
        5 => (random.f32() - 0.5) * 2f32.powi(random.i32(-20..20)),
        _ => random.f32() - 0.5,
    };
    (0..m * k).map(activation).collect()
}
