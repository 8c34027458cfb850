//! Matmul as a user calls it, with answers worked out by hand or from `dequantize`.
#![forbid(unsafe_code)]

use fastrand::Rng;
use nibblesmith::formats::{Iq4Nl, Q4_0, Q4_1, Q4K, Q6K, Q8_0};
use nibblesmith::{Context, Epilogue, Float, Kernel, Packed, Rows, RowsMut, Scheme, bf16, f16};

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * LEVELS[q[i]])]
#[table(LEVELS: [i8; 8] = [-31, -18, -10, -3, 3, 10, 18, 31])]
#[unpack(q: [u3; 32] = |i| bits(qs, 3 * i))]
#[repr(C)]
struct MyThreeBit {
    d: f16,
    qs: [u8; 12],
}

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 16, value = d * qs[i])]
#[repr(C)]
struct Short {
    d: f16,
    qs: [u8; 16],
}

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 16, value = d * LEVELS[q[i]])]
#[table(LEVELS: [f32; 4] = [-1.0, -0.3, 0.3, 1.0])]
#[unpack(q: [u2; 16] = |i| bits(qs, 2 * i))]
#[repr(C)]
struct FloatLevels {
    d: f16,
    qs: [u8; 4],
}

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * (2 * q[i] - 1))]
#[unpack(q: [u1; 32] = |i| bits(qs, i))]
#[repr(C)]
struct Signs {
    d: f16,
    qs: [u8; 4],
}

macro_rules! kernels {
    ($($name:ident($($keys:tt)*);)*) => {$(
        #[derive(Kernel)]
        #[kernel($($keys)*)]
        /// The kernel is public, though some of the schemes are not.
        pub struct $name;
    )*};
}

kernels! {
    Q4_0I8(weights = Q4_0, activations = i8);
    Q8_0I8(weights = Q8_0, activations = i8);
    Q6KI8(weights = Q6K, activations = i8(group = 32));
    Iq4NlI8(weights = Iq4Nl, activations = i8, backends = [cpu]);
    Q4_1I8(weights = Q4_1, activations = i8);
    ThreeBitI8(weights = MyThreeBit, activations = [i8, f32]);
    SignsI8(weights = Signs, activations = i8);
    ShortI8(weights = Short, activations = i8);
    Q4KF32(weights = Q4K);
    Q8_0F32(weights = Q8_0);
    FloatLevelsF32(weights = FloatLevels, activations = [i8, f32]);
}

#[derive(Kernel)]
#[kernel(weights = Q4K, activations = i8)]
#[tiling(m = [1, 4, 6], n = [16, 32], k = [256, 1024])]
struct Q4KI8;

const ONE: [u8; 2] = f16::ONE.to_le_bytes();

/// Bytes in which every `f16`, wherever it lies, is finite.
fn random_blocks<S: Scheme>([n, k]: [usize; 2], rng: &mut Rng) -> Vec<u8> {
    (0..n * k / S::BLOCK * S::BLOCK_BYTES)
        .map(|at| rng.u8(..) & if at % 2 == 1 { 0xbf } else { 0xff })
        .collect()
}

