//! The block formats of ggml and ik_llama.cpp.

use nibblesmith::Scheme as _;
use nibblesmith::formats::{Iq2Xs, Mxfp4};
use nibblesmith_dsl::ir::numerics::Numerics;

use crate::case::Case;
use crate::formats::{self, FORMATS};

pub fn check(case: &Case) {
    if case.op == "tables" {
        return check_tables(case);
    }
    assert_eq!(case.op, "decode", "nothing runs this operation");
    let name = case.text("format");
    let format = formats::all().find(|format| format.name == name);
    let format = format.unwrap_or_else(|| panic!("no scheme for {name}"));
    let shape = serde_json::from_value(case.params["shape"].clone()).unwrap();
    case.expect("y", (format.dequantize)(&case.tensor("data").bytes, shape).unwrap());
}

/// Compares each of ggml's tables with its copy in the numerics of a format that uses it.
fn check_tables(case: &Case) {
    let numerics = |text: &str| text.parse::<Numerics>().unwrap();
    let of = |name| numerics(FORMATS.iter().find(|format| format.name == name).unwrap().numerics);
    let expect = |name: &str, ours: Vec<i32>| {
        let theirs = case.tensor(name).bytes.iter().map(|&byte| i32::from(byte as i8));
        assert!(theirs.eq(ours), "the table {name} differs");
    };
    expect("fp4", numerics(Mxfp4::NUMERICS).integer_levels().unwrap());
    expect("iq4_nl", of("iq4_nl").integer_levels().unwrap());
    for name in ["iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"] {
        let (levels, grid) =
            (of(name).integer_levels().unwrap(), of(name).decoding.codebooks()[0].clone());
        // The levels of IQ1 are eight times the grid, plus the shift.
        let entry = |level: i32| if name == "iq1_s" { (level - 1) / 8 } else { level };
        expect(name, grid.entries.iter().map(|&code| entry(levels[usize::from(code)])).collect());
    }
    let signs = numerics(Iq2Xs::NUMERICS).decoding.codebooks()[1].clone().entries;
    let byte = |row: &[u8]| row.iter().rev().fold(0, |byte, bit| byte << 1 | bit) as i8;
    expect("signs", signs.chunks(8).map(|row| byte(row).into()).collect());
}
