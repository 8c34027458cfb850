//! Several products in one call have the bits of plain calls.
#![forbid(unsafe_code)]

#[path = "../examples/ndarray_views.rs"]
mod ndarray_views;

use fastrand::Rng;
use nibblesmith::affine::Affine;
use nibblesmith::formats::{Int8, Q4K, Q5_0, Q6K, Q8_0};
use nibblesmith::{Context, Epilogue, Kernel, Packed, Result, Rows, RowsMut, Scheme, f16};

#[derive(Kernel)]
#[kernel(weights = [Q4K, Q6K, Q5_0, Q8_0], activations = i8)]
struct Linear;

#[derive(Kernel)]
#[kernel(weights = Q8_0)]
struct Exact;

#[derive(Kernel)]
#[kernel(weights = Int8, activations = quantized)]
struct OfCodes;

#[derive(Epilogue)]
#[epilogue(acc * weight[m] + bias[n] + y[m][n])]
struct Mix<'a> {
    weight: &'a [f32],
    bias: &'a [f32],
}

fn floats(len: usize, rng: &mut Rng) -> Vec<f32> {
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

/// Random blocks. No byte is large, so that every scale is finite wherever it lies.
fn blocks<S: Scheme>(weights: usize, rng: &mut Rng) -> Vec<u8> {
    (0..weights / S::BLOCK * S::BLOCK_BYTES).map(|_| rng.u8(..0x40)).collect()
}

fn matrix<S: Scheme, K: Kernel>([n, k]: [usize; 2], rng: &mut Rng) -> Packed {
    K::pack_as(S::NAME, &blocks::<S>(n * k, rng), [n, k]).unwrap()
}

fn of_codes([n, k]: [usize; 2], rng: &mut Rng) -> Packed {
    let codes: Vec<i8> = (0..n * k).map(|_| rng.i8(..)).collect();
    OfCodes::pack(Int8 { codes: &codes, scales: &floats(n, rng) }, [n, k]).unwrap()
}

fn plain(w: &Packed, x: &[f32]) -> Vec<f32> {
    let [n, k] = w.shape();
    let mut y = vec![f32::NAN; x.len() / k * n];
    w.matmul(x, &mut y).unwrap();
    y
}

fn check_each<const N: usize>(matrices: [&Packed; N], m: usize, threads: usize, rng: &mut Rng) {
    let x = floats(m * matrices[0].shape()[1], rng);
    let mut outputs = matrices.map(|w| (w, vec![f32::NAN; m * w.shape()[0]]));
    let products = outputs.each_mut().map(|(w, y)| (*w, y));
    Context::with_threads(threads).unwrap().matmul_each(&x, products).unwrap();
    for (w, y) in outputs {
        assert!(y == plain(w, &x), "{w:?}, m = {m}, {threads} threads");
    }
}

#[test]
fn matrices_of_any_formats_and_modes_share_their_activations() {
    let rng = &mut Rng::with_seed(1);
    let matrices = [
        matrix::<Q4K, Linear>([0, 256], rng),
        matrix::<Q6K, Linear>([17, 256], rng),
        matrix::<Q4K, Linear>([70, 256], rng),
        matrix::<Q5_0, Linear>([5, 256], rng),
        matrix::<Q8_0, Exact>([9, 256], rng),
        matrix::<Q8_0, Linear>([16, 256], rng),
        matrix::<Q4K, Linear>([33, 256], rng),
    ];
    for (m, threads) in [(0, 2), (1, 1), (1, 3), (2, 2), (7, 1), (29, 3)] {
        check_each(matrices.each_ref(), m, threads, rng);
    }
}

#[test]
fn any_number_of_products_may_come_in_a_vec_or_an_iterator() {
    let (rng, mut context) = (&mut Rng::with_seed(1), Context::with_threads(2).unwrap());
    let matrices = Vec::from_iter((0..18).map(|n| matrix::<Q8_0, Linear>([n, 32], rng)));
    let x = floats(2 * 32, rng);
    for count in [0, 3, 16, 17, 18] {
        let expected = Vec::from_iter(matrices[..count].iter().map(|w| plain(w, &x)));
        let mut outputs = Vec::from_iter(expected.iter().map(|y| vec![f32::NAN; y.len()]));
        context.matmul_each(&x, Vec::from_iter(matrices.iter().zip(&mut outputs))).unwrap();
        assert_eq!(outputs, expected);
    }
    let mut outputs = Vec::from_iter((0..18).map(|n| vec![7.0; 2 * n.min(16)]));
    refused(context.matmul_each(&x, matrices.iter().zip(&mut outputs)), "product 17: y has 32");
    assert!(outputs.concat().iter().all(|value| *value == 7.0));
}

#[test]
fn each_product_has_its_own_epilogue_and_stride() {
    let (rng, m) = (&mut Rng::with_seed(2), 3);
    let [a, b] = [[20, 64], [7, 64]].map(|shape| matrix::<Q8_0, Linear>(shape, rng));
    let x: Vec<f16> = floats(m * 70, rng).into_iter().map(f16::from_f32).collect();
    let (x, weight, bias) = (Rows::strided(&x, m, 70), floats(m, rng), floats(27, rng));
    let mix = |columns| Mix { weight: &weight, bias: &bias[columns] };
    let (mut context, mut got) = (Context::new(), [floats(m * 30, rng), floats(m * 9, rng)]);
    let mut expected = got.clone();
    let [ya, yb] = &mut expected;
    context.matmul_with(&a, x, mix(0..20), RowsMut::strided(ya, m, 30)).unwrap();
    context.matmul_with(&b, x, mix(20..27), RowsMut::strided(yb, m, 9)).unwrap();
    let [ya, yb] = &mut got;
    let products = [
        (&a, mix(0..20), RowsMut::strided(ya, m, 30)),
        (&b, mix(20..27), RowsMut::strided(yb, m, 9)),
    ];
    context.matmul_each_with(x, products).unwrap();
    assert_eq!(got, expected);
}

fn check_experts(experts: &[Packed], choices: &[u32], m: usize, threads: usize, rng: &mut Rng) {
    let [n, k] = experts[0].shape();
    let (x, mut y) = (floats(m * k, rng), vec![f32::NAN; choices.len() * n]);
    Context::with_threads(threads).unwrap().matmul_experts(experts, choices, &x, &mut y).unwrap();
    for (row, &choice) in choices.iter().enumerate() {
        let x = &x[row / (choices.len() / m) * k..][..k];
        let expected = plain(&experts[choice as usize], x);
        assert!(y[row * n..][..n] == expected, "row {row}, m = {m}, {threads} threads");
    }
}

#[test]
fn chosen_experts_equal_plain_calls_in_both_projections() {
    let rng = &mut Rng::with_seed(3);
    let mut experts =
        Linear::pack_experts("q5_0", &blocks::<Q5_0>(40 * 48 * 64, rng), [40, 48, 64]).unwrap();
    experts[1] = matrix::<Q8_0, Exact>([48, 64], rng);
    for (tokens, each, threads) in [(0, 2, 2), (1, 8, 1), (1, 8, 3), (3, 2, 2), (50, 4, 3)] {
        // The first expert is chosen often, also twice by one token.
        let choices: Vec<u32> =
            (0..tokens * each).map(|_| rng.u32(..52).saturating_sub(12)).collect();
        check_experts(&experts, &choices, tokens, threads, rng);
        check_experts(&experts, &choices, tokens * each, threads, rng);
    }
}

#[test]
#[ignore = "slow without optimization"]
fn when_optimized_rows_that_exceed_the_scratch_take_several_passes() {
    let (rng, shape) = (&mut Rng::with_seed(4), [3, 32768]);
    let matrices = [matrix::<Q8_0, Exact>(shape, rng), matrix::<Q4K, Linear>(shape, rng)];
    check_each(matrices.each_ref(), 150, 2, rng);
    check_experts(&matrices, &Vec::from_iter((0..300).map(|_| rng.u32(..3) / 2)), 150, 2, rng);
}

#[test]
fn each_packed_expert_is_its_part_of_the_tensor() {
    let rng = &mut Rng::with_seed(5);
    for n in [32, 5] {
        let (bytes, x) = (blocks::<Q8_0>(3 * n * 32, rng), floats(32, rng));
        let experts = Linear::pack_experts("q8_0", &bytes, [3, n, 32]).unwrap();
        assert_eq!(experts.len(), 3);
        for (expert, bytes) in experts.iter().zip(bytes.chunks(n * 34)) {
            let alone = Linear::pack_as("q8_0", bytes, [n, 32]).unwrap();
            assert_eq!(plain(&expert.clone(), &x), plain(&alone, &x));
        }
    }
}

#[test]
fn an_epilogue_of_experts_counts_the_rows_of_the_output() {
    let (rng, choices) = (&mut Rng::with_seed(6), [1, 0, 0, 1, 1, 1]);
    let experts = [(); 2].map(|()| matrix::<Q8_0, Linear>([19, 32], rng));
    let (x, weight, bias) = (floats(3 * 40, rng), floats(6, rng), floats(19, rng));
    let mut y = floats(6 * 20, rng);
    let mut expected = y.clone();
    for (row, y) in expected.chunks_mut(20).enumerate() {
        let (x, mix) = (&x[row / 2 * 40..][..32], Mix { weight: &weight[row..=row], bias: &bias });
        experts[choices[row] as usize].matmul_with(x, mix, &mut y[..19]).unwrap();
    }
    let (x, mix) = (Rows::strided(&x, 3, 40), Mix { weight: &weight, bias: &bias });
    let rows = RowsMut::strided(&mut y, 6, 20);
    Context::new().matmul_experts_with(&experts, &choices, x, mix, rows).unwrap();
    assert_eq!(y, expected);
}

#[test]
fn codes_go_to_several_matrices_and_to_experts() {
    let (rng, mut context) = (&mut Rng::with_seed(7), Context::new());
    let matrices = [(); 2].map(|()| of_codes([18, 50], rng));
    let (affine, codes) = (Affine::<u8>::per_tensor(0.1, 100), [(); 50].map(|()| rng.u8(..)));
    let x = || affine.view(&codes, [1, 50]);
    let [mut expected, mut each, mut chosen] = [[[0.0; 18]; 2]; 3];
    for (w, y) in matrices.iter().zip(&mut expected) {
        context.matmul(w, x(), y).unwrap();
    }
    let [a, b] = &mut each;
    context.matmul_each(x(), [(&matrices[0], a), (&matrices[1], b)]).unwrap();
    context.matmul_experts(&matrices, &[0, 1], x(), chosen.as_flattened_mut()).unwrap();
    assert_eq!([each, chosen], [expected; 2]);
}

#[derive(Epilogue)]
#[epilogue(silu(acc + bias[n]))]
struct Gate<'a> {
    bias: &'a [f32],
}

