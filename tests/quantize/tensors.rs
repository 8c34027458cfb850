//! The quantizer of tensor schemes.

use nibblesmith::formats::*;
use nibblesmith::{Floats, Result, Scheme, TensorScheme};

use crate::refusals::is_refusal;
use crate::{bell, error, hard_blocks, hard_importance, weighted_error};

/// Quantizes, with or without importance, and decodes again.
type RoundTrip = Box<dyn Fn(&[f32], [usize; 2], Option<&[f32]>) -> Result<Vec<f32>>>;

fn round_trip<'a>(
    settings: &impl TensorScheme<'a>,
    values: &[f32],
    shape: [usize; 2],
    importance: Option<&[f32]>,
) -> Result<Vec<f32>> {
    let tensors = match importance {
        Some(importance) => settings.quantize_weighted(values, shape, importance),
        None => settings.quantize(values, shape),
    };
    tensors?.lend().dequantize(shape)
}

fn with(settings: impl TensorScheme<'static> + 'static) -> RoundTrip {
    Box::new(move |values, shape, importance| round_trip(&settings, values, shape, importance))
}

fn gptq(width: usize, zero_bias: u8, g_idx: &[i32]) -> Gptq<'_> {
    Gptq { width, zero_bias, qweight: &[], qzeros: &[], scales: Floats::F16(&[]), g_idx }
}

/// With groups of 32 columns that are `step` apart.
fn with_gptq(width: usize, zero_bias: u8, step: usize) -> RoundTrip {
    Box::new(move |values, [n, k], importance| {
        let g_idx: Vec<i32> = (0..k).map(|column| (column * step % k / 32) as i32).collect();
        round_trip(&gptq(width, zero_bias, &g_idx), values, [n, k], importance)
    })
}

/// Codes in two planes, a table, a scale that divides, and an offset that is subtracted.
#[derive(Scheme, Default)]
#[scheme(g = k / 24, value = LEVELS[q] / inverse[g][n] - minimum[n][g])]
#[table(LEVELS: [i8; 8] = [0, 5, 8, 11, 13, 16, 19, 24])]
#[unpack(q: u3 = low[n][k / 4] >> 2 * (k % 4) & 3 | bits(high[..][n], k) << 2)]
struct Planes<'a> {
    #[shape(N, K / 4)]
    low: &'a [u8],
    #[shape(K / 16, N)]
    high: &'a [u16],
    #[shape(G, N)]
    inverse: &'a [f32],
    #[shape(N, G)]
    minimum: Floats<'a>,
}

/// A scheme as PyTorch stores it.
#[derive(Scheme, Default)]
#[scheme(value = (codes[n][k] - zero_points[n]) * scales[n])]
struct WideZeros<'a> {
    #[shape(N, K)]
    codes: &'a [i8],
    #[shape(N)]
    zero_points: &'a [i64],
    #[shape(N)]
    scales: &'a [f32],
}

#[derive(Scheme, Default)]
#[scheme(value = scale * codes[k][n])]
struct OneScale<'a> {
    scale: f32,
    #[shape(K, N)]
    codes: &'a [i8],
}

