//! Tensor schemes as a user calls them: against decoders written by hand, on awkward shapes, and
//! with wrong tensors.
#![forbid(unsafe_code)]

use fastrand::Rng;
use nibblesmith::formats::{
    Awq, Bnb4, Gptq, Int8, MatMulNBits, MxE2m1, Nvfp4Divided, PackQuantized,
};
use nibblesmith::{Floats, Kernel, Packed, Scheme, TensorScheme, e4m3, f16};

#[derive(Kernel)]
#[kernel(weights = Gptq, activations = i8)]
#[only(width = [3, 4])]
struct GptqLinear;

#[derive(Kernel)]
#[kernel(weights = MatMulNBits, activations = i8)]
#[only(width = 4, zero_points = Some)]
struct NBitsLinear;

#[derive(Kernel)]
#[kernel(weights = Bnb4)]
struct BnbLinear;

/// Sizes that are one off, either way, from a panel, a block and a word.
const SHAPES: [[usize; 2]; 7] =
    [[1, 1], [2, 33], [15, 31], [16, 64], [17, 96], [33, 75], [40, 200]];

fn many<T>(count: usize, one: impl FnMut() -> T) -> Vec<T> {
    std::iter::repeat_with(one).take(count).collect()
}

fn matrix([n, k]: [usize; 2], weight: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..n * k).map(|at| weight(at / k, at % k)).collect()
}

/// Value `index` of a stream whose words `word` gives.
fn field(word: impl Fn(usize) -> u32, width: usize, index: usize) -> i32 {
    let bit = |at: usize| (word(at / 32) >> (at % 32) & 1) as i32;
    (0..width).map(|place| bit(index * width + place) << place).sum()
}

/// Rows come back exactly, and a product with activations that 8 bits hold is near.
fn check_packed(packed: &Packed, weights: &[f32]) {
    let [n, k] = packed.shape();
    let x: Vec<f32> = (0..3 * k).map(|at| [1.0, -1.0, 0.0, 1.0, -1.0][at % 7 % 5]).collect();
    let (mut row, mut y) = (vec![f32::NAN; k], vec![f32::NAN; 3 * n]);
    packed.matmul(&x, &mut y).unwrap();
    for (index, expected) in weights.chunks(k).enumerate() {
        packed.dequantize_row(index, &mut row).unwrap();
        assert_eq!(row, expected, "row {index} of {n} x {k}");
        let bound = 1e-5 * row.iter().map(|weight| weight.abs()).sum::<f32>();
        for (x, y) in x.chunks(k).zip(y.chunks(n)) {
            let expected: f32 = x.iter().zip(&row).map(|(x, weight)| x * weight).sum();
            assert!(
                (y[index] - expected).abs() <= bound,
                "{} for {expected} in {n} x {k}",
                y[index]
            );
        }
    }
}

#[test]
fn gptq_takes_any_groups_in_either_convention() {
    let mut rng = Rng::with_seed(1);
    for (index, shape @ [n, k]) in [SHAPES; 4].concat().into_iter().enumerate() {
        let (width, zero_bias, groups) = ([2, 3, 4, 8][index % 4], rng.u8(..2), rng.usize(1..6));
        let mut g_idx = many(k, || rng.i32(0..groups as i32));
        if rng.bool() {
            g_idx.sort();
        }
        let zero_words = (n * width).div_ceil(32);
        let qweight = &many((k * width).div_ceil(32) * n, || rng.u32(..));
        let qzeros = &many(groups * zero_words, || rng.u32(..));
        let scales = many(groups * n, || f16::from_f32(rng.f32() - 0.5));
        let expected = matrix(shape, |row, column| {
            let g = g_idx[column] as usize;
            let code = field(|word| qweight[word * n + row], width, column);
            let zero =
                field(|word| qzeros[g * zero_words + word], width, row) + i32::from(zero_bias);
            scales[g * n + row].to_f32() * (code - zero) as f32
        });
        let gptq =
            Gptq { width, zero_bias, qweight, qzeros, scales: (&scales).into(), g_idx: &g_idx };
        assert_eq!(gptq.dequantize(shape).unwrap(), expected);
        if matches!(width, 3 | 4) {
            check_packed(&GptqLinear::pack(gptq, shape).unwrap(), &expected);
        }
    }
}

