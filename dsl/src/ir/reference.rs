//! The definition of each mode's result. Every CPU kernel equals it bit for bit.

use super::matrix::Matrix;
use super::record::{Record, RecordLayout, Words};
use super::signature::{ACTIVATION_MAX, Mode, Signature};

/// `y[m, n] = x[m, k] * w[n, k]^T`, slowly. `read(row, block, lane, words)` writes the record of
/// one block of `w` into a lane. [`Mode::Quantized`] takes `x as i8` as codes of scale 1.
pub fn matmul(
    signature: &Signature,
    [m, n, k]: [usize; 3],
    x: &[f32],
    read: impl Fn(usize, usize, usize, &mut [Words]),
) -> Vec<f32> {
    let (layout, mode) = (RecordLayout::new(signature.numerics()), signature.mode());
    if mode == Mode::Quantized {
        let codes: Vec<i32> = x.iter().map(|&x| (x as i8).into()).collect();
        return matmul_quantized(signature, &Matrix::new([n, k]), m, &codes, 1.0, read);
    }
    let (block, span) = (signature.numerics().block, signature.span());
    let quantized: Vec<(f32, i32)> = match mode.group().zip(mode.peak()) {
        None => Vec::new(),
        Some((group, peak)) => (0..m)
            .flat_map(|row| x[row * k..][..k].chunks(group))
            .flat_map(|group| quantize_to(peak, group))
            .collect(),
    };
    let (mut words, mut weights, mut y) = (layout.storage(), vec![0.0; block], vec![0.0; m * n]);
    for (column, index) in
        (0..n).flat_map(|column| (0..k / block).map(move |index| (column, index)))
    {
        read(column, index, 0, &mut words);
        let record = layout.record(&words, 0);
        let rows =
            y.iter_mut().skip(column).step_by(n).zip((0..m).map(|row| row * k + index * block));
        if mode == Mode::F32 {
            record.decode(&mut weights);
            for (acc, at) in rows {
                *acc = weights.iter().zip(&x[at..]).fold(*acc, |acc, (w, x)| fma(*w, *x, acc));
            }
            continue;
        }
        let is_wide = matches!(mode, Mode::I16 { .. });
        let level = |i| signature.numerics().level(record.code(i)) as i32 - record.zero(i);
        let small = |i| if is_wide { 1 } else { record.scale(i).1 };
        let levels: Vec<i32> = (0..block).map(|i| small(i) * level(i)).collect();
        let offsets: Vec<i32> = (0..block).filter_map(|i| Some(record.offset(i)?.1)).collect();
        for (acc, at) in rows {
            for first in (0..block).step_by(span) {
                let span = Span { record, first, activations: &quantized[at + first..][..span] };
                *acc = if is_wide {
                    span.fold_i16(*acc, &levels)
                } else {
                    span.fold_i8(*acc, &levels, &offsets)
                };
            }
        }
    }
    y
}

/// Weights from `first` on whose products are summed in integers. Slices of integers are a block's.
struct Span<'a> {
    record: Record<'a>,
    first: usize,
    /// The scale and the code of each.
    activations: &'a [(f32, i32)],
}

impl Span<'_> {
    fn dot(&self, integers: &[i32]) -> f32 {
        let products = self.activations.iter().zip(&integers[self.first..]);
        products.map(|((_, a), w)| a * w).sum::<i32>() as f32
    }

    fn sum(&self) -> i32 {
        self.activations.iter().map(|(_, a)| a).sum()
    }

    fn centred(&self, levels: &[i32]) -> f32 {
        let (dot, zero) = (self.dot(levels), self.record.float_zero(self.first));
        zero.map_or(dot, |zero| fma(zero, -self.sum() as f32, dot))
    }

    fn fold_i8(&self, acc: f32, levels: &[i32], offsets: &[i32]) -> f32 {
        let step = self.activations[0].0;
        let acc = fma(self.centred(levels), self.record.scale(self.first).0 * step, acc);
        let offset = self.record.offset(self.first);
        offset.map_or(acc, |(float, _)| fma(self.dot(offsets), float * step, acc))
    }

    fn fold_i16(&self, acc: f32, levels: &[i32]) -> f32 {
        let step = self.activations[0].0;
        let product = |(float, small): (f32, i32)| float * small as f32;
        let acc = fma(self.centred(levels), product(self.record.scale(self.first)) * step, acc);
        let offset = self.record.offset(self.first).map(product);
        offset.map_or(acc, |offset| fma(self.sum() as f32 * step, offset, acc))
    }
}

