//! The built-in formats with a code for each weight. `ggml.rs` compares errors with ggml's.

use nibblesmith::formats::{Mxfp4, Nvfp4, Q4_0, Q4_1, Q8_0, Q8_1, Q8K, Tq1_0, Tq2_0};
use nibblesmith::{Scheme, f16};
use nibblesmith_dsl::cpu::variant::Isa;

use crate::formats::{FORMATS, Format};
use crate::{
    assert_no_further_off_than_zeros, bell, error, hard_blocks, hard_importance, saturate,
    weighted_error,
};

fn formats() -> impl Iterator<Item = &'static Format> {
    FORMATS.iter().filter(|format| !format.has_codebooks() && !format.is_plain())
}

fn round_trip<S: Scheme>(values: &[f32]) -> Vec<f32> {
    let shape = [1, values.len()];
    S::dequantize(&S::quantize(values, shape).unwrap(), shape).unwrap()
}

#[test]
fn hard_blocks_decode_to_finite_weights_no_further_off_than_zeros() {
    for format in formats() {
        let (values, block) = (hard_blocks(format.block), format.block);
        let shape = [values.len() / block, block];
        let [plain, weighted] = [None, Some(&hard_importance(block)[..])].map(|importance| {
            let bytes = (format.quantizer)().saturate(&values, shape, importance).unwrap();
            (format.dequantize)(&bytes, shape).unwrap()
        });
        assert!(weighted.iter().all(|weight| weight.is_finite()), "{}", format.name);
        assert_no_further_off_than_zeros(format, &values, &plain);
    }
}

#[test]
fn a_constant_block_keeps_its_value() {
    for format in formats() {
        for value in [9.0, -9.0] {
            let (values, shape) = (vec![value; format.block], [1, format.block]);
            let decoded = (format.dequantize)(&(format.quantize)(&values, shape).unwrap(), shape);
            // No power of two times a level is 9.
            let allowed = if format.name == "mxfp4" { 0.12 } else { 0.001 };
            assert!(error(&values, &decoded.unwrap()) < allowed, "{}, {value}", format.name);
        }
    }
    assert_eq!(round_trip::<Q4_1>(&[-9.0; 32]), [-9.0; 32]);
}

#[test]
fn weights_that_a_format_can_hold_are_kept_exactly() {
    let cycle =
        |levels: &[f32]| (0..256).map(|i| 0.375 * levels[i * 7 % levels.len()]).collect::<Vec<_>>();
    let ternary = cycle(&[-1.0, 0.0, 1.0]);
    assert_eq!([round_trip::<Tq1_0>(&ternary), round_trip::<Tq2_0>(&ternary)], [&ternary[..]; 2]);
    let nibbles = cycle(&std::array::from_fn::<_, 16, _>(|level| 8.0 - level as f32));
    assert_eq!([round_trip::<Q4_0>(&nibbles), round_trip::<Q4_1>(&nibbles)], [&nibbles[..]; 2]);
    let floats = cycle(&[0.0, 0.5, -1.0, 1.5, 2.0, -3.0, 4.0, -6.0]);
    assert_eq!(round_trip::<Nvfp4>(&floats), floats);
    let floats: Vec<f32> = floats.iter().map(|value| value / 3.0).collect();
    assert_eq!(round_trip::<Mxfp4>(&floats), floats);
}

#[test]
fn ties_round_to_even() {
    let mut values = [0.0; 32];
    values[..6].copy_from_slice(&[0.5, 1.5, 2.5, -0.5, 127.0, -127.0]);
    assert_eq!(round_trip::<Q8_0>(&values)[..6], [0.0, 2.0, 2.0, 0.0, 127.0, -127.0]);
}

#[test]
fn the_bytes_are_the_same_for_every_set_thread_count_and_neighbour() {
    for format in formats() {
        let block = format.block;
        let values = [hard_blocks(block), bell(13 * block, 1)].concat();
        let (shape, importance) = ([values.len() / block, block], hard_importance(block));
        for importance in [None, Some(&importance[..])] {
            let [portable, best] =
                [Isa::Portable, Isa::Avx2].map(|isa| (format.quantizer)().on(isa, 1));
            let all = best.saturate(&values, shape, importance).unwrap();
            // Without the first row, every block is in another lane.
            let rest = portable.saturate(&values[block..], [shape[0] - 1, block], importance);
            assert!(all[format.block_bytes..] == rest.unwrap(), "{}", format.name);
        }
    }
    // Several tasks, which start in the middle of a row.
    let (values, importance) = (bell(1100 * 96, 2), hard_importance(96));
    let q4_0 = |threads| (crate::formats::format::<Q4_0>("").quantizer)().on(Isa::Avx2, threads);
    let alone = q4_0(1).quantize(&values, [1100, 96], Some(&importance)).unwrap();
    assert!(alone == q4_0(3).quantize(&values, [1100, 96], Some(&importance)).unwrap());
    let last_row = Q4_0::quantize_weighted(&values[1099 * 96..], [1, 96], &importance).unwrap();
    assert!(alone.ends_with(&last_row));
}

