//! Weights and activations to check and time with.

use anyhow::{Result, ensure};
use fastrand::Rng;
use nibblesmith::internal::Words;
use nibblesmith_dsl::ir::matrix::{Matrix, PADDING};
use nibblesmith_dsl::ir::numerics::{FloatFormat, Map, Numerics, QUAD};
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout};
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::protocol::TimeSetup;
use crate::problem::shape::Shape;
use crate::scheme::same_numerics;

/// Drawing every block of a large matrix would take longer than timing it.
const DISTINCT_BLOCKS: usize = 61;

/// Writes the record of one block of a matrix into a lane: `(row, block, lane, words)`.
pub type Records = Box<dyn Fn(usize, usize, usize, &mut [Words]) + Sync>;

/// The model's, or else random ones.
pub fn weights_to_time(signature: &Signature, setup: &TimeSetup) -> Result<(Matrix, Records)> {
    let (numerics, shape) = (signature.numerics(), [setup.n, setup.k]);
    let Some(tensor) = &setup.tensor else {
        let mut matrix = matrix(numerics, shape, 1);
        if let Some(origin) = &setup.scheme {
            let (levels, gain) = (matrix.levels, matrix.gain);
            matrix = Matrix { levels, gain, ..origin.open()?.matrix(shape)? };
        }
        let records = coherent(signature, &matrix, random_weights(numerics));
        return Ok((matrix, records));
    };
    let weights = tensor.weights()?;
    ensure!(
        same_numerics(&weights.numerics.wide(), &numerics.wide()),
        "the groups of {:?} need another kernel than those of its scheme's other tensors",
        tensor.layer.name()
    );
    let matrix = weights.matrix.clone();
    Ok((matrix, Box::new(move |row, block, lane, words| weights.read(row, block, lane, words))))
}

/// Weights in order, with all that `numerics` leave to a matrix. `repeat` counts if they repeat.
pub fn matrix(numerics: &Numerics, shape: [usize; 2], repeat: usize) -> Matrix {
    let mut matrix = Matrix { gain: 0.75, ..Matrix::new(shape) };
    if numerics.repeats {
        let format = [FloatFormat::Bf16, FloatFormat::F32, FloatFormat::F16][repeat % 3];
        (matrix.repeat, matrix.formats) = (repeat, [format; 3]);
    }
    if numerics.map == Map::Given {
        let level = |code: u32| (code as f32 * 0.7).sin();
        matrix.levels = (0..1 << numerics.code_bits).map(level).collect();
    }
    matrix
}

/// Places for `k` columns, in any order and among a block of padding.
pub fn shuffled_columns(k: usize, block: usize) -> Vec<u32> {
    let mut columns = Vec::from_iter(0..k as u32);
    columns.resize((k + 1).next_multiple_of(block), PADDING);
    Rng::with_seed(0).shuffle(&mut columns);
    columns
}

/// Makes independent records those of one matrix: blocks that share values get the same ones.
/// A code whose level is not finite would hide the rest of its row, and becomes 0.
pub fn coherent(signature: &Signature, matrix: &Matrix, records: Records) -> Records {
    let (numerics, repeat) = (signature.numerics(), matrix.repeat);
    let (layout, quads) = (RecordLayout::new(numerics), numerics.block / QUAD);
    let scales = layout.scale.float;
    // The blocks that share, and the words that they share.
    let (run, shared) = match signature.mode() {
        Mode::Quantized => (usize::MAX, scales.first..scales.first + numerics.block / scales.group),
        _ if repeat > 1 => (repeat, quads..layout.words),
        _ => (1, 0..0),
    };
    let is_finite = match &numerics.map {
        Map::Floats(levels) => Vec::from_iter(levels.iter().map(|level| level.is_finite())),
        _ => Vec::new(),
    };
    let has_gaps = is_finite.contains(&false);
    Box::new(move |row, block, lane, words| {
        let mut kept = Vec::new();
        if run > 1 {
            records(row, block - block % run, lane, words);
            kept.extend(words[shared.clone()].iter().map(|word| word[lane]));
            kept.truncate(if run == usize::MAX { 1 } else { kept.len() });
        }
        records(row, block, lane, words);
        words[shared.clone()]
            .iter_mut()
            .zip(kept.iter().cycle())
            .for_each(|(word, kept)| word[lane] = *kept);
        for word in words.iter_mut().take(if has_gaps { quads } else { 0 }) {
            let finite = |code: u8| if is_finite[usize::from(code)] { code } else { 0 };
            word[lane] = u32::from_le_bytes(word[lane].to_le_bytes().map(finite));
        }
    })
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