#[test]
fn awq_takes_any_group_length() {
    let mut rng = Rng::with_seed(2);
    for (shape @ [n, k], group) in SHAPES.into_iter().zip([1, 32, 7, usize::MAX, 48, 16, 128]) {
        let (words, groups) = (n.div_ceil(8), k.div_ceil(group));
        let [qweight, qzeros] = &[k, groups].map(|rows| many(rows * words, || rng.u32(..)));
        let scales = many(groups * n, || rng.f32());
        let expected = matrix(shape, |row, column| {
            let nibble =
                |words: &[u32]| field(|_| words[row / 8], 4, [0, 4, 1, 5, 2, 6, 3, 7][row % 8]);
            let (g, code) = (column / group, nibble(&qweight[column * words..]));
            scales[g * n + row] * (code - nibble(&qzeros[g * words..])) as f32
        });
        let awq = Awq { group, qweight, qzeros, scales: (&scales).into() };
        assert_eq!(awq.dequantize(shape).unwrap(), expected);
    }
}

#[test]
fn compressed_tensors_may_have_act_order() {
    // The codes are 9, 10, 11 and 7, which stand for 1, 2, 3 and -1.
    let weights = PackQuantized {
        width: 4,
        group: 2,
        weight_packed: &[0x7ba9],
        weight_zero_point: None,
        weight_scale: Floats::F32(&[1.0, 10.0]),
        weight_g_idx: Some(&[1, 0, 0, 1]),
    };
    assert_eq!(weights.dequantize([1, 4]).unwrap(), [10.0, 2.0, 3.0, -10.0]);
}

#[test]
fn groups_may_cross_rows() {
    let mut rng = Rng::with_seed(3);
    for (shape @ [n, k], group) in [SHAPES; 2].concat().into_iter().zip([64, 5].into_iter().cycle())
    {
        let weight = &many((n * k).div_ceil(2), || rng.u8(..));
        let [absmax, quant_map] =
            &[(n * k).div_ceil(group), 16].map(|count| many(count, || rng.f32()));
        let expected = matrix(shape, |row, column| {
            let at = row * k + column;
            absmax[at / group] * quant_map[usize::from(weight[at / 2] >> (4 - at % 2 * 4) & 15)]
        });
        let packed = BnbLinear::pack(Bnb4 { group, weight, absmax, quant_map }, shape).unwrap();
        check_packed(&packed, &expected);
        assert!(packed.size_in_bytes() <= 4 * n.next_multiple_of(16) * k.next_multiple_of(32));
    }
}

#[test]
fn packed_weights_take_little_more_than_the_file() {
    macro_rules! check {
        ($kernel:ident, $settings:expr) => {
            let values: Vec<f32> =
                (0..32 * 512).map(|at| (at as f32).sin() * (1 + at % 97) as f32).collect();
            let tensors = $settings.quantize(&values, [32, 512]).unwrap();
            let counted =
                tensors.iter().filter(|tensor| !matches!(tensor.0, "g_idx" | "quant_map"));
            let file: usize = counted.map(|tensor| tensor.2.len()).sum();
            let packed = $kernel::pack(tensors.lend(), [32, 512]).unwrap();
            assert!(
                packed.size_in_bytes() * 10 <= file * 11,
                "{packed:?}: {} for {file}",
                packed.size_in_bytes()
            );
            check_packed(&packed, &tensors.lend().dequantize([32, 512]).unwrap());
        };
    }
    #[derive(Kernel)]
    #[kernel(weights = MxE2m1, activations = i8)]
    struct MxLinear;

    #[derive(Kernel)]
    #[kernel(weights = Nvfp4Divided, activations = i8)]
    struct NvLinear;

    for group in [16, 32, 128] {
        check!(
            NBitsLinear,
            MatMulNBits { width: 4, group, zero_points: Some(&[]), ..Default::default() }
        );
    }
    let g_idx = &Vec::from_iter((0..512).map(|column| column * 7 % 512 / 32));
    check!(GptqLinear, Gptq { width: 3, qweight: &[], qzeros: &[], g_idx, ..GPTQ });
    let g_idx = &Vec::from_iter((0..512).map(|column| column / 16));
    check!(GptqLinear, Gptq { width: 4, qweight: &[], qzeros: &[], g_idx, ..GPTQ });
    check!(
        BnbLinear,
        Bnb4 {
            group: 64,
            quant_map: &Vec::from_iter((-8..8).map(|level| level as f32)),
            ..Default::default()
        }
    );
    check!(MxLinear, MxE2m1::default());
    check!(NvLinear, Nvfp4Divided::default());
}

