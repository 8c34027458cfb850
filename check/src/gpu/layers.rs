//! The harness of convolutions and of quantized tensors, and its seeded cases. A case is one
//! program, which runs on several geometries.

use std::sync::Arc;

use anyhow::{Error, Result};
use fastrand::Rng;
use nibblesmith::Epilogue;
use nibblesmith::affine::Convention;
use nibblesmith::conv::{Conv, Nchw, Nhwc, Shape};
use nibblesmith::gpu::{Backend, Convolution, Element, Fused, Target, Tensor};
use nibblesmith::internal::gpu::{self, GpuKernel};
use nibblesmith_dsl::gpu::bound::{self, Expected};
use nibblesmith_dsl::gpu::{ELEMENTS, Variant};
use nibblesmith_dsl::ir::conv::{Axis, Geometry, Integers, reference};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::matmul::Packed;
use super::{Codes, Device, Form, Fuse, Host, kernel, wrong};
use crate::weights::{GIVEN_FORMATS, Weights, shuffled_columns};
use crate::within;

#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Layer {
    Linear(Packed),
    Conv(ConvLayer),
}

/// A convolution's packed weights on the host, and the shape of its `x`.
pub struct ConvLayer {
    pub convolution: Convolution,
    pub shards: Vec<Vec<u8>>,
    pub input: Shape<Vec<usize>>,
}

impl ConvLayer {
    pub fn new(
        kernel: &Arc<GpuKernel>,
        target: &Target,
        geometry: &Geometry,
        weights: &Weights,
    ) -> Result<Self> {
        let Geometry { filter, batch, input, channels_last, .. } = *geometry;
        let list = |part: fn(&Axis) -> usize| filter.axes.each_ref().map(part);
        let (outputs, inputs, taps) =
            ([filter.outputs], [filter.group_inputs], list(|axis| axis.taps));
        let conv = match filter.channels_last {
            true => Conv::channels_last([&outputs[..], &taps, &inputs].concat()),
            false => Conv::new([&outputs[..], &inputs, &taps].concat()),
        };
        let conv = conv
            .groups(filter.groups)
            .stride(list(|axis| axis.stride))
            .dilation(list(|axis| axis.dilation));
        let conv = conv.uneven_padding(list(|axis| axis.padding[0]), list(|axis| axis.padding[1]));
        let conv = if filter.transposed {
            conv.transposed().output_padding(list(|axis| axis.output_padding))
        } else {
            conv
        };
        let input = match channels_last {
            true => Nhwc([&[batch][..], &input, &[filter.inputs()]].concat()),
            false => Nchw([&[batch, filter.inputs()][..], &input].concat()),
        };
        let (convolution, shards) =
            gpu::convolution_of(kernel.clone(), target, &conv, &weights.matrix, &weights.records)?;
        Ok(Self { convolution, shards, input })
    }
}

