//! ggml's block formats.

use nibblesmith::Scheme;
use nibblesmith::formats::{Iq4Nl, Q4_0, Q4K, Q6K, Q8_0};

use crate::case::Case;

pub fn check(case: &Case) {
    assert_eq!(case.op, "decode", "nothing runs this operation");
    let dequantize = match case.text("format") {
        "q4_0" => Q4_0::dequantize,
        "q8_0" => Q8_0::dequantize,
        "q4_k" => Q4K::dequantize,
        "q6_k" => Q6K::dequantize,
        "iq4_nl" => Iq4Nl::dequantize,
        other => panic!("no scheme for {other}"),
    };
    let shape = serde_json::from_value(case.params["shape"].clone()).unwrap();
    case.expect("y", dequantize(&case.tensor("data").bytes, shape).unwrap());
}