/// A 2 x 8 matrix whose codes and stored zero points are all 8.
const GPTQ: Gptq = Gptq {
    width: 4,
    zero_bias: 0,
    qweight: &[0x8888_8888; 2],
    qzeros: &[0x88],
    scales: Floats::F16(&[f16::ONE; 2]),
    g_idx: &[0; 8],
};

#[test]
fn matrices_may_be_empty() {
    let none = Floats::F16(&[]);
    let flat = Gptq { qweight: &[], g_idx: &[], qzeros: &[], scales: none, ..GPTQ };
    let mut y = [f32::NAN; 6];
    GptqLinear::pack(flat, [3, 0]).unwrap().matmul(&[], &mut y).unwrap();
    assert_eq!(y, [0.0; 6]);
    GptqLinear::pack(Gptq { g_idx: &[0; 8], ..flat }, [0, 8])
        .unwrap()
        .matmul(&[1.0; 8], &mut [])
        .unwrap();

    // A file can claim any `k` for no rows. That must not size the scratch.
    let bnb = Bnb4 { group: 64, quant_map: &[0.0; 16], ..Default::default() };
    BnbLinear::pack(bnb, [0, i32::MAX as usize]).unwrap().matmul::<f32>(&[], &mut []).unwrap();
}

#[test]
fn tensors_load_by_name_from_any_address() {
    let file = [&[0][..], &[0x98; 8], &[0x88, 0, 0, 0], &[0x80, 0x3f, 0, 0x40], &[0; 32]].concat();
    let load = |change: (&str, Option<(&'static str, usize)>)| {
        let settings =
            Gptq { qweight: &[], qzeros: &[], scales: Floats::default(), g_idx: &[], ..GPTQ };
        settings.load(|name| {
            let (dtype, start, length) = match name {
                "qweight" => ("I32", 1, 8),
                "qzeros" => ("I32", 9, 4),
                "scales" => ("BF16", 13, 4),
                _ => ("I32", 17, 32),
            };
            let (dtype, length) = if name == change.0 { change.1? } else { (dtype, length) };
            Some((dtype, &file[start..][..length]))
        })
    };
    let expected = matrix([2, 8], |row, column| (column % 2 * (row + 1)) as f32);
    assert_eq!(load(("", None)).unwrap().lend().dequantize([2, 8]).unwrap(), expected);
    for (change, expected) in [
        (("qzeros", None), "the tensor `qzeros` is missing"),
        (("scales", Some(("I16", 4))), "`scales` has the type I16, but must have F16, BF16 or F32"),
        (("g_idx", Some(("I64", 32))), "`g_idx` has the type I64, but must have I32"),
        (("qweight", Some(("F32", 8))), "`qweight` has the type F32, but must have U32"),
        (("qweight", Some(("I32", 7))), "`qweight` has 7 bytes, but each of its values takes 4"),
    ] {
        assert_eq!(load(change).unwrap_err().to_string(), format!("Gptq: {expected}"));
    }
}

/// Its formulas are right only for some values of its fields.
#[derive(Scheme)]
#[scheme(g = k / 4, value = LEVELS[q] * scales[g + skip])]
#[table(LEVELS: [f32; 3] = [0.0, 1.0, 2.0])]
#[unpack(q: u1 = codes[n * k] >> shift)]
struct Fragile<'a> {
    skip: i64,
    shift: u8,
    #[shape(N * K)]
    codes: &'a [u8],
    #[shape(G)]
    scales: &'a [f32],
}

#[test]
fn a_position_may_mix_row_and_column() {
    let fragile =
        Fragile { skip: 0, shift: 1, codes: &[0, 2, 0, 0, 2, 0, 0, 0, 0], scales: &[3.0] };
    assert_eq!(fragile.dequantize([3, 3]).unwrap(), [0.0, 0.0, 0.0, 0.0, 3.0, 0.0, 0.0, 0.0, 3.0]);
}

