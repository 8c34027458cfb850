//! Tables that are data: one for each row, or one of several for each group.

use fastrand::Rng;
use nibblesmith::{ErrorKind, Floats, Kernel, Scheme, TensorScheme, f16};

/// As any4 has it.
#[derive(Scheme, Default)]
#[scheme(g = k / group, value = scales[n][g] * lut[n][q] + offsets[n][g])]
#[unpack(q: u4 = bits(codes[n], 4 * k))]
struct Any4<'a> {
    group: usize,
    #[shape(N, K / 2)]
    codes: &'a [u8],
    #[shape(N, 16)]
    lut: Floats<'a>,
    #[shape(N, G)]
    scales: Floats<'a>,
    #[shape(N, G)]
    offsets: Floats<'a>,
}

#[derive(Scheme, Default)]
#[scheme(g = k / group, value = scales[n][g] * q + offsets[n][g])]
#[unpack(q: u4 = bits(codes[n], 4 * k))]
struct Uniform<'a> {
    group: usize,
    #[shape(N, K / 2)]
    codes: &'a [u8],
    #[shape(N, G)]
    scales: Floats<'a>,
    #[shape(N, G)]
    offsets: Floats<'a>,
}

/// No scale, and signed codes.
#[derive(Scheme, Default)]
#[scheme(value = lut[q + 2][n])]
#[unpack(q: i2 = bits(codes[n], 2 * k))]
struct Bare<'a> {
    #[shape(N, K / 4)]
    codes: &'a [u8],
    #[shape(4, N)]
    lut: &'a [f32],
}

#[derive(Scheme, Default)]
#[scheme(g = k / 32, value = scales[n][g] * tables[t][q])]
#[unpack(q: u2 = bits(codes[n], 2 * k), t: u1 = bits(choices[n], g))]
struct Chosen<'a> {
    #[shape(N, K / 4)]
    codes: &'a [u8],
    #[shape(N, G / 8)]
    choices: &'a [u8],
    #[shape(2, 4)]
    tables: &'a [f32],
    #[shape(N, G)]
    scales: &'a [f32],
}

#[derive(Scheme, Default)]
#[scheme(g = k / 32, value = scales[n][g] * TABLES[t][q])]
#[table(TABLES: [[i8; 4]; 2] = [[-3, -1, 1, 3], [-9, -1, 1, 9]])]
#[unpack(q: u2 = bits(codes[n], 2 * k), t: u1 = bits(choices[n], g))]
struct ChosenIntegers<'a> {
    #[shape(N, K / 4)]
    codes: &'a [u8],
    #[shape(N, G / 8)]
    choices: &'a [u8],
    #[shape(N, G)]
    scales: &'a [f32],
}

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 8, value = d * TABLES[t[i / 4]][q[i]])]
#[table(TABLES: [[i8; 4]; 2] = [[-3, -1, 1, 3], [-9, -1, 1, 9]])]
#[unpack(q: [u2; 8] = |i| bits(qs, 2 * i), t: [u1; 2] = |g| bits(ts, g))]
#[repr(C)]
struct ChosenInBlocks {
    d: f16,
    qs: [u8; 2],
    ts: [u8; 2],
}

#[derive(Kernel)]
#[kernel(weights = [Any4, Bare, Chosen, ChosenIntegers, ChosenInBlocks], activations = [i8, f32])]
#[tiling(m = [1, 4])]
struct Linear;

const TABLES: [f32; 8] = [-3.0, -1.0, 1.0, 3.0, -9.0, -1.0, 1.0, 9.0];

/// Bell-shaped, with heavier tails in some rows than in others.
fn weights([n, k]: [usize; 2]) -> Vec<f32> {
    let mut rng = Rng::with_seed(0);
    let weight = |at: usize| (rng.f32() + rng.f32() + rng.f32() - 1.5).powi([1, 3][at / k % 2]);
    (0..n * k).map(weight).collect()
}

fn error(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum()
}

/// Each row of `x` picks a column, which integer activations hold exactly too.
#[track_caller]
fn assert_multiplies(w: nibblesmith::Result<nibblesmith::Packed>, expected: &[f32]) {
    let w = w.unwrap();
    let ([n, k], mut rows) = (w.shape(), vec![f32::NAN; expected.len()]);
    rows.chunks_mut(k).enumerate().for_each(|(at, row)| w.dequantize_row(at, row).unwrap());
    assert_eq!(rows, expected);
    for m in [1, k] {
        let x = Vec::from_iter((0..m * k).map(|at| if at / k == at % k { 127.0 } else { 0.0 }));
        let mut y = vec![f32::NAN; m * n];
        w.matmul(&x, &mut y).unwrap();
        for (at, y) in y.into_iter().enumerate() {
            let expected = 127.0 * expected[at % n * k + at / n];
            assert!(
                (y - expected).abs() <= 1e-6 * expected.abs(),
                "y[{at}] is {y}, not {expected}"
            );
        }
    }
}

