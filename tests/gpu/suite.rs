//! What every GPU back end must pass.

use std::collections::BTreeMap;

use fastrand::Rng;
use nibblesmith::formats::{Bnb4, F16, Gptq, Q4_0, Q4_1, Q8_0};
use nibblesmith::gpu::{Element, Fused, Matmul, Tensor};
use nibblesmith::{Epilogue, Kernel, Scheme, TensorScheme, f16};
use nibblesmith_check::gpu::matmul::{Case, Packed};
use nibblesmith_check::gpu::{Device, Form, Fuse, Host, transforms};
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::seeds;
use nibblesmith_check::signatures::{random_rich_signature, random_signature};
use nibblesmith_check::weights::random_matrix;
use nibblesmith_dsl::gpu::bound::Expected;
use nibblesmith_dsl::gpu::{ELEMENTS, Variant};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

/// Declares the suite's tests for the device that `$open()` gives, unless it reports a skip.
macro_rules! suite {
    ($open:path) => {
        suite!($open:
            #[ignore = "long"] every_built_in_format_with_its_defaults,
            random_numerics_with_random_variants,
            awkward_numerics,
            random_matrices_of_rich_numerics,
            random_computed_codes_and_levels,
            plain_floats_and_wide_activations,
            tensor_schemes_row_headers_and_ragged_floats,
            split_k_gives_the_same_bits_every_time,
            gaps_between_rows_are_neither_read_nor_written,
            empty_sizes,
            seeded_transforms,
            a_table_for_each_row,
            sums_that_overflow_narrow_accumulators,
            epilogues_agree_with_the_cpu,
            an_epilogue_with_many_odd_names,
            roundings_that_all_go_one_way
        );
    };
    ($open:path: $($(#[$attribute:meta])* $test:ident),*) => {$(
        #[test]
        $(#[$attribute])*
        fn $test() {
            if let Some(mut device) = $open() {
                crate::suite::$test(&mut device);
            }
        }
    )*};
}

pub const Q4_0_NUMERICS: &str = "block=32 bits=4 map=linear:-8 scale=f16/32";

pub fn prepare(device: &impl Device, inputs: Inputs, element: Element) -> Case {
    // Only a test that fails shows what it printed.
    println!("{inputs}");
    Case::new(device, inputs, element).unwrap()
}

pub fn check(device: &mut impl Device, case: &Case, output: Element) -> Host {
    let Form { rows, element, .. } = case.reference.x.form;
    let variant = case.packed.matmul.variant(rows, element);
    case.check(device, output).unwrap_or_else(|error| panic!("{variant} to {output} {error}"))
}

/// With `variant`, into `f32`.
pub fn multiply(device: &mut impl Device, inputs: Inputs, variant: Variant) -> Host {
    let mut case = prepare(device, inputs, variant.input);
    case.packed.force(variant);
    check(device, &case, Element::F32)
}

/// With all fills, on a matrix with any order of columns whose K ends inside a chunk.
pub fn check_numerics(
    device: &mut impl Device,
    signature: &Signature,
    variant: Variant,
    rng: &mut Rng,
) {
    let blocks = (300 / signature.numerics().block) | 1;
    let matrix = random_matrix(signature.numerics(), [19, blocks], rng);
    for fill in Fill::ALL {
        multiply(device, Inputs::of(signature, 7, matrix.clone(), fill, rng), variant);
    }
}

fn check_dequantize(device: &mut impl Device, case: &Case, output: Element) {
    case.check_dequantize(device, output).unwrap();
}

pub fn unwritten(len: usize) -> Host {
    Host::poisoned(Form::dense(Element::F32, 1, len))
}

pub fn signature(numerics: &str, mode: &str) -> Signature {
    format!("{numerics} activations={mode}").parse().unwrap()
}

/// A K of about `length` that ends inside a chunk, if the block allows it.
fn ragged_k(signature: &Signature, length: usize) -> usize {
    let block = signature.numerics().block;
    (length / block) / 2 * 2 * block + block
}

pub fn every_built_in_format_with_its_defaults(device: &mut impl Device) {
    let mut rng = Rng::with_seed(1);
    let distinct: BTreeMap<_, _> =
        crate::formats::sample().map(|format| (format.numerics, format.block)).collect();
    for (index, (numerics, block)) in distinct.into_iter().enumerate() {
        let numerics: nibblesmith_dsl::ir::numerics::Numerics = numerics.parse().unwrap();
        // Each format meets both modes and both kernels; which meets which alternates.
        let rows = if index % 2 == 0 { [1, 9] } else { [19, 1] };
        for (mode, m) in [Mode::I8 { group: block }, Mode::F32].into_iter().zip(rows) {
            if numerics.integer_levels().is_none() && mode != Mode::F32 {
                continue;
            }
            let signature = Signature::new(numerics.clone(), mode).unwrap();
            let element = rng.choice(ELEMENTS).unwrap();
            for fill in [Fill::Random, Fill::Extreme] {
                let inputs =
                    Inputs::new(&signature, [m, 35, ragged_k(&signature, 300)], fill, &mut rng);
                let case = prepare(device, inputs, element);
                check(device, &case, Element::F32);
            }
        }
    }
}

pub fn random_numerics_with_random_variants(device: &mut impl Device) {
    for seed in seeds(0..16) {
        let mut rng = Rng::with_seed(seed);
        check_any_variant(device, &random_signature(seed as u32 % 8 + 1, &mut rng), &mut rng);
    }
}

pub fn random_matrices_of_rich_numerics(device: &mut impl Device) {
    for seed in seeds(0..6) {
        let mut rng = Rng::with_seed(seed);
        let signature = random_rich_signature(seed as u32 % 8 + 1, &mut rng);
        check_any_matrix(device, &signature, [3, 9, 1, 20][seed as usize % 4], &mut rng);
    }
}

pub fn random_computed_codes_and_levels(device: &mut impl Device) {
    for seed in seeds(0..7) {
        let mut rng = Rng::with_seed(seed);
        let signature = nibblesmith_check::signatures::random_computed(seed, &mut rng);
        // A trellis is read in one way by a GEMV kernel, and in another by the rest.
        let rows: &[usize] =
            if seed % 7 % 2 == 1 { &[1, 9] } else { &[[1, 20][seed as usize / 2 % 2]] };
        rows.iter().for_each(|&m| check_any_matrix(device, &signature, m, &mut rng));
    }
}

pub fn plain_floats_and_wide_activations(device: &mut impl Device) {
    let plain = |bits, format| format!("block=32 bits={bits} map=plain:{format} scale=f32/32");
    let cases = [
        (plain(16, "f16"), "f32", 1),
        (plain(16, "f16"), "f32", 17),
        (plain(16, "bf16"), "f32", 9),
        (plain(32, "f32"), "f32", 9),
        (Q4_0_NUMERICS.into(), "i16/32", 1),
    ];
    for seed in seeds(0..1) {
        let mut rng = Rng::with_seed(seed);
        for (numerics, mode, m) in &cases {
            check_any_matrix(device, &signature(numerics, mode), *m, &mut rng);
        }
    }
}

fn check_any_matrix(device: &mut impl Device, signature: &Signature, m: usize, rng: &mut Rng) {
    let blocks = ragged_k(signature, rng.usize(200..700)) / signature.numerics().block;
    let matrix = random_matrix(signature.numerics(), [rng.usize(1..70), blocks], rng);
    let matrix = Matrix { tensor_scale: -0.7, ..matrix };
    let [input, output] = [(); 2].map(|()| rng.choice(ELEMENTS).unwrap());
    for fill in Fill::ALL {
        let case = prepare(device, Inputs::of(signature, m, matrix.clone(), fill, rng), input);
        check(device, &case, output);
        if fill == Fill::Random {
            check_dequantize(device, &case, Element::F32);
        }
    }
}

pub fn a_table_for_each_row(device: &mut impl Device) {
    let mut rng = Rng::with_seed(0);
    for (bits, m) in [(4, 1), (3, 20)] {
        let numerics =
            format!("block=32 bits={bits} map=rows scale=given/32 offset=given/32 repeats");
        check_any_matrix(device, &signature(&numerics, "f32"), m, &mut rng);
    }
}

pub fn seeded_transforms(device: &mut impl Device) {
    for seed in seeds(0..transforms::KINDS as u64) {
        transforms::check(device, seed as usize).unwrap_or_else(|error| panic!("{error:#}"));
    }
}

pub fn awkward_numerics(device: &mut impl Device) {
    let cases = [
        ("block=12 bits=3 map=linear:-4 scale=f16/12", "i8/36"),
        ("block=48 bits=5 map=linear:-200 zero=0..1/24 scale=bf16/48*7..7/16", "f32"),
        ("block=1024 bits=1 map=integers:-1,1 scale=f32/1024", "i8/2048"),
        ("block=32 bits=8 map=linear:0 scale=f16/32", "f32"),
        ("block=32 bits=2 map=floats:-1,-0.33333334,0.1,1 scale=f16/32", "f32"),
        ("block=32 bits=2 map=floats:-6,-0.5,1.5,448 scale=f16/32", "f32"),
    ];
    for (seed, (numerics, mode)) in (0..).zip(cases) {
        check_any_variant(device, &signature(numerics, mode), &mut Rng::with_seed(seed));
    }
}

fn check_any_variant(device: &mut impl Device, signature: &Signature, rng: &mut Rng) {
    let m = rng.choice([1, 2, 3, 7, 9, 17, 33, 70]).unwrap();
    let shape =
        [m, rng.choice([1, 15, 17, 66, 131]).unwrap(), ragged_k(signature, rng.usize(..900))];
    let [input, output] = [(); 2].map(|()| rng.choice(ELEMENTS).unwrap());
    let mut variant = None;
    for fill in Fill::ALL {
        let mut case = prepare(device, Inputs::new(signature, shape, fill, rng), input);
        let chosen =
            *variant.get_or_insert_with(|| rng.choice(case.problem().candidates()).unwrap());
        case.packed.force(chosen);
        check(device, &case, output);
        if fill == Fill::Random {
            check_dequantize(device, &case, output);
        }
    }
}

pub fn split_k_gives_the_same_bits_every_time(device: &mut impl Device) {
    let inputs = Inputs::new(
        &signature(Q4_0_NUMERICS, "f32"),
        [9, 20, 4000],
        Fill::Random,
        &mut Rng::with_seed(2),
    );
    let mut case = prepare(device, inputs, Element::F16);
    let split = |variant: &Variant| variant.to_string().rsplit_once("_k")?.1.parse::<usize>().ok();
    let variant = case.problem().candidates().into_iter().max_by_key(split).unwrap();
    assert!(split(&variant) > Some(2), "{variant}");
    case.packed.force(variant);
    let first = check(device, &case, Element::F32).buffer;
    assert!((0..2).all(|_| check(device, &case, Element::F32).buffer == first), "{variant}");
}

pub fn gaps_between_rows_are_neither_read_nor_written(device: &mut impl Device) {
    for (mode, element, m) in [
        ("i8/32", Element::F16, 1),
        ("i8/32", Element::F16, 3),
        ("f32", Element::Bf16, 21),
        ("f32", Element::F32, 2),
    ] {
        let (n, k) = (19, 160);
        let inputs = Inputs::new(
            &signature(Q4_0_NUMERICS, mode),
            [m, n, k],
            Fill::Random,
            &mut Rng::with_seed(3),
        );
        let mut case = prepare(device, inputs, element);
        let dense = check(device, &case, element);
        case.gap = 3;
        assert_eq!(check(device, &case, element).values(), dense.values());
        check_dequantize(device, &case, element);
    }
}

pub fn empty_sizes(device: &mut impl Device) {
    for shape in [[2, 3, 0], [1, 3, 0], [0, 3, 32], [2, 0, 32], [0, 0, 0]] {
        let inputs = Inputs::new(
            &signature(Q4_0_NUMERICS, "i8/32"),
            shape,
            Fill::Random,
            &mut Rng::with_seed(4),
        );
        let case = prepare(device, inputs, Element::F32);
        assert_eq!(check(device, &case, Element::F32).buffer, vec![0; 4 * shape[0] * shape[1]]);
        check_dequantize(device, &case, Element::F32);
    }
}

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = f32, backends = [cuda, wgsl])]
pub struct Floats;

