//! Transforms on the CPU: the reference's bits in every kind of call, and the right matrix.

use fastrand::Rng;
use nibblesmith::formats::{Awq, Q4_0, Q8_0};
use nibblesmith::{Context, Epilogue, ErrorKind, Format, Kernel, Scheme, TensorScheme, Transform};
use nibblesmith_check::cpu::Problem;
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::weights::{random_transform, shuffled_columns};
use nibblesmith_dsl::cpu::variant::{Isa, Variant};
use nibblesmith_dsl::ir::matrix::Matrix;

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = i8)]
struct Fast;

#[derive(Kernel)]
#[kernel(weights = [Q8_0, Awq])]
#[tiling(m = 1)]
struct Exact;

#[derive(Kernel)]
#[kernel(weights = Q8_0, activations = quantized)]
#[tiling(m = 1)]
struct Codes;

#[derive(Epilogue)]
#[epilogue(relu(acc + bias[n]))]
struct Biased<'a> {
    bias: &'a [f32],
}

fn random(len: usize, rng: &mut Rng) -> Vec<f32> {
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

fn vector(len: usize, rng: &mut Rng) -> Vec<f32> {
    Transform::signs(len, rng.u64(..)).iter().map(|sign| sign * (0.5 + rng.f32())).collect()
}

fn full([n, k]: [usize; 2], rng: &mut Rng) -> Transform {
    let mut order = Vec::from_iter(0..k as u32);
    rng.shuffle(&mut order);
    let input = Transform::new().input_order(&order).input_vector(&vector(k, rng));
    input.input_hadamard(32).output_hadamard(16).output_vector(&vector(n, rng))
}

fn product(x: &[f32], weights: &[f32], k: usize) -> Vec<f32> {
    let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(x, w)| x * w).sum::<f32>();
    x.chunks(k).flat_map(|x| weights.chunks(k).map(move |w| dot(x, w))).collect()
}