#[test]
fn each_row_looks_its_codes_up_in_its_own_table() {
    let (mut rng, shape @ [n, k]) = (Rng::with_seed(1), [83, 70]);
    let codes = Vec::from_iter((0..n * k / 2).map(|_| rng.u8(..)));
    let [lut, scales, offsets] =
        [16, 2, 2].map(|each| Vec::from_iter((0..n * each).map(|_| rng.f32() - 0.5)));
    let weight = |at: usize| {
        let (code, group) = (codes[at / 2] >> (4 * (at % 2)) & 15, at / k * 2 + at % k / 40);
        scales[group] * lut[at / k * 16 + usize::from(code)] + offsets[group]
    };
    let expected = Vec::from_iter((0..n * k).map(weight));
    let (scales, offsets) = (Floats::F32(&scales), Floats::F32(&offsets));
    let any4 = |lut| Any4 { group: 40, codes: &codes, lut: Floats::F32(lut), scales, offsets };
    assert_eq!(any4(&lut).dequantize(shape).unwrap(), expected);
    assert_multiplies(Linear::pack_tensors(any4(&lut), shape), &expected);

    let mut spoilt = lut.clone();
    spoilt[16 * 20 + 3] = f32::INFINITY;
    let error = Linear::pack_tensors(any4(&spoilt), shape).unwrap_err().to_string();
    assert!(error.contains("the level `lut[n][q]` is inf at n = 20"), "{error}");
}

#[test]
fn a_fitted_table_for_each_row_beats_even_levels() {
    let (shape, values) = ([18, 512], weights([18, 512]));
    let any4 = Any4 { group: 128, ..Default::default() }.quantize(&values, shape).unwrap();
    let even = Uniform { group: 128, ..Default::default() }.quantize(&values, shape).unwrap();
    let [fitted, even] =
        [any4.lend().dequantize(shape), even.lend().dequantize(shape)].map(Result::unwrap);
    assert!(error(&fitted, &values) < 0.8 * error(&even, &values));

    let four =
        Vec::from_iter((0..3 * 8).map(|at| [0.5, -7.0, 2.0, 90.0][at % 4] * (1 + at / 8) as f32));
    let bare = Bare::default().quantize(&four, [3, 8]).unwrap();
    let decoded = bare.lend().dequantize([3, 8]).unwrap();
    assert_eq!(decoded, four);
    assert_multiplies(Linear::pack_tensors(bare.lend(), [3, 8]), &decoded);
}

#[test]
fn each_group_chooses_its_table() {
    let (mut rng, shape @ [n, k]) = (Rng::with_seed(2), [19, 88]);
    let [codes, choices] = [k / 4, 1].map(|each| Vec::from_iter((0..n * each).map(|_| rng.u8(..))));
    let scales = Vec::from_iter((0..n * 3).map(|_| rng.f32() - 0.5));
    let weight = |at: usize| {
        let (code, table) =
            (codes[at / 4] >> (2 * (at % 4)) & 3, choices[at / k] >> (at % k / 32) & 1);
        scales[at / k * 3 + at % k / 32] * TABLES[usize::from(4 * table + code)]
    };
    let expected = Vec::from_iter((0..n * k).map(weight));
    let (codes, choices, scales) = (&codes[..], &choices[..], &scales[..]);
    assert_multiplies(
        Linear::pack_tensors(Chosen { codes, choices, tables: &TABLES, scales }, shape),
        &expected,
    );
    let integers = Linear::pack_tensors(ChosenIntegers { codes, choices, scales }, shape);
    assert!(format!("{integers:?}").contains("_i8_"), "{integers:?}");
    assert_multiplies(integers, &expected);

    let tensors =
        Chosen { tables: &TABLES, ..Default::default() }.quantize(&expected, shape).unwrap();
    assert!(error(&tensors.lend().dequantize(shape).unwrap(), &expected) < 1e-6);
    assert!(tensors.lend().choices.iter().zip(choices).all(|(ours, theirs)| *ours == theirs & 7));
}

#[test]
fn a_block_scheme_with_several_tables_is_read_but_not_written() {
    let bytes = [0x00, 0x40, 0b11_10_01_00, 0b00_01_10_11, 0b10, 0];
    let expected = [-6.0, -2.0, 2.0, 6.0, 18.0, 2.0, -2.0, -18.0];
    assert_multiplies(Linear::pack_as("ChosenInBlocks", &bytes, [1, 8]), &expected);
    let error = ChosenInBlocks::quantize(&expected, [1, 8]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
}
