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

    // Where the case has what ggml quantized, we quantize it at least about as well.
    let Some(x) = case.optional("x").map(|x| x.elements(f32::from_le_bytes)) else { return };
    let ours = (format.dequantize)(&(format.quantize)(&x, shape).unwrap(), shape).unwrap();
    let [ours, theirs] = [ours, case.tensor("y").elements(f32::from_le_bytes)].map(|decoded| {
        let errors = x.iter().zip(decoded).map(|(&x, y)| (f64::from(x) - f64::from(y)).powi(2));
        errors.sum::<f64>().sqrt()
    });
    assert!(ours <= 1.01 * theirs, "our quantizer errs by {ours}, and ggml's by {theirs}");
}
