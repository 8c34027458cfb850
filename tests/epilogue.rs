//! Derived epilogues: operands, order of evaluation, and the accuracy of the functions.
#![forbid(unsafe_code)]
#![deny(warnings)]

use nibblesmith::Epilogue;

const M: usize = 3;
const N: usize = 601;
const SPECIAL: [f32; 8] = [0.0, -0.0, 1e-45, -1e-45, f32::MAX, f32::MIN, f32::INFINITY, f32::NAN];

/// Ordinary numbers, with awkward ones among them.
fn values(length: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    let value = |_| SPECIAL.get(random.usize(..32)).copied().unwrap_or(random.f32() * 8.0 - 4.0);
    (0..length).map(value).collect()
}

/// CPUs disagree about the sign and payload of a NaN.
fn bits(value: f32) -> u32 {
    if value.is_nan() { f32::NAN } else { value }.to_bits()
}

/// Finishes an M x N output in runs of several lengths, and compares it bit for bit with
/// `expected(acc, old_output, m, n)`.
#[track_caller]
fn assert_computes(epilogue: impl Epilogue, expected: impl Fn(f32, f32, usize, usize) -> f32) {
    let (acc, old) = (values(M * N, 1), values(M * N, 2));
    epilogue.check(M, N).unwrap();
    for length in [1, 7, 64, 256, 257, N] {
        let mut y = old.clone();
        for (row, (acc, y)) in acc.chunks(N).zip(y.chunks_mut(N)).enumerate() {
            for (run, (acc, y)) in acc.chunks(length).zip(y.chunks_mut(length)).enumerate() {
                epilogue.finish(row, run * length, N, acc, y);
            }
        }
        for at in 0..M * N {
            let expected = expected(acc[at], old[at], at / N, at % N);
            assert_eq!(bits(y[at]), bits(expected), "element {at}, in runs of {length}");
        }
    }
}

/// A function of `acc` alone, as `fn(f32) -> f32`.
macro_rules! formula {
    ($formula:expr) => {{
        #[derive(Epilogue)]
        #[epilogue($formula)]
        struct Formula;
        (|x| {
            let mut y = [0.0];
            Formula.finish(0, 0, 1, &[x], &mut y);
            y[0]
        }) as fn(f32) -> f32
    }};
}

#[derive(Epilogue)]
#[epilogue(silu(acc + bias[n]))]
struct Gate<'a> {
    bias: &'a [f32],
}

#[derive(Epilogue)]
#[epilogue(alpha * acc * rows[m] + columns[n] - skip[m][n] / 3 + 0.5 * y[m][n])]
struct Required<'a, 'b> {
    alpha: f32,
    rows: &'a [f32],
    columns: &'a [f32],
    skip: &'b [f32],
}

#[derive(Epilogue, Default)]
#[epilogue((alpha * acc / rows[m] + columns[n] - skip[m][n]) * columns[n])]
struct Optional<'a> {
    alpha: Option<f32>,
    rows: Option<&'a [f32]>,
    columns: Option<&'a [f32]>,
    skip: Option<&'a [f32]>,
}

#[test]
fn unit_copies_and_references_forward() {
    assert_computes((), |acc, _, _, _| acc);
    let (bias, silu) = (values(N, 3), formula!(silu(acc)));
    let gate = &Gate { bias: &bias };
    assert_computes(gate, |acc, _, _, n| silu(acc + bias[n]));
    assert!(Epilogue::check(&gate, M, N + 1).is_err());
}

#[test]
fn operands_are_read_at_their_indices() {
    let (rows, columns, skip) = (&[0.3, -1.7, 2.9], &values(N, 3), &values(M * N, 4));
    assert_computes(Required { alpha: 0.7, rows, columns, skip }, |acc, y, m, n| {
        0.7 * acc * rows[m] + columns[n] - skip[m * N + n] / 3.0 + 0.5 * y
    });
}

#[test]
fn adds_to_the_old_output() {
    #[derive(Epilogue)]
    #[epilogue(y[m][n] + acc)]
    struct Accumulate;
    assert_computes(Accumulate, |acc, y, _, _| y + acc);
}

