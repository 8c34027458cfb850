//! IREE's quantization, and its grouped matmul with and without 16-bit reassociation.

use nibblesmith::formats::Grouped;
use nibblesmith::{Kernel, Packed, TensorScheme};
use serde_json::from_value;

use crate::affine;
use crate::affine_cases::Scalar;
use crate::case::Case;

#[derive(Kernel)]
#[kernel(weights = Grouped, activations = i16)]
#[only(block = 32)]
#[tiling(m = 2)]
struct Reassociated;

#[derive(Kernel)]
#[kernel(weights = Grouped)]
#[only(block = 32)]
#[tiling(m = 2)]
struct Plain;

pub fn check(case: &Case) {
    if case.op != "grouped_matmul" {
        return affine::check(case);
    }
    let floats = |name| f32::all(&case.tensor(name).bytes);
    let (x, scales, zero_points) = (floats("a"), floats("scale"), floats("zero_point"));
    let [width, group] = ["bits", "group"].map(|name| case.params[name].as_u64().unwrap() as usize);
    let [n, k]: [usize; 2] = from_value(case.params["shape"].clone()).unwrap();
    let (scales, zero_points) = (scales[..].into(), zero_points[..].into());
    let weights = Grouped { width, group, codes: &case.tensor("data").bytes, scales, zero_points };
    let product = |w: Packed| {
        let mut y = vec![f32::NAN; x.len() / k * n];
        w.matmul(&x, &mut y).unwrap();
        y
    };
    case.expect("out", product(Plain::pack(weights, [n, k]).unwrap()));

    let w = weights.dequantize([n, k]).unwrap();
    let exact = |at: usize| -> f64 {
        let pairs = x[at / n * k..].iter().zip(&w[at % n * k..][..k]);
        pairs.map(|(x, w)| f64::from(*x) * f64::from(*w)).sum()
    };
    let worst = |y: Vec<f32>| {
        let errors = y.into_iter().enumerate().map(|(at, y)| (f64::from(y) - exact(at)).abs());
        errors.max_by(f64::total_cmp).unwrap()
    };
    let ours = worst(product(Reassociated::pack(weights, [n, k]).unwrap()));
    let theirs = worst(floats("out_reassociated"));
    let [float_rounding, _] = case.tolerance;
    assert!(
        ours <= theirs + float_rounding,
        "the greatest error is {ours}, and IREE's is {theirs}"
    );
}