impl Layer {
    /// From the host to the host. `inputs` are `x`, then the operands of `epilogue`.
    pub fn run(
        &self,
        device: &mut impl Device,
        inputs: &[Host],
        epilogue: &impl Fuse,
        y: Host,
    ) -> Result<Host> {
        match self {
            Self::Linear(packed) => packed.multiply(device, inputs, epilogue, y),
            Self::Conv(layer) => device.with_copies(inputs, y, |device, inputs, y| {
                device.convolve(layer, &inputs[0], epilogue, &inputs[1..], y)
            }),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Linear,
    Conv,
    Depthwise,
}

const BYTES: &str = "block=32 bits=8 map=linear:-128 scale=given/32 repeats activations=quantized";

/// Each kind of case: its operation, its signature, and the M that its variant is chosen for.
const KINDS: [(Kind, &str, usize); 8] = [
    (Kind::Conv, BYTES, 16),
    (Kind::Depthwise, BYTES, 1),
    (
        Kind::Conv,
        "block=32 bits=4 map=linear:0 zero=0..16/32 scale=given/32 repeats activations=f32",
        1,
    ),
    (Kind::Linear, BYTES, 1),
    (Kind::Conv, "block=32 bits=16 map=plain:f16 scale=f32/32 activations=f32", 32),
    (
        Kind::Depthwise,
        "block=32 bits=3 map=linear:0 float_zero=given/32 scale=given/32 repeats activations=f32",
        1,
    ),
    (
        Kind::Linear,
        "block=16 bits=4 map=given scale=e4m3/16 gain=given repeats activations=f32",
        16,
    ),
    (
        Kind::Conv,
        "block=32 bits=3 map=integers:1,3,5,7,-1,-3,-5,-7 scale=f16/32*1..31:2/16 gain=0.125 \
         book=4:2:2:0123321010322201 book=8:1:1:0110100110010111 activations=f32",
        8,
    ),
];

const GEOMETRIES: usize = 10;

/// An epilogue with every kind of operand.
#[derive(Epilogue)]
#[epilogue(acc * alpha + bias[n] - rows[m] + 2 * skip[m][n] + 0.5 * y[m][n])]
struct Everything<'a> {
    alpha: f32,
    bias: &'a [f32],
    rows: &'a [f32],
    skip: &'a [f32],
}

struct Alpha(f32);

impl Fuse for Alpha {
    fn fuse<B: Clone>(&self, operands: &[Tensor<B>]) -> Fused<B> {
        let [bias, rows, skip] = [0, 1, 2].map(|index| operands[index].clone());
        Everything::on_gpu(self.0, bias, rows, skip)
    }
}

struct Case {
    kind: Kind,
    signature: Signature,
    kernel: Arc<GpuKernel>,
    variant: Variant,
    /// The types of `x`, of the operand `skip`, and of `y`.
    elements: [Element; 3],
    /// What all matrices of the case share.
    shared: Matrix,
}

/// What a layer must give, before its epilogue.
struct Sums {
    values: Vec<Expected>,
    /// Those of the CPU, if the variant must give the very same.
    exact: Option<Vec<f32>>,
    /// The `m` and `n` of each sum.
    places: Vec<[usize; 2]>,
    shape: [usize; 2],
}

/// Runs the case with this seed.
pub fn check(device: &mut impl Device, seed: usize) -> Result<()> {
    check_kind(device, KINDS[seed % KINDS.len()], seed)
}

/// Runs convolutions of any signature.
pub fn check_convolutions(device: &mut impl Device, signature: &str, seed: usize) -> Result<()> {
    check_kind(device, (Kind::Conv, signature, 16), seed)
}

fn check_kind(device: &mut impl Device, kind: (Kind, &str, usize), seed: usize) -> Result<()> {
    let mut rng = Rng::with_seed(seed as u64);
    let case = Case::new(device.target(), kind, &mut rng)?;
    for _ in 0..GEOMETRIES {
        let (conv, shape) = random_conv(case.kind, &mut rng);
        let Case { signature, variant, elements, .. } = &case;
        let place = format!(
            "in layer {seed} ({signature}, {variant}, {elements:?}), {conv:?} on {shape:?}"
        );
        case.check(device, &conv, shape, &mut rng).map_err(within(place))?;
    }
    Ok(())
}

impl Case {
    fn new(
        target: &Target,
        (kind, signature, m): (Kind, &str, usize),
        rng: &mut Rng,
    ) -> Result<Self> {
        let signature: Signature = signature.parse().map_err(Error::msg)?;
        let kernel = kernel(&signature, Default::default());
        let (codes, quantized) = ([Element::U8, Element::I8], signature.mode() == Mode::Quantized);
        let any = [&codes[..], &codes, &ELEMENTS].concat();
        let x = if quantized { &codes[..] } else { &ELEMENTS };
        let elements = [x, &any, &any].map(|types| types[rng.usize(..types.len())]);
        let shared = Matrix {
            repeat: rng.usize(1..5),
            formats: [(); 3].map(|()| GIVEN_FORMATS[rng.usize(..3)]),
            levels: (0..16).map(|_| rng.f32() - 0.5).collect(),
            ..Matrix::new([64, 1024])
        };
        let usual = gpu::matmul_of(kernel.clone(), target, &shared)?;
        let problem = gpu::problem(&usual, m, elements[0]);
        // The integer kernels gather their own patches, so any of their tiles may come up.
        let variant = match problem.has_codes() {
            true => {
                let m = 1 << rng.u32(..16);
                rng.choice(gpu::problem(&usual, m, elements[0]).candidates())
            }
            false => None,
        };
        let variant = variant.unwrap_or_else(|| problem.default());
        Ok(Self { kind, signature, kernel, variant, elements, shared })
    }