#[test]
fn errors_name_the_tensor_and_the_numbers() {
    let gptq = |gptq, shape| GptqLinear::pack(gptq, shape).unwrap_err().to_string();
    let fragile = |skip, shift| {
        Fragile { skip, shift, codes: &[0; 4], scales: &[1.0] }
            .dequantize([2, 2])
            .unwrap_err()
            .to_string()
    };
    let nan = Nvfp4Divided { qdata: &[0], scale: &[e4m3::from_bits(0x7f)], global_scale: 1.0 };
    let nbits =
        |group, shape| MatMulNBits { width: 4, group, ..Default::default() }.dequantize(shape);
    for (message, expected) in [
        (
            gptq(Gptq { qweight: &[0; 3], ..GPTQ }, [2, 8]),
            "Gptq: `qweight` has 3 values, but a 2 x 8 matrix needs 2: [K * width / 32, N] is [1, 2]",
        ),
        (
            gptq(Gptq { qzeros: &[], ..GPTQ }, [2, 8]),
            "`qzeros` has 0 values, but a 2 x 8 matrix needs 1: [G, N * width / 32] is [1, 1] with \
             G = 1, going by the length of `scales`",
        ),
        (
            gptq(Gptq { scales: Floats::F32(&[1.0; 3]), ..GPTQ }, [2, 8]),
            "`scales` has 3 values, but a 2 x 8 matrix needs 2 for each group",
        ),
        (
            gptq(Gptq { g_idx: &[0, 0, 0, 0, 0, 9, 0, 0], ..GPTQ }, [2, 8]),
            "`g_idx[k]` is 9 at n = 0, k = 5, but G is 1",
        ),
        (gptq(Gptq { g_idx: &[0, -1, 0, 0, 0, 0, 0, 0], ..GPTQ }, [2, 8]), "`g_idx[k]` is -1 at"),
        (gptq(Gptq { width: 5, ..GPTQ }, [2, 8]), "`width` is 5, but must be one of [2, 3, 4, 8]"),
        (
            gptq(Gptq { zero_bias: 2, ..GPTQ }, [2, 8]),
            "`zero_bias` is 2, but must be one of [0, 1]",
        ),
        (
            gptq(Gptq { width: 2, ..GPTQ }, [2, 8]),
            "the `#[only]` of `GptqLinear` leaves out the case `width = 2, zero_bias = 0`",
        ),
        (gptq(GPTQ, [usize::MAX, 8]), "is too large to address"),
        (nbits(0, [1, 8]).unwrap_err().to_string(), "`group` is 0, but `k / group` divides by it"),
        (nbits(usize::MAX, [1, 8]).unwrap_err().to_string(), "`G * group * width` overflows"),
        (nbits(32, [1 << 14, 1 << 14]).unwrap_err().to_string(), "`b` has 0 values"),
        (
            Int8 { codes: &[0; 3], scales: &[1.0; 2] }.dequantize([3, 1]).unwrap_err().to_string(),
            "`scales` has 2 values, but a 3 x 1 matrix needs 3 or 1",
        ),
        (
            nan.dequantize([1, 2]).unwrap_err().to_string(),
            "the scale `scale[n][g]` is NaN at n = 0",
        ),
        (fragile(1, 0), "`g + skip` is 1 at n = 0, k = 0, but `scales` has 1 values there"),
        (fragile(0, 8), "`shift` is 8 at"),
        (
            GptqLinear::pack_as("gptq", &[], [0, 0]).unwrap_err().to_string(),
            "give its struct to `pack_tensors`",
        ),
    ] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn an_if_guards_an_index_wherever_its_condition_changes() {
    // By code, by row, by group, and by what a group stores.
    #[derive(Scheme)]
    #[scheme(g = k / 4)]
    #[scheme(value = if n < 2 { rows[n] } else { 1 }
        * if g > 0 && g < 3 { groups[g - 1] } else { 1 }
        * (if codes[n][k] < 3 { LEVELS[codes[n][k]] } else { 7 }
            - if picks[n][g] < 2 { zeros[picks[n][g]] } else if n > 0 { 12 / n % 5 } else { 0 }))]
    #[table(LEVELS: [i8; 3] = [-5, 0, 2])]
    struct Guarded<'a> {
        #[shape(N, K)]
        codes: &'a [u8],
        #[shape(N, G)]
        picks: &'a [u8],
        #[shape(2)]
        rows: &'a [f32],
        #[shape(2)]
        groups: &'a [f32],
        #[shape(2)]
        zeros: &'a [u8],
    }

    let (mut rng, [n, k]) = (Rng::with_seed(1), [70, 16]);
    let (codes, picks) = (&many(n * k, || rng.u8(..6)), &many(n * k / 4, || rng.u8(..4)));
    let (rows, groups, zeros) = (&[0.5, 4.0], &[2.0, 8.0], &[3, 9]);
    let expected = matrix([n, k], |row, column| {
        let group = groups.get((column / 4).wrapping_sub(1));
        let scale = rows.get(row).unwrap_or(&1.0) * group.unwrap_or(&1.0);
        let level = [-5.0, 0.0, 2.0].get(usize::from(codes[row * k + column])).unwrap_or(&7.0);
        let otherwise = 12_usize.checked_div(row).unwrap_or(0) as u8 % 5;
        let zero = zeros.get(usize::from(picks[(row * k + column) / 4])).unwrap_or(&otherwise);
        scale * (level - f32::from(*zero))
    });
    let weights = Guarded { codes, picks, rows, groups, zeros };
    assert_eq!(weights.dequantize([n, k]).unwrap(), expected);
}

