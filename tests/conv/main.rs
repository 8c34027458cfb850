//! Convolutions on the CPU. `NIBBLESMITH_TEST_SEEDS=100..400` tries other random geometry.

mod codes;
mod errors;
#[path = "../common/guard.rs"]
mod guard;
mod limits;
mod random;

use std::collections::BTreeSet;

use fastrand::Rng;
use nibblesmith::affine::Affine;
use nibblesmith::conv::{Conv, ConvKernel, Nchw, Nhwc};
use nibblesmith::formats::{Int8, Q4_0};
use nibblesmith::internal::{self, missing_features};
use nibblesmith::{Context, Epilogue, Kernel, Operand, Scheme, bf16, f16};
use nibblesmith_check::cpu::Problem;
use nibblesmith_check::weights::{Weights, ordered_matrix};
use nibblesmith_dsl::cpu::variant::{Isa, Variant};
use nibblesmith_dsl::ir::conv::{Integers, reference};
use random::{Drawn, Family, assert_same, bytes, draw, floats};

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8, activations = quantized)]
struct Int8Conv;

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8)]
#[tiling(m = 4, n = 16)]
struct Int8Floats;

#[derive(Kernel)]
#[kernel(op = conv, weights = Q4_0)]
#[tiling(m = 4, n = 16)]
struct FourBit;

/// Calls `check` for each family and seed, between guard pages.
fn for_each(seeds: u64, block: usize, mut check: impl FnMut(Drawn, &mut Rng)) {
    for seed in nibblesmith_check::seeds(0..seeds) {
        let mut rng = Rng::with_seed(seed);
        for family in Family::ALL {
            let drawn = draw(family, block, &mut rng);
            guard::guarded(seed as usize, || check(drawn, &mut rng));
        }
    }
}

fn some_weights(drawn: &Drawn, rng: &mut Rng) -> Integers {
    let [n, k] = drawn.geometry.filter.matrix();
    Integers { levels: signed(&bytes(n * k, rng)), scales: floats(n, rng) }
}

fn int8(weights: &Integers) -> Int8<'_> {
    Int8 { codes: &weights.levels, scales: &weights.scales }
}

fn signed(bytes: &[u8]) -> Vec<i8> {
    bytes.iter().map(|byte| *byte as i8).collect()
}

#[test]
fn quantized_activations_give_the_reference_from_any_scratch() {
    let mut methods = BTreeSet::new();
    for_each(12, 1, |drawn, rng| {
        let weights = some_weights(&drawn, rng);
        let w = Int8Conv::pack(int8(&weights), drawn.conv.clone()).unwrap();
        methods.insert(w.fixed_method());
        let (x, zero) = (bytes(drawn.geometry.input_len(), rng), rng.u8(..));
        let centred: Vec<i32> = x.iter().map(|code| i32::from(*code) - i32::from(zero)).collect();
        let expected = reference::integers(&drawn.geometry, &centred, 0.3, &weights);
        assert_eq!(w.output_shape(drawn.shape.clone()).unwrap().elements(), expected.len());

        let mut context = Context::with_threads(rng.usize(1..=5)).unwrap();
        let skip = rng.usize(..64);
        let mut scratch =
            vec![0xff; skip + context.conv_scratch_bytes(&w, drawn.shape.clone()).unwrap()];
        let (scratch, mut y) = (&mut scratch[skip..], vec![f32::NAN; expected.len()]);
        let done = if rng.bool() {
            let affine = Affine::<u8>::per_tensor(0.3, zero);
            context.conv_in(scratch, &w, affine.view(&x, drawn.shape.clone()), (), &mut y)
        } else {
            let affine = Affine::<i8>::per_tensor(0.3, i32::from(zero) - 128);
            let x: Vec<i8> = x.iter().map(|code| (code ^ 0x80) as i8).collect();
            context.conv_in(scratch, &w, affine.view(&x, drawn.shape.clone()), (), &mut y)
        };
        done.unwrap();
        assert_same(&y, &expected, &drawn);
    });
    assert!(methods.is_superset(&[Some("direct"), Some("depthwise")].into()), "{methods:?}");
    // Instruction sets with products of bytes never take a matmul's tiles.
    assert!(
        methods.contains(&None) || internal::active_isa().unwrap().has_byte_dot(),
        "{methods:?}"
    );
}

