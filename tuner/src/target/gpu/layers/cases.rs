//! Seeded layers. A case is one program, which runs on several geometries.

use std::sync::Arc;

use fastrand::Rng;
use nibblesmith::affine::Convention;
use nibblesmith::conv::{Conv, Nchw, Nhwc, Shape};
use nibblesmith::gpu::{Backend, Convolution, Element, Fused, Target, Tensor};
use nibblesmith::internal::Words;
use nibblesmith::internal::gpu::{self, GpuKernel};
use nibblesmith::{Epilogue, bf16, f16};
use nibblesmith_dsl::gpu::bound::{self, Expected};
use nibblesmith_dsl::gpu::{ELEMENTS, Variant};
use nibblesmith_dsl::ir::conv::Geometry;
use nibblesmith_dsl::ir::matrix::{Matrix, PADDING};
use nibblesmith_dsl::ir::numerics::{FloatFormat, Numerics};
use nibblesmith_dsl::ir::record::RecordLayout;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::device::{Codes, Device, Fuse, Layer, Operation, Values};
use crate::target::gpu::hosted::Result;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Linear,
    Conv,
    Depthwise,
}

const BYTES: &str = "block=32 bits=8 map=linear:-128 scale=given/32 repeats activations=quantized";

/// With the rows that the variant is chosen for.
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

/// It has every kind of operand.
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
    /// Of `x`, of the operand by element, and of `y`.
    elements: [Element; 3],
    /// What all matrices of the case share.
    form: Matrix,
}

/// What a layer must give, before its epilogue.
struct Sums {
    values: Vec<Expected>,
    /// The `m` and `n` of each.
    places: Vec<[usize; 2]>,
    shape: [usize; 2],
}

pub fn check(device: &mut impl Device, seed: usize) -> Result<()> {
    let mut rng = Rng::with_seed(seed as u64);
    let case = Case::new(&device.target(), seed, &mut rng)?;
    for _ in 0..GEOMETRIES {
        let (conv, shape) = random_conv(case.kind, &mut rng);
        case.check(device, &conv, shape.clone(), &mut rng).map_err(|error| {
            let Case { signature, variant, elements, .. } = &case;
            format!("layer {seed} ({signature}, {variant}, {elements:?}), {conv:?} on {shape:?}: {error}")
        })?;
    }
    Ok(())
}

impl Case {
    fn new(target: &Target, seed: usize, rng: &mut Rng) -> Result<Self> {
        let (kind, signature, m) = KINDS[seed % KINDS.len()];
        let signature: Signature = signature.parse()?;
        // SAFETY: it is the generator's own function.
        let kernel = unsafe {
            GpuKernel::rendered(&signature, Default::default(), nibblesmith_templates::gpu_body)
        };
        let (codes, quantized) = ([Element::U8, Element::I8], signature.mode() == Mode::Quantized);
        let any = [&codes[..], &codes, &ELEMENTS].concat();
        let x = if quantized { &codes[..] } else { &ELEMENTS };
        let elements = [x, &any, &any].map(|types| types[rng.usize(..types.len())]);
        let formats = [FloatFormat::F16, FloatFormat::Bf16, FloatFormat::F32];
        let form = Matrix {
            repeat: rng.usize(1..5),
            formats: [(); 3].map(|()| formats[rng.usize(..3)]),
            levels: (0..16).map(|_| rng.f32() - 0.5).collect(),
            ..Matrix::new([64, 1024])
        };
        let usual = gpu::matmul_of(kernel.clone(), target, &form)?;
        let variant = gpu::problem(&usual, m, elements[0]).default();
        Ok(Self { kind, signature, kernel, variant, elements, form })
    }

