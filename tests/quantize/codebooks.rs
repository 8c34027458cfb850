//! Vector codebooks. Their search is slow in an unoptimized build, so each format gets few blocks.

use nibblesmith::Scheme;
use nibblesmith::formats::{Iq2Xxs, Iq3S};
use nibblesmith_dsl::cpu::variant::Isa;

use crate::formats::{FORMATS, Format};
use crate::user::Parsed;
use crate::{assert_no_further_off_than_zeros, bell, hard_blocks, hard_importance, weighted_error};

/// As many weights as the quantizer takes at a time.
const SHAPE: [usize; 2] = [16, 256];

fn formats() -> impl Iterator<Item = &'static Format> {
    FORMATS.iter().filter(|format| format.has_codebooks())
}

#[test]
fn hard_blocks_stay_finite_and_no_further_off_than_zeros() {
    let hard = hard_blocks(256);
    for (index, format) in formats().enumerate() {
        let some = hard.chunks(256).skip(5 + index % 3).step_by(3).take(13).flatten().copied();
        let values: Vec<f32> =
            [[9.0; 256], [-9.0; 256], [0.0; 256]].concat().into_iter().chain(some).collect();
        let bytes = (format.quantizer)().saturate(&values, SHAPE, None).unwrap();
        let decoded = (format.dequantize)(&bytes, SHAPE).unwrap();
        assert_no_further_off_than_zeros(format, &values, &decoded);
    }
}

#[test]
fn a_constant_block_keeps_its_value() {
    let values: Vec<f32> = [9.0, -9.0, 0.37, -1e3].iter().flat_map(|&one| [one; 256]).collect();
    for format in formats() {
        let decoded = (format.dequantize)(&(format.quantize)(&values, [4, 256]).unwrap(), [4, 256]);
        for (value, decoded) in values.iter().zip(decoded.unwrap()) {
            assert!(
                (decoded / value - 1.0).abs() < 0.001,
                "{}: {decoded} for {value}",
                format.name
            );
        }
    }
}

#[test]
fn the_bytes_are_the_same_for_every_set_and_lane() {
    let values = [&hard_blocks(256)[30 * 256..38 * 256], &bell(8 * 256, 1)].concat();
    let quantize = |isa, values: &[f32]| {
        let quantizer = (crate::formats::format::<Iq2Xxs>("").quantizer)().on(isa, 1);
        quantizer.saturate(values, [values.len() / 256, 256], Some(&hard_importance(256))).unwrap()
    };
    assert!(quantize(Isa::Avx2, &values)[66..] == quantize(Isa::Portable, &values[256..]));
}

#[test]
fn importance_moves_the_error_to_other_columns() {
    let values = bell(16 * 256, 3);
    let importance: Vec<f32> = (0..256).map(|i| if i % 23 == 0 { 1000.0 } else { 1.0 }).collect();
    let [before, after] = [&[1.0; 256], &importance[..]].map(|given| {
        let bytes = Iq3S::quantize_weighted(&values, SHAPE, given).unwrap();
        weighted_error(&values, &Iq3S::dequantize(&bytes, SHAPE).unwrap(), &importance)
    });
    assert!(after < 0.7 * before, "{after} against {before}");
}

/// With a fixed scale and one codebook, nothing but the nearest row will do.
#[test]
fn the_nearest_row_of_any_codebook_is_found() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (dimension, bits, levels) in [(4, 1, 2), (4, 8, 40), (8, 6, 3), (12, 9, 5), (16, 4, 200)] {
        let mut entry = || (rng.u8(..levels) as f32 / levels as f32 - 0.4) * 4.0;
        let rows: Vec<Vec<f32>> =
            (0..1 << bits).map(|_| (0..dimension).map(|_| entry()).collect()).collect();
        let path = tempfile::Builder::new().suffix(".txt").tempfile().unwrap();
        std::fs::write(&path, format!("{rows:?}")).unwrap();
        let scheme = Parsed::new(&format!(
            "#[scheme(block = {dimension}, value = T[ix][i])] #[unpack(ix: u{bits} = word >> 3)]
             #[table(T: [[f32; {dimension}]; {}] = include({:?}))] #[repr(C)] struct S {{ word: u16 }}",
            rows.len(),
            path.path()
        ));
        let values = bell(16 * dimension, bits);
        let importance: Vec<f32> = (0..dimension).map(|i| 1.0 + (i % 3) as f32).collect();
        let decoded = scheme.unwrap().round_trip(&values, Some(&importance)).unwrap();
        for (values, decoded) in values.chunks(dimension).zip(decoded.chunks(dimension)) {
            let errors = rows.iter().map(|row| weighted_error(values, row, &importance));
            assert!(
                weighted_error(values, decoded, &importance)
                    < 1.0001 * errors.fold(f64::MAX, f64::min)
            );
        }
    }
}