#[derive(Kernel)]
#[kernel(weights = Q4_1, activations = i8, backends = [cuda, wgsl])]
struct WithOffset;

#[derive(Kernel)]
#[kernel(weights = Q8_0, activations = i8, backends = [cuda, wgsl])]
struct Bytes;

/// `n` rows of `blocks` equal blocks of 32: the `floats` as `f16`, then `codes`.
pub fn uniform<K: Kernel>(
    device: &impl Device,
    floats: &[f32],
    codes: &[u8],
    [n, blocks]: [usize; 2],
) -> Packed {
    let floats = floats.iter().flat_map(|&float| f16::from_f32(float).to_le_bytes());
    let block: Vec<u8> = floats.chain(codes.iter().copied()).collect();
    let matmul = Matmul::new::<K>(device.target(), [n, 32 * blocks]).unwrap();
    Packed { shards: matmul.pack(&block.repeat(n * blocks)).unwrap(), matmul }
}

#[derive(Scheme)]
#[scheme(block = 4, value = d * qs[i] + m)]
#[row(m: i8, d: f16)]
#[repr(C)]
struct Headed {
    qs: [u8; 4],
}

/// Dequantizes what the public packer packed, against each scheme's own decoder.
pub fn tensor_schemes_row_headers_and_ragged_floats(device: &mut impl Device) {
    macro_rules! check {
        ($scheme:ident $(#[$only:meta])?, $weights:expr, $shape:expr, $expected:expr) => {{
            #[derive(Kernel)]
            #[kernel(weights = $scheme, backends = [cuda, wgsl])]
            $(#[$only])?
            struct Linear;
            let packed = Matmul::with_weights::<Linear>(device.target(), $weights, $shape);
            let ((matmul, shards), expected) = (packed.unwrap(), $expected.unwrap());
            assert_eq!(matmul.size_in_bytes(), shards.iter().map(Vec::len).sum::<usize>());
            let outcome = Packed { matmul, shards }.check_dequantize(device, &expected, Element::F32);
            outcome.expect(stringify!($scheme));
        }};
    }
    let (mut rng, shape @ [n, k]) = (Rng::with_seed(7), [24, 200]);
    let words = Vec::from_iter((0..n * k / 8).map(|_| rng.u32(..)));
    let floats = Vec::from_iter((0..n * k).map(|_| f16::from_f32(rng.f32() - 0.5).to_f32()));
    let mut g_idx = Vec::from_iter((0..k as i32).map(|column| column / 64));
    rng.shuffle(&mut g_idx);
    let (qzeros, scales) = (&words[..4 * n / 8], floats[..4 * n].into());
    let gptq = Gptq { width: 4, zero_bias: 1, qweight: &words, qzeros, scales, g_idx: &g_idx };
    check!(Gptq #[only(width = 4, zero_bias = 1, block = 32)], gptq, shape, gptq.dequantize(shape));

    let bytes = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let (absmax, quant_map) = (&floats[..n * k / 64], &floats[..16]);
    let nf4 = Bnb4 { group: 64, weight: &bytes, absmax, quant_map };
    check!(Bnb4, nf4, [25, 192], nf4.dequantize([25, 192]));

    let row = |row: usize| [&[row as u8, 0x00, 0x3c + row as u8], &bytes[8 * row..][..8]].concat();
    let headed = [row(0), row(1)].concat();
    check!(Headed, &headed, [2, 8], Headed::dequantize(&headed, [2, 8]));

    let halves = Host::new(&floats[..3 * 37], Element::F16).buffer;
    check!(F16, &halves, [3, 37], F16::dequantize(&halves, [3, 37]));
}

pub fn sums_that_overflow_narrow_accumulators(device: &mut impl Device) {
    let cases = [
        (uniform::<Floats>(device, &[1.0], &[0xcc; 16], [1, 96]), 6.0, 73728.0),
        (uniform::<WithOffset>(device, &[0.0, 1.0], &[0; 16], [1, 1]), 4096.0, 131072.0),
        (uniform::<Bytes>(device, &[1.0], &[0x80; 32], [1, 2]), -127.0, 64.0 * 128.0 * 127.0),
    ];
    for (weights, activation, expected) in cases {
        for m in [1, 20] {
            let x = Host::new(&vec![activation; m * weights.matmul.shape()[1]], Element::F16);
            let y = weights.multiply(device, &[x], &(), unwritten(m)).unwrap();
            assert!(
                y.values().iter().all(|y| (y / expected - 1.0).abs() < 1e-6),
                "{:?}",
                y.values()
            );
        }
    }
}

#[derive(Epilogue)]
#[epilogue((alpha * acc * beta + columns[n] - absent[n]) * rows[m] + skip[m][n] / 3 + 0.5 * y[m][n])]
struct Operands<'a> {
    alpha: f32,
    beta: Option<f32>,
    columns: Option<&'a [f32]>,
    absent: Option<&'a [f32]>,
    rows: &'a [f32],
    skip: &'a [f32],
}

struct FuseOperands;

impl Fuse for FuseOperands {
    fn fuse<B: Clone>(&self, operands: &[Tensor<B>]) -> Fused<B> {
        let [columns, rows, skip] = [0, 1, 2].map(|index| operands[index].clone());
        Operands::on_gpu(0.75, None, Some(columns), None, rows, skip)
    }
}

/// Each function has a weight of its own, so that no two errors cancel.
#[derive(Epilogue)]
#[epilogue(
    relu(acc) + 2 * leaky_relu(acc, 0.25) + 3 * clamp(acc, -1, 2) + 5 * hardswish(acc)
        + 7 * silu(acc) + 11 * sigmoid(acc) + 13 * tanh(acc) + 17 * gelu(acc) + 19 * gelu_tanh(-acc)
        + exp(min(acc, 3)) + sqrt(abs(acc)) + 23 * max(acc, 1)
)]
struct Functions;

