//! The quantizer as a user calls it, on the built-in formats and on schemes of every kind.
#![forbid(unsafe_code)]

mod built_in;
mod codebooks;
#[path = "../common/formats.rs"]
mod formats;
mod ggml;
mod ik;
mod random;
mod refusals;
mod rows;
mod tensors;
mod user;

use fastrand::Rng;
use nibblesmith::Scheme;

/// Values that are about normally distributed, with a deviation of 1.
fn bell(count: usize, seed: u64) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed);
    (0..count).map(|_| (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0).collect()
}

/// The RMS of the errors over that of the values, with a weight for each column.
fn weighted_error(values: &[f32], decoded: &[f32], importance: &[f32]) -> f64 {
    assert_eq!(values.len(), decoded.len());
    let (mut errors, mut squares) = (0.0, 0.0);
    for ((&value, &decoded), &counts) in values.iter().zip(decoded).zip(importance.iter().cycle()) {
        errors += f64::from(counts) * (f64::from(value) - f64::from(decoded)).powi(2);
        squares += f64::from(counts) * f64::from(value).powi(2);
    }
    (errors / squares).sqrt()
}

fn error(values: &[f32], decoded: &[f32]) -> f64 {
    weighted_error(values, decoded, &[1.0])
}

/// What the search makes of any finite weights, including those that `quantize` then refuses.
fn saturate<S: Scheme>(values: &[f32], shape: [usize; 2], importance: Option<&[f32]>) -> Vec<u8> {
    (formats::format::<S>("").quantizer)().saturate(values, shape, importance).unwrap()
}

#[track_caller]
fn assert_no_further_off_than_zeros(format: &formats::Format, values: &[f32], decoded: &[f32]) {
    for (values, decoded) in values.chunks(format.block).zip(decoded.chunks(format.block)) {
        let peak = values.iter().fold(0f32, |peak, value| peak.max(value.abs()));
        let is_near = match peak {
            0.0 => decoded == values,
            ..1e-5 => decoded.iter().all(|weight| weight.abs() < 1e-4),
            _ => error(values, decoded) <= 1.0,
        };
        assert!(is_near, "{}: {values:?} became {decoded:?}", format.name);
    }
}

/// Blocks that are zero, constant, tiny, huge, one-sided, lone spikes, and any finite bits.
fn hard_blocks(block: usize) -> Vec<f32> {
    let (noise, mut rng, mut values) = (bell(block, 5), Rng::with_seed(5), Vec::new());
    for size in [0.0, f32::from_bits(1), 1e-38, 1e-20, 1e-7, 9.0, 1e6, 1e20, 1e37, f32::MAX] {
        let limited = |value: f32| (value * size).clamp(f32::MIN, f32::MAX);
        values.extend([vec![size; block], vec![-size; block]].concat());
        values.extend(noise.iter().map(|&value| limited(value)));
        values.extend(noise.iter().map(|&value| limited(value.abs() + 3.0)));
        values.extend((0..block).map(|i| if i == 1 { -size } else { 0.0 }));
    }
    let any = std::iter::repeat_with(|| f32::from_bits(rng.u32(..)));
    values.extend(any.filter(|value| value.is_finite()).take(2 * block));
    values
}

/// Importances that are far apart, and absent from the first half of the block.
fn hard_importance(block: usize) -> Vec<f32> {
    (0..block).map(|i| if i < block / 2 { 0.0 } else { [f32::MAX, 1e-40, 1.0][i % 3] }).collect()
}
