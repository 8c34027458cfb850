//! Codes and levels that are computed from stored bits: trellises that a user declares, their
//! quantizer, and codebooks of hashed indices.

use fastrand::Rng;
use nibblesmith::formats::{Exl3, Exl3Mul1, Iq1Kt, Iq3Kt, Iq4Kt};
use nibblesmith::{ErrorKind, Floats, Kernel, Packed, Scheme, TensorScheme, f16};

/// QTIP's code 1MAD, with a short window, and a ring and a scale of its own for each row.
#[derive(Scheme, Clone, Copy, Default)]
#[scheme(value = scales[n] * (byte_sum(state * 34038481 + 76625530) - 510) / 147.8005)]
#[unpack(state: u12 = window(rings[n][k / 64], 3 * (k % 64 + 1)))]
struct OneMad<'a> {
    #[shape(N, K / 64, 6)]
    rings: &'a [u32],
    #[shape(N)]
    scales: Floats<'a>,
}

/// A hash that folds its high bits down, and whose sums fit a byte. Four rows share a ring.
#[derive(Scheme, Clone, Copy, Default)]
#[scheme(
    g = k / 64,
    value = scales[n][g]
        * (byte_sum((state * 0x9e3779b1 ^ (state * 0x9e3779b1 & 0xffffffff) >> 15) & 0x3f3f3f3f) - 126),
)]
#[unpack(state: u10 = window(rings[n / 4][k / 8], 2 * (k % 8 * 4 + n % 4)))]
struct Folded<'a> {
    #[shape(N / 4, K / 8, 2)]
    rings: &'a [u32],
    #[shape(N, G)]
    scales: &'a [f32],
}

