//! Errors against those of ggml's quantizers, on the golden cases that have what it quantized.

use safetensors::SafeTensors;

use crate::error;
use crate::formats::FORMATS;

/// The rows of a case that are zero, constant, tiny, one-sided, or have an outlier. They are nearly
/// all of its error, so the rest is also compared without them.
const ODD_ROWS: usize = 5;

#[test]
fn no_format_errs_much_more_than_ggml() {
    for format in FORMATS.iter().filter(|format| !format.is_plain()) {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/ggml");
        let bytes = std::fs::read(format!("{folder}/{}.safetensors", format.name)).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let [x, theirs] = ["x", "y"].map(|name| {
            let values = file.tensor(name).unwrap().data().as_chunks().0.iter();
            values.copied().map(f32::from_le_bytes).collect::<Vec<_>>()
        });
        let shape @ [_, k] = file.tensor("x").unwrap().shape().try_into().unwrap();
        // One bit loses the outlier, and with it so much that `quantize` refuses the case.
        let bytes = match format.name {
            "q1_0" => (format.quantizer)().saturate(&x, shape, None),
            _ => (format.quantize)(&x, shape),
        };
        let ours = (format.dequantize)(&bytes.unwrap(), shape).unwrap();
        for row in [0, ODD_ROWS] {
            let [ours, theirs] = [&ours, &theirs].map(|y| error(&x[row * k..], &y[row * k..]));
            let allowed = if format.has_codebooks() { 1.05 } else { 1.01 };
            assert!(
                ours <= allowed * theirs,
                "from row {row} on, our {} errs by {ours}, and ggml's by {theirs}",
                format.name
            );
        }
    }
}