#[derive(Epilogue)]
#[epilogue(acc * weight[m])]
struct Weighted<'a> {
    weight: &'a [f32],
}

#[test]
fn a_gated_product_is_that_of_two_plain_calls() {
    let (rng, mut context) = (&mut Rng::with_seed(9), Context::new());
    let product =
        |gates: &[f32], ups: &[f32]| Vec::from_iter(gates.iter().zip(ups).map(|(a, b)| a * b));
    for [m, n, k] in [[1, 300, 32], [7, 19, 64], [0, 5, 32], [2, 3, 0]] {
        let gates = [(); 2].map(|()| matrix::<Q8_0, Linear>([n, k], rng));
        let ups = [(); 2].map(|()| matrix::<Q5_0, Linear>([n, k], rng));
        let [x, bias, weight] = &[m * k, n, m].map(|len| floats(len, rng));
        let (f, g) = (&Gate { bias }, &Weighted { weight });
        let [mut gated, mut up, mut y] = [(); 3].map(|()| vec![f32::NAN; m * n]);
        context.matmul_with(&gates[0], x, f, &mut gated).unwrap();
        context.matmul_with(&ups[0], x, g, &mut up).unwrap();
        context.matmul_gated(x, (&gates[0], f), (&ups[0], g), &mut y).unwrap();
        assert_eq!(y, product(&gated, &up));

        let choices = &Vec::from_iter((0..m).map(|_| rng.u32(..2)));
        context.matmul_experts_with(&gates, choices, x, f, &mut gated).unwrap();
        context.matmul_experts_with(&ups, choices, x, g, &mut up).unwrap();
        context.matmul_experts_gated(choices, x, (&gates, f), (&ups, g), &mut y).unwrap();
        assert_eq!(y, product(&gated, &up));

        let (wider, mix) = (&matrix::<Q8_0, Linear>([n + 1, k], rng), Mix { weight, bias });
        refused(
            context.matmul_gated(x, (&gates[0], f), (wider, g), &mut y),
            "but the up projection has",
        );
        refused(
            context.matmul_gated(x, (&gates[0], f), (&ups[0], mix), &mut y),
            "cannot read `y[m][n]`",
        );
    }
}

