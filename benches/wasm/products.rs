//! The products that `compare.mjs` times.

use std::ffi::{CString, c_char};

use nibblesmith::formats::{Q4_0, Q4K, Q6K, Q8_0};
use nibblesmith::{Kernel, Packed, Scheme};

/// Rows of weights that are quantized; the others repeat them.
const DISTINCT_ROWS: usize = 16;

pub struct Product {
    w: Packed,
    x: Vec<f32>,
    y: Vec<f32>,
    description: CString,
}

fn values(len: usize) -> Vec<f32> {
    (0..len as u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 8) as f32 / 8_388_608.0 - 1.0).collect()
}

macro_rules! pack {
    ($scheme:ident, $mode:ident, $n:expr, $k:expr) => {{
        #[derive(Kernel)]
        #[kernel(weights = $scheme, activations = $mode)]
        struct Linear;
        let rows = $scheme::quantize(&values(DISTINCT_ROWS * $k), [DISTINCT_ROWS, $k]).unwrap();
        let w = Linear::pack(&rows.repeat($n / DISTINCT_ROWS), [$n, $k]).unwrap();
        (w, concat!(stringify!($scheme), " ", stringify!($mode)))
    }};
}

/// Null past the last kernel.
#[unsafe(no_mangle)]
pub extern "C" fn create(kernel: usize, m: usize, n: usize, k: usize) -> Option<Box<Product>> {
    let (w, name) = match kernel {
        0 => pack!(Q4_0, i8, n, k),
        1 => pack!(Q4K, i8, n, k),
        2 => pack!(Q6K, i8, n, k),
        3 => pack!(Q8_0, i8, n, k),
        4 => pack!(Q4_0, i16, n, k),
        5 => pack!(Q4_0, f32, n, k),
        _ => return None,
    };
    let description = CString::new(format!("{name} {}", w.variant(m).isa())).unwrap();
    Some(Box::new(Product { w, x: values(m * k), y: vec![0.0; m * n], description }))
}

/// The scheme, the mode and the instruction set.
#[unsafe(no_mangle)]
pub extern "C" fn describe(product: &Product) -> *const c_char {
    product.description.as_ptr()
}

/// Returns the norm of the last few results, by which the builds are compared.
#[unsafe(no_mangle)]
pub extern "C" fn multiply(product: &mut Product) -> f32 {
    product.w.matmul(&product.x, &mut product.y).unwrap();
    product.y.iter().rev().take(DISTINCT_ROWS).map(|y| y * y).sum::<f32>().sqrt()
}

#[unsafe(no_mangle)]
pub extern "C" fn destroy(_: Box<Product>) {}