#[test]
fn importance_moves_the_error_to_other_columns() {
    for format in formats() {
        let (values, shape) = (bell(8 * 512, 3), [8, 512]);
        let importance: Vec<f32> =
            (0..512).map(|i| if i % 23 == 0 { 1000.0 } else { 1.0 }).collect();
        let [alike, weighted] = [&[1.0; 512], &importance[..]].map(|importance| {
            let bytes = (format.quantize_weighted)(&values, shape, importance).unwrap();
            (format.dequantize)(&bytes, shape).unwrap()
        });
        let [before, after] =
            [alike, weighted].map(|decoded| weighted_error(&values, &decoded, &importance));
        assert!(after < 0.97 * before, "{}: {after} against {before}", format.name);
    }
}

#[test]
fn weights_without_any_importance_count_alike() {
    for format in formats() {
        let (values, shape) = (bell(1024, 4), [2, 512]);
        let with =
            |importance: &[f32]| (format.quantize_weighted)(&values, shape, importance).unwrap();
        assert!(with(&[0.0; 512]) == (format.quantize)(&values, shape).unwrap(), "{}", format.name);
        assert!(with(&[[0.0; 256], [3.0; 256]].concat()) == with(&[1.0; 512]), "{}", format.name);
    }
}

#[test]
fn what_write_if_excludes_is_never_written() {
    let values = [hard_blocks(256), bell(2048, 6)].concat();
    let blocks = |bytes: Vec<u8>, length, is_fine: fn(&[u8]) -> bool| {
        assert!(bytes.chunks(length).all(is_fine));
    };
    let shape = [1, values.len()];
    blocks(saturate::<Q8_0>(&values, shape, None), 34, |block| !block[2..].contains(&0x80));
    blocks(saturate::<Tq2_0>(&values, shape, None), 66, |block| {
        block[..64].iter().all(|b| b & b >> 1 & 0x55 == 0)
    });
    blocks(saturate::<Nvfp4>(&values, shape, None), 36, |block| {
        block[..4].iter().all(|&scale| scale < 127)
    });
}

#[test]
fn derived_fields_hold_the_sums() {
    let values = [bell(512, 7), vec![3e4; 256]].concat();
    let sum = |codes: &[u8]| codes.iter().map(|&code| i16::from(code as i8)).sum::<i16>();
    for block in Q8_1::quantize(&values, [3, 256]).unwrap().chunks(36) {
        let [d, s] = [0, 2].map(|at| f16::from_le_bytes([block[at], block[at + 1]]));
        assert_eq!(s, f16::from_f32(d.to_f32() * f32::from(sum(&block[4..]))).min(f16::MAX));
    }
    for block in Q8K::quantize(&values, [3, 256]).unwrap().chunks(292) {
        let sums = block[4..260].chunks(16).flat_map(|codes| sum(codes).to_le_bytes());
        assert_eq!(block[260..], sums.collect::<Vec<_>>());
    }
}

#[test]
fn the_first_weight_that_is_not_finite_is_named() {
    for (bad, text) in [(f32::NAN, "NaN"), (f32::INFINITY, "inf"), (f32::NEG_INFINITY, "-inf")] {
        let mut values = vec![1.0; 1100 * 64];
        (values[700 * 64 + 37], values[1099 * 64]) = (bad, bad);
        assert_eq!(
            Q4_0::quantize(&values, [1100, 64]).unwrap_err().to_string(),
            format!("the weight in row 700, column 37 is {text}; Q4_0 takes finite weights")
        );
    }
}

#[test]
fn wrong_sizes_and_importances_are_errors_with_the_numbers() {
    let plain = |count, shape| Q4_0::quantize(&vec![0.0; count], shape).unwrap_err().to_string();
    assert_eq!(plain(63, [2, 32]), "a 2 x 32 matrix has 64 values, but 63 were given");
    assert_eq!(plain(32, [2, 16]), "k = 16 is not a multiple of Q4_0's block length 32");
    assert!(plain(0, [usize::MAX, 32]).contains("too large to address"));
    let weighted = |importance: &[f32]| {
        Q4_0::quantize_weighted(&[0.0; 64], [2, 32], importance).unwrap_err().to_string()
    };
    assert_eq!(
        weighted(&[1.0; 64]),
        "the importance has 64 values, but the matrix has k = 32 columns"
    );
    for bad in [-1.0, f32::NAN, f32::INFINITY] {
        let message =
            weighted(&std::array::from_fn::<_, 32, _>(|i| if i == 9 { bad } else { 1.0 }));
        assert!(message.starts_with(&format!("the importance of column 9 is {bad};")), "{message}");
    }
}

#[test]
fn empty_matrices_give_no_bytes() {
    for shape @ [_, k] in [[0, 0], [0, 32], [3, 0], [usize::MAX, 0]] {
        assert_eq!(Q4_0::quantize(&[], shape), Ok(Vec::new()));
        assert_eq!(Q4_0::quantize_weighted(&[], shape, &vec![1.0; k]), Ok(Vec::new()));
    }
}