    fn check(
        &self,
        device: &mut impl Device,
        conv: &Conv,
        shape: Shape<Vec<usize>>,
        rng: &mut Rng,
    ) -> Result<()> {
        let x = random_values(shape.elements(), self.elements[0], rng);
        let (layer, sums) = self.layer(&device.target(), conv, shape, &x, rng)?;
        let ([m, n], [_, skip, output]) = (sums.shape, self.elements);
        let operands = [(n, Element::F32), (m, Element::F16), (m * n, skip)];
        let operands = operands.map(|(len, element)| random_values(len, element, rng));
        let old = random_values(m * n, output, rng);
        let mut y = Values {
            codes: random_values(0, output, rng).codes,
            previous: old.codes,
            ..old.clone()
        };

        // The sums are to be as large as the operands.
        let total: f64 = sums.values.iter().map(|sum| sum.value.abs()).sum();
        let alpha = if total > 0.0 { (sums.values.len() as f64 / total) as f32 } else { 1.0 };
        let ([bias, rows, skip], old) = (operands.each_ref().map(reals), reals(&old));
        device.run(&layer, &[&[x], &operands[..]].concat(), &Alpha(alpha), &mut y)?;

        for (at, got) in y.numbers().into_iter().enumerate() {
            let (sum, [row, column], alpha) = (sums.values[at], sums.places[at], f64::from(alpha));
            let rest = bias[column] - rows[row] + 2.0 * skip[at] + 0.5 * old[at];
            let tolerance = alpha * sum.tolerance + 1e-5;
            let expected = Expected { value: alpha * sum.value + f64::from(rest), tolerance };
            let is_right = match y.codes {
                Some(Codes { scale, zero_point, range, .. }) => {
                    expected.admits_code(got as i32, scale, zero_point, range)
                }
                None => expected.admits(got, output),
            };
            if !is_right {
                return Err(format!("y[{at}] is {got} for {expected:?} in {:?}", y.codes).into());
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
        x: &Values,
        rng: &mut Rng,
    ) -> Result<(Layer, Sums)> {
        let geometry = gpu::geometry(conv, &shape)?;
        let (numerics, seed) = (self.signature.numerics(), rng.u64(..));
        let matrix = random_matrix(numerics, &self.form, geometry.filter.matrix(), rng);
        let layout = RecordLayout::new(numerics);
        let read = |row: usize, block: usize, lane: usize, words: &mut [Words]| {
            let synthesize = |block: usize, words: &mut [Words]| {
                let mut rng = Rng::with_seed(seed ^ (row << 20 | block) as u64);
                layout.synthesize(words, lane, |max| rng.u32(..=max));
            };
            synthesize(block, words);
            if numerics.repeats {
                let codes = words[..numerics.block / 4].to_vec();
                let has_row_scales = self.signature.mode() == Mode::Quantized;
                synthesize(if has_row_scales { 0 } else { block - block % matrix.repeat }, words);
                words[..codes.len()].copy_from_slice(&codes);
            }
        };
        let (operation, shards) = if self.kind == Kind::Linear {
            let matmul = gpu::matmul_of(self.kernel.clone(), target, &matrix)?;
            (
                Operation::Linear(gpu::forced(&matmul, self.variant)),
                gpu::pack_records(&matmul, &read)?,
            )
        } else {
            let pack = |target: &Target| {
                gpu::convolution_of(self.kernel.clone(), target, conv, &matrix, &read)
            };
            let (convolution, shards) = match pack(target)? {
                (roomy, _) if rng.bool() => pack(&cramped(target, &geometry, &roomy, rng))?,
                packed => packed,
            };
            (Operation::Conv(gpu::forced_convolution(&convolution, self.variant), shape), shards)
        };
        let values = bound::conv(&self.signature, &geometry, &matrix, &reals(x), read);
        let shape = [geometry.product()[0], geometry.filter.outputs];
        Ok((Layer { operation, shards }, Sums { values, places: places(&geometry), shape }))
    }
}

/// With so little scratch that there are several passes, and bindings that hold about one image.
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

/// Its columns are in order, or shuffled among their padding.
fn random_matrix(numerics: &Numerics, form: &Matrix, [n, k]: [usize; 2], rng: &mut Rng) -> Matrix {
    let mut columns = Vec::from_iter(0..k as u32);
    columns.resize((k + 1).next_multiple_of(numerics.block), PADDING);
    rng.shuffle(&mut columns);
    let columns = (k.is_multiple_of(numerics.block) || rng.bool()).then_some(columns);
    Matrix { n, k, columns, gain: 0.5 + rng.f32(), ..form.clone() }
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

/// Of about the size of 1.
fn random_values(len: usize, element: Element, rng: &mut Rng) -> Values {
    let is_code = element.bytes() == 1;
    let least = if element == Element::I8 { -128 } else { 0 };
    let codes = is_code.then(|| Codes {
        scale: 0.01 + 0.02 * rng.f32(),
        zero_point: least + rng.i32(0..256),
        range: [[least, least + 255], [least + 5, least + 200]][rng.usize(..2)],
        convention: [Convention::ONNX, Convention::TORCH, Convention::BURN][rng.usize(..3)],
    });
    let mut bytes = Vec::new();
    for _ in 0..len {
        let value = rng.f32() * 2.0 - 1.0;
        match element {
            Element::F32 => bytes.extend(value.to_le_bytes()),
            Element::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            Element::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
            _ => bytes.push(rng.u8(..)),
        }
    }
    Values { bytes, element, codes, previous: None }
}

/// What `values` stand for.
fn reals(values: &Values) -> Vec<f32> {
    let (scale, zero) = values.codes.map_or((1.0, 0), |codes| (codes.scale, codes.zero_point));
    values.numbers().into_iter().map(|number| (number - zero as f32) * scale).collect()
}
