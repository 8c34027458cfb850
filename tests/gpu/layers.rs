//! Convolutions and quantized tensors: the golden cases, and the seeded ones of `nibblesmith verify`.

use nibblesmith::affine::Convention;
use nibblesmith::conv::{Nchw, Nhwc};
use nibblesmith::formats::Int8;
use nibblesmith::gpu::{Convolution, Element, Fused, Matmul, Tensor};
use nibblesmith::internal::gpu::{forced, forced_convolution, problem};
use nibblesmith::{Epilogue, Kernel};
use nibblesmith_check::gpu::layers::{self, ConvLayer, Layer};
use nibblesmith_check::gpu::matmul::Packed;
use nibblesmith_check::gpu::{Codes, Device, Fuse, Host};
use nibblesmith_check::seeds;

use crate::affine::element;
use crate::case::{self, Case};
use crate::conv_cases::{channels_last, declared};
use crate::{browser, cuda, wgsl};

#[test]
fn seeded_cases_on_cuda() {
    let Some(mut gpu) = cuda::open() else { return };
    check_seeded(&mut gpu, 0..8);
}

#[test]
fn seeded_cases_in_wgsl() {
    let Some(mut gpu) = wgsl::open() else { return };
    check_seeded(&mut gpu, 8..16);
}

#[test]
#[ignore = "long"]
fn seeded_cases_in_a_browser() {
    let Some(mut browser) = browser::open() else { return };
    check_seeded(&mut browser, 0..8);
}

#[test]
fn golden_cases_and_ties_on_cuda() {
    let Some(mut gpu) = cuda::open() else { return };
    check_golden(&mut gpu);
    check_ties(&mut gpu);
}

#[test]
fn golden_cases_and_ties_in_wgsl() {
    let Some(mut gpu) = wgsl::open_plain() else { return };
    check_golden(&mut gpu);
    check_ties(&mut gpu);
}

#[derive(Kernel)]
#[kernel(weights = Int8, activations = quantized, backends = [cuda, wgsl])]
struct Linear;

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8, activations = quantized, backends = [cuda, wgsl])]
struct Convolve;

/// Each of oneDNN's post-ops is this epilogue with one factor of 1, so one program serves them all.
macro_rules! post {
    ($($sum:tt)*) => {
        #[derive(Epilogue)]
        #[epilogue(
            bent * clamp(leaky_relu($($sum)*, slope), low, high) + hard * hardswish($($sum)*)
                + soft * swish($($sum)*) + squashed * tanh($($sum)*) + exact * gelu($($sum)*)
                + rough * gelu_tanh($($sum)*)
        )]
        struct Post<'a> {
            bias: &'a [f32], added: &'a [f32], kept: f32, slope: f32, low: f32, high: f32,
            bent: f32, hard: f32, soft: f32, squashed: f32, exact: f32, rough: f32,
        }
    };
}

post!(acc + bias[n] + added[m][n] + kept * y[m][n]);

impl Fuse for Case {
    fn fuse<B: Clone>(&self, operands: &[Tensor<B>]) -> Fused<B> {
        let argument = |index: usize| self.params["unary_args"][index].as_f64().unwrap() as f32;
        let (unary, kept) = (self.text("unary"), f32::from(self.text("binary") == "sum"));
        let shares = ["hardswish", "swish", "tanh", "gelu", "gelu_tanh"]
            .map(|name| f32::from(name == unary));
        let [hard, soft, squashed, exact, rough] = shares;
        let (bent, [slope, low, high]) = match unary {
            "none" => (1.0, [1.0, f32::MIN, f32::MAX]),
            "relu" => (1.0, [1.0, 0.0, f32::MAX]),
            "leaky_relu" => (1.0, [argument(0), f32::MIN, f32::MAX]),
            "hardtanh" => (1.0, [1.0, argument(0), argument(1)]),
            _ if shares.contains(&1.0) => (0.0, [1.0; 3]),
            _ => panic!("no epilogue for {unary}"),
        };
        let [bias, added] = [0, 1].map(|index| operands[index].clone());
        Post::on_gpu(bias, added, kept, slope, low, high, bent, hard, soft, squashed, exact, rough)
    }
}

/// The layouts take turns. Convolutions run on the tiled kernel, and linear layers on GEMV.
fn check_golden(device: &mut impl Device) {
    let (target, mut paths) =
        (device.target().clone(), case::families().remove("onednn").unwrap_or_default());
    let usual =
        Matmul::with_weights::<Linear>(&target, Int8 { codes: &[0], scales: &[1.0] }, [1, 1]);
    let [few, many] =
        [1, 16].map(|m| problem(&usual.as_ref().unwrap().0, m, Element::U8).default());
    paths.sort();
    for (turn, path) in paths.into_iter().enumerate() {
        println!("{}", path.display());
        let case = Case::read(&path);
        let scales = &case.tensor("weight_scale").elements(f32::from_le_bytes);
        if case.op == "linear" {
            let weight = case.tensor("weight");
            let (codes, shape) =
                (&weight.elements(i8::from_le_bytes), [0, 1].map(|at| weight.shape[at]));
            let (matmul, shards) =
                Matmul::with_weights::<Linear>(&target, Int8 { codes, scales }, shape).unwrap();
            check_layer(
                device,
                &case,
                shape[0],
                Layer::Linear(Packed { matmul: forced(&matmul, few), shards }),
            );
            continue;
        }
        let ((conv, codes), channels) =
            (declared(&case, turn % 4 < 2), case.tensor("out").shape[1]);
        let weights = Int8 { codes: &codes, scales };
        let (convolution, shards) =
            Convolution::with_weights::<Convolve>(&target, weights, conv).unwrap();
        let case = if turn % 2 == 0 { channels_last(&case) } else { case };
        let input = [Nhwc, Nchw][turn % 2](case.tensor("x").shape.clone());
        let convolution = forced_convolution(&convolution, many);
        check_layer(device, &case, channels, Layer::Conv(ConvLayer { convolution, shards, input }));
    }
}