impl Fuse for Functions {
    fn fuse<B: Clone>(&self, _: &[Tensor<B>]) -> Fused<B> {
        Functions::on_gpu()
    }
}

pub fn epilogues_agree_with_the_cpu(device: &mut impl Device) {
    let mut rng = Rng::with_seed(5);
    for (mode, m) in [("i8/32", 1), ("f32", 11)] {
        let n = 150;
        let mut inputs =
            Inputs::new(&signature(Q4_0_NUMERICS, mode), [m, n, 544], Fill::Random, &mut rng);
        // Sums on both sides of every bend, and some far out.
        for (row, x) in inputs.x.chunks_mut(544).enumerate() {
            let gain = if row == 0 { 0.05 } else { 0.01 * row.pow(2) as f32 };
            x.iter_mut().for_each(|x| *x *= gain);
        }
        let case = prepare(device, inputs, Element::F32);
        let (acc, x) = (check(device, &case, Element::F32), [case.reference.x]);

        let mut random = |len, element| {
            Host::new(&Vec::from_iter((0..len).map(|_| rng.f32() * 4.0 - 2.0)), element)
        };
        let operands =
            [random(n, Element::F16), random(m, Element::F32), random(m * n, Element::Bf16)];
        let [columns, rows, skip] = &operands.each_ref().map(Host::values);
        let old = random(m * n, Element::F16);
        let on_cpu =
            Operands { alpha: 0.75, beta: None, columns: Some(columns), absent: None, rows, skip };
        let y =
            case.packed.multiply(device, &[&x, &operands[..]].concat(), &FuseOperands, old.clone());
        compare(&on_cpu, &acc, &old, &y.unwrap(), n);

        let y = case.packed.multiply(device, &x, &Functions, acc.clone());
        compare(&Functions, &acc, &acc, &y.unwrap(), n);
    }
}

