//! Schemes whose rows are more than whole blocks: those with a header, and plain floats.

use nibblesmith::formats::{Bf16, F16, F32, Iq4Xs};
use nibblesmith::{Scheme, bf16, f16};

use crate::{bell, error, hard_blocks, hard_importance, saturate};

/// A format of ik_llama.cpp's.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 256, value = d * (2 * sc[i / 32] - 127) * (NL[q[i]] + 4 * up[i / 32]))]
#[row(d: f32)]
#[table(NL: [i8; 16] = include("iq4_nl"))]
#[unpack(
    q: [u4; 256] = |i| qs[i / 32 * 16 + i % 16] >> 4 * (i / 16 % 2),
    sc: [u7; 8] = |g| s[g] >> 1,
    up: [u1; 8] = |g| s[g],
)]
#[repr(C)]
struct Iq4Ks {
    s: [u8; 8],
    qs: [u8; 128],
}

/// Digits, an offset and a derived field, in blocks that are no whole words.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 8, value = d * DIGIT[qs[i / 2]][i % 2] + m)]
#[row(d: f16, m: bf16, spare: u8)]
#[table(DIGIT: [[u8; 2]; 256] = |b, t| b / pow(15, t) % 15)]
#[derived(twice = 2 * d)]
#[repr(C, packed)]
struct Digits {
    qs: [u8; 4],
    twice: f16,
}

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 4, value = d * GRID[ix][i])]
#[row(d: f32)]
#[table(GRID: [[i8; 4]; 4] = include("tests/tables/grid.txt"))]
#[unpack(ix: u2 = byte)]
#[repr(C)]
struct Rows {
    byte: u8,
}

fn round_trip<S: Scheme>(values: &[f32], k: usize) -> Vec<f32> {
    let shape = [values.len() / k, k];
    S::dequantize(&S::quantize(values, shape).unwrap(), shape).unwrap()
}

#[test]
fn a_header_suits_every_block_of_its_row() {
    // Rows of very different sizes, whose blocks differ by a factor of 4.
    let size = |at: usize| 100f32.powi((at / 768) as i32 - 1) * [1.0, 4.0, 2.0][at / 256 % 3];
    let values: Vec<f32> =
        bell(3 * 768, 1).iter().enumerate().map(|(at, x)| x * size(at)).collect();
    let [ours, blockwise] = [round_trip::<Iq4Ks>(&values, 768), round_trip::<Iq4Xs>(&values, 768)];
    for row in (0..3).map(|row| row * 768..(row + 1) * 768) {
        let [ours, blockwise] =
            [&ours, &blockwise].map(|all| error(&values[row.clone()], &all[row.clone()]));
        assert!(ours < 1.05 * blockwise, "{ours} against {blockwise}");
    }

    let values: Vec<f32> =
        (0..18 * 24).map(|at| ((at % 24).min(14) * (1 + at / 24)) as f32 - 3.0).collect();
    assert_eq!(round_trip::<Digits>(&values, 24), values);
    let bytes = Digits::quantize(&values[..24], [1, 24]).unwrap();
    assert_eq!([&bytes[..2], &bytes[9..11], &bytes[21..]], [[0, 0x3c], [0, 0x40], [0, 0x40]]);

    let values = [2.0, 2.0, 2.0, 2.0, 6.0, 2.0, -2.0, -6.0, -2.0, 6.0, -6.0, 2.0];
    assert!(error(&values, &round_trip::<Rows>(&values, 12)) < 1e-6);
}

#[test]
fn hard_rows_stay_finite_and_empty_ones_have_a_header() {
    let (values, shape) = (&hard_blocks(256)[20 * 256..], [16, 512]);
    let bytes = saturate::<Iq4Ks>(values, shape, Some(&hard_importance(512)));
    assert!(Iq4Ks::dequantize(&bytes, shape).unwrap().iter().all(|weight| weight.is_finite()));
    assert_eq!(Iq4Ks::quantize(&[], [3, 0]), Ok(vec![0; 12]));
    let error = Rows::quantize(&[[0.0; 8], [f32::NAN; 8]].concat(), [2, 8]).unwrap_err();
    assert!(error.to_string().contains("row 1, column 0 is NaN"), "{error}");
}

/// The quantizer would give each block a value of its own there, and keep only the first.
#[test]
fn a_header_holds_no_weights() {
    for (source, expected) in [
        (
            "#[scheme(block = 4, value = d * T[ix][i])] #[row(ix: u8)]
             #[table(T: [[i8; 4]; 256] = |a, j| a * j % 7)] #[repr(C)] struct S { d: f16 }",
            "an index cannot lie in the header",
        ),
        (
            "#[scheme(block = 1, value = w)] #[row(w: f32)] #[repr(C)] struct S {}",
            "the struct has no field",
        ),
    ] {
        let message = crate::user::Parsed::new(source).err().expect(source).to_string();
        assert!(message.starts_with(expected), "{message}");
    }
}

#[test]
fn plain_floats_round_to_even_and_saturate() {
    let ties = (0..64).map(|step| 1.0 + step as f32 / 2048.0);
    let values: Vec<f32> = hard_blocks(701).into_iter().chain(ties).collect();
    let k = values.len();
    let half = values.iter().map(|&value| f16::from_f32(value).clamp(f16::MIN, f16::MAX).to_f32());
    let brain =
        values.iter().map(|&value| bf16::from_f32(value).clamp(bf16::MIN, bf16::MAX).to_f32());
    assert!(half.eq(F16::dequantize(&saturate::<F16>(&values, [1, k], None), [1, k]).unwrap()));
    assert!(brain.eq(round_trip::<Bf16>(&values, k)));
    assert!(values == round_trip::<F32>(&values, k));
    let error = F16::quantize(&[0.0, 1.0, 2.0, 3.0, f32::INFINITY, 5.0], [2, 3]).unwrap_err();
    assert_eq!(error.to_string(), "the weight in row 1, column 1 is inf; F16 takes finite weights");
}
