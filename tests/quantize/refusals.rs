//! Weights that a block scheme cannot hold are an error, and no others are.

use fastrand::Rng;
use nibblesmith::formats::{Bf16, F16, Iq1S, Nvfp4, Q1_0, Q4_0, Q4_1, Q4K, Q8K};
use nibblesmith::{Error, Scheme, f16};
use nibblesmith_dsl::cpu::variant::Isa;

use crate::formats::{FORMATS, format};
use crate::user::{FIELDS, Parsed};
use crate::{bell, error, saturate, weighted_error};
use nibblesmith_check::seeds;

/// The scale is a `uint16_t` in C, where it holds the bits of an `f16`.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * (q[i] - 8))]
#[unpack(q: [u4; 32] = |i| bits(qs, 4 * i))]
#[repr(C)]
struct FromC {
    d: u16,
    qs: [u8; 16],
}

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 4, value = d * qs[i])]
#[row(d: f16)]
#[repr(C)]
struct RowScale {
    qs: [i8; 4],
}

pub fn is_refusal(error: &Error) -> bool {
    ["holds weights from", "cannot hold these"].iter().any(|it| error.to_string().contains(it))
}

fn scaled(count: usize, size: f32) -> Vec<f32> {
    bell(count, 1).iter().map(|value| size * value).collect()
}

#[test]
fn a_weight_beyond_twice_the_range_is_named_with_the_range() {
    fn check<S: Scheme>([least, most]: [f32; 2]) {
        let (mut values, shape) = (vec![0.0; 2 * 256], [2, 256]);
        let limit = 2.0 * most.max(-least);
        values[256..].fill(limit);
        let outcome = S::quantize(&values, shape);
        assert!(outcome.is_ok() || outcome.is_err_and(|it| !it.to_string().contains("column")));
        (values[300], values[400]) = (-limit.next_up(), f32::NAN);
        let expected = format!(
            "the weight in row 1, column 44 is {:?}; {} holds weights from {least:?} to {most:?}",
            values[300],
            S::NAME
        );
        assert_eq!(S::quantize(&values, shape).unwrap_err().to_string(), expected);
        let weighted = S::quantize_weighted(&values, shape, &[1.0; 256]);
        assert_eq!(weighted.unwrap_err().to_string(), expected);
    }
    let either_sign = |most: f32| [-most, most];
    let half = f16::MAX.to_f32();
    check::<Q4_0>(either_sign(8.0 * half));
    check::<Q4_1>(either_sign(16.0 * half));
    check::<Q4K>(either_sign(16.0 * 63.0 * half));
    check::<Nvfp4>(either_sign(6.0 * 448.0));
    check::<Iq1S>(either_sign(15.0 * 1.125 * half));
    check::<Q8K>(either_sign(2f32.powi(112)));
    check::<F16>(either_sign(half));
    check::<RowScale>(either_sign(128.0 * half));
    check::<FromC>([-8.0 * 65535.0, 7.0 * 65535.0]);
    assert!(Bf16::quantize(&[f32::MAX], [1, 1]).is_ok());
    assert!(is_refusal(&Q4_0::quantize(&scaled(4096, 1e7), [4, 1024]).unwrap_err()));
}

#[test]
fn a_factor_of_both_scale_and_offset_does_not_widen_the_range() {
    let source =
        format!("#[scheme(block = 32, value = d * (sc[i / 8] * q[i] - s[i / 8]))] {FIELDS}");
    let outcome =
        Parsed::new(&source).unwrap().quantizer().unwrap().quantize(&[1e9; 32], [1, 32], None);
    let message = outcome.unwrap_err().to_string();
    assert!(message.ends_with(&format!("to {:?}", 31.0 * 15.0 * f16::MAX.to_f32())), "{message}");
}

#[test]
fn weights_of_ordinary_size_that_would_become_zeros_are_refused() {
    assert_eq!(
        Nvfp4::quantize(&[1e-4; 64], [1, 64]).unwrap_err().to_string(),
        "Nvfp4 cannot hold these weights, whose RMS is 1.0e-4: their relative error would be 1.00, \
         and at most 0.9 is accepted; rescale them, or use a scheme with finer scales or more levels"
    );
    let (values, shape) = (scaled(256, 0.02), [2, 128]);
    assert!(is_refusal(&FromC::quantize(&values, shape).unwrap_err()));
    assert!(is_refusal(&FromC::quantize_weighted(&values, shape, &[2.0; 128]).unwrap_err()));
    assert!(Nvfp4::quantize(&[1e-6; 64], [1, 64]).is_err());
    assert!(Nvfp4::quantize(&[0.99e-6; 64], [1, 64]).is_ok());
}

