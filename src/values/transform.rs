//! Vectors and Hadamard matrices around a matrix of weights.

use std::fmt;

use nibblesmith_dsl::ir::transform::{self as ir, Side};

use super::hadamard::{butterflies, hadamard};
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::vectors::Vectors;
use crate::{Error, Result};

/// `y = v * H(W * H(u * x))`: a vector and a block Hadamard matrix on either side of the weights
/// `W`. Each part is optional. It is data of one matrix, and works with any scheme.
///
/// Lengths and blocks are checked where it meets a shape. `docs/transforms.md` is the manual.
///
/// ```
/// use nibblesmith::{Kernel, Scheme, Transform, formats::Q4_0};
///
/// #[derive(Kernel)]
/// #[kernel(weights = Q4_0)]
/// struct Linear;
///
/// // One weight dwarfs the others. Rotating spreads it over the row.
/// let weights: Vec<f32> = (0..128).map(|at| if at == 5 { 100.0 } else { 1.0 }).collect();
/// let transform = Transform::new().input_vector(&Transform::signs(128, 1)).input_hadamard(128);
/// let bytes = Q4_0::quantize_transformed(&weights, [1, 128], &transform, None)?;
/// let w = Linear::pack_transformed(&bytes, &transform, [1, 128])?;
///
/// let mut y = [0.0_f32];
/// w.matmul(&[1.0; 128], &mut y)?;
/// assert!((y[0] - 227.0).abs() < 15.0);
/// # Ok::<(), nibblesmith::Error>(())
/// ```
#[derive(Clone, Default, PartialEq)]
pub struct Transform(pub(crate) ir::Transform);

impl Transform {
    /// The transform that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// With `u`, which has a finite factor for each of the `k` inputs.
    pub fn input_vector(mut self, u: &[f32]) -> Self {
        self.0.input.vector = Some(u.into());
        self
    }

    /// With an `H` on the input. Its `block` is a power of two up to 1024 that divides `k`.
    pub fn input_hadamard(mut self, block: usize) -> Self {
        self.0.input.block = block;
        self
    }

    /// With the input reordered before all else: value `i` comes from column `order[i]` of `x`.
    pub fn input_order(mut self, order: &[u32]) -> Self {
        self.0.order = Some(order.into());
        self
    }

    /// With an `H` on the output. Its `block` is a power of two up to 1024 that divides `n`.
    pub fn output_hadamard(mut self, block: usize) -> Self {
        self.0.output.block = block;
        self
    }

    /// With `v`, which has a finite factor for each of the `n` outputs.
    pub fn output_vector(mut self, v: &[f32]) -> Self {
        self.0.output.vector = Some(v.into());
        self
    }

