//! The definition of each mode's result. Every CPU kernel equals it bit for bit.

use crate::matrix::Matrix;
use crate::record::{RecordLayout, Words};
use crate::signature::{ACTIVATION_MAX, Mode, Signature};

/// `y[m, n] = x[m, k] * w[n, k]^T`, slowly. `read(row, block, lane, words)` writes the record of
/// one block of `w` into a lane.
pub fn matmul(
    signature: &Signature,
    [m, n, k]: [usize; 3],
    x: &[f32],
    read: impl Fn(usize, usize, usize, &mut [Words]),
) -> Vec<f32> {
    let layout = RecordLayout::new(signature.numerics());
    let (block, span) = (signature.numerics().block, signature.span());
    let quantized: Vec<(f32, i32)> = match signature.mode() {
        Mode::F32 => Vec::new(),
        Mode::I8 { group } => {
            (0..m).flat_map(|row| x[row * k..][..k].chunks(group).flat_map(quantize)).collect()
        }
    };
    let (mut words, mut weights, mut y) = (layout.storage(), vec![0.0; block], vec![0.0; m * n]);
    for (column, index) in
        (0..n).flat_map(|column| (0..k / block).map(move |index| (column, index)))
    {
        read(column, index, 0, &mut words);
        let record = layout.record(&words, 0);
        let rows =
            y.iter_mut().skip(column).step_by(n).zip((0..m).map(|row| row * k + index * block));
        if signature.mode() == Mode::F32 {
            record.decode(&mut weights);
            for (acc, at) in rows {
                *acc = weights.iter().zip(&x[at..]).fold(*acc, |acc, (w, x)| w.mul_add(*x, acc));
            }
            continue;
        }
        let level = |i| signature.numerics().level(record.code(i)) as i32 - record.zero(i);
        let scaled: Vec<i32> = (0..block).map(|i| record.scale(i).1 * level(i)).collect();
        let offsets: Vec<i32> = (0..block).filter_map(|i| Some(record.offset(i)?.1)).collect();
        for (acc, at) in rows {
            for first in (0..block).step_by(span) {
                let activations = &quantized[at + first..][..span];
                let dot = |integers: &[i32]| {
                    let products = activations.iter().zip(&integers[first..]);
                    products.map(|((_, a), w)| a * w).sum::<i32>() as f32
                };
                let mut fold = |sum: f32, float: f32| {
                    *acc = sum.mul_add(float * activations[0].0, *acc);
                };
                let centred = record.float_zero(first).map_or(dot(&scaled), |zero| {
                    let sum: i32 = activations.iter().map(|(_, a)| a).sum();
                    zero.mul_add(-sum as f32, dot(&scaled))
                });
                fold(centred, record.scale(first).0);
                if let Some((float, _)) = record.offset(first) {
                    fold(dot(&offsets), float);
                }
            }
        }
    }
    y
}

/// Like [`matmul`], for a matrix whose records count places. `x` has `m` rows of its `k` columns.
pub fn matmul_of(
    signature: &Signature,
    matrix: &Matrix,
    m: usize,
    x: &[f32],
    read: impl Fn(usize, usize, usize, &mut [Words]),
) -> Vec<f32> {
    let places = matrix.places(signature.numerics());
    let placed = |at: usize| matrix.column(at % places).map(|k| x[at / places * matrix.k + k]);
    let x: Vec<f32> = (0..m * places).map(|at| placed(at).unwrap_or(0.0)).collect();
    matmul(&signature.bound_to(matrix), [m, matrix.n, places], &x, read)
}

/// The scale and the code of each activation of one group.
pub(crate) fn quantize(group: &[f32]) -> impl Iterator<Item = (f32, i32)> {
    let limit = ACTIVATION_MAX as f32;
    let peak = group.iter().fold(0.0, |peak, x| x.abs().max(peak));
    let scale = if group.iter().all(|x| x.is_finite()) { peak / limit } else { f32::NAN };
    let code = move |x: f32| {
        if scale > 0.0 { (x / scale).clamp(-limit, limit).round_ties_even() } else { 0.0 }
    };
    group.iter().map(move |x| (scale, code(*x) as i32))
}

/// Whether two results are the same: equal bits, or both NaN, whose bits no CPU promises.
pub fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}
