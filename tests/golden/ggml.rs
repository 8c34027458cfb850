//! ggml's block formats.

use crate::case::Case;
use crate::formats::FORMATS;

pub fn check(case: &Case) {
    assert_eq!(case.op, "decode", "nothing runs this operation");
    let name = case.text("format");
    let format = FORMATS.iter().find(|format| format.name == name);
    let format = format.unwrap_or_else(|| panic!("no scheme for {name}"));
    let shape = serde_json::from_value(case.params["shape"].clone()).unwrap();
    case.expect("y", (format.dequantize)(&case.tensor("data").bytes, shape).unwrap());
}