#[test]
fn absent_operands_drop_out_exactly() {
    let (rows, columns, skip) = ([0.3, -1.7, 2.9], values(N, 3), values(M * N, 4));
    for present in 0..16 {
        let epilogue = &Optional {
            alpha: (present & 1 != 0).then_some(0.7),
            rows: (present & 2 != 0).then_some(&rows),
            columns: (present & 4 != 0).then_some(&columns),
            skip: (present & 8 != 0).then_some(&skip),
        };
        assert_computes(epilogue, |x, _, m, n| {
            let x = epilogue.alpha.map_or(x, |alpha| alpha * x);
            let x = epilogue.rows.map_or(x, |rows| x / rows[m]);
            let x = epilogue.columns.map_or(x, |columns| x + columns[n]);
            let x = epilogue.skip.map_or(x, |skip| x - skip[m * N + n]);
            epilogue.columns.map_or(x, |columns| x * columns[n])
        });
    }
}

#[test]
fn an_absent_left_operand_leaves_the_sign_or_the_reciprocal() {
    #[derive(Epilogue)]
    #[epilogue(a / (a - (a + acc)))]
    struct Left {
        a: Option<f32>,
    }
    assert_computes(Left { a: None }, |acc, _, _, _| 1.0 / -acc);
}

#[test]
fn evaluation_is_in_written_order_and_unfused() {
    assert_eq!(formula!(acc + 1e8 - 1e8)(1.0), 0.0);
    assert_eq!(formula!(acc + (1e8 - 1e8))(1.0), 1.0);
    assert_eq!(formula!(acc * acc - 16_785_408)(4097.0), 0.0);
    assert_eq!(formula!(-(acc - 1 / 2) * --2f32)(3.0), -5.0);
    assert_eq!(formula!(acc * 3.1415927)(1.0), std::f32::consts::PI);
}