fn random_values(count: usize, rng: &mut Rng) -> Vec<f32> {
    (0..count).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

fn product(w: &Packed, x: &[f32]) -> Vec<f32> {
    let [n, k] = w.shape();
    let mut y = vec![f32::NAN; x.len() / k * n];
    w.matmul(x, &mut y).unwrap();
    y
}

/// Calls `check(y, weights, activations)` for each output. The bytes lie at an odd address.
fn for_each_output<S: Scheme, K: Kernel>(check: impl Fn(f32, &[f32], &[f32])) {
    let (mut rng, [m, n, k]) = (Rng::with_seed(3), [5, 33, 512]);
    let shifted = [vec![0], random_blocks::<S>([n, k], &mut rng)].concat();
    let (weights, x) =
        (S::dequantize(&shifted[1..], [n, k]).unwrap(), random_values(m * k, &mut rng));
    for (at, y) in
        product(&K::pack_as(S::NAME, &shifted[1..], [n, k]).unwrap(), &x).into_iter().enumerate()
    {
        check(y, &weights[at % n * k..][..k], &x[at / n * k..][..k]);
    }
}

#[test]
fn f32_is_one_fused_multiply_add_for_each_dequantized_weight() {
    let check = |y: f32, w: &[f32], x: &[f32]| {
        assert_eq!(y, w.iter().zip(x).fold(0.0, |sum, (w, x)| w.mul_add(*x, sum)))
    };
    for_each_output::<Q4K, Q4KF32>(check);
    for_each_output::<FloatLevels, FloatLevelsF32>(check);
}

#[test]
fn i8_errs_only_by_the_rounding_of_the_activations() {
    let check = |y: f32, w: &[f32], x: &[f32]| {
        let exact: f64 = w.iter().zip(x).map(|(w, x)| f64::from(*w) * f64::from(*x)).sum();
        // Each activation is off by a uniform error of at most half a step.
        let deviation =
            w.iter().map(|w| f64::from(*w).powi(2)).sum::<f64>().sqrt() / 127.0 / 12f64.sqrt();
        assert!((f64::from(y) - exact).abs() < 4.5 * deviation, "{y} is far from {exact}");
    };
    for_each_output::<Q4_0, Q4_0I8>(check);
    for_each_output::<Q8_0, Q8_0I8>(check);
    for_each_output::<Q4K, Q4KI8>(check);
    for_each_output::<Q6K, Q6KI8>(check);
    for_each_output::<Iq4Nl, Iq4NlI8>(check);
    for_each_output::<Q4_1, Q4_1I8>(check);
    for_each_output::<Signs, SignsI8>(check);
    for_each_output::<MyThreeBit, ThreeBitI8>(check);
}

#[test]
fn a_row_has_the_same_bits_in_any_batch_and_from_any_thread() {
    let (mut rng, [m, n, k]) = (Rng::with_seed(4), [20, 130, 512]);
    let w = Q4KI8::pack(&random_blocks::<Q4K>([n, k], &mut rng), [n, k]).unwrap();
    let x = random_values(m * k, &mut rng);
    let alone: Vec<f32> = x.chunks(k).flat_map(|row| product(&w, row)).collect();
    std::thread::scope(|scope| {
        for batch in [2, 3, 7, 20] {
            let (w, x, alone) = (&w, &x, &alone);
            scope.spawn(move || {
                assert_eq!(
                    &x.chunks(batch * k).flat_map(|rows| product(w, rows)).collect::<Vec<_>>(),
                    alone
                )
            });
        }
    });
}

#[test]
fn epilogues_see_the_right_row_column_and_old_output() {
    #[derive(Epilogue)]
    #[epilogue(relu(acc + bias[n]) + skip[m][n] + y[m][n])]
    struct Residual<'a> {
        bias: &'a [f32],
        skip: &'a [f32],
    }

    let (mut rng, [m, n, k]) = (Rng::with_seed(5), [19, 70, 256]);
    let w = Q4_0I8::pack(&random_blocks::<Q4_0>([n, k], &mut rng), [n, k]).unwrap();
    let [x, bias, skip, old] = [m * k, n, m * n, m * n].map(|count| random_values(count, &mut rng));
    let mut y = old.clone();
    assert!(w.matmul_with(&x, Residual { bias: &bias[1..], skip: &skip }, &mut y).is_err());
    w.matmul_with(&x, Residual { bias: &bias, skip: &skip }, &mut y).unwrap();
    for (at, sum) in product(&w, &x).into_iter().enumerate() {
        assert_eq!(y[at], (sum + bias[at % n]).max(0.0) + skip[at] + old[at]);
    }
}

