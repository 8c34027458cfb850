//! The CUDA family that multiplies codes on integer tensor cores. Its sums must have the CPU's bits.

use fastrand::Rng;
use nibblesmith::affine::{Affine, Convention};
use nibblesmith::conv::{Conv, ConvKernel, Nhwc};
use nibblesmith::cuda::{Input, Output};
use nibblesmith::formats::Int8;
use nibblesmith::gpu::{Element, Experts, Fused, Matmul, Target, Tensor};
use nibblesmith::{Context, Kernel};
use nibblesmith_check::gpu::cuda::Cuda;
use nibblesmith_check::gpu::epilogues::Formula;
use nibblesmith_check::gpu::layers::check_convolutions;
use nibblesmith_check::gpu::matmul::{Case, Reference};
use nibblesmith_check::gpu::variants::{Check, Checker, Subject};
use nibblesmith_check::gpu::{Device, Form, kernel};
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::weights::{ordered_matrix, random_transform, shuffled_columns};
use nibblesmith_dsl::ir::matrix::Matrix;

use crate::cuda::open;
use crate::suite::{Q4_0_NUMERICS, signature};

const BYTES: &str = "block=32 bits=8 map=linear:-128 scale=given/32 repeats";

#[derive(Kernel)]
#[kernel(weights = Int8, activations = quantized, backends = [cpu, cuda])]
struct Linear;

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8, activations = quantized, backends = [cpu, cuda])]
struct Convolve;

/// Each size of tile meets another way to store levels.
#[test]
fn every_tile_and_decoding_is_exact() {
    let Some(mut device) = open() else { return };
    for (numerics, tile) in [
        (BYTES, "m128_n128_s3"),
        (Q4_0_NUMERICS, "m128_n64_s2"),
        ("block=32 bits=3 map=linear:1 scale=given/32 gain=given repeats", "m64_n128_s2"),
        ("block=4 bits=2 map=integers:-128,127,0,1 scale=bf16/4", "m64_n64_s4"),
        ("block=256 bits=7 map=linear:-128 scale=f32/256", "m32_n64_s2"),
        (
            "block=32 bits=3 map=integers:1,3,5,7,-1,-3,-5,-7 scale=f16/32 gain=0.125 \
             book=4:2:2:0123321010322201 book=8:1:1:0110100110010111",
            "m16_n32_s8",
        ),
    ] {
        let variant = format!("cuda-u8_imma_{tile}").parse().unwrap();
        let subject = Subject { variant, output: Element::F32, shape: [128, 256, 1024] };
        let mut checker = Checker::new(&signature(numerics, "quantized"));
        checker.check(&mut device, Check::Ragged, subject).expect(numerics);
    }
}

#[test]
fn epilogues_read_operands_and_old_outputs() {
    let Some(mut device) = open() else { return };
    let mut checker = Checker::new(&signature(BYTES, "quantized"));
    for (check, output) in [
        (Check::Epilogue(Formula::Accumulate), Element::Bf16),
        (Check::Epilogue(Formula::Gate), Element::U8),
    ] {
        let variant = "cuda-u8_imma_m32_n64_s3".parse().unwrap();
        checker
            .check(&mut device, check, Subject { variant, output, shape: [37, 96, 96] })
            .unwrap();
    }
}

#[test]
fn shuffled_columns_and_a_transformed_output() {
    let Some(mut device) = open() else { return };
    let (signature, rng) = (signature(BYTES, "quantized"), &mut Rng::with_seed(0));
    let matrix = Matrix {
        columns: Some(shuffled_columns(150, 32, rng)),
        transform: random_transform(signature.mode(), [48, 150], [1, 16], rng),
        ..ordered_matrix(signature.numerics(), [48, 150], 1)
    };
    let inputs = Inputs::of(&signature, 21, matrix, Fill::Random, rng);
    let (kernel, reference) =
        (kernel(&signature, Default::default()), Reference::new(&inputs, Element::U8));
    let case = Case::of(&kernel, device.target(), reference, inputs.weights).unwrap();
    case.check(&mut device, Element::F32).unwrap();
}

#[test]
fn convolutions_with_narrow_codes_are_exact() {
    let Some(mut device) = open() else { return };
    let signature = "block=32 bits=4 map=linear:-8 scale=given/32 repeats activations=quantized";
    nibblesmith_check::seeds(0..2)
        .for_each(|seed| check_convolutions(&mut device, signature, seed as usize).unwrap());
}