#[track_caller]
fn refused<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn a_fault_in_any_product_is_named_and_touches_no_output() {
    let (rng, mut context) = (&mut Rng::with_seed(8), Context::new());
    let [w, short] = [[4, 64], [2, 32]].map(|shape| matrix::<Q8_0, Linear>(shape, rng));
    let (x, mut a, mut b) = ([1.0; 64], vec![7.0; 4], vec![7.0; 4]);
    let mut second = |other: &Packed, len: usize, expected: &str| {
        refused(context.matmul_each(&x, [(&w, &mut a[..]), (other, &mut b[..len])]), expected);
    };
    second(&short, 4, "product 1: its weights have k = 32, but the first have k = 64");
    second(&w, 3, "product 1: y has 3 values, but m = 1 rows of n = 4 are 4");
    second(&of_codes([4, 64], rng), 4, "product 1: this kernel has `activations = quantized`");
    let mix = |bias| Mix { weight: &[1.0], bias };
    let products = [(&w, mix(&[0.0; 4]), &mut a), (&w, mix(&[0.0; 5]), &mut b)];
    refused(context.matmul_each_with(&x, products), "product 1: `bias` has 5 values");
    assert_eq!([a, b], [[7.0; 4]; 2]);
}

#[test]
fn a_fault_in_a_call_of_experts_is_named_and_touches_no_output() {
    let (rng, mut y) = (&mut Rng::with_seed(9), [7.0; 8]);
    let [a, b] = [[4, 32], [2, 32]].map(|shape| matrix::<Q8_0, Linear>(shape, rng));
    let experts = [a, b, of_codes([4, 32], rng)];
    let mut call = |experts: &[Packed], choices: &[u32], len: usize, expected: &str| {
        refused(Context::new().matmul_experts(experts, choices, &vec![1.0; len], &mut y), expected);
    };
    call(&[], &[0, 0], 32, "there are no experts");
    call(&experts, &[0, 3], 32, "choices[1] is 3, but there are 3 experts");
    call(&experts, &[0, 1], 32, "expert 1 has the shape [2, 32], but the first has [4, 32]");
    call(&experts, &[0, 2], 32, "`activations = quantized`");
    call(&experts, &[0, 0], 33, "x has 33 values, which is not a multiple of k = 32");
    call(&experts, &[0, 0], 96, "the 3 rows of x cannot share 2 choices evenly");
    call(&experts, &[0, 0], 0, "the 0 rows of x cannot share 2 choices evenly");
    call(&experts, &[0], 32, "y has 8 values, but m = 1 rows of n = 4 are 4");
    assert_eq!(y, [7.0; 8]);

    let pack = |shape| Linear::pack_experts("q8_0", &[0; 68], shape);
    refused(pack([3, 1, 32]), "takes 102 bytes, but 68 were given");
    refused(pack([usize::MAX, 0, 32]), "1 to 65536 experts");
    refused(pack([2, usize::MAX, 32]), "too many to address");
}

#[test]
fn matrices_of_one_format_share_their_quantized_activations() {
    let [w, same] = [(); 2].map(|()| Linear::pack_as("q8_0", &[0; 8 * 34], [1, 256]).unwrap());
    let floats = Exact::pack(&[0; 8 * 34], [1, 256]).unwrap();
    let scratch = |a: &Packed, b: Option<&Packed>| {
        let (mut context, x, mut y, mut z) =
            (Context::with_threads(1).unwrap(), [1.0; 256], [0.0], [0.0]);
        match b {
            Some(b) => context.matmul_each(&x, [(a, &mut y), (b, &mut z)]).unwrap(),
            None => context.matmul_each(&x, [(a, &mut y)]).unwrap(),
        }
        nibblesmith::internal::scratch_bytes(&context)
    };
    assert_eq!(scratch(&w, Some(&same)), scratch(&w, None));
    assert!(scratch(&w, Some(&floats)) > scratch(&floats, None));
}

#[test]
fn the_example_with_ndarray_runs() {
    ndarray_views::main().unwrap();
}
