//! How far a GPU's result may be from exact arithmetic. `docs/gpu.md` states the same in words.

use super::Element;
use crate::ir::conv::{Geometry, position, positions};
use crate::ir::matrix::Matrix;
use crate::ir::numerics::Map;
use crate::ir::record::{RecordLayout, Words};
use crate::ir::reference;
use crate::ir::signature::{Mode, Signature};
use crate::ir::transform::Side;

/// What a kernel rounds before it multiplies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    /// In the mode `i8` the activations, to the CPU's codes. In the others, nothing.
    OfMode,
    /// Nothing, in any mode.
    Nothing,
    /// Each scaled weight, to this type.
    Weights(Element),
}

/// One element of the result.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expected {
    /// The product of the weights and the activations, which [`Rounding::OfMode`] may quantize first.
    pub value: f64,
    /// The error that an `f32` result may have.
    pub tolerance: f64,
}

impl Expected {
    /// Whether `got` is right, after rounding to `output`. Where the value is not finite, `got`
    /// must not be.
    pub fn admits(self, got: f32, output: Element) -> bool {
        let (relative, least, greatest) = match output {
            Element::F16 => (2f64.powi(-11), 2f64.powi(-25), 65504.0),
            Element::Bf16 => (2f64.powi(-8), 0.0, f32::from_bits(0x7f7f_0000)),
            _ => (0.0, 0.0, f32::MAX),
        };
        let (got, reach) = (f64::from(got), self.value.abs() + self.tolerance);
        if !self.value.is_finite() {
            return !got.is_finite();
        }
        if got.is_infinite() {
            return self.value * got.signum() + self.tolerance > f64::from(greatest);
        }
        (got - self.value).abs() <= self.tolerance + (relative * reach).max(least)
    }

    /// Admits what either admits, and what lies between.
    pub fn or(self, other: Self) -> Self {
        let tolerance =
            (self.value - other.value).abs() / 2.0 + self.tolerance.max(other.tolerance);
        Self { value: (self.value + other.value) / 2.0, tolerance }
    }

    /// Whether `code` is the nearest in `range` to a value that is right.
    pub fn admits_code(self, code: i32, scale: f32, zero_point: i32, range: [i32; 2]) -> bool {
        let ([low, high], scale) = (range.map(f64::from), f64::from(scale));
        let exact = self.value / scale + f64::from(zero_point);
        // Dividing and adding the zero point round too.
        let reach = 0.5 + self.tolerance / scale.abs() + 1e-4;
        let [least, greatest] = [exact - reach, exact + reach].map(|end| end.clamp(low, high));
        (least..=greatest).contains(&code.into())
    }
}