#[test]
fn every_tile_of_every_set_gives_the_reference() {
    let mut methods = BTreeSet::new();
    for_each(3, 1, |Drawn { geometry, .. }, rng| {
        let (spec, shape) = (&Int8Conv::specs()[0], geometry.filter.matrix());
        let matrix = ordered_matrix(spec.signature().numerics(), shape, 1);
        let weights = Weights::seeded(spec.signature(), matrix, false, rng.u64(..));
        let x = Vec::from_iter((0..geometry.input_len()).map(|_| f32::from(rng.i8(..))));
        for isa in Isa::ALL.into_iter().filter(|isa| missing_features(*isa).is_empty()) {
            let problem = Problem::conv(&weights, geometry, x.clone(), isa).unwrap();
            methods.insert(problem.fixed_method());
            let tiles = spec.space(isa).default_tiles();
            for &tile in &tiles[..if problem.fixed_method().is_some() { 1 } else { tiles.len() }] {
                let variant = Variant { tile, depth: 32 * rng.usize(1..20) };
                // SAFETY: the routines are this kernel's, for a set that the processor has.
                unsafe { problem.assert(variant, &spec.routines(tile).unwrap(), rng.usize(1..=3)) };
            }
        }
    });
    assert!(methods.contains(&Some("winograd")) && methods.contains(&None), "{methods:?}");
}

#[test]
fn float_activations_of_each_type_give_the_reference() {
    for_each(6, 1, |drawn, rng| {
        let (weights, [_, _, k]) = (some_weights(&drawn, rng), drawn.geometry.product());
        let w = Int8Floats::pack(int8(&weights), drawn.conv.clone()).unwrap();
        let real = |(at, level): (usize, &i8)| weights.scales[at / k] * f32::from(*level);
        let decoded: Vec<f32> = weights.levels.iter().enumerate().map(real).collect();
        // All three types of float hold these values exactly.
        let x = bytes(drawn.geometry.input_len(), rng);
        let x: Vec<f32> = x.iter().map(|byte| f32::from(*byte as i8) / 16.0).collect();
        let expected = reference::floats(&drawn.geometry, &x, &decoded);
        let (shape, mut y) = (drawn.shape.clone(), vec![f32::NAN; expected.len()]);
        let done = match rng.usize(..3) {
            0 => w.conv(shape.view(&x), &mut y),
            1 => w.conv(shape.view(&Vec::from_iter(x.into_iter().map(f16::from_f32))), &mut y),
            _ => w.conv(shape.view(&Vec::from_iter(x.into_iter().map(bf16::from_f32))), &mut y),
        };
        done.unwrap();
        assert_same(&y, &expected, &drawn);
    });
}

#[test]
fn a_block_scheme_gives_the_reference() {
    for_each(3, Q4_0::BLOCK, |drawn, rng| {
        let [n, k] = drawn.geometry.filter.matrix();
        let block = |_| [&f16::from_f32(rng.f32()).to_le_bytes()[..], &bytes(16, rng)].concat();
        let blocks: Vec<u8> = (0..n * k / 32).flat_map(block).collect();
        let w = FourBit::pack(&blocks, drawn.conv.clone()).unwrap();
        let (x, decoded) =
            (floats(drawn.geometry.input_len(), rng), Q4_0::dequantize(&blocks, [n, k]));
        let expected = reference::floats(&drawn.geometry, &x, &decoded.unwrap());
        let mut y = vec![f32::NAN; expected.len()];
        let mut context = Context::with_threads(rng.usize(1..=4)).unwrap();
        context.conv_with(&w, drawn.shape.clone().view(&x), (), &mut y).unwrap();
        assert_same(&y, &expected, &drawn);
    });
}

#[derive(Epilogue)]
#[epilogue(relu(acc * gain[m] + bias[n] + alpha * skip[m][n] + y[m][n]))]
struct Everything<'a> {
    gain: &'a [f32],
    bias: &'a [f32],
    alpha: f32,
    skip: Operand<'a>,
}