    fn check(
        &self,
        device: &mut impl Device,
        conv: &Conv,
        shape: Shape<Vec<usize>>,
        rng: &mut Rng,
    ) -> Result<()> {
        let x = random_values(shape.elements(), self.elements[0], rng);
        let (layer, sums) = self.layer(device.target(), conv, shape, &x, rng)?;
        if let Some(exact) = &sums.exact {
            let y = Host::poisoned(Form::dense(Element::F32, 1, exact.len()));
            let got = layer.run(device, std::slice::from_ref(&x), &(), y)?.values();
            if let Some(at) = (0..got.len()).find(|&at| got[at].to_bits() != exact[at].to_bits()) {
                return Err(wrong(format!(
                    "y[{at}] is {:e}, and on the CPU {:e}",
                    got[at], exact[at]
                )));
            }
        }
        let ([m, n], [_, skip, output]) = (sums.shape, self.elements);
        let operands = [(n, Element::F32), (m, Element::F16), (m * n, skip)];
        let operands = operands.map(|(len, element)| random_values(len, element, rng));
        let old = random_values(m * n, output, rng);
        let (mut y, codes) = (old.clone(), random_values(0, output, rng).form.codes);
        (y.form.codes, y.form.previous) = (codes, old.form.codes);

        // The sums are to be as large as the operands.
        let total: f64 = sums.values.iter().map(|sum| sum.value.abs()).sum();
        let alpha = if total > 0.0 { (sums.values.len() as f64 / total) as f32 } else { 1.0 };
        let ([bias, rows, skip], old) = (operands.each_ref().map(Host::reals), old.reals());
        let y = layer.run(device, &[&[x], &operands[..]].concat(), &Alpha(alpha), y)?;

        for (at, got) in y.values().into_iter().enumerate() {
            let (sum, [row, column], alpha) = (sums.values[at], sums.places[at], f64::from(alpha));
            let rest = bias[column] - rows[row] + 2.0 * skip[at] + 0.5 * old[at];
            let tolerance = alpha * sum.tolerance + 1e-5;
            let expected = Expected { value: alpha * sum.value + f64::from(rest), tolerance };
            if !y.admits([0, at], expected) {
                return Err(wrong(format!("y[{at}] is {got} for {expected:?} in {codes:?}")));
            }
        }
        Ok(())
    }