/// PyTorch's order of weights must not keep a layer from the wide loads, and no address of `x` or `y` from being right.
#[test]
fn a_convolution_is_one_launch_and_gives_the_codes_of_the_cpu_at_any_address() {
    let Some(Cuda { stream, mut context, .. }) = open() else { return };
    let (conv, shape) = (Conv::new([40, 48, 3, 3]).padding([1, 1]), Nhwc([2, 5, 7, 48]));
    let mut rng = Rng::with_seed(0);
    let codes = Vec::from_iter((0..40 * 48 * 9).map(|_| rng.i8(..)));
    let scales = Vec::from_iter((0..40).map(|_| 0.01 * (rng.f32() - 0.5)));
    let x = Vec::from_iter((0..shape.elements()).map(|_| rng.i8(..)));
    let (from, to) = (Affine::<i8>::per_tensor(0.03, -7), Affine::<u8>::per_tensor(0.11, 131));
    let weights = || Int8 { codes: &codes, scales: &scales };
    let mut expected = vec![0; 70 * 40];
    let on_cpu = Convolve::pack(weights(), conv.clone()).unwrap();
    on_cpu.conv(from.view(&x, shape), to.view_mut(&mut expected)).unwrap();

    let w = context.pack_conv::<Convolve>(weights(), conv).unwrap();
    for offset in [0, 3] {
        let x = stream.clone_htod(&[&[0; 3][..offset], &x].concat()).unwrap();
        let mut y = stream.alloc_zeros::<u8>(offset + expected.len()).unwrap();
        let (x, mut part) = (x.slice(offset..), y.slice_mut(offset..));
        let x = Tensor::<Input>::from(&x).quantized(&from).unwrap();
        let output = Tensor::<Output>::from(&mut part).quantized(&to).unwrap();
        let plan = w.as_convolution().plan(&x, shape, &Fused::none(), &output).unwrap();
        assert_eq!((plan.dispatches.len(), plan.scratch_bytes), (1, 0));
        assert_eq!(parameter(&plan, "whole_segments"), 1);
        context.conv(&w, x, shape, output).unwrap();
        assert_eq!(stream.clone_dtoh(&y).unwrap()[offset..], expected);
    }
}

/// One of the words that the struct `Parameters` starts with.
fn parameter(plan: &nibblesmith::gpu::Plan, name: &str) -> u32 {
    let members = plan.source().split_once("struct Parameters {").unwrap().1.lines();
    let mut words = members.filter_map(|line| line.trim().strip_prefix("unsigned "));
    plan.dispatches[0].parameters[words.position(|word| word.starts_with(name)).unwrap()]
}

/// The longest row with the greatest codes and levels, and ties at scales of every size.
#[test]
fn extreme_sums_and_scales_give_the_results_of_the_cpu() {
    let Some(Cuda { stream, mut context, .. }) = open() else { return };
    let mut compare = |weights: [&dyn Fn(usize) -> i8; 2],
                       k,
                       x: &[u8],
                       from: Affine<u8>,
                       to: Affine<i8>| {
        let codes = Vec::from_iter(weights.iter().flat_map(|level| (0..k).map(level)));
        let (weights, m) = (|| Int8 { codes: &codes, scales: &[1.0, 0.5] }, x.len() / k);
        let (on_cpu, mut expected) = (Linear::pack(weights(), [2, k]).unwrap(), vec![0; 2 * m]);
        Context::new().matmul(&on_cpu, from.view(x, [m, k]), to.view_mut(&mut expected)).unwrap();
        let w = context.pack::<Linear>(weights(), [2, k]).unwrap();
        let (x, mut y) = (stream.clone_htod(x).unwrap(), stream.alloc_zeros::<i8>(2 * m).unwrap());
        let x = Tensor::<Input>::from(&x).quantized(&from).unwrap();
        context.matmul(&w, x, Tensor::<Output>::from(&mut y).quantized(&to).unwrap()).unwrap();
        assert_eq!(stream.clone_dtoh(&y).unwrap(), expected, "{to:?}");
    };
    for (code, zero_point) in [(255, 0), (0, 255)] {
        let (from, to) = (Affine::per_tensor(1.0, zero_point), Affine::per_tensor(2e7, 0));
        compare([&|_| -128, &|_| 127], 65792, &vec![code; 65792], from, to);
    }
    let x = Vec::from_iter(0..=255);
    for scale in [1.0, 0.3, 1.9999999, 7e-37, 3e35] {
        for convention in [Convention::ONNX, Convention::BURN, Convention::TORCH] {
            let to = Affine::per_tensor(scale, -3).convention(convention);
            compare([&|_| 3, &|_| -1], 1, &x, Affine::per_tensor(scale, 128), to);
        }
    }
}

#[test]
fn several_products_of_codes_run_one_by_one_and_experts_on_floats() {
    let (target, weights) = (Target::cuda(), || Int8 { codes: &[1; 64], scales: &[1.0] });
    let w = Matmul::with_weights::<Linear>(&target, weights(), [2, 32]).unwrap().0;
    let (x, none) = (Form::dense(Element::U8, 1, 32).tensor(()), Fused::none());
    let y = Tensor::new((), Element::F32, 2);
    let each = Matmul::plan_each(&x, &[(&w, &none, &y); 2]).unwrap();
    for plans in [each, Matmul::plan_gated(&x, (&w, &none), (&w, &none), &y).unwrap()] {
        assert!(plans.len() == 2 && plans.iter().all(|plan| plan.name().contains("_imma_")));
    }
    let experts = Experts::with_weights::<Linear>(&target, [weights()], [2, 32]).unwrap().0;
    let plan = experts.plan(&Tensor::new((), Element::U32, 1), &x, &none, &y).unwrap();
    assert!(plan.name().contains("_matvec_"), "{}", plan.name());
}