#[test]
fn an_epilogue_finds_its_operands_in_the_layout_of_the_output() {
    for_each(4, 1, |drawn, rng| {
        let (weights, geometry) = (some_weights(&drawn, rng), drawn.geometry);
        let w = Int8Conv::pack(int8(&weights), drawn.conv.clone()).unwrap();
        let ([m, ..], n, len) =
            (geometry.product(), geometry.filter.outputs, geometry.output_len());
        let (x, skip, old) = (bytes(geometry.input_len(), rng), bytes(len, rng), bytes(len, rng));
        let (gain, bias) = (floats(m, rng), floats(n, rng));
        let [of_x, of_skip, of_old, of_y] = [(0.001, 99), (0.25, 7), (0.5, 130), (0.75, 3)]
            .map(|(scale, zero)| Affine::<u8>::per_tensor(scale, zero));

        let centred: Vec<i32> = x.iter().map(|code| i32::from(*code) - 99).collect();
        let mut real = reference::integers(&geometry, &centred, 0.001, &weights);
        let pixels = m / geometry.batch;
        for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
            let at = geometry.output_strides().at(row / pixels, row % pixels, column);
            let (skip, old) =
                ((f32::from(skip[at]) - 7.0) * 0.25, (f32::from(old[at]) - 130.0) * 0.5);
            real[at] = (real[at] * gain[row] + bias[column] + 1.5 * skip + old).max(0.0);
        }
        let (mut expected, mut y) = (vec![0; len], old);
        of_y.quantize(&real, &[len], &mut expected).unwrap();

        let epilogue =
            Everything { gain: &gain, bias: &bias, alpha: 1.5, skip: of_skip.operand(&skip) };
        let x = of_x.view(&x, drawn.shape.clone());
        w.conv_with(x, epilogue, of_y.view_mut(&mut y).previously(&of_old)).unwrap();
        assert!(y == expected, "{drawn:?}");
    });
}

#[derive(Epilogue)]
#[epilogue(acc * gain[n] + bias[n] - absent[n])]
struct ByChannel<'a> {
    gain: &'a [f32],
    bias: Operand<'a>,
    absent: Option<&'a [f32]>,
}

#[test]
fn narrow_rows_that_are_finished_together_keep_their_channels() {
    for n in [1, 16, 24, 32, 48, 64] {
        let (codes, scales) = (&vec![1; n], &[1.0]);
        let w = Int8Floats::pack(Int8 { codes, scales }, Conv::new([n, 1, 1])).unwrap();
        let count = |len: usize| Vec::from_iter((0..len).map(|at| at as f32));
        let (x, gain, bias) = (count(301), count(n), Vec::from_iter(0..n as u8));
        let (halves, mut y) = (Affine::<u8>::per_tensor(0.5, 0), vec![f32::NAN; x.len() * n]);
        let epilogue = ByChannel { gain: &gain, bias: halves.operand(&bias), absent: None };
        w.conv_with(Nhwc([1, x.len(), 1]).view(&x), epilogue, &mut y).unwrap();
        let expected = x.iter().flat_map(|x| gain.iter().map(move |at| x * at + at / 2.0));
        assert_eq!(y, Vec::from_iter(expected), "{n} channels");
    }
}

#[test]
fn padding_is_the_zero_point() {
    let w = Int8 { codes: &[1; 9], scales: &[1.0] };
    let w = Int8Conv::pack(w, Conv::new([1, 1, 3, 3]).padding([1, 1])).unwrap();
    let mut y = [f32::NAN];
    w.conv(Affine::<u8>::per_tensor(1.0, 128).view(&[129], Nchw([1; 4])), &mut y).unwrap();
    assert_eq!(y, [1.0]);
}

#[test]
fn uneven_padding_and_the_gaps_of_a_transposed_convolution_are_real_zeros() {
    let run = |codes: &[i8], conv: Conv| {
        let w = Int8Conv::pack(Int8 { codes, scales: &[1.0] }, conv).unwrap();
        let (x, shape) = (Affine::<u8>::per_tensor(1.0, 10), Nhwc([1, 2, 1]));
        let mut y = vec![f32::NAN; w.output_shape(shape).unwrap().elements()];
        w.conv(x.view(&[12, 13], shape), &mut y).unwrap();
        y
    };
    let two_taps = Conv::new([1, 1, 2]);
    assert_eq!(run(&[1, 10], two_taps.clone().uneven_padding([2], [0])), [0.0, 20.0, 32.0]);
    assert_eq!(run(&[1], Conv::new([1, 1, 1]).transposed().stride([2])), [2.0, 0.0, 3.0]);
    let cut = two_taps.transposed().stride([3]).uneven_padding([1], [0]).output_padding([1]);
    assert_eq!(run(&[1, 10], cut), [20.0, 0.0, 3.0, 30.0, 0.0]);
}