fn gaussian(count: usize, seed: u64) -> Vec<f32> {
    let rng = &mut Rng::with_seed(seed);
    let one =
        |_| (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
    (0..count).map(one).collect()
}

/// The squared error, as a share of the squared weights.
fn loss(weights: &[f32], decoded: &[f32]) -> f32 {
    let errors: f32 = weights.iter().zip(decoded).map(|(a, b)| (a - b) * (a - b)).sum();
    errors / weights.iter().map(|weight| weight * weight).sum::<f32>()
}

/// The `width` bits before bit `end` of a ring whose words are read from their highest bit.
fn window(ring: &[u32], end: usize, width: usize) -> u32 {
    let bits = 32 * ring.len();
    let bit = |at: usize| ring[at % bits / 32] >> (31 - at % 32) & 1;
    (end + bits - width..end + bits).fold(0, |state, at| state << 1 | bit(at))
}

fn byte_sum(word: u32) -> i32 {
    word.to_le_bytes().into_iter().map(i32::from).sum()
}

/// Checks that the rows read back, and that each row of a batch has the bits that it has alone.
/// Returns the product of nine rows.
fn check_packed(packed: &Packed, weights: &[f32], tolerance: f32) -> Vec<f32> {
    let [n, k] = packed.shape();
    let mut row = vec![0.0_f32; k];
    for (index, expected) in weights.chunks(k).enumerate() {
        packed.dequantize_row(index, &mut row).unwrap();
        assert_eq!(row, expected, "row {index}");
    }
    let (x, mut y, mut alone) = (gaussian(9 * k, 5), vec![0.0_f32; 9 * n], vec![0.0_f32; n]);
    packed.matmul(&x, &mut y).unwrap();
    for (x, y) in x.chunks(k).zip(y.chunks(n)) {
        packed.matmul(x, &mut alone).unwrap();
        assert_eq!(alone, y);
        let dot = |row: &[f32]| row.iter().zip(x).map(|(w, x)| w * x).sum();
        assert!(loss(&Vec::from_iter(weights.chunks(k).map(dot)), y) <= tolerance);
    }
    y
}

#[test]
fn a_users_trellis_decodes_as_it_is_written() {
    #[derive(Kernel)]
    #[kernel(weights = OneMad)]
    struct Product;

    // The last ring of each row is only partly used.
    let ([n, k], rng) = ([19, 150], &mut Rng::with_seed(1));
    let (rings, scales) = (Vec::from_iter((0..n * 18).map(|_| rng.u32(..))), gaussian(n, 2));
    let weights = OneMad { rings: &rings, scales: Floats::F32(&scales) };
    let decoded = weights.dequantize([n, k]).unwrap();
    for (at, weight) in decoded.iter().enumerate() {
        let (row, column) = (at / k, at % k);
        let state = window(&rings[row * 18 + column / 64 * 6..][..6], 3 * (column % 64 + 1), 12);
        let level = byte_sum(state.wrapping_mul(34038481).wrapping_add(76625530)) - 510;
        let expected = scales[row] * level as f32 / 147.8005;
        assert!((weight - expected).abs() <= 1e-6 * expected.abs(), "{row}, {column}");
    }
    check_packed(&Product::pack(weights, [n, k]).unwrap(), &decoded, 1e-10);
}

#[test]
fn a_trellis_whose_sums_fit_a_byte_has_integer_kernels_and_a_wide_form() {
    #[derive(Kernel)]
    #[kernel(weights = Folded, activations = i8)]
    struct Compact;
    #[derive(Kernel)]
    #[kernel(weights = Folded, activations = i8, packing = wide)]
    struct Wide;

    let ([n, k], rng) = ([22, 128], &mut Rng::with_seed(1));
    let (rings, scales) = (Vec::from_iter((0..6 * 32).map(|_| rng.u32(..))), gaussian(2 * n, 2));
    let weights = Folded { rings: &rings, scales: &scales };
    let decoded = weights.dequantize([n, k]).unwrap();
    for (at, weight) in decoded.iter().enumerate() {
        let (row, column) = (at / k, at % k);
        let ring = &rings[row / 4 * 32 + column / 8 * 2..][..2];
        let product = window(ring, 2 * (column % 8 * 4 + row % 4), 10).wrapping_mul(0x9e37_79b1);
        let level = byte_sum((product ^ product >> 15) & 0x3f3f_3f3f) - 126;
        assert_eq!(*weight, scales[at / 64] * level as f32, "{row}, {column}");
    }
    let (compact, wide) =
        (Compact::pack(weights, [n, k]).unwrap(), Wide::pack(weights, [n, k]).unwrap());
    assert_eq!(check_packed(&compact, &decoded, 1e-3), check_packed(&wide, &decoded, 1e-3));
    assert!(3 * compact.size_in_bytes() < wide.size_in_bytes());
}

#[test]
fn exl3_keeps_its_size_at_every_width() {
    #[derive(Kernel)]
    #[kernel(weights = Exl3Mul1)]
    #[only(width = [1, 5, 7, 8])]
    #[tiling(m = 1)]
    struct Product;

    for width in [1, 5, 7, 8] {
        let ([n, k], rng) = ([32, 1040], &mut Rng::with_seed(1));
        let trellis = Vec::from_iter((0..n * k * width / 16).map(|_| rng.i16(..)));
        let weights = Exl3Mul1 { width, scale: 1.0, trellis: &trellis };
        let decoded = weights.dequantize([n, k]).unwrap();
        let words =
            Vec::from_iter(trellis.chunks(2).map(|it| it[0] as u16 as u32 | (it[1] as u32) << 16));
        for position in 0..256 {
            let (t, j) = (position / 8, position % 8);
            let (column, row) = (2 * (t % 4) + j % 2 + 8 * (j / 2 % 2), t / 4 + 8 * (j / 4));
            let state = window(&words[..8 * width], (position + 1) * width, 16);
            let [a, c] = [0x1eee, 0xc931].map(|bits| f16::from_bits(bits).to_f32());
            let sum = 1024 + byte_sum(state.wrapping_mul(0x83dc_d12d));
            assert_eq!(decoded[row * k + column], sum as f32 * a + c);
        }
        let packed = Product::pack(weights, [n, k]).unwrap();
        check_packed(&packed, &decoded, 1e-10);
        let bits = (8 * packed.size_in_bytes()) as f32 / (n * k) as f32;
        assert!(bits < 1.02 * width as f32 + 0.07, "{width} bits take {bits}");
    }
}

#[test]
fn two_bits_of_a_trellis_lose_at_most_8_percent_of_gaussian_weights() {
    // The best scalar code loses 0.118.
    let (shape, weights) = ([16, 32], Vec::from_iter(gaussian(512, 1).iter().map(|it| 0.02 * it)));
    let first = Exl3 { width: 2, ..Default::default() }.quantize(&weights, shape).unwrap();
    let second = Exl3Mul1 { width: 2, ..Default::default() }.quantize(&weights, shape).unwrap();
    for decoded in [first.lend().dequantize(shape), second.lend().dequantize(shape)] {
        let loss = loss(&weights, &decoded.unwrap());
        assert!(loss <= 0.08, "{loss}");
    }
}

#[test]
fn the_quantizer_follows_a_users_trellis() {
    // Rows of very different sizes, whose last rings are only partly used.
    let [n, k] = [5, 150];
    let mut weights = gaussian(n * k, 3);
    (0..n * k).for_each(|at| weights[at] *= [1e-3, 1.0, 0.0, 50.0, 0.2][at / k]);
    let settings = OneMad { scales: Floats::F16(&[]), ..Default::default() };
    let decoded = settings.quantize(&weights, [n, k]).unwrap().lend().dequantize([n, k]).unwrap();
    for (row, (weights, decoded)) in weights.chunks(k).zip(decoded.chunks(k)).enumerate() {
        // The best scalar code of 3 bits loses 0.0345.
        let is_near =
            loss(weights, decoded) < 0.026 || decoded.iter().all(|it| *it == 0.0) && row == 2;
        assert!(is_near, "row {row} loses {}", loss(weights, decoded));
    }

    let (shape, weights) = ([6, 128], gaussian(6 * 128, 4));
    let importance = Vec::from_iter((0..128).map(|k| if k % 4 == 0 { 20.0 } else { 1.0 }));
    let plain = Folded::default().quantize(&weights, shape).unwrap();
    let weighted = Folded::default().quantize_weighted(&weights, shape, &importance).unwrap();
    let [plain, weighted] = [plain, weighted].map(|it| it.lend().dequantize(shape).unwrap());
    assert!(loss(&weights, &plain) < 0.11, "{}", loss(&weights, &plain));
    let important = |all: &[f32]| Vec::from_iter(all.iter().copied().step_by(4));
    let losses = [plain, weighted].map(|it| loss(&important(&weights), &important(&it)));
    assert!(losses[1] < 0.5 * losses[0], "{losses:?}");
}

#[test]
fn a_trellis_refuses_what_it_cannot_hold() {
    let settings = Exl3 { width: 2, ..Default::default() };
    let error = settings.quantize(&[f32::NAN; 256], [16, 16]).unwrap_err();
    assert!(error.to_string().contains("NaN"), "{error}");
    let error = Exl3 { trellis: &[0; 31], ..settings }.dequantize([16, 16]).unwrap_err();
    assert!(error.to_string().contains("needs 32"), "{error}");
    assert!(settings.quantize(&[], [0, 16]).unwrap().lend().trellis.is_empty());

    // Beyond the columns that the derive tries, the window slips.
    #[derive(Scheme)]
    #[scheme(value = byte_sum(state * 34038481) - 510)]
    #[unpack(state: u12 = window(rings[n][k / 32], k % 32 + k / 64))]
    struct Slipping<'a> {
        #[shape(N, K / 32, 1)]
        rings: &'a [u32],
    }
    assert!(Slipping { rings: &[7; 2] }.dequantize([1, 64]).is_ok());
    let error = Slipping { rings: &[7; 3] }.dequantize([1, 96]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
}

#[test]
fn hashed_indices_give_the_same_bits_compact_and_wide() {
    #[derive(Kernel)]
    #[kernel(weights = [Iq1Kt, Iq3Kt, Iq4Kt], activations = i8)]
    #[tiling(m = [1, 4])]
    struct Compact;
    #[derive(Kernel)]
    #[kernel(weights = [Iq1Kt, Iq3Kt, Iq4Kt], activations = i8, packing = wide)]
    #[tiling(m = 1)]
    struct Wide;

    fn check<S: Scheme>(name: &str, most_bits: f32) {
        let ([n, k], rng) = ([32, 512], &mut Rng::with_seed(1));
        let row = |_| {
            [
                0.01f32.to_le_bytes().into(),
                Vec::from_iter((0..2 * S::BLOCK_BYTES).map(|_| rng.u8(..))),
            ]
            .concat()
        };
        let bytes = Vec::from_iter((0..n).flat_map(row));
        let decoded = S::dequantize(&bytes, [n, k]).unwrap();
        let (compact, wide) =
            (Compact::pack_as(name, &bytes, [n, k]), Wide::pack_as(name, &bytes, [n, k]));
        let (compact, wide) = (compact.unwrap(), wide.unwrap());
        assert_eq!(check_packed(&compact, &decoded, 1e-3), check_packed(&wide, &decoded, 1e-3));
        assert!((8 * compact.size_in_bytes()) as f32 <= most_bits * (n * k) as f32, "{name}");
    }
    check::<Iq1Kt>("iq1_kt", 2.0);
    check::<Iq3Kt>("iq3_kt", 3.25);
    check::<Iq4Kt>("iq4_kt", 4.375);
}