#[test]
fn gaps_between_rows_are_neither_read_nor_written() {
    let (mut rng, [m, n, k]) = (Rng::with_seed(6), [7, 21, 64]);
    let w = Q4_0I8::pack(&random_blocks::<Q4_0>([n, k], &mut rng), [n, k]).unwrap();
    let x = random_values(m * k, &mut rng);
    let spread =
        |values: &[f32], width, gap: &[f32]| values.chunks(width).collect::<Vec<_>>().join(gap);
    let mut y = vec![7.0; m * (n + 2) - 2];
    let gapped = spread(&x, k, &[f32::NAN; 7]);
    Context::new()
        .matmul(&w, Rows::strided(&gapped, m, k + 7), RowsMut::strided(&mut y, m, n + 2))
        .unwrap();
    assert_eq!(y, spread(&product(&w, &x), n, &[7.0; 2]));
}

/// With an epilogue that reads the old output, and gaps between the rows.
fn check_types<X: Float + Into<f32>, Y: Float + Into<f32>>(to_x: fn(f32) -> X, to_y: fn(f32) -> Y) {
    #[derive(Epilogue)]
    #[epilogue(acc / 3 + bias[n] + y[m][n])]
    struct Accumulate<'a> {
        bias: &'a [f32],
    }

    let mut rng = Rng::with_seed(8);
    // The last case has so many activations that runs of the output are longer than a tile.
    for ([m, n, k], threads) in [([1, 5, 32], 2), ([7, 70, 96], 3), ([60, 130, 4096], 1)] {
        let mut context = Context::with_threads(threads).unwrap();
        let w = Q4_0I8::pack(&random_blocks::<Q4_0>([n, k], &mut rng), [n, k]).unwrap();
        let [x, bias, y] =
            [m * (k + 3), n, m * (n + 1)].map(|count| random_values(count, &mut rng));
        let x: Vec<X> = x.into_iter().map(to_x).collect();
        let mut y: Vec<Y> = y.into_iter().map(to_y).collect();
        let wide_x: Vec<f32> = x.iter().map(|&x| x.into()).collect();
        let mut wide_y: Vec<f32> = y.iter().map(|&y| y.into()).collect();
        let epilogue = Accumulate { bias: &bias };
        let (x, wide_x) = (Rows::strided(&x, m, k + 3), Rows::strided(&wide_x, m, k + 3));
        context.matmul_with(&w, x, &epilogue, RowsMut::strided(&mut y, m, n + 1)).unwrap();
        context
            .matmul_with(&w, wide_x, &epilogue, RowsMut::strided(&mut wide_y, m, n + 1))
            .unwrap();
        for (got, wide) in y.into_iter().zip(wide_y) {
            assert_eq!(got.into().to_bits(), to_y(wide).into().to_bits(), "{m}x{n}x{k}");
        }
    }
}

#[test]
fn narrow_types_give_the_f32_result_rounded_once() {
    check_types(f16::from_f32, f16::from_f32);
    check_types(bf16::from_f32, bf16::from_f32);
    check_types(f16::from_f32, |y| y);
    check_types(|x| x, bf16::from_f32);
}

#[test]
fn narrow_results_round_ties_to_even_and_overflow_only_at_the_end() {
    let row = |first: [i8; 3]| [&ONE[..], &first.map(|code| code as u8), &[0; 29]].concat();
    let bytes = [[1, 0, 1], [1, 0, 3], [127, -127, 1], [127, 0, 0]].map(row).concat();
    let (mut x, mut y) = ([f16::ZERO; 32], [f16::NAN; 4]);
    x[..3].copy_from_slice(&[2048.0, 2048.0, 1.0].map(f16::from_f32));
    Q8_0F32::pack(&bytes, [4, 32]).unwrap().matmul(&x, &mut y).unwrap();
    assert_eq!(y.map(f32::from), [2048.0, 2052.0, 1.0, f32::INFINITY]);
}

#[test]
fn float_literals_are_inferred_to_be_f32() {
    let (w, mut y, mut z) = (identity(), vec![0.0; 32], [0.0; 32]);
    w.matmul(&[127.0; 32], &mut y).unwrap();
    Context::new().matmul(&w, &vec![127.0; 32], &mut z).unwrap();
    assert_eq!((y[0].to_bits(), z[0].to_bits()), (127f32.to_bits(), 127f32.to_bits()));
}