#[test]
fn the_whole_matrix_is_judged_on_any_number_of_threads() {
    let quantize = |values: &[f32], threads| {
        let quantizer = (format::<FromC>("").quantizer)().on(Isa::Avx2, threads);
        quantizer.quantize(values, [1100, 32], None)
    };
    let mut values = vec![0.01; 1100 * 32];
    for threads in [1, 2] {
        // The first task has nothing but tiny blocks.
        values[1099 * 32] = -8.0;
        let decoded = FromC::dequantize(&quantize(&values, threads).unwrap(), [1100, 32]).unwrap();
        assert_eq!(Vec::from_iter(decoded.into_iter().filter(|x| *x != 0.0)), [-8.0]);
        values[1099 * 32] = 1e7;
        let message = quantize(&values, threads).unwrap_err().to_string();
        assert!(message.starts_with("the weight in row 1099, column 0 "), "{message}");
    }
}

#[test]
fn ordinary_weights_are_never_refused() {
    // With heavier tails than a bell has, as a model's weights do.
    let noise = Vec::from_iter(bell(512, 1).iter().map(|value| value * value.abs().sqrt()));
    for format in FORMATS {
        // Codebooks are slow without optimization.
        for size in &[0.02, 0.002, 30.0][..if format.has_codebooks() { 1 } else { 3 }] {
            let values = Vec::from_iter(noise.iter().map(|value| size * value));
            assert_eq!((format.quantize)(&values, [2, 256]).err(), None);
        }
    }
}

#[test]
fn importance_may_give_up_the_other_columns() {
    let (mut values, mut importance) = (bell(128, 1), [0.0; 128]);
    (values[7], importance[7]) = (4.0, 1.0);
    let bytes = Q1_0::quantize_weighted(&values, [1, 128], &importance).unwrap();
    assert!(error(&values, &Q1_0::dequantize(&bytes, [1, 128]).unwrap()) > 1.0);
}

#[test]
fn a_lone_spike_is_judged_by_its_error_with_codebooks_and_headers_too() {
    fn is_taken<S: Scheme>(values: &[f32]) -> bool {
        let shape = [1, values.len()];
        let decoded = S::dequantize(&saturate::<S>(values, shape, None), shape).unwrap();
        assert_eq!(S::quantize(values, shape).is_ok(), error(values, &decoded) <= 0.9);
        error(values, &decoded) <= 0.9
    }

    #[derive(Scheme, Clone, Copy)]
    #[scheme(block = 8, value = d * SIGNS[ix][i])]
    #[row(d: f32)]
    #[table(SIGNS: [[i8; 8]; 256] = |x, j| 1 - 2 * (x >> j & 1))]
    #[repr(C)]
    struct Signs {
        ix: u8,
    }

    // Its squared error does not fit an `f32` at the last size.
    for size in [1.0, 1e30] {
        let mut values = scaled(24, size);
        assert!(is_taken::<Signs>(&values));
        values[20] = 1000.0 * size;
        assert!(!is_taken::<Signs>(&values));
    }
}

/// The search only estimates the error. This shows that the estimate never decides wrongly.
#[test]
fn the_verdict_is_that_of_decoding() {
    let formulas = [
        "d * (2 * sign[i] - 1)",
        "wide * (2 * sign[i] - 1)",
        "s[i / 8] * (two[i / 8] + 1) * (t[i] % 3 - 1)",
        "wide * q[i]",
        "wide * (q[i] - 8)",
        "wide * NF[t[i]]",
        "s[i / 8] * (q[i] - z[i / 8])",
        "s[i / 8] * q[i] + wide",
        "d * sign[i] + 3",
        "d * EVEN[s[i / 8]][i % 8]",
    ];
    for formula in formulas {
        let scheme = Parsed::new(&format!("#[scheme(block = 32, value = {formula})] {FIELDS}"));
        let (scheme, mut verdicts) = (scheme.unwrap(), [0; 2]);
        let quantizer = scheme.quantizer().unwrap();
        for mut rng in seeds(0..40).map(Rng::with_seed) {
            let (size, power) = (10f32.powf(2.0 * rng.f32() - 1.5), 1.0 + 3.0 * rng.f32());
            let shift = rng.choice([0.0, 0.0, 1.0]).unwrap();
            let weight = |x: &f32| size * (x.abs().powf(power).copysign(*x) + shift);
            let values = Vec::from_iter(bell(64, rng.u64(..)).iter().map(weight));
            let importance = Vec::from_iter((0..32).map(|_| rng.f32().powi(8)));
            let importance = rng.bool().then_some(&importance[..]);
            let decoded = scheme.round_trip(&values, importance).unwrap();
            let weighted = weighted_error(&values, &decoded, importance.unwrap_or(&[1.0]));
            let lost = error(&values, &decoded).min(weighted);
            let is_taken = quantizer.quantize(&values, [2, 32], importance).is_ok();
            assert!(is_taken == (lost <= 0.9) || (lost - 0.9).abs() < 1e-4, "{formula}: {lost}");
            verdicts[usize::from(is_taken)] += 1;
        }
        assert!(!verdicts.contains(&0), "{formula}: {verdicts:?}");
    }
}
