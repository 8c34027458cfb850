//! The formats of ik_llama.cpp and Bonsai 2, and codes that have exclusive ors.

use nibblesmith_dsl::cpu::variant::Isa;
use safetensors::SafeTensors;

use crate::formats::{BONSAI, IK};
use crate::user::Parsed;
use crate::{assert_no_further_off_than_zeros, bell, error, hard_blocks, hard_importance};

/// On the golden cases that have what it quantized.
#[test]
fn no_format_errs_much_more_than_ik() {
    let mut worse = Vec::new();
    for format in IK {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/ik");
        let bytes = std::fs::read(format!("{folder}/{}.safetensors", format.name)).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let [x, theirs] = ["x", "y"].map(|name| {
            let values = file.tensor(name).unwrap().data().as_chunks().0.iter();
            values.copied().map(f32::from_le_bytes).collect::<Vec<_>>()
        });
        let shape = file.tensor("x").unwrap().shape().try_into().unwrap();
        let ours = (format.dequantize)(&(format.quantize)(&x, shape).unwrap(), shape).unwrap();
        let ratio = error(&x, &ours) / error(&x, &theirs);
        println!("{}: {ratio}", format.name);
        if ratio > if format.name.ends_with("_kt") { 1.05 } else { 1.02 } {
            worse.push((format.name, ratio));
        }
    }
    assert!(worse.is_empty(), "our errors over ik_llama.cpp's: {worse:?}");
}

#[test]
fn hard_blocks_stay_finite_and_get_the_same_bytes_on_every_set() {
    let kinds = ["iq2_k", "iq2_kl", "iq4_kss", "iq6_k"];
    for format in IK.iter().filter(|format| kinds.contains(&format.name)).chain(BONSAI) {
        let (values, block) = (hard_blocks(format.block), format.block);
        let shape = [values.len() / block, block];
        let on = |isa, importance| {
            (format.quantizer)().on(isa, 1).saturate(&values, shape, importance).unwrap()
        };
        let (bytes, importance) = (on(Isa::Avx2, None), hard_importance(block));
        assert!(bytes == on(Isa::Portable, None), "{}", format.name);
        assert_no_further_off_than_zeros(
            format,
            &values,
            &(format.dequantize)(&bytes, shape).unwrap(),
        );
        let weighted = (format.dequantize)(&on(Isa::Avx2, Some(&importance)), shape).unwrap();
        assert!(weighted.iter().all(|weight| weight.is_finite()), "{}", format.name);
    }
}

fn with_codes(formula: &str) -> Parsed {
    let source = format!(
        "#[scheme(block = 8, value = d[i / 4] * q[i])] #[unpack(q: [i4; 8] = |i| {formula})]
        #[repr(C)] struct S {{ d: [f16; 2], qs: u32 }}"
    );
    Parsed::new(&source).unwrap()
}

#[test]
fn an_exclusive_or_that_loses_no_bit_changes_no_weight() {
    let values = bell(256, 1);
    let [plain, gray] = ["qs >> 4 * i", "(qs ^ !qs >> 1) >> 4 * i"].map(with_codes);
    assert_eq!(plain.round_trip(&values, None), gray.round_trip(&values, None));
}

#[test]
fn a_parity_costs_little_and_is_refused_if_it_spans_groups() {
    let values = bell(256, 2);
    let errs = |formula| error(&values, &with_codes(formula).round_trip(&values, None).unwrap());
    // The lowest bit of every fourth code has no bit of its own.
    let within = errs(
        "qs >> 4 * i & 14 | if i % 4 == 0 { !qs >> 4 * i + 1 ^ qs >> 4 * i + 4 } else { qs >> 4 * i } & 1",
    );
    assert!(within < 1.3 * errs("qs >> 4 * i"), "{within}");
    let across = with_codes("(qs & !1 ^ qs >> 1) >> 4 * i").quantizer().err().unwrap();
    assert!(across.to_string().contains("each group must have the same parities"), "{across}");
}
