//! The built-in formats against the output of other implementations.

use std::fs;
use std::path::Path;

use nibblesmith::Scheme;
use nibblesmith::formats::{Iq4Nl, Q4_0, Q4K, Q6K, Q8_0};
use safetensors::SafeTensors;
use serde_json::Value;

#[test]
fn dequantize_equals_ggml() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/ggml");
    let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    paths.iter().for_each(|path| check_decoding(path));
}

fn check_decoding(path: &Path) {
    let file = fs::read(path).unwrap();
    let (_, header) = SafeTensors::read_metadata(&file).unwrap();
    let params: Value =
        serde_json::from_str(&header.metadata().as_ref().unwrap()["params"]).unwrap();
    let dequantize = match params["format"].as_str().unwrap() {
        "q4_0" => Q4_0::dequantize,
        "q8_0" => Q8_0::dequantize,
        "q4_k" => Q4K::dequantize,
        "q6_k" => Q6K::dequantize,
        "iq4_nl" => Iq4Nl::dequantize,
        other => panic!("{path:?}: no scheme for {other}"),
    };
    let shape = serde_json::from_value(params["shape"].clone()).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let decoded = dequantize(tensors.tensor("data").unwrap().data(), shape).unwrap();

    let (expected, _) = tensors.tensor("y").unwrap().data().as_chunks();
    assert_eq!(decoded.len(), expected.len(), "{path:?}");
    for (index, (decoded, expected)) in decoded.into_iter().zip(expected).enumerate() {
        assert_eq!(decoded, f32::from_le_bytes(*expected), "{path:?}, weight {index}");
    }
}