    /// A linear layer is the same as its pointwise convolution.
    fn layer(
        &self,
        target: &Target,
        conv: &Conv,
        shape: Shape<Vec<usize>>,
        x: &Host,
        rng: &mut Rng,
    ) -> Result<(Layer, Sums)> {
        let geometry = gpu::geometry(conv, &shape)?;
        let (block, seed) = (self.signature.numerics().block, rng.u64(..));
        let [n, k] = geometry.filter.matrix();
        let columns = shuffled_columns(k, block, rng);
        let columns = (k.is_multiple_of(block) || rng.bool()).then_some(columns);
        let gain = 0.5 + rng.f32();
        let matrix =
            Matrix { n, k, columns, gain, tensor_scale: 2.0 - gain, ..self.shared.clone() };
        let weights @ Weights { matrix, records, .. } =
            &Weights::seeded(&self.signature, matrix, false, seed);
        let layer = if self.kind == Kind::Linear {
            let mut packed = Packed::new(&self.kernel, target, weights)?;
            packed.force(self.variant);
            Layer::Linear(packed)
        } else {
            let pack = |target: &Target| {
                gpu::convolution_of(self.kernel.clone(), target, conv, matrix, records)
            };
            let (convolution, shards) = match pack(target)? {
                (roomy, _) if rng.bool() => pack(&cramped(target, &geometry, &roomy, rng))?,
                packed => packed,
            };
            let convolution = gpu::forced_convolution(&convolution, self.variant);
            Layer::Conv(ConvLayer { convolution, shards, input: shape })
        };
        let values = bound::conv(&self.signature, &geometry, matrix, &x.reals(), records);
        let shape = [geometry.product()[0], geometry.filter.outputs];
        let is_exact =
            self.variant.config.family().takes_codes() && !geometry.filter.is_depthwise();
        let exact = x.form.codes.filter(|_| is_exact).map(|Codes { scale, zero_point, .. }| {
            let levels = Integers::new(self.signature.numerics(), matrix, records)
                .expect("they were packed");
            let centred =
                Vec::from_iter(x.values().into_iter().map(|code| code as i32 - zero_point));
            let sums = reference::integers(&geometry, &centred, scale, &levels);
            sums.into_iter().map(|sum| sum * matrix.tensor_scale).collect()
        });
        Ok((layer, Sums { values, exact, places: places(&geometry), shape }))
    }
}

/// A target with so little scratch that there are several passes, and bindings that hold about one image.
fn cramped(target: &Target, geometry: &Geometry, packed: &Convolution, rng: &mut Rng) -> Target {
    let image = geometry.input_strides().image.max(geometry.output_strides().image);
    let least = packed.size_in_bytes().max(4 * image + 256).max(4 * geometry.product()[2] + 1024);
    // CUDA never takes less than a tile. WGSL would take single rows, and long.
    let bits = rng.u32(if target.backend() == Backend::Cuda { 8..16 } else { 13..18 });
    gpu::with_patch_bytes(&target.clone().binding_bytes(least + 4), 1 << bits)
}

fn places(geometry: &Geometry) -> Vec<[usize; 2]> {
    let (strides, channels) = (geometry.output_strides(), geometry.filter.outputs);
    let pixels = strides.image / channels;
    let place = |at: usize| {
        [at / strides.image * pixels + at / strides.pixel % pixels, at / strides.channel % channels]
    };
    (0..geometry.output_len()).map(place).collect()
}

/// A convolution, and an input that fits it.
fn random_conv(kind: Kind, rng: &mut Rng) -> (Conv, Shape<Vec<usize>>) {
    if kind == Kind::Linear {
        let [m, n, k] = [0..40, 1..70, 1..700].map(|sizes| rng.usize(sizes));
        return (Conv::new([n, k, 1]), Nhwc(vec![1.min(m), m.max(1), k]));
    }
    loop {
        let rank = rng.usize(1..=3);
        let [groups, inputs, outputs] = match (kind, rng.u8(..3)) {
            (Kind::Depthwise, _) => [2..20, 1..2, 1..4],
            (_, 0) => [2..5, 2..9, 1..20],
            _ => [1..2, 1..160 / rank.pow(2), 1..70],
        }
        .map(|sizes| rng.usize(sizes));
        // Kernels have wide loads and stores for channels that come in such multiples.
        let [inputs, outputs] = match kind == Kind::Conv && rng.bool() {
            true => [inputs.next_multiple_of(16), outputs.next_multiple_of(8)],
            false => [inputs, outputs],
        };
        let mut list = |sizes: std::ops::Range<usize>| {
            Vec::from_iter((0..rank).map(|_| rng.usize(sizes.clone())))
        };
        let [kernel, stride, dilation, before, after, extra, sizes] =
            [1..6 - rank.min(2), 1..4, 1..3, 0..3, 0..3, 0..2, 0..[40, 10, 6][rank - 1]]
                .map(&mut list);
        let conv = match rng.bool() {
            true => Conv::new([&[groups * outputs, inputs], &kernel[..]].concat()),
            false => Conv::channels_last([&[groups * outputs], &kernel[..], &[inputs]].concat()),
        };
        let conv =
            conv.groups(groups).stride(stride).dilation(dilation).uneven_padding(before, after);
        let conv = if rng.u8(..3) == 0 { conv.transposed().output_padding(extra) } else { conv };
        let (batch, channels) = ([0, 1, 1, 2, 2, 2, 3, 3][rng.usize(..8)], groups * inputs);
        let shape = match rng.bool() {
            true => Nchw([&[batch, channels], &sizes[..]].concat()),
            false => Nhwc([&[batch], &sizes[..], &[channels]].concat()),
        };
        let is_quick = |[m, n, k]: [usize; 3]| m * groups * (n + 16) * (k + 128) < 1 << 22;
        if gpu::geometry(&conv, &shape).is_ok_and(|geometry| is_quick(geometry.product())) {
            return (conv, shape);
        }
    }
}

/// Floats, or codes that stand for values, of about the size of 1.
fn random_values(len: usize, element: Element, rng: &mut Rng) -> Host {
    let is_code = element.bytes() == 1;
    let least = if element == Element::I8 { -128 } else { 0 };
    let codes = is_code.then(|| Codes {
        scale: 0.01 + 0.02 * rng.f32(),
        zero_point: least + rng.i32(0..256),
        range: [[least, least + 255], [least + 5, least + 200]][rng.usize(..2)],
        convention: [Convention::ONNX, Convention::TORCH, Convention::BURN][rng.usize(..3)],
    });
    if is_code {
        return Host::from_bytes((0..len).map(|_| rng.u8(..)).collect(), element, codes);
    }
    Host::new(&Vec::from_iter((0..len).map(|_| rng.f32() * 2.0 - 1.0)), element)
}
