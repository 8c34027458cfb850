//! `nibblesmith::model`: each matrix is read as its model means it, or is left out with the reason.

mod claims;
mod exl3;
mod experts;
mod files;
mod forks;
mod layouts;
mod left_out;
mod mutated;
mod parts;
mod transforms;
mod written;

use nibblesmith::formats::{Bf16, F16, F32, Mxfp4, Nvfp4, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Tq1_0};
use nibblesmith::model::Model;
use nibblesmith::{Kernel, Packed};

#[derive(Kernel)]
#[kernel(weights = [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Tq1_0, Mxfp4, Nvfp4, F16, Bf16, F32, checkpoints])]
#[tiling(m = 1)]
struct Linear;

/// The rows of `packed`, as a look-up gives them.
fn rows(packed: &Packed) -> Vec<f32> {
    let [n, k] = packed.shape();
    let mut all = vec![0.0; n * k];
    all.chunks_mut(k.max(1))
        .enumerate()
        .for_each(|(row, out)| packed.dequantize_row(row, out).unwrap());
    all
}

/// Checks that a look-up in `packed` gives `weights`, and that a product agrees with them.
#[track_caller]
fn assert_holds(packed: &Packed, weights: &[f32]) {
    assert!(rows(packed) == weights, "{packed:?}");
    let [n, k] = packed.shape();
    let (x, mut y) = (Vec::from_iter((0..k).map(|at| (at % 7) as f32 - 2.5)), vec![f32::NAN; n]);
    packed.matmul(&x, &mut y).unwrap();
    for (row, y) in weights.chunks(k.max(1)).zip(y) {
        let terms = || row.iter().zip(&x).map(|(w, x)| f64::from(w * x));
        let (sum, size) = (terms().sum::<f64>(), terms().map(f64::abs).sum::<f64>());
        assert!((f64::from(y) - sum).abs() <= 1e-4 * size, "{y} is not {sum} in {packed:?}");
    }
}

/// Checks the shape of a matrix, and its weights both as they decode and as they are packed.
#[track_caller]
fn assert_reads(model: &Model, name: &str, shape: [usize; 2], expected: &[f32]) {
    let weights = model.dequantize(name).unwrap();
    assert_eq!(model.matrix(name).unwrap().shape(), shape, "{name}");
    assert_eq!(weights.len(), expected.len(), "{name}");
    let peak = expected.iter().fold(0.0, |peak, value| value.abs().max(peak));
    let wrong =
        weights.iter().zip(expected).position(|(a, b)| (a - b).abs() > 1e-6 * peak || a.is_nan());
    assert!(
        peak > 0.0 && wrong.is_none(),
        "{name}: {:?}",
        wrong.map(|at| (at, weights[at], expected[at]))
    );
    let experts = Linear::load_experts(model, name).unwrap();
    assert_eq!(experts.len(), model.matrix(name).unwrap().experts().unwrap_or(1));
    for (packed, weights) in experts.iter().zip(weights.chunks(shape[0] * shape[1])) {
        assert_holds(packed, weights);
    }
}
