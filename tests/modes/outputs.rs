//! Quantized outputs and operands, against `Affine` applied to `f32` results.

use fastrand::Rng;
use nibblesmith::affine::{Affine, Code, Convention, Granularity, Precision};
use nibblesmith::formats::Q8_0;
use nibblesmith::{Context, Epilogue, Kernel, Operand, Packed, Scheme, bf16, f16};

use crate::{assert_refused, uniform};

const K: usize = 32;

#[derive(Kernel)]
#[kernel(weights = Q8_0)]
pub struct Linear;

#[derive(Epilogue)]
#[epilogue(acc * gain[m] + bias[n] + alpha * skip[m][n])]
struct Add<'a> {
    gain: Operand<'a>,
    bias: Option<Operand<'a>>,
    alpha: f32,
    skip: Operand<'a>,
}

#[derive(Epilogue)]
#[epilogue(acc + 0.5 * y[m][n])]
struct Sum;

/// Weights, activations and their product.
fn product(m: usize, n: usize, rng: &mut Rng) -> (Packed, Vec<f32>, Vec<f32>) {
    let w = Linear::pack(&Q8_0::quantize(&uniform(n * K, rng), [n, K]).unwrap(), [n, K]).unwrap();
    let (x, mut y) = (uniform(m * K, rng), vec![f32::NAN; m * n]);
    w.matmul(&x, &mut y).unwrap();
    (w, x, y)
}

fn codes<Q: Code>(affine: &Affine<Q>, values: &[f32]) -> Vec<Q> {
    let mut codes = vec![Q::default(); values.len()];
    affine.quantize(values, &[values.len()], &mut codes).unwrap();
    codes
}

fn values<Q: Code>(affine: &Affine<Q>, codes: &[Q]) -> Vec<f32> {
    let mut values = vec![0.0; codes.len()];
    affine.dequantize(codes, &[codes.len()], &mut values).unwrap();
    values
}

#[test]
fn an_output_is_requantized_as_its_affine_would() {
    let (mut rng, mut context) = (Rng::with_seed(1), Context::with_threads(3).unwrap());
    for (m, n) in [(0, 5), (1, 1), (3, 21), (70, 64), (9, 300)] {
        let (w, x, y) = product(m, n, &mut rng);
        for convention in [Convention::TORCH, Convention::ONEDNN, Convention::BURN] {
            // Some results saturate at either end.
            let out = Affine::<u8>::per_tensor(0.02, 101).convention(convention);
            let mut q = vec![0xaa; m * n];
            context.matmul(&w, &x, out.view_mut(&mut q)).unwrap();
            assert_eq!(q, codes(&out, &y));

            let out = Affine::<i8>::per_tensor(0.03, -7).convention(convention).range(-100..=90);
            let mut q = vec![0x55; m * n];
            context.matmul(&w, &x, out.view_mut(&mut q)).unwrap();
            assert_eq!(q, codes(&out, &y));
        }
    }
}

#[test]
fn ties_follow_the_convention_and_nan_becomes_the_zero_point() {
    // The scale 1 as an `f16`, then a single code of 1.
    let w = Linear::pack(&[&[0x00, 0x3c, 1][..], &[0; 31]].concat(), [1, K]).unwrap();
    let x = [0.5, 1.5, 2.5, 3.5, f32::NAN].map(|x| [x; K]);
    for (convention, expected) in
        [(Convention::ONEDNN, [2, 2, 4, 4, 1]), (Convention::TORCH, [1, 3, 3, 5, 1])]
    {
        let (out, mut q) = (Affine::<u8>::per_tensor(1.0, 1).convention(convention), [0; 5]);
        Context::new().matmul(&w, x.as_flattened(), out.view_mut(&mut q)).unwrap();
        assert_eq!(q, expected);
    }
}

#[test]
fn results_of_every_magnitude_are_requantized_as_their_affine_would() {
    let w = Linear::pack(&[&[0x00, 0x3c, 1][..], &[0; 31]].concat(), [1, K]).unwrap();
    let magnitudes = [0.5, 1.5, 126.5, 32767.5, 32768.0, 1e6, 3e9, f32::MAX];
    for x in magnitudes.into_iter().flat_map(|x| [x, -x]) {
        for convention in [Convention::ONEDNN, Convention::TORCH] {
            let (out, mut q) = (Affine::<i8>::per_tensor(1.0, 101).convention(convention), [0]);
            Context::new().matmul(&w, &[x; K], out.view_mut(&mut q)).unwrap();
            assert_eq!(q[..], codes(&out, &[x]), "{x}");
        }
    }
}