/// Each scheme, with the error that it may have on normal weights, over their deviation.
fn schemes() -> Vec<(&'static str, RoundTrip, f64)> {
    let (group, some, bf16, f32) = (32, Some(&[][..]), Floats::Bf16(&[]), Floats::F32(&[]));
    vec![
        ("gptq2", with_gptq(2, 0, 1), 0.36),
        ("gptq3, act-order", with_gptq(3, 1, 7), 0.18),
        ("gptq4", with_gptq(4, 1, 1), 0.085),
        ("gptq8", with_gptq(8, 1, 1), 0.0055),
        ("awq", with(Awq { group, ..Default::default() }), 0.085),
        ("nbits", with(MatMulNBits { width: 4, group: 16, ..Default::default() }), 0.08),
        (
            "nbits, zeros",
            with(MatMulNBits { width: 4, group, zero_points: some, ..Default::default() }),
            0.085,
        ),
        (
            "nbits, floats",
            with(MatMulNBitsFloatZeros { width: 4, group, ..Default::default() }),
            0.085,
        ),
        (
            "grouped",
            with(Grouped { width: 5, group: 30, scales: f32, zero_points: f32, codes: &[] }),
            0.04,
        ),
        ("mlx", with(Mlx { width: 3, group, scales: bf16, biases: bf16, weight: &[] }), 0.17),
        (
            "pack",
            with(PackQuantized {
                width: 6,
                group,
                weight_zero_point: Some(&[]),
                ..Default::default()
            }),
            0.021,
        ),
        ("nf4", with(Bnb4 { group: 64, quant_map: Bnb4::NF4, ..Default::default() }), 0.092),
        ("fp8", with(Fp8Block { rows: 8, group: 64, scale: f32, qdata: &[] }), 0.028),
        ("e2m1", with(MxE2m1::default()), 0.118),
        ("e2m3", with(MxE2m3::default()), 0.03),
        ("e3m2", with(MxE3m2::default()), 0.055),
        ("e4m3", with(MxE4m3::default()), 0.028),
        ("e5m2", with(MxE5m2::default()), 0.055),
        ("nvfp4", with(Nvfp4Scaled::default()), 0.095),
        ("nvfp4, divided", with(Nvfp4Divided::default()), 0.095),
        ("int8", with(Int8::default()), 0.007),
        ("planes", with(Planes::default()), 0.17),
        ("wide zeros", with(WideZeros::default()), 0.0065),
        ("one scale", with(OneScale::default()), 0.011),
    ]
}

#[test]
fn every_scheme_comes_near_on_whole_and_ragged_shapes() {
    for (name, round_trip, bound) in schemes() {
        for shape @ [n, k] in [[16, 128], [19, 107]] {
            let values = bell(n * k, 1);
            let error = error(&values, &round_trip(&values, shape, None).unwrap());
            assert!(error < bound, "{name} at {shape:?}: {error}");
        }
        for shape in [[0, 64], [3, 0]] {
            assert_eq!(round_trip(&[], shape, None).unwrap(), [0.0; 0], "{name}");
        }
    }
}

#[test]
fn hard_groups_stay_finite_and_constant_ones_come_back() {
    let (values, importance) = (hard_blocks(64), hard_importance(64));
    let constants = [[0.0; 64], [9.0; 64], [-9.0; 64]].concat();
    for (name, round_trip, _) in schemes() {
        for importance in [None, Some(&importance[..]), Some(&[0.0; 64])] {
            // The first 30 blocks end with those of the size 9.
            for rows in [30, 35, 40, values.len() / 64] {
                match round_trip(&values[..rows * 64], [rows, 64], importance) {
                    Ok(decoded) => assert!(decoded.iter().all(|x| x.is_finite()), "{name}"),
                    Err(error) => assert!(rows > 30 && is_refusal(&error), "{error}"),
                }
            }
        }
        let decoded = round_trip(&constants, [3, 64], None).unwrap();
        assert_eq!(decoded[..64], [0.0; 64], "{name}");
        assert!(error(&constants, &decoded) < 0.12, "{name}: {decoded:?}");
        assert_eq!(round_trip(&[0.0; 64], [1, 64], None).unwrap(), [0.0; 64], "{name}");
    }
}

#[test]
fn importance_lowers_the_error_where_it_is_high() {
    let (values, shape) = (bell(32 * 64, 2), [32, 64]);
    let importance: Vec<f32> =
        (0..64).map(|column| if column % 9 == 0 { 100.0 } else { 1.0 }).collect();
    for round_trip in [with_gptq(3, 0, 7), with(Mlx { width: 2, group: 32, ..Default::default() })]
    {
        let [plain, weighted] = [None, Some(&importance[..])].map(|given| {
            weighted_error(&values, &round_trip(&values, shape, given).unwrap(), &importance)
        });
        assert!(weighted < 0.8 * plain, "{weighted} against {plain}");
    }
}

#[test]
fn gptq_v1_never_stores_a_zero_point_that_would_wrap() {
    let values: Vec<f32> =
        (0..8 * 32).map(|i| (i % 16) as f32 * if i < 128 { 1.0 } else { -1.0 }).collect();
    let tensors = gptq(4, 1, &[0; 32]).quantize(&values, [8, 32]).unwrap();
    let stored = tensors.lend().qzeros[0];
    assert!((0..8).all(|row| stored >> (4 * row) & 15 != 15), "{stored:#x}");
    assert!(error(&values, &tensors.lend().dequantize([8, 32]).unwrap()) < 0.05);
}