#[test]
fn empty_shapes_give_zeros_or_nothing() {
    let mut y = [f32::NAN; 6];
    Q4_0I8::pack(&[], [3, 0]).unwrap().matmul(&[], &mut y).unwrap();
    assert_eq!(y, [0.0; 6]);
    Q4_0I8::pack(&[], [0, 32]).unwrap().matmul(&[1.0; 64], &mut []).unwrap();
    Q4_0I8::pack(&[], [0, 0]).unwrap().matmul::<f32>(&[], &mut []).unwrap();
    Q4_0I8::pack(&[], [usize::MAX, 0]).unwrap().matmul::<f32>(&[], &mut []).unwrap();
    Q4_0I8::pack(&[0; 18], [1, 32]).unwrap().matmul::<f32>(&[], &mut []).unwrap();
}

#[test]
fn every_output_is_written_at_ragged_sizes() {
    for (m, n) in [1, 50].into_iter().flat_map(|m| [1, 33, 96].map(|n| (m, n))) {
        let w = ShortI8::pack(&[&ONE[..], &[1; 16]].concat().repeat(3 * n), [n, 48]).unwrap();
        assert_eq!(product(&w, &vec![127.0; m * 48]), vec![48.0 * 127.0; m * n]);
    }
}

#[test]
fn zero_blocks_give_zero() {
    let mut bytes = random_blocks::<Q4K>([3, 256], &mut Rng::with_seed(7));
    bytes[144..288].fill(0);
    for w in [Q4KI8::pack(&bytes, [3, 256]).unwrap(), Q4KF32::pack(&bytes, [3, 256]).unwrap()] {
        assert_eq!(product(&w, &[0.0; 256]), [0.0; 3]);
        assert_eq!(product(&w, &[1.0; 256])[1], 0.0);
    }
}

/// Q8_0 weights that pick out each of 32 activations.
fn identity() -> Packed {
    let row = |i: usize| ONE.into_iter().chain((0..32).map(move |j| u8::from(i == j)));
    Q8_0I8::pack(&(0..32).flat_map(row).collect::<Vec<_>>(), [32, 32]).unwrap()
}

#[test]
fn activations_round_ties_to_even() {
    let mut x = [127.0; 32];
    x[..4].copy_from_slice(&[0.5, 1.5, 2.5, -0.5]);
    assert_eq!(product(&identity(), &x)[..4], [0.0, 2.0, 2.0, 0.0]);
}

#[test]
fn a_scale_without_a_reciprocal_is_harmless() {
    let mut x = [0.0; 32];
    x[2] = f32::from_bits(127 * 5);
    assert_eq!(product(&identity(), &x), x);
}

#[test]
fn a_value_that_is_not_finite_spoils_only_its_own_row() {
    for bad in [f32::NAN, f32::INFINITY] {
        let mut x = [127.0; 64];
        x[5] = bad;
        let y = product(&identity(), &x);
        assert!(y[..32].iter().all(|y| y.is_nan()) && y[32..] == [127.0; 32]);
    }
}

#[test]
fn the_largest_products_neither_saturate_nor_wrap() {
    let one_row = |w: nibblesmith::Result<Packed>, x: f32| {
        let w = w.unwrap();
        product(&w, &vec![x; w.shape()[1]])[0]
    };
    let q8_0 = |code: i8| Q8_0I8::pack(&[&ONE[..], &[code as u8; 32]].concat(), [1, 32]);
    assert_eq!(one_row(q8_0(-128), -127.0), 32.0 * 128.0 * 127.0);
    assert_eq!(one_row(q8_0(-1), -128.0), 32.0 * 128.0);
    assert_eq!(
        one_row(ShortI8::pack(&[&ONE[..], &[255; 16]].concat(), [1, 16]), 127.0),
        8.0 * 64770.0
    );
    let unit_scales = [1, 1, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1];
    assert_eq!(
        one_row(
            Q4KI8::pack(&[&ONE[..], &[0; 2], &unit_scales, &[0xff; 128]].concat(), [1, 256]),
            127.0
        ),
        487_680.0
    );
    assert_eq!(
        one_row(Q4_0I8::pack(&[&ONE[..], &[0xcc; 16]].concat().repeat(96), [1, 3072]), 127.0),
        3072.0 * 4.0 * 127.0
    );
    let only_offset = |m: f32| {
        Q4_1I8::pack(&[&ONE[..], &f16::from_f32(m).to_le_bytes(), &[0; 16]].concat(), [1, 32])
    };
    assert_eq!(one_row(only_offset(1.0), 4096.0), 131_072.0);
    assert_eq!(one_row(only_offset(2.0), -1.0), -64.0);
}