#[test]
fn a_branch_that_is_taken_is_still_checked() {
    #[derive(Scheme)]
    #[scheme(g = k / 4, value = if picks[n][g] < 3 { scales[picks[n][g]] } else { 1 } * codes[n][k])]
    struct Loose<'a> {
        #[shape(N, K)]
        codes: &'a [i8],
        #[shape(N, G)]
        picks: &'a [u8],
        #[shape(2)]
        scales: &'a [f32],
    }

    let weights = Loose { codes: &[1; 16], picks: &[0, 9, 1, 2], scales: &[1.0, 2.0] };
    let error = weights.dequantize([2, 8]).unwrap_err().to_string();
    assert!(error.contains("`picks[n][g]` is 2 at n = 1, k = 4"), "{error}");
}

#[test]
fn integers_follow_the_rules_of_block_schemes() {
    #[derive(Scheme)]
    #[scheme(value = (count_ones(masks[n]) + (signs[n] >> 63)) * codes[n][k])]
    struct Counted<'a> {
        #[shape(N, K)]
        codes: &'a [i8],
        #[shape(N)]
        masks: &'a [i8],
        #[shape(N)]
        signs: &'a [i64],
    }

    let weights = Counted { codes: &[2, 2], masks: &[7, 7], signs: &[-1, 1] };
    assert_eq!(weights.dequantize([2, 1]).unwrap(), [4.0, 6.0]);
    let error = Counted { masks: &[7, -1], ..weights }.dequantize([2, 1]).unwrap_err().to_string();
    assert!(error.contains("-1 is negative; mask it first"), "{error}");
}

#[test]
fn a_scale_may_multiply_a_sum_that_has_another_scale() {
    #[derive(Scheme)]
    #[scheme(g = k / 4, value = rows[n] * (steps[n][g] * codes[n][k] + mins[n][g]))]
    struct Nested<'a> {
        #[shape(N, K)]
        codes: &'a [u8],
        #[shape(N)]
        rows: &'a [f32],
        #[shape(N, G)]
        steps: &'a [f32],
        #[shape(N, G)]
        mins: &'a [f32],
    }

    let weights =
        Nested { codes: &[0, 1, 2, 3, 4], rows: &[2.0], steps: &[0.5, 3.0], mins: &[-1.0, 1.0] };
    assert_eq!(weights.dequantize([1, 5]).unwrap(), [-2.0, -1.0, 0.0, 1.0, 26.0]);
}

#[test]
fn a_scale_that_depends_on_the_position_itself_is_not_quantized_to() {
    #[derive(Scheme)]
    #[scheme(g = k / 4, value = scales[n][g] * (1 + g % 2) * codes[n][k])]
    struct Alternating<'a> {
        #[shape(N, K)]
        codes: &'a [i8],
        #[shape(N, G)]
        scales: &'a [f32],
    }

    let error = Alternating { codes: &[], scales: &[] }.quantize(&[1.0; 8], [1, 8]).err().unwrap();
    assert_eq!(error.kind(), nibblesmith::ErrorKind::Unsupported);
    assert!(error.to_string().contains("scale depends on `g` itself"), "{error}");
}