    /// `len` values of 1 or -1 that follow from `seed`, the same in every release. With them as its
    /// vector, a Hadamard matrix spreads weights out whatever pattern they have.
    pub fn signs(len: usize, seed: u64) -> Vec<f32> {
        // The top bits of SplitMix64.
        let sign = |index: u64| {
            let z = seed.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            if (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 63 == 0 { 1.0 } else { -1.0 }
        };
        (0..len as u64).map(sign).collect()
    }

    /// The `W` with which this transform multiplies by `[n, k]` `weights`. It is what to quantize.
    ///
    /// # Errors
    /// If `weights` or the transform does not fit the shape, a vector holds a zero, or memory is refused.
    pub fn fold(&self, weights: &[f32], shape @ [_, k]: [usize; 2]) -> Result<Vec<f32>> {
        let (ir::Transform { input, output, .. }, mut folded) =
            (&self.0, self.copy(weights, shape)?);
        for (name, side) in [("input", input), ("output", output)] {
            let zero = side.vector.as_ref().and_then(|it| it.iter().position(|&it| it == 0.0));
            if let Some(at) = zero {
                let message =
                    format!("value {at} of the {name}'s vector is 0, which has no inverse");
                return Err(Error::new(message));
            }
        }
        if folded.is_empty() {
            return Ok(folded);
        }
        for (index, (row, given)) in folded.chunks_mut(k).zip(weights.chunks(k)).enumerate() {
            for (at, weight) in row.iter_mut().enumerate() {
                *weight = given[self.0.column(at)] / input.factor(at) / output.factor(index);
            }
            hadamard(Vectors::Plain, input, row);
        }
        mix_rows(&Side { vector: None, ..*output }, &mut folded, k);
        Ok(folded)
    }

    /// The inverse of [`fold`](Self::fold): the `[n, k]` weights that do without a transform what
    /// the `stored` ones do with it.
    ///
    /// # Errors
    /// If `stored` or the transform does not fit the shape, or memory is refused.
    pub fn unfold(&self, stored: &[f32], shape: [usize; 2]) -> Result<Vec<f32>> {
        let mut weights = self.copy(stored, shape)?;
        unfold(&self.0, &mut weights, shape[1])?;
        Ok(weights)
    }

    /// The importance of each column of the [folded](Self::fold) weights, from that of each input,
    /// as [`Scheme::quantize_weighted`](crate::Scheme::quantize_weighted) takes it. It is exact if
    /// the inputs are uncorrelated.
    ///
    /// # Errors
    /// If the input's side of the transform does not fit the length, or a value is negative or not finite.
    pub fn fold_importance(&self, importance: &[f32]) -> Result<Vec<f32>> {
        let (input, k) = (&self.0.input, importance.len());
        let own = ir::Transform { output: Side::default(), ..self.0.clone() };
        own.validate([0, k]).map_err(|error| Error::new(error).about("the importance"))?;
        for (at, value) in importance.iter().enumerate() {
            ensure!(value.is_finite() && *value >= 0.0, "the importance of column {at} is {value}");
        }
        let scaled = |at| importance[own.column(at)] * input.factor(at) * input.factor(at);
        let mut folded = memory::collect((0..k).map(scaled), "the importance")?;
        for run in folded.chunks_mut(input.block) {
            run.fill(run.iter().map(|value| value / input.block as f32).sum());
        }
        Ok(folded)
    }

    fn copy(&self, weights: &[f32], shape @ [n, k]: [usize; 2]) -> Result<Vec<f32>> {
        let len = weights.len();
        ensure!(n.checked_mul(k) == Some(len), "there are {len} weights, not {n} x {k}");
        self.0.validate(shape).map_err(Error::new)?;
        memory::collect(weights.iter().copied(), "the weights")
    }
}

impl fmt::Debug for Transform {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ir::Transform { order, input, output } = &self.0;
        let [u, v] = [input, output].map(|side| side.vector.as_ref().map(|vector| vector.len()));
        let mut fields = f.debug_struct("Transform");
        fields.field("reorders", &order.is_some()).field("input_vector_len", &u);
        fields.field("input_hadamard", &input.block).field("output_hadamard", &output.block);
        fields.field("output_vector_len", &v).finish()
    }
}

/// What a [`Transform`] holds.
pub fn parts(transform: &Transform) -> &ir::Transform {
    &transform.0
}

/// [`Transform::unfold`] in place, for a valid `transform` and rows of `k` weights.
pub(crate) fn unfold(transform: &ir::Transform, weights: &mut [f32], k: usize) -> Result<()> {
    if weights.is_empty() || !transform.is_some() {
        return Ok(());
    }
    mix_rows(&transform.output, weights, k);
    let mut room = memory::zeroed(k, "a row of weights")?;
    weights.chunks_mut(k).for_each(|row| unfold_row(transform, row, &mut room));
    Ok(())
}

/// The input's side of [`unfold`], for one row. `room` is as long.
pub(crate) fn unfold_row(transform: &ir::Transform, row: &mut [f32], room: &mut [f32]) {
    hadamard(Vectors::Plain, &transform.input, row);
    let u = transform.input.vector.as_deref().unwrap_or_default();
    row.iter_mut().zip(u).for_each(|(weight, u)| *weight *= u);
    let Some(order) = &transform.order else { return };
    room.copy_from_slice(row);
    order.iter().zip(room).for_each(|(&column, weight)| row[column as usize] = *weight);
}

/// `vector * H(weights)`, down each of `k` columns.
fn mix_rows(side: &Side, weights: &mut [f32], k: usize) {
    if !side.is_some() {
        return;
    }
    weights.chunks_mut(side.block * k).for_each(|rows| butterflies(rows, k, side.block));
    let norm = side.norm();
    for (index, row) in weights.chunks_mut(k).enumerate() {
        let factor = side.factor(index);
        row.iter_mut().for_each(|weight| *weight = *weight * norm * factor);
    }
}
