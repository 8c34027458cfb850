//! Kernels over lists of schemes, and every built-in format through one.
#![forbid(unsafe_code)]

#[path = "common/formats.rs"]
mod formats;

use std::io::Cursor;

use fastrand::Rng;
use formats::{FORMATS, Format};
use nibblesmith::gguf::Gguf;
use nibblesmith::gpu::{Matmul, Target};
use nibblesmith::internal::KernelSpec;
use nibblesmith::{Error, Kernel, Packed, Scheme, bf16, f16};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::reference::same;

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 16, value = d * LEVELS[q[i]])]
#[table(LEVELS: [f32; 4] = [-1.0, -0.3, 0.3, 1.0])]
#[unpack(q: [u2; 16] = |i| bits(qs, 2 * i))]
#[repr(C)]
struct FloatLevels {
    d: f16,
    qs: [u8; 4],
}

/// A scheme with the numerics of one of ggml's formats, in another layout.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * qs[i])]
#[repr(C)]
struct Q8_0 {
    qs: [i8; 32],
    d: f16,
}

#[derive(Kernel)]
#[kernel(weights = [ggml, FloatLevels], activations = [i8, f32])]
#[tiling(m = [1])]
struct Linear;

#[derive(Kernel)]
#[kernel(weights = [nibblesmith::formats::Q4_0, Q8_0, FloatLevels], backends = [cpu, cuda])]
struct Few;

const GGUF_IDS: &str = "q4_0=2 q4_1=3 q5_0=6 q5_1=7 q8_0=8 q8_1=9 q2_k=10 q3_k=11 q4_k=12 q5_k=13 \
    q6_k=14 q8_k=15 iq4_nl=20 iq4_xs=23 tq1_0=34 tq2_0=35 mxfp4=39 nvfp4=40 q1_0=41 q2_0=42 \
    iq2_xxs=16 iq2_xs=17 iq3_xxs=18 iq1_s=19 iq3_s=21 iq2_s=22 iq1_m=29 f32=0 f16=1 bf16=30";

fn every_format() -> impl Iterator<Item = &'static Format> {
    const OWN: Format = formats::format::<FloatLevels>("float_levels");
    FORMATS.iter().chain([&OWN])
}

fn random_bytes(format: &Format, [n, k]: [usize; 2], rng: &mut Rng) -> Vec<u8> {
    (0..n * k / format.block * format.block_bytes).map(|_| rng.u8(..)).collect()
}

/// Blocks whose weights are neither huge nor all tiny.
fn ordinary_bytes(format: &Format, [n, k]: [usize; 2], rng: &mut Rng) -> Vec<u8> {
    let is_ordinary = |block: &Vec<u8>| {
        let weights = (format.dequantize)(block, [1, format.block]).unwrap();
        weights.iter().all(|w| w.abs() < 1e4) && weights.iter().any(|w| w.abs() > 1e-4)
    };
    let blocks = std::iter::repeat_with(|| random_bytes(format, [1, format.block], rng));
    blocks.filter(is_ordinary).take(n * k / format.block).flatten().collect()
}

fn product(w: &Packed, x: &[f32]) -> Vec<f32> {
    let mut y = vec![f32::NAN; w.shape()[0]];
    w.matmul(x, &mut y).unwrap();
    y
}