/// `y[m, n]`, with the arguments of [`reference::matmul`], and the
/// [rounding](super::Variant::rounding) of the variant.
fn matmul(
    signature: &Signature,
    rounding: Rounding,
    [m, n, k]: [usize; 3],
    x: &[f32],
    read: impl Fn(usize, usize, usize, &mut [Words]),
) -> Vec<Expected> {
    let numerics = signature.numerics();
    let x: Vec<f64> = match signature.mode() {
        Mode::I8 { group } if rounding == Rounding::OfMode => (0..m)
            .flat_map(|row| x[row * k..][..k].chunks(group).flat_map(reference::quantize))
            .map(|(scale, code)| f64::from(scale) * f64::from(code))
            .collect(),
        _ => x.iter().map(|&x| x.into()).collect(),
    };
    let is_plain = matches!(numerics.map, Map::Plain(_));
    let codes = 0..if numerics.has_byte_codes() { 1 << numerics.code_bits } else { 0 };
    let levels = codes.filter(|_| numerics.map != Map::Rows).map(|code| numerics.level(code).abs());
    let computed = numerics.decoding.computed().map_or(0.0, |computed| computed.peak());
    let peak = levels.filter(|level| level.is_finite()).fold(computed, f32::max);
    let relative = 2f64.powi(-15) + k as f64 * 2f64.powi(-24);
    // Below these, a GPU may flush to zero.
    let (least_x, least_term) = (2f64.powi(-100), 2f64.powi(-126));
    // What rounding a weight may cost: a share of the weight, and in `f16`, whose exponents follow
    // the row, a share of the row's greatest size.
    let (of_weight, of_row, least_weight) = match rounding {
        Rounding::Weights(Element::F16) => (2f64.powi(-11), 2f64.powi(-26), 2f64.powi(-115)),
        Rounding::Weights(_) => (2f64.powi(-8), 0.0, 2f64.powi(-115)),
        _ => (0.0, 0.0, 0.0),
    };

    let layout = RecordLayout::new(numerics);
    let (mut words, mut y) = (layout.storage(), vec![Expected::default(); m * n]);
    let (mut weights, mut sizes) = (vec![0.0; k], vec![0.0; k]);
    for column in 0..n {
        for block in 0..k / numerics.block {
            read(column, block, 0, &mut words);
            let (record, first) = (layout.record(&words, 0), block * numerics.block);
            record.decode(&mut weights[first..]);
            let own = (0..layout.levels.len() as u32).map(|code| record.level(code).abs());
            let peak = own.fold(peak, f32::max);
            let size = |(float, small): (f32, i32)| (f64::from(float) * f64::from(small)).abs();
            for i in 0..numerics.block {
                let zero = record.float_zero(i).unwrap_or(record.zero(i) as f32);
                let level = match is_plain {
                    true => f64::from(weights[first + i].abs()) + least_x,
                    false => f64::from(peak) + f64::from(zero.abs()),
                };
                sizes[first + i] =
                    size(record.scale(i)) * level + record.offset(i).map_or(0.0, size);
            }
        }
        let floor = least_weight + of_row * sizes.iter().copied().fold(0.0, f64::max);
        for row in 0..m {
            let (x, mut value, mut size, mut rounded) = (&x[row * k..][..k], 0.0, 0.0, 0.0);
            for i in 0..k {
                value += x[i] * f64::from(weights[i]);
                size += (x[i].abs() + least_x) * sizes[i];
                rounded +=
                    (x[i].abs() + least_x) * (of_weight * f64::from(weights[i].abs()) + floor);
            }
            y[row * n + column] =
                Expected { value, tolerance: relative * size + rounded + k as f64 * least_term };
        }
    }
    y
}

/// What any variant that takes the weights exactly may give, from the `sums` for each rounding.
pub fn with_exact_weights(
    signature: &Signature,
    sums: impl Fn(Rounding) -> Vec<Expected>,
) -> Vec<Expected> {
    let own = sums(Rounding::OfMode);
    if !matches!(signature.mode(), Mode::I8 { .. }) {
        return own;
    }
    own.into_iter().zip(sums(Rounding::Nothing)).map(|(own, floats)| own.or(floats)).collect()
}

/// `y[m, n]` for a variant with this [rounding](super::Variant::rounding), with the arguments of
/// [`reference::matmul_of`].
pub fn matmul_with(
    signature: &Signature,
    rounding: Rounding,
    matrix: &Matrix,
    m: usize,
    x: &[f32],
    read: impl Fn(usize, usize, usize, &mut [Words]),
) -> Vec<Expected> {
    assert!(!matrix.transform.is_some(), "`transformed` takes a matrix with a transform");
    let places = matrix.places(signature.numerics());
    let (x, scale) = (matrix.placed(places, m, x), f64::from(matrix.tensor_scale));
    let scaled = |Expected { value, tolerance }| {
        let (value, tolerance) = (value * scale, tolerance * scale.abs());
        // The product rounds too, and may be flushed to zero.
        let rounding = (value.abs() + tolerance) * 2f64.powi(-24) + 2f64.powi(-126);
        Expected { value, tolerance: tolerance + if scale == 1.0 { 0.0 } else { rounding } }
    };
    let sums = matmul(&signature.bound_to(matrix), rounding, [m, matrix.n, places], &x, read);
    sums.into_iter().map(scaled).collect()
}