#[test]
fn fields_may_share_names_with_functions_and_generated_code() {
    macro_rules! declare {
        ($slice:ty) => {
            #[derive(Epilogue)]
            #[epilogue(clamp(acc, min, max) + run[n] * index + r#type)]
            struct Names {
                min: f32,
                max: f32,
                run: $slice,
                index: core::primitive::f32,
                r#type: std::option::Option<f32>,
            }
        };
    }
    declare!(&'static [f32]);
    let names = Names { min: -1.0, max: 2.0, run: &[3.0; N], index: 4.0, r#type: Some(5.0) };
    assert_computes(names, |acc, _, _, _| acc.clamp(-1.0, 2.0) + 12.0 + 5.0);
}

#[test]
fn wrong_lengths_name_the_field_and_the_numbers() {
    let refusal = |epilogue: Optional, m, n| epilogue.check(m, n).unwrap_err().to_string();
    let five = Some(&[0.0; 5][..]);
    assert_eq!(
        refusal(Optional { rows: five, ..Default::default() }, 4, 5),
        "`rows` has 5 values, but the output has m = 4 rows"
    );
    assert_eq!(
        refusal(Optional { columns: five, ..Default::default() }, 5, 6),
        "`columns` has 5 values, but the output has n = 6 columns"
    );
    assert_eq!(
        refusal(Optional { skip: five, ..Default::default() }, 2, 3),
        "`skip` has 5 values, but the output has m * n = 2 * 3 = 6"
    );
    let wraps_to_zero = 1 << (usize::BITS - 1);
    assert!(Optional { skip: Some(&[]), ..Default::default() }.check(wraps_to_zero, 2).is_err());
    assert!(Required { alpha: 1.0, rows: &[], columns: &[0.0], skip: &[] }.check(0, 1).is_ok());
}

#[test]
fn functions_at_special_values() {
    const INF: f32 = f32::INFINITY;
    const MAX: f32 = f32::MAX;
    const NAN: f32 = f32::NAN;
    const TINY: f32 = f32::MIN_POSITIVE / 4.0;
    let inputs = [-INF, -MAX, -TINY, -0.0, 0.0, TINY, MAX, INF, NAN];
    let gated = [-0.0, -0.0, -TINY / 2.0, -0.0, 0.0, TINY / 2.0, MAX, INF, NAN];
    let clamped = [-1.0, -1.0, -TINY, -0.0, 0.0, TINY, 1.0, 1.0, NAN];
    let rectified = [0.0, 0.0, 0.0, -0.0, 0.0, TINY, MAX, INF, NAN];
    let cases = [
        (formula!(exp(acc)), [0.0, 0.0, 1.0, 1.0, 1.0, 1.0, INF, INF, NAN]),
        (formula!(sigmoid(acc)), [0.0, 0.0, 0.5, 0.5, 0.5, 0.5, 1.0, 1.0, NAN]),
        (formula!(tanh(acc)), clamped),
        (formula!(clamp(acc, -1, 1)), clamped),
        (formula!(hardtanh(acc, -1, 1)), clamped),
        (formula!(silu(acc)), gated),
        (formula!(swish(acc)), gated),
        (formula!(hardswish(acc)), gated),
        (formula!(gelu(acc)), gated),
        (formula!(gelu_tanh(acc)), gated),
        (formula!(relu(acc)), rectified),
        (formula!(max(acc, 0)), rectified),
        (formula!(max(0, acc)), [0.0, 0.0, 0.0, 0.0, 0.0, TINY, MAX, INF, NAN]),
        (formula!(min(acc, 0)), [-INF, -MAX, -TINY, -0.0, 0.0, 0.0, 0.0, 0.0, NAN]),
        (formula!(min(0, acc)), [-INF, -MAX, -TINY, 0.0, 0.0, 0.0, 0.0, 0.0, NAN]),
        (formula!(leaky_relu(acc, 0.5)), inputs.map(|x| if x < 0.0 { x / 2.0 } else { x })),
        (formula!(abs(acc)), inputs.map(f32::abs)),
        (formula!(sqrt(acc)), inputs.map(f32::sqrt)),
    ];
    for (case, (function, expected)) in cases.into_iter().enumerate() {
        assert_eq!(inputs.map(function).map(bits), expected.map(bits), "case {case}");
    }
    assert_eq!([-3.0, -1.5, 1.5, 3.0].map(formula!(hardswish(acc))), [0.0, -0.375, 1.125, 3.0]);
}

fn exact_sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn exact_gelu(x: f64) -> f64 {
    let density = (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
    if x.abs() < 3.0 {
        let series = (1..40).rev().fold(1.0, |sum, k| 1.0 + sum * x * x / f64::from(2 * k + 1));
        return x * (0.5 + density * x * series);
    }
    // Laplace's continued fraction.
    let tail = density / (1..40).rev().fold(x.abs(), |rest, k| x.abs() + f64::from(k) / rest);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

fn exact_gelu_tanh(x: f64) -> f64 {
    x * exact_sigmoid(2.0 * std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3)))
}

/// Arguments in every binade, and dense ones where the functions bend.
fn sample() -> impl Iterator<Item = f32> {
    let everywhere = (0..u32::MAX).step_by(100_003).map(f32::from_bits);
    let dense = (-50_000..50_000).flat_map(|i| [i as f32 / 7919.0, i as f32 / 467.0]);
    everywhere.filter(|x| x.is_finite()).chain(dense)
}

/// The bounds are those in docs/epilogues.md.
#[track_caller]
fn assert_accurate(function: fn(f32) -> f32, exact: fn(f64) -> f64, bound: impl Fn(f32) -> f64) {
    for x in sample() {
        let (found, exact) = (function(x), exact(x.into()));
        let is_close = (f64::from(found) - exact).abs() <= bound(x) * exact.abs() + 1e-42;
        assert!(is_close || found == exact as f32, "{found:e} for {exact:e} at {x:e}");
    }
}

#[test]
fn functions_keep_their_error_bounds() {
    assert_accurate(formula!(exp(acc)), f64::exp, |_| 1e-7);
    assert_accurate(formula!(tanh(acc)), f64::tanh, |_| 2e-7);
    assert_accurate(formula!(sigmoid(acc)), exact_sigmoid, |_| 2e-7);
    assert_accurate(formula!(silu(acc)), |x| x * exact_sigmoid(x), |_| 3e-7);
    let gelu_bound = |x| if x >= -2.0 { 1e-6 } else { 2e-5 };
    assert_accurate(formula!(gelu(acc)), exact_gelu, gelu_bound);
    assert_accurate(formula!(gelu_tanh(acc)), exact_gelu_tanh, gelu_bound);
}

/// Users may store results and compare them across machines and versions.
#[test]
fn functions_keep_their_bits() {
    let cases = [
        (formula!(exp(acc)), (0x402d_f854, 0xe48e_b004)),
        (formula!(tanh(acc)), (0x3f42_f7d6, 0x95ea_32a4)),
        (formula!(sigmoid(acc)), (0x3f3b_26a8, 0x01fd_56e3)),
        (formula!(silu(acc)), (0x3f3b_26a8, 0x0abd_f808)),
        (formula!(gelu(acc)), (0x3f57_625f, 0x3f60_a3f1)),
        (formula!(gelu_tanh(acc)), (0x3f57_585c, 0x9bbe_d9b1)),
    ];
    let found = cases.map(|(function, _)| {
        let mix = |sum: u32, x| sum.wrapping_mul(31).wrapping_add(bits(function(x)));
        (bits(function(1.0)), sample().fold(0, mix))
    });
    assert_eq!(found, cases.map(|(_, at_one_and_checksum)| at_one_and_checksum));
}