#[track_caller]
fn assert_says(error: Error, parts: &[&str]) {
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[test]
fn ggml_lists_every_built_in_format() {
    for format in FORMATS {
        assert!(Linear::supports(format.name), "add {} to src/scheme/formats/list.rs", format.name);
    }
    assert_eq!(Linear::specs().len(), FORMATS.len() + 1);
}

#[test]
fn a_name_or_a_type_id_picks_the_scheme_that_reads_the_bytes() {
    let (mut rng, [n, k]) = (Rng::with_seed(1), [17, 512]);
    // `i8` mode loses nothing of these activations.
    let x: Vec<f32> =
        (0..k).map(|i| if i % 4 == 0 { 127.0 } else { rng.i8(-127..).into() }).collect();
    for format in every_format() {
        let bytes = ordinary_bytes(format, [n, k], &mut rng);
        let y = product(&Linear::pack_as(format.name, &bytes, [n, k]).unwrap(), &x);
        for (y, row) in y.iter().zip((format.dequantize)(&bytes, [n, k]).unwrap().chunks(k)) {
            let terms = row.iter().zip(&x).map(|(w, x)| f64::from(*w) * f64::from(*x));
            let (exact, size): (f64, f64) = (terms.clone().sum(), terms.map(f64::abs).sum());
            assert!((f64::from(*y) - exact).abs() < 1e-5 * size, "{}: {y}, {exact}", format.name);
        }
        let id = GGUF_IDS.split(' ').find_map(|id| id.strip_prefix(format.name)?.strip_prefix('='));
        if let Some(id) = id.map(|id| id.parse::<u32>().unwrap()) {
            assert_eq!(product(&Linear::pack_as(id, &bytes, [n, k]).unwrap(), &x), y);
        }
    }
}

#[test]
fn rows_may_have_a_header_or_end_within_a_record() {
    #[derive(Scheme, Clone, Copy)]
    #[scheme(block = 32, value = d * qs[i])]
    #[row(d: f16)]
    #[repr(C)]
    struct Headed {
        qs: [i8; 32],
    }

    #[derive(Kernel)]
    #[kernel(weights = [Headed, nibblesmith::formats::Bf16], activations = i8)]
    #[tiling(m = [1])]
    struct Rows;

    type Quantize = fn(&[f32], [usize; 2]) -> nibblesmith::Result<Vec<u8>>;
    let plain = nibblesmith::formats::Bf16::quantize as Quantize;
    for (name, quantize, k) in [("headed", Headed::quantize as Quantize, 96), ("bf16", plain, 45)] {
        // Each row has a scale of its own, under which nothing is rounded.
        let weight = |at: usize| f32::from(1u8 << (at / k % 5)) * [-128.0, -3.0, 8.0][at % k % 3];
        let (weights, x): (Vec<f32>, _) = ((0..19 * k).map(weight).collect(), vec![127.0; k]);
        let w = Rows::pack_as(name, &quantize(&weights, [19, k]).unwrap(), [19, k]).unwrap();
        let sums = weights.chunks(k).map(|row| 127.0 * row.iter().sum::<f32>());
        assert_eq!(product(&w, &x), sums.collect::<Vec<_>>(), "{name}");
    }
}

#[test]
fn names_ignore_case_and_separators() {
    assert!(["Q4K", "Q4_K", "q4-k"].into_iter().all(Linear::supports));
    assert!(Linear::supports(&"FloatLevels".to_string()));
    assert!(!["", "q4", "q4_k_m", "ggml"].into_iter().any(Linear::supports));
}

#[test]
fn each_scheme_takes_the_first_mode_that_it_allows() {
    let in_f32 = |spec: &&KernelSpec| spec.signature().label().ends_with("f32");
    assert_eq!(Linear::specs().iter().filter(in_f32).count(), 4);
}

#[test]
fn schemes_with_equal_numerics_share_their_code() {
    let code = |spec: &KernelSpec| {
        spec.routines(spec.space(Isa::Portable).default_tiles()[0]).unwrap().multiply as usize
    };
    let specs = Linear::specs();
    let pairs = (0..specs.len()).flat_map(|a| (0..a).map(move |b| (&specs[a], &specs[b])));
    let twins: Vec<_> = pairs.filter(|(a, b)| a.signature() == b.signature()).collect();
    assert!(!twins.is_empty() && twins.iter().all(|(a, b)| code(a) == code(b)));
}

#[test]
fn a_scheme_of_ones_own_replaces_ggmls_of_that_name() {
    #[derive(Kernel)]
    #[kernel(weights = [ggml, Q8_0], backends = cuda)]
    struct Replaced;

    assert_eq!(Replaced::specs().len(), FORMATS.len());
    let bytes = [&[2; 32][..], &f16::ONE.to_le_bytes()].concat();
    assert_eq!(product(&Few::pack_as(8, &bytes, [1, 32]).unwrap(), &[1.0; 32]), [64.0]);
    let packed = |matmul: nibblesmith::Result<Matmul>| matmul.unwrap().pack(&bytes).unwrap();
    assert_eq!(
        packed(Matmul::new_as::<Replaced>(8, &Target::cuda(), [1, 32])),
        packed(Matmul::new_as::<Few>("q8_0", &Target::cuda(), [1, 32]))
    );
}

#[test]
fn a_wrong_or_missing_choice_is_an_error_with_the_choices() {
    let choices = "Q4_0, Q8_0, FloatLevels";
    assert_says(Few::pack_as("q9", &[], [0, 0]).unwrap_err(), &["`Few`", "\"q9\"", choices]);
    assert_says(Few::pack_as(12, &[], [0, 0]).unwrap_err(), &["type 12 (q4_k)", choices]);
    assert_says(Few::pack_as(937, &[], [0, 0]).unwrap_err(), &["type 937 (unknown)", choices]);
    assert_says(Few::pack(&[], [0, 0]).unwrap_err(), &["`pack_as`", choices]);
    let target = Target::cuda();
    assert_says(Matmul::new::<Few>(&target, [0, 0]).unwrap_err(), &["`new_as`", choices]);
    assert_says(Matmul::new_as::<Few>("q9", &target, [0, 0]).unwrap_err(), &["q9", choices]);
    assert_says(Matmul::new_as::<Linear>(2, &target, [0, 0]).unwrap_err(), &["no cuda kernels"]);
}

#[test]
fn a_tensor_picks_by_its_type_and_is_named_in_errors() {
    // A header for one tensor of 32 by 1 values, then its data.
    let file = |type_id: u32| {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend([1, 0, 4].map(u64::to_le_bytes).as_flattened());
        bytes.extend(b"head\x02\0\0\0");
        bytes.extend([32, 1].map(u64::to_le_bytes).as_flattened());
        bytes.extend(type_id.to_le_bytes());
        bytes.resize(96, 0);
        bytes.extend(f16::ONE.to_le_bytes().into_iter().chain([0x99; 16]));
        Gguf::read(Cursor::new(bytes)).unwrap()
    };
    let (known, unknown) = (file(2), file(937));
    let (tensor, other) = (&known.tensors()[0], &unknown.tensors()[0]);
    let bytes = known.read_tensor(tensor).unwrap();
    assert!(Few::supports(tensor) && !Few::supports(other));
    assert_eq!(product(&Few::pack_as(tensor, &bytes, [1, 32]).unwrap(), &[1.0; 32]), [32.0]);
    assert_eq!(product(&Few::load(&known, "head").unwrap(), &[1.0; 32]), [32.0]);
    assert_says(Few::load(&known, "tail").unwrap_err(), &["no tensor \"tail\""]);
    assert_says(Few::load(&unknown, "head").unwrap_err(), &["\"head\"", "937"]);
    assert_says(Few::pack_as(other, &bytes, [1, 32]).unwrap_err(), &["\"head\"", "937"]);
    assert_says(Few::pack_as(tensor, &bytes, [2, 32]).unwrap_err(), &["\"head\"", "36", "18"]);
}

/// Blocks of random bytes, whose scales are therefore every kind of float.
#[test]
fn rows_read_back_as_dequantize_gives_them() {
    let (mut rng, [n, k]) = (Rng::with_seed(2), [35, 512]);
    for format in every_format() {
        let bytes = random_bytes(format, [n, k], &mut rng);
        let w = Linear::pack_as(format.name, &bytes, [n, k]).unwrap();
        for (row, weights) in (format.dequantize)(&bytes, [n, k]).unwrap().chunks(k).enumerate() {
            let (mut wide, mut narrow) = (vec![7.0; k], vec![bf16::ONE; k]);
            w.dequantize_row(row, &mut wide).unwrap();
            w.dequantize_row(row, &mut narrow).unwrap();
            for (i, &weight) in weights.iter().enumerate() {
                assert!(same(wide[i], weight), "{}: [{row}][{i}] is {}", format.name, wide[i]);
                assert!(same(narrow[i].into(), bf16::from_f32(weight).into()));
            }
        }
    }
}

#[test]
fn a_row_out_of_range_or_of_the_wrong_length_is_an_error() {
    let (w, mut out) = (Few::pack_as("q4_0", &[0; 54], [3, 32]).unwrap(), [5.0; 33]);
    assert_says(w.dequantize_row(3, &mut out[..32]).unwrap_err(), &["row 3", "n = 3"]);
    assert_says(w.dequantize_row(2, &mut out).unwrap_err(), &["33", "k = 32"]);
    assert_eq!(out, [5.0; 33]);
    let empty = Few::pack_as("q4_0", &[], [usize::MAX, 0]).unwrap();
    empty.dequantize_row(usize::MAX - 1, &mut out[..0]).unwrap();
}

#[test]
fn packed_weights_are_at_most_a_tenth_larger_than_the_file() {
    let [n, k] = [32, 512];
    for format in FORMATS {
        let bytes = vec![0; n * k / format.block * format.block_bytes];
        let most = match format.name {
            // Two bits for each digit.
            "tq1_0" => bytes.len() * 66 / 54,
            _ => bytes.len() * 11 / 10,
        };
        let size = Linear::pack_as(format.name, &bytes, [n, k]).unwrap().size_in_bytes();
        assert!(size <= most, "{} grows from {} to {size} bytes", format.name, bytes.len());
    }
}

#[test]
fn wide_packing_gives_the_same_results_from_more_memory() {
    use nibblesmith::formats::Iq2Xs;

    #[derive(Kernel)]
    #[kernel(weights = Iq2Xs, activations = i8, packing = wide)]
    #[tiling(m = [1])]
    struct Wide;

    let values: Vec<f32> = (0..16 * 256).map(|at| (at as f32).sin()).collect();
    let bytes = Iq2Xs::quantize(&values, [16, 256]).unwrap();
    let both = [Linear::pack_as("iq2_xs", &bytes, [16, 256]), Wide::pack(&bytes, [16, 256])];
    let [(compact_y, compact_size), (wide_y, wide_size)] = both.map(|w| {
        let (w, mut y) = (w.unwrap(), [f32::NAN; 16]);
        w.matmul(&values[..256], &mut y).unwrap();
        (y, w.size_in_bytes())
    });
    assert_eq!(compact_y, wide_y);
    assert!(wide_size > compact_size + compact_size / 4, "{wide_size} against {compact_size}");
}
