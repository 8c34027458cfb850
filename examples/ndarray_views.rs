//! Multiplies ndarray's views by quantized weights: `cargo run --release --example ndarray_views`.

use anyhow::{Context as _, Result, ensure};
use ndarray::{Array2, ArrayView2, Axis};
use nibblesmith::{Context, Kernel, Packed, Rows, Scheme, formats::Q8_0};

#[derive(Kernel)]
#[kernel(weights = Q8_0)]
struct Linear;

/// `x * w^T` for any view. It is copied only if it is not in row-major order.
fn matmul(x: ArrayView2<f32>, w: &Packed) -> Result<Array2<f32>> {
    let (x, [n, _]) = (x.as_standard_layout(), w.shape());
    let mut y = vec![0.0; x.nrows() * n];
    w.matmul(x.as_slice().context("x is in order")?, &mut y)?;
    Ok(Array2::from_shape_vec((x.nrows(), n), y)?)
}

pub(crate) fn main() -> Result<()> {
    let (m, n, k) = (3, 8, 64);
    let weights = Array2::from_shape_fn((n, k), |(row, column)| ((row * column) as f32).sin());
    let bytes = Q8_0::quantize(weights.as_slice().context("they are in order")?, [n, k])?;
    let w = Linear::pack(&bytes, [n, k])?;

    let wide = Array2::from_shape_fn((m, 2 * k), |(row, column)| ((row + column) as f32).cos());
    let right_half = wide.slice_axis(Axis(1), (k..).into());
    let y = matmul(right_half, &w)?;
    let error = (&y - &right_half.dot(&weights.t())).abs().fold(0.0, |a, b| b.max(a));
    println!("{y:.2}\ndiffers from the product in floats by at most {error:.4}");
    ensure!(error < 0.1, "that is more than 8 bits explain");

    // The same without a copy. A view does not own the gaps between its rows, so borrow the array.
    let rows = Rows::strided(&wide.as_slice().context("it is in order")?[k..], m, wide.ncols());
    let mut again = vec![0.0; m * n];
    Context::new().matmul(&w, rows, &mut again)?;
    ensure!(y.iter().eq(&again), "the two ways differ");
    Ok(())
}