/// The result of [`Mode::Quantized`]. `centred` has `m` rows of `matrix.k` codes less their zero
/// point. A row's scale is that of its first block.
pub fn matmul_quantized(
    signature: &Signature,
    matrix: &Matrix,
    m: usize,
    centred: &[i32],
    x_scale: f32,
    read: impl Fn(usize, usize, usize, &mut [Words]),
) -> Vec<f32> {
    let numerics = signature.numerics().bound_to(matrix);
    let layout = RecordLayout::new(&numerics);
    let (mut words, mut y) = (layout.storage(), vec![0.0; m * matrix.n]);
    for column in 0..matrix.n {
        let (mut scale, mut levels) = (None, vec![0; matrix.k]);
        for block in 0..matrix.places(&numerics) / numerics.block {
            read(column, block, 0, &mut words);
            let record = layout.record(&words, 0);
            scale.get_or_insert(record.scale(0).0);
            for i in 0..numerics.block {
                if let Some(k) = matrix.column(block * numerics.block + i) {
                    levels[k] = numerics.level(record.code(i)) as i32;
                }
            }
        }
        for row in 0..m {
            let sum: i32 = levels.iter().zip(&centred[row * matrix.k..]).map(|(w, x)| w * x).sum();
            y[row * matrix.n + column] =
                sum as f32 * x_scale * scale.unwrap_or(0.0) * matrix.tensor_scale;
        }
    }
    matrix.transform.outputs(&mut y, matrix.n);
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
    let x = matrix.placed(places, m, &matrix.transform.inputs(x, matrix.k));
    let sums = matmul(&signature.bound_to(matrix), [m, matrix.n, places], &x, read);
    let mut y = Vec::from_iter(sums.into_iter().map(|sum| sum * matrix.tensor_scale));
    matrix.transform.outputs(&mut y, matrix.n);
    y
}

/// The scale and the 8-bit code of each activation of one group.
pub(crate) fn quantize(group: &[f32]) -> impl Iterator<Item = (f32, i32)> {
    quantize_to(ACTIVATION_MAX, group)
}

/// Quantizes a group of activations to codes of at most `limit` in magnitude.
pub(crate) fn quantize_to(limit: i32, group: &[f32]) -> impl Iterator<Item = (f32, i32)> {
    let limit = limit as f32;
    let peak = group.iter().fold(0.0, |peak, x| x.abs().max(peak));
    let scale = if group.iter().all(|x| x.is_finite()) { peak / limit } else { f32::NAN };
    let code = move |x: f32| {
        if scale > 0.0 { (x / scale).clamp(-limit, limit).round_ties_even() } else { 0.0 }
    };
    group.iter().map(move |x| (scale, code(*x) as i32))
}

/// `a * b + c`, rounded once. WebAssembly has no such instruction, so there it is rounded twice,
/// or with relaxed SIMD as the engine likes.
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    #[cfg(target_feature = "relaxed-simd")]
    return {
        use core::arch::wasm32::{f32x4_extract_lane, f32x4_relaxed_madd, f32x4_splat};
        f32x4_extract_lane::<0>(f32x4_relaxed_madd(f32x4_splat(a), f32x4_splat(b), f32x4_splat(c)))
    };
    #[cfg(not(target_feature = "relaxed-simd"))]
    if cfg!(target_arch = "wasm32") {
        a * b + c
    } else if cfg!(all(windows, target_env = "gnu")) {
        // MinGW's `fmaf` rounds wrongly.
        fma_in_doubles(a, b, c)
    } else {
        a.mul_add(b, c)
    }
}

/// The product is exact in `f64`, and a sum that is rounded to odd there can be rounded again.
#[cfg(not(target_feature = "relaxed-simd"))]
fn fma_in_doubles(a: f32, b: f32, c: f32) -> f32 {
    let (product, c) = (f64::from(a) * f64::from(b), f64::from(c));
    let sum = product + c;
    let error = (product - (sum - (sum - product))) + (c - (sum - product));
    if error.abs() > 0.0 {
        let toward_zero = sum.to_bits() - u64::from((error < 0.0) != (sum < 0.0));
        return f64::from_bits(toward_zero | 1) as f32;
    }
    sum as f32
}

/// Whether two results are the same: equal bits, or both NaN, whose bits no CPU promises.
pub fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_fma_in_doubles_rounds_once() {
        // The last two multiply to a tie, which a tiny addend must break.
        let (least, tie) = (f32::from_bits(1), 1.0 + 2f32.powi(-12));
        let values = [0.0, least, 1e-30, 1e-20, 0.1, 3.0, f32::MAX, f32::INFINITY, tie, 4.0 * tie];
        let all = || values.into_iter().flat_map(|value| [value, -value]);
        for (a, b) in all().flat_map(|a| all().map(move |b| (a, b))) {
            for c in all() {
                assert!(same(fma_in_doubles(a, b, c), a.mul_add(b, c)), "{a:e} * {b:e} + {c:e}");
            }
        }
    }
}