/// The root mean square of the differences, as a share of that of `expected`.
fn distance(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    let errors: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (errors / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

#[test]
fn every_tile_and_thread_count_gives_the_bits_of_the_reference() {
    let rng = &mut Rng::with_seed(0);
    let cases = [
        ([3, 384, 128], [128, 128]),
        ([14, 48, 96], [32, 8]),
        ([2, 19, 1024], [1024, 1]),
        ([1, 1024, 32], [1, 512]),
        ([5, 34, 70], [2, 2]),
    ];
    for (index, ([m, n, k], blocks)) in cases.into_iter().enumerate() {
        for spec in [Fast::spec(), Codes::spec()] {
            let (signature, fill) = (spec.signature(), [Fill::Random, Fill::Degenerate][index % 2]);
            let transform = random_transform(signature.mode(), [n, k], blocks, rng);
            let columns = (index == 1).then(|| shuffled_columns(k, 32, rng));
            let matrix = Matrix { transform, columns, tensor_scale: 0.7, ..Matrix::new([n, k]) };
            let problem = Problem::matmul(&Inputs::of(signature, m, matrix, fill, rng)).unwrap();
            let is_here = |isa: &Isa| nibblesmith::internal::missing_features(*isa).is_empty();
            for isa in Isa::ALL.into_iter().filter(is_here) {
                for (tile, threads) in spec.space(isa).tiles().iter().zip((1..4).cycle()) {
                    let Some(routines) = spec.routines(*tile) else { continue };
                    let variant = Variant { tile: *tile, depth: 256 };
                    // SAFETY: the routines are the tile's, and the processor has its set.
                    unsafe { problem.assert(variant, &routines, threads) };
                }
            }
        }
    }
}

#[test]
fn quantized_weights_of_both_kinds_give_the_original_matrix() {
    let (rng, shape @ [n, k]) = (&mut Rng::with_seed(1), [48, 64]);
    let (weights, x, transform) = (random(n * k, rng), random(3 * k, rng), full(shape, rng));
    let folded = transform.fold(&weights, shape).unwrap();
    assert!(distance(&folded, &weights) > 1.0);
    assert!(distance(&transform.unfold(&folded, shape).unwrap(), &weights) < 1e-6);

    let importance = Vec::from_iter((0..k).map(|_| 0.5 + rng.f32()));
    let bytes = Q8_0::quantize_transformed(&weights, shape, &transform, Some(&importance)).unwrap();
    let awq = Awq { group: 32, ..Default::default() };
    let tensors = awq.quantize_transformed(&weights, shape, &transform, None).unwrap();
    let blocks = Exact::pack_transformed((Format::from("q8_0"), &bytes), &transform, shape);
    let groups = Exact::pack_transformed(tensors.lend(), &transform, shape);
    for (w, stored, loss) in [
        (blocks, Q8_0::dequantize(&bytes, shape), 0.01),
        (groups, tensors.lend().dequantize(shape), 0.15),
    ] {
        let (w, unfolded) = (w.unwrap(), transform.unfold(&stored.unwrap(), shape).unwrap());
        assert!(distance(&unfolded, &weights) < loss);
        let mut rows = vec![f32::NAN; n * k];
        rows.chunks_mut(k).enumerate().for_each(|(at, row)| w.dequantize_row(at, row).unwrap());
        assert_eq!(rows, unfolded);

        let (bias, mut y) = (random(n, rng), vec![f32::NAN; 3 * n]);
        w.matmul_with(&x, Biased { bias: &bias }, &mut y).unwrap();
        let sums = product(&x, &unfolded, k).into_iter().zip(bias.iter().cycle());
        assert!(distance(&y, &Vec::from_iter(sums.map(|(y, bias)| (y + bias).max(0.0)))) < 1e-5);
    }
}

#[test]
fn a_rotation_lessens_the_error_of_weights_with_outliers() {
    let (rng, shape) = (&mut Rng::with_seed(2), [16, 256]);
    let mut weights = random(16 * 256, rng);
    weights.iter_mut().step_by(37).for_each(|weight| *weight *= 12.0);
    let error = |transform: Transform| {
        let bytes = Q4_0::quantize_transformed(&weights, shape, &transform, None).unwrap();
        let stored = Q4_0::dequantize(&bytes, shape).unwrap();
        distance(&transform.unfold(&stored, shape).unwrap(), &weights)
    };
    let rotation = Transform::new().input_vector(&Transform::signs(256, 0)).input_hadamard(128);
    assert!(error(rotation) < 0.8 * error(Transform::new()));
}

#[test]
fn importance_follows_its_columns_and_signs_never_change() {
    let transform =
        Transform::new().input_order(&[3, 2, 1, 0]).input_vector(&[1.0, -2.0, 1.0, 3.0]);
    let folded = transform.input_hadamard(2).fold_importance(&[1.0, 2.0, 3.0, 4.0]).unwrap();
    assert_eq!(folded, [8.0, 8.0, 5.5, 5.5]);
    // SplitMix64 starts with 0xe220..., 0x6e78..., 0x06c4... and 0xf88b...
    assert_eq!(Transform::signs(4, 0), [-1.0, 1.0, 1.0, -1.0]);
}

#[test]
fn calls_on_several_matrices_equal_plain_ones() {
    let (rng, shape @ [n, k], m) = (&mut Rng::with_seed(3), [32, 64], 3);
    let bytes = Q4_0::quantize(&random(n * k, rng), shape).unwrap();
    let with_u = Transform::new().input_vector(&vector(k, rng));
    // Each differs from the one before in one thing, or in nothing.
    let transforms = [
        Transform::new(),
        with_u.clone(),
        with_u.clone().input_hadamard(32),
        with_u.clone().input_hadamard(32).output_hadamard(32),
        with_u.clone().input_hadamard(32).input_order(&Vec::from_iter((0..64).rev())),
        with_u.input_hadamard(32).input_vector(&vector(k, rng)),
    ];
    let all = transforms.map(|it| Fast::pack_transformed(&bytes, &it, shape).unwrap());
    let (x, context) = (random(m * k, rng), &mut Context::with_threads(2).unwrap());
    let plain = all.each_ref().map(|w| {
        let mut y = vec![f32::NAN; m * n];
        w.matmul(&x, &mut y).unwrap();
        y
    });

    let mut ys = [(); 6].map(|()| vec![f32::NAN; m * n]);
    context.matmul_each(&x, all.iter().zip(&mut ys)).unwrap();
    assert_eq!(ys, plain);
    context.matmul_gated(&x, (&all[3], ()), (&all[5], ()), &mut ys[0]).unwrap();
    assert_eq!(ys[0], Vec::from_iter(plain[3].iter().zip(&plain[5]).map(|(a, b)| a * b)));
    for tokens in [1, m] {
        let choices = Vec::from_iter((0..6 * tokens as u32).map(|at| at * 5 % 6));
        let mut y = vec![f32::NAN; choices.len() * n];
        context.matmul_experts(&all, &choices, &x[..tokens * k], &mut y).unwrap();
        for (at, (row, &expert)) in y.chunks(n).zip(&choices).enumerate() {
            assert_eq!(row, &plain[expert as usize][at / 6 * n..][..n]);
        }
    }
}

#[test]
fn a_transform_that_does_not_fit_is_refused() {
    let (new, shape) = (Transform::new, [6, 32]);
    for (transform, message) in [
        (new().input_hadamard(0), "input's Hadamard block is 0, not a power of two"),
        (new().input_hadamard(24), "is 24, not a power of two up to 1024"),
        (new().output_hadamard(2048), "is 2048, not a power of two up to 1024"),
        (new().input_hadamard(64), "k = 32 is not a multiple of the input's Hadamard block 64"),
        (new().output_hadamard(4), "n = 6 is not a multiple of the output's Hadamard block 4"),
        (new().input_vector(&[1.0; 6]), "the input's vector has 6 values, but k = 32"),
        (new().output_vector(&[f32::NAN; 6]), "value 0 of the output's vector is NaN"),
        (new().input_order(&[0; 32]), "does not name each of k = 32 columns once"),
    ] {
        let packing = Fast::pack_transformed(&[0; 6 * 18][..], &transform, shape).unwrap_err();
        for error in [packing, transform.fold(&[0.0; 192], shape).unwrap_err()] {
            assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(message));
        }
    }
    let error = new().output_vector(&[0.0; 6]).fold(&[0.0; 192], shape).unwrap_err();
    assert!(error.to_string().contains("has no inverse"), "{error}");
    let error = Codes::pack_transformed(&[0; 34][..], &new().input_hadamard(2), [1, 32]);
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Unsupported);
}
