//! `activations = quantized`, with answers worked out in 64-bit integers.

use fastrand::Rng;
use nibblesmith::affine::{Affine, Code, Granularity};
use nibblesmith::formats::{Int8, Q8_0};
use nibblesmith::{Context, Kernel, Packed};

use crate::{assert_refused, outputs};

#[derive(Kernel)]
#[kernel(weights = Int8, activations = quantized)]
pub struct Linear;

#[derive(Kernel)]
#[kernel(weights = Q8_0, activations = quantized)]
#[tiling(m = 1)]
struct Blocks;

fn check<Q: Code + Into<i64>>(int8: Int8, x: &[Q], zero_point: Q, [m, n, k]: [usize; 3]) {
    let (codes, scales) = (int8.codes, int8.scales);
    let (w, zero_point) = (Linear::pack(int8, [n, k]).unwrap(), zero_point.into());
    let affine = Affine::<Q>::per_tensor(0.018, zero_point);
    let expected = (0..m * n).map(|at| {
        let products = x[at / n * k..].iter().zip(&codes[at % n * k..][..k]);
        let sum: i64 = products.map(|(&x, &w)| (x.into() - zero_point) * i64::from(w)).sum();
        sum as f32 * 0.018 * scales[at % n % scales.len()]
    });
    let expected: Vec<f32> = expected.collect();
    for threads in [1, 3] {
        let (mut context, mut y) = (Context::with_threads(threads).unwrap(), vec![f32::NAN; m * n]);
        context.matmul(&w, affine.view(x, [m, k]), &mut y).unwrap();
        assert_eq!(y, expected, "{m}x{n}x{k} on {threads} threads");
    }
}

#[test]
fn sums_are_exact_for_any_shape_and_either_sign() {
    let mut rng = Rng::with_seed(1);
    let empty = [[0, 3, 32], [2, 0, 32], [2, 3, 0]];
    let shapes = [[1, 1, 1], [2, 21, 75], [7, 150, 64], [31, 17, 1100], [700, 24, 27]];
    for [m, n, k] in empty.into_iter().chain(shapes) {
        let codes: Vec<i8> = (0..n * k).map(|_| rng.i8(..)).collect();
        let scales: Vec<f32> = (0..n).map(|_| 0.01 + rng.f32()).collect();
        let x: Vec<u8> = (0..m * k).map(|_| rng.u8(..)).collect();
        check(Int8 { codes: &codes, scales: &scales }, &x, rng.u8(..), [m, n, k]);
        let x: Vec<i8> = x.into_iter().map(u8::cast_signed).collect();
        check(Int8 { codes: &codes, scales: &[0.3] }, &x, rng.i8(..), [m, n, k]);
    }
}

#[test]
fn the_largest_products_neither_saturate_nor_overflow() {
    for (m, k) in [(1, 2), (30, 64), (1, 65792)] {
        let codes = [vec![127; k], vec![-128; k]].concat();
        let int8 = || Int8 { codes: &codes, scales: &[1.0] };
        check(int8(), &vec![255_u8; m * k], 0, [m, 2, k]);
        check(int8(), &vec![0_u8; m * k], 255, [m, 2, k]);
        check(int8(), &vec![-128_i8; m * k], 127, [m, 2, k]);
    }
    let too_long = Int8 { codes: &[1; 65793], scales: &[1.0] };
    assert_refused(Linear::pack(too_long, [1, 65793]), "at most 65792 weights");
}

#[test]
fn a_scale_of_weights_must_be_finite() {
    let weights = Int8 { codes: &[1; 3], scales: &[0.0, -1.0, f32::INFINITY] };
    assert_refused(Linear::pack(weights, [3, 1]), "the scale of row 2 is inf");
}

#[test]
fn a_block_scheme_needs_one_scale_in_each_row() {
    // The scales 1 and 2 as `f16`, each before 32 codes of 3.
    let [one, two] = [0x3c, 0x40].map(|high| [&[0, high][..], &[3; 32]].concat());
    let w = Blocks::pack(&[&two[..], &two].concat(), [1, 64]).unwrap();
    let (affine, mut y) = (Affine::<u8>::per_tensor(0.5, 10), [0.0]);
    Context::new().matmul(&w, affine.view(&[11; 64], [64]), &mut y).unwrap();
    assert_eq!(y, [192.0]);
    assert_refused(Blocks::pack(&[one, two].concat(), [1, 64]), "row 0 has the scales 1 and 2");
}

#[test]
fn activations_of_the_wrong_kind_or_shape_are_refused() {
    let w = Linear::pack(Int8 { codes: &[1; 32], scales: &[1.0] }, [1, 32]).unwrap();
    let (affine, q, mut y) = (Affine::<u8>::per_tensor(1.0, 0), [0; 64], [7.0; 2]);
    let mut call = |w: &Packed, affine: &Affine<u8>, shape: [usize; 2]| {
        Context::new().matmul(w, affine.view(&q, shape), &mut y)
    };
    assert_refused(call(&w, &affine, [4, 16]), "ends in 16, but k = 32");
    assert_refused(call(&w, &affine, [3, 32]), "x has 64 values");
    assert_refused(call(&w, &Affine::per_tensor(-1.0, 0), [2, 32]), "of x: scale 0 is -1");
    let per_token = Affine::new(Granularity::Token).with_scales(&[1.0, 2.0]);
    assert_refused(call(&w, &per_token, [2, 32]), "one scale for the whole tensor");
    let for_floats = outputs::Linear::pack(&[0; 34], [1, 32]).unwrap();
    assert_refused(call(&for_floats, &affine, [2, 32]), "x is codes");
    assert_refused(w.matmul(&[0.0; 64], &mut y), "x is floats");
    assert_eq!(y, [7.0; 2]);
}