/// What the output's `side` of a transform makes of rows of `n` sums.
pub fn transformed(side: &Side, sums: &[Expected], n: usize) -> Vec<Expected> {
    if !side.is_some() {
        return sums.into();
    }
    // Each stage of butterflies rounds, and so do the norm, the vector and the tensor's scale.
    let rounding = f64::from(side.block.ilog2() + 4) * 2f64.powi(-24);
    let result = |at: usize| {
        let (own, mut sum) = (at % side.block, Expected::default());
        for (other, Expected { value, tolerance }) in
            sums[at - own..][..side.block].iter().enumerate()
        {
            sum.value += if (own & other).count_ones().is_multiple_of(2) { *value } else { -value };
            sum.tolerance += tolerance + rounding * (value.abs() + tolerance);
        }
        let factor = f64::from(side.factor(at % n)) / (side.block as f64).sqrt();
        let tolerance = sum.tolerance * factor.abs() + 2f64.powi(-120);
        Expected { value: sum.value * factor, tolerance }
    };
    (0..sums.len()).map(result).collect()
}

/// A convolution's sums, which lie as `geometry` says, like `x`. Each group is a product.
pub fn conv(
    signature: &Signature,
    geometry: &Geometry,
    matrix: &Matrix,
    x: &[f32],
    read: impl Fn(usize, usize, usize, &mut [Words]),
) -> Vec<Expected> {
    let (filter, [m, n, k]) = (&geometry.filter, geometry.product());
    let (from, to) = (geometry.input_strides(), geometry.output_strides());
    let pixels: usize = geometry.output.iter().product();
    let matrix = Matrix { n, ..matrix.clone() };
    let mut y = vec![Expected::default(); geometry.output_len()];
    for group in 0..filter.groups {
        let mut patches = vec![0.0; m * k];
        for (row, patch) in patches.chunks_mut(k).enumerate() {
            for tap in positions(filter.axes.map(|axis| axis.taps)) {
                let Some(pixel) = geometry.source(position(geometry.output, row % pixels), tap)
                else {
                    continue;
                };
                for channel in 0..filter.group_inputs {
                    let at = from.at(row / pixels, pixel, group * filter.group_inputs + channel);
                    patch[filter.column(channel, tap)] = x[at];
                }
            }
        }
        let sums = with_exact_weights(signature, |rounding| {
            matmul_with(signature, rounding, &matrix, m, &patches, |row, block, lane, words| {
                read(group * n + row, block, lane, words);
            })
        });
        for (at, sum) in sums.into_iter().enumerate() {
            y[to.at(at / n / pixels, at / n % pixels, group * n + at % n)] = sum;
        }
    }
    y
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_and_overflow_of_the_output_are_admitted_and_nothing_more() {
        let near = Expected { value: 1000.3, tolerance: 0.01 };
        assert!(near.admits(1000.305, Element::F32) && !near.admits(1000.5, Element::F32));
        assert!(near.admits(1000.5, Element::F16) && !near.admits(1001.0, Element::F16));
        assert!(!near.admits(f32::NAN, Element::F32) && !near.admits(f32::INFINITY, Element::F16));
        let large = Expected { value: -1e5, tolerance: 1.0 };
        assert!(large.admits(f32::NEG_INFINITY, Element::F16));
        assert!(!large.admits(f32::INFINITY, Element::F16));
        let undefined = Expected { value: f64::NAN, tolerance: f64::NAN };
        assert!(undefined.admits(f32::NAN, Element::F32) && !undefined.admits(0.0, Element::F32));
    }

    #[test]
    fn only_a_value_beside_a_tie_admits_two_codes() {
        let codes = |value, tolerance| {
            let admitted =
                |code: &i32| Expected { value, tolerance }.admits_code(*code, 0.5, 3, [0, 9]);
            Vec::from_iter((-1..11).filter(admitted))
        };
        assert_eq!(codes(1.2, 0.01), [5]);
        assert_eq!(codes(1.2, 0.06), [5, 6]);
        assert_eq!([codes(-50.0, 0.1), codes(50.0, 0.1)], [[0], [9]]);
    }
}