#[test]
fn wrong_lengths_are_errors_with_the_numbers() {
    let has = |error: nibblesmith::Error, parts: &[&str]| {
        assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
    };
    has(Q4_0I8::pack(&[0; 35], [2, 32]).unwrap_err(), &["35", "36"]);
    has(Q4_0I8::pack(&[0; 72], [2, 33]).unwrap_err(), &["33", "32"]);
    has(Q4_0I8::pack(&[], [usize::MAX, 64]).unwrap_err(), &[&usize::MAX.to_string()]);
    let (w, x, mut y) = (Q4_0I8::pack(&[0; 54], [3, 32]).unwrap(), [0.0; 64], [5.0; 7]);
    has(w.matmul(&x[..33], &mut y).unwrap_err(), &["x has 33", "k = 32"]);
    has(w.matmul(&x, &mut y).unwrap_err(), &["y has 7", "m = 2", "n = 3", "6"]);
    let mut context = Context::new();
    has(
        context.matmul(&w, Rows::strided(&x, 2, 31), &mut y[..6]).unwrap_err(),
        &["stride of x is 31", "32"],
    );
    has(
        context.matmul(&w, Rows::strided(&x, 2, 33), &mut y[..6]).unwrap_err(),
        &["x has 64", "65"],
    );
    has(context.matmul(&w, Rows::strided(&x, 3, usize::MAX), &mut y).unwrap_err(), &["x has 64"]);
    has(
        context.matmul(&w, &x, RowsMut::strided(&mut y, 2, 2)).unwrap_err(),
        &["stride of y is 2", "3"],
    );
    has(
        context.matmul(&w, Rows::strided(&x, 2, 32), RowsMut::strided(&mut y, 1, 3)).unwrap_err(),
        &["y has 1 rows", "2"],
    );
    has(Context::with_threads(0).unwrap_err(), &["1 to 1024", "not 0"]);
    assert_eq!(y, [5.0; 7]);
}

#[test]
fn packed_weights_are_at_most_a_twentieth_larger_than_the_file() {
    fn check<S: Scheme, K: Kernel>() {
        let bytes = vec![0; 32 * 512 / S::BLOCK * S::BLOCK_BYTES];
        assert!(
            K::pack_as(S::NAME, &bytes, [32, 512]).unwrap().size_in_bytes() * 20
                <= bytes.len() * 21
        );
    }
    check::<Q4_0, Q4_0I8>();
    check::<Q8_0, Q8_0I8>();
    check::<Q4K, Q4KI8>();
    check::<Q6K, Q6KI8>();
    check::<Iq4Nl, Iq4NlI8>();
    check::<MyThreeBit, ThreeBitI8>();
}

#[test]
#[ignore = "takes 1.2 GB, and minutes without --release"]
fn when_optimized_indices_past_two_to_the_31_reach_the_last_row() {
    let [n, k] = [65537, 32768];
    let mut bytes = vec![0; n * k / 32 * 18];
    bytes[(n - 1) * k / 32 * 18..]
        .copy_from_slice(&[&ONE[..], &[0x99; 16]].concat().repeat(k / 32));
    let y = product(&Q4_0I8::pack(&bytes, [n, k]).unwrap(), &vec![127.0; k]);
    assert!(y[..n - 1].iter().all(|y| *y == 0.0));
    assert_eq!(y[n - 1], 127.0 * 32768.0);
}