fn check_layer(device: &mut impl Device, case: &Case, channels: usize, layer: Layer) {
    let (out, binary) = (case.tensor("out"), case.text("binary"));
    let zeros = |len: usize| Host::new(&vec![0.0; len], Element::F32);
    let bias = case.optional("bias").map_or(zeros(channels), |_| golden(case, "bias"));
    let added =
        if binary == "add" { golden(case, "accum") } else { zeros(out.shape.iter().product()) };
    let mut y = Host { buffer: vec![0; out.bytes.len()], ..golden(case, "out") };
    if binary == "sum" {
        let old = golden(case, "accum");
        (y.buffer, y.form.previous) = (old.buffer, old.form.codes);
    }
    let y = layer.run(device, &[golden(case, "x"), bias, added], case, y).unwrap();
    case.expect("out", y.values());
    let differing =
        y.buffer.iter().zip(&out.bytes).filter(|(got, expected)| got != expected).count();
    assert!(
        y.form.codes.is_none() || differing <= y.buffer.len().div_ceil(100),
        "{differing} codes differ"
    );
}

fn golden(case: &Case, name: &str) -> Host {
    let element = element(case.tensor(name));
    let range = match element {
        Element::U8 => Some([0, 255]),
        Element::I8 => Some([-128, 127]),
        _ => None,
    };
    let number = |part| case.params[format!("{name}_{part}")].as_f64().unwrap();
    let codes = range.map(|range| Codes {
        scale: number("scale") as f32,
        zero_point: number("zero_point") as i32,
        range,
        convention: Convention::ONEDNN,
    });
    Host::from_bytes(case.tensor(name).bytes.clone(), element, codes)
}

/// Where sums are exact, each convention gives the codes that it gives on the CPU.
fn check_ties(device: &mut impl Device) {
    let scales = [0.25, -0.25, 0.5, 0.0, -1e9, 0.3, 1.5, -1.5, 1e9];
    let weights = Int8 { codes: &[1; 9], scales: &scales };
    let (matmul, shards) =
        Matmul::with_weights::<Linear>(device.target(), weights, [9, 1]).unwrap();
    let layer = Layer::Linear(Packed { matmul, shards });
    let unit =
        Codes { scale: 1.0, zero_point: 0, range: [-128, 127], convention: Convention::ONNX };
    let values = |bytes, codes| Host::from_bytes(bytes, Element::I8, Some(codes));
    for x in [1, 3] {
        for convention in [Convention::ONNX, Convention::ONEDNN, Convention::BURN] {
            let codes = Codes { scale: 0.5, zero_point: -3, range: [-9, 100], convention };
            let (sums, mut expected) = (scales.map(|scale| scale * f32::from(x)), [0; 9]);
            codes.affine::<i8>().quantize(&sums, &[9], &mut expected).unwrap();
            let y = layer
                .run(device, &[values(vec![x], unit)], &(), values(vec![0; 9], codes))
                .unwrap();
            assert_eq!(y.values(), expected.map(f32::from), "{convention:?}");
        }
    }
    // PyTorch multiplies by the scale's reciprocal, which takes some of these ties the other way.
    let ties = [1.5, 2.5, 3.5, 6.5, 13.5, 22.5, 45.5, -54.5, 99.5].map(|tie| tie * 0.11);
    let weights = Int8 { codes: &[1; 9], scales: &ties };
    let (matmul, shards) =
        Matmul::with_weights::<Linear>(device.target(), weights, [9, 1]).unwrap();
    let tied = Layer::Linear(Packed { matmul, shards });
    let on_cpu = |codes: Codes| {
        let mut expected = [0; 9];
        codes.affine::<i8>().quantize(&ties, &[9], &mut expected).unwrap();
        expected.map(f32::from)
    };
    for (convention, dividing) in
        [(Convention::TORCH, Convention::ONNX), (Convention::TORCH_GROUPED, Convention::ONEDNN)]
    {
        let codes = Codes { scale: 0.11, zero_point: -3, convention, ..unit };
        assert_ne!(on_cpu(codes), on_cpu(Codes { convention: dividing, ..codes }));
        let y = tied.run(device, &[values(vec![1], unit)], &(), values(vec![0; 9], codes)).unwrap();
        assert_eq!(y.values(), on_cpu(codes), "{convention:?}");
    }
    // NaN becomes the zero point. No scale may be NaN, so it comes from an `x` of floats.
    let y = values(vec![0; 9], Codes { zero_point: -3, ..unit });
    let y = layer.run(device, &[Host::new(&[f32::NAN], Element::F32)], &(), y).unwrap();
    assert_eq!(y.values(), [-3.0; 9]);
}

fn check_seeded(device: &mut impl Device, usual: std::ops::Range<u64>) {
    seeds(usual).for_each(|seed| layers::check(device, seed as usize).unwrap());
}