#[test]
fn one_scale_can_serve_a_large_matrix() {
    let (values, shape) = (bell(130 * 260, 3), [130, 260]);
    let tensors = Int8 { codes: &[], scales: &[0.0] }.quantize(&values, shape).unwrap();
    assert_eq!(tensors.lend().scales.len(), 1);
    assert!(error(&values, &tensors.lend().dequantize(shape).unwrap()) < 0.011);
    let listed: Vec<_> =
        tensors.iter().map(|(name, dtype, bytes)| (name, dtype, bytes.len())).collect();
    assert_eq!(listed, [("codes", "I8".into(), 130 * 260), ("scales", "F32".into(), 4)]);
}

#[test]
fn no_scheme_returns_weights_that_are_useless() {
    let (noise, mut refused) = (bell(3 * 70, 4), 0);
    for (name, round_trip, _) in schemes() {
        for size in [1e-5, 1e9, 1e36] {
            let values = Vec::from_iter(noise.iter().map(|value| size * value));
            match round_trip(&values, [3, 70], None) {
                Ok(decoded) => assert!(error(&values, &decoded) <= 0.9, "{name} at {size}"),
                Err(error) => {
                    assert!(size > 1.0 && is_refusal(&error), "{error}");
                    refused += 1;
                }
            }
        }
    }
    assert!(refused >= 20, "{refused}");
}

#[test]
fn a_setting_that_loses_the_weights_is_an_error() {
    let outcome = |scale: f32, values: &[f32], importance: Option<&[f32]>| {
        let shape = [values.len() / 5, 5];
        let decoded = round_trip(&OneScale { scale, codes: &[] }, values, shape, importance);
        decoded.map_err(|error| error.to_string())
    };
    assert_eq!(outcome(0.5, &[128.0; 5], None).unwrap(), [63.5; 5]);
    assert_eq!(
        outcome(0.5, &[1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, -129.0, 1e9, 1.0], None).unwrap_err(),
        "OneScale: the weight in row 1, column 2 is -129.0; the scheme holds weights from -64.0 to 63.5"
    );
    // The second tensor is large enough to be fitted to a sample.
    for count in [5, 35_000] {
        let message = outcome(1.0, &vec![0.25; count], None).unwrap_err();
        assert!(message.starts_with("OneScale cannot hold these weights"), "{message}");
    }
    assert_eq!(outcome(1.0, &[9e-7; 5], None).unwrap(), [0.0; 5]);

    // Padding repeats the first weight, which must not make the others' loss look small.
    let mut values = [0.49; 25];
    values[0] = 1.0;
    assert!(outcome(1.0, &values, None).unwrap_err().contains("would be 0.92"));
    assert!(outcome(1.0, &values, Some(&[1.0, 0.0, 0.0, 0.0, 0.0])).is_ok());
}

#[test]
fn errors_name_their_cause() {
    fn message<'a>(settings: impl TensorScheme<'a>, values: &[f32]) -> String {
        settings.quantize(values, [2, 4]).unwrap_err().to_string()
    }
    let (good, mut bad) = ([1.0; 8], [1.0; 8]);
    bad[6] = f32::NAN;
    let nested = Bnb4Nested { group: 4, nested_group: 4, ..Default::default() };
    let huge = MatMulNBits { width: 4, group: 1 << 30, ..Default::default() };
    for (message, expected) in [
        (message(Int8::default(), &bad), "Int8: the weight in row 1, column 2 is NaN"),
        (message(Int8::default(), &good[1..]), "a 2 x 4 matrix has 8 values, but 7 were given"),
        (message(gptq(4, 0, &[]), &good), "`g_idx` is empty, but the quantizer does not choose it"),
        (message(gptq(4, 0, &[0, 0, i32::MAX, 0]), &good), "`g_idx[k]` is 2147483647 at"),
        (message(Awq::default(), &good), "`group` is 0"),
        (message(nested, &good), "made of both `absmax[g]` and `nested_absmax[g / nested_group]`"),
        (message(huge, &good), "`b` would take 1073741824 bytes"),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}