/// The code that is derived from these names must set off no lint either.
#[derive(Epilogue)]
#[epilogue(acc + a + 2 * b + 4 * c + 8 * p + 16 * gpu + 32 * größe + 64 * K + r#type[n])]
#[allow(non_snake_case)]
struct Names<'a> {
    a: f32,
    b: f32,
    c: f32,
    p: f32,
    gpu: f32,
    größe: f32,
    K: f32,
    r#type: &'a [f32],
}

struct FuseNames;

impl Fuse for FuseNames {
    fn fuse<B: Clone>(&self, operands: &[Tensor<B>]) -> Fused<B> {
        Names::on_gpu(1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, operands[0].clone())
    }
}

pub fn an_epilogue_with_many_odd_names(device: &mut impl Device) {
    let weights = uniform::<Floats>(device, &[1.0], &[0x99; 16], [1, 1]);
    let inputs = [&[1.0; 32][..], &[0.5]].map(|values| Host::new(values, Element::F32));
    let y = weights.multiply(device, &inputs, &FuseNames, unwritten(1)).unwrap();
    assert_eq!(y.values(), [32.0 + 769.0 + 0.5]);
}

/// The worst cases of the error bound, which random data stays far from.
pub fn roundings_that_all_go_one_way(device: &mut impl Device) {
    // As a sum of two bf16 terms, this float loses the most, and its lesser term is the largest.
    let awkward = f32::from_bits(0x3f80_7fbf);
    // Added to 1, each of these activations is lost.
    let mut fading = vec![0.99 * 2f32.powi(-24); 4096];
    fading[0] = 1.0;
    for (level, row) in [(awkward, vec![awkward; 32]), (1.0, fading)] {
        let numerics = format!("block=32 bits=1 map=floats:{level},{} scale=f16/32", -level);
        let (shape, mut rng) = ([9, 1, row.len()], Rng::with_seed(6));
        let mut inputs = Inputs::new(&signature(&numerics, "f32"), shape, Fill::Random, &mut rng);
        inputs.x = row.repeat(9);
        inputs.weights = inputs.weights.edited(|_, lane, words| {
            let (codes, scale) = words.split_at_mut(8);
            codes.iter_mut().for_each(|quad| quad[lane] = 0);
            scale[0][lane] = f16::ONE.to_bits().into();
        });
        let mut case = prepare(device, inputs, Element::F32);
        let default = case.packed.matmul.variant(9, Element::F32).to_string();
        case.packed.force(format!("{}_k1", default.rsplit_once("_k").unwrap().0).parse().unwrap());
        check(device, &case, Element::F32);
    }
}

fn compare(epilogue: &impl Epilogue, acc: &Host, old: &Host, got: &Host, n: usize) {
    let (acc, mut expected) = (acc.values(), old.values());
    for (row, (acc, y)) in acc.chunks(n).zip(expected.chunks_mut(n)).enumerate() {
        epilogue.finish(row, 0, n, acc, y);
    }
    for (at, (value, expected)) in got.values().into_iter().zip(expected).enumerate() {
        let tolerance = 5e-5 * f64::from(1.0 + acc[at].abs());
        let right = Expected { value: expected.into(), tolerance }.admits(value, got.form.element);
        assert!(right, "y[{at}] is {value}, not {expected}, for a sum of {}", acc[at]);
    }
}