#[test]
fn the_old_output_is_read_by_its_own_parameters() {
    let (mut rng, mut context) = (Rng::with_seed(2), Context::new());
    let (out, old) = (Affine::<u8>::per_tensor(0.05, 120), Affine::<u8>::per_tensor(0.01, 77));
    for (m, n) in [(2, 21), (80, 48), (7, 300)] {
        let (w, x, y) = product(m, n, &mut rng);
        let before: Vec<u8> = (0..m * n).map(|_| rng.u8(..)).collect();
        let expected = |old: &Affine<u8>| {
            let sums = y.iter().zip(values(old, &before)).map(|(acc, old)| acc + 0.5 * old);
            codes(&out, &Vec::from_iter(sums))
        };
        let (mut same, mut other) = (before.clone(), before.clone());
        context.matmul_with(&w, &x, Sum, out.view_mut(&mut same)).unwrap();
        context.matmul_with(&w, &x, Sum, out.view_mut(&mut other).previously(&old)).unwrap();
        assert_eq!((same, other), (expected(&out), expected(&old)));
    }
}

#[test]
fn operands_of_every_type_give_their_real_values() {
    let (m, n, mut rng) = (6, 300, Rng::with_seed(3));
    let (w, x, acc) = product(m, n, &mut rng);
    let (unsigned, signed) =
        (Affine::<u8>::per_tensor(0.01, 99), Affine::<i8>::per_tensor(0.02, -9));
    let [gain, bias, skip] = [m, n, m * n].map(|len| uniform(len, &mut rng));
    let (gain, bias) = (codes(&unsigned, &gain), codes(&signed, &bias));
    let (gains, biases) = (values(&unsigned, &gain), values(&signed, &bias));
    let (bytes, signed_bytes) = (codes(&unsigned, &skip), codes(&signed, &skip));
    let halves: Vec<_> = skip.iter().copied().map(f16::from_f32).collect();
    let brains: Vec<_> = skip.iter().copied().map(bf16::from_f32).collect();
    for (skip, real) in [
        (Operand::from(&skip), skip.clone()),
        (Operand::from(&halves), halves.iter().map(|x| x.to_f32()).collect()),
        (Operand::from(&brains), brains.iter().map(|x| x.to_f32()).collect()),
        (unsigned.operand(&bytes), values(&unsigned, &bytes)),
        (signed.operand(&signed_bytes), values(&signed, &signed_bytes)),
    ] {
        for bias in [None, Some(signed.operand(&bias))] {
            let mut y = vec![f32::NAN; m * n];
            let add = Add { gain: unsigned.operand(&gain), bias, alpha: 0.3, skip };
            w.matmul_with(&x, add, &mut y).unwrap();
            for (at, y) in y.into_iter().enumerate() {
                let bias = bias.map_or(0.0, |_| biases[at % n]);
                assert_eq!(y, acc[at] * gains[at / n] + bias + 0.3 * real[at]);
            }
        }
    }
}

#[test]
fn what_a_kernel_could_not_honour_is_refused() {
    let (w, x, _) = product(1, 2, &mut Rng::with_seed(4));
    let (good, mut q, mut context) = (Affine::<u8>::per_tensor(1.0, 0), [9; 2], Context::new());
    let mut in_f64 = Convention::ONNX;
    in_f64.arithmetic = Precision::F64;
    for (bad, words) in [
        (Affine::per_tensor(0.0, 0), "scale 0 is 0"),
        (Affine::per_tensor(1.0, 256), "zero point 0 is 256"),
        (Affine::new(Granularity::Tensor), "there are 0 scales"),
        (Affine::new(Granularity::Token).with_scales(&[1.0]), "one scale for the whole tensor"),
        (good.clone().range(9..=300), "the range 9..=300"),
        (good.clone().convention(in_f64), "arithmetic is in f64"),
    ] {
        assert_refused(context.matmul(&w, &x, bad.view_mut(&mut q)), words);
        let old = good.view_mut(&mut q).previously(&bad);
        assert_refused(context.matmul_with(&w, &x, Sum, old), words);
        let add = Add { gain: good.operand(&[1]), bias: None, alpha: 1.0, skip: bad.operand(&q) };
        assert_refused(w.matmul_with(&x, add, &mut [0.0; 2]), words);
    }
    let add = Add { gain: good.operand(&q), bias: None, alpha: 1.0, skip: good.operand(&q) };
    assert_refused(w.matmul_with(&x, add, &mut [0.0; 2]), "`gain` has 2 values");
    assert_refused(context.matmul(&w, &x, good.view_mut(&mut q).previously(&good)), "y[m][n]");
    assert_eq!(q, [9; 2]);
}
