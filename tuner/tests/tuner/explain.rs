//! `explain`.

use nibblesmith::Scheme;
use nibblesmith::formats::Q4K;
use serde_json::json;

use crate::safetensors::{file, floats, values};
use crate::sandbox::Sandbox;

#[path = "fixtures/three_bit.rs"]
mod three_bit;

#[test]
fn the_picture_shows_which_field_has_each_bit() {
    let text = Sandbox::without_rustc().run("explain Q4K").succeeds().stdout;
    let lines = Vec::from_iter(text.lines().map(|line| line.replace(' ', "")));
    for line in [
        "0-1d|d|",
        "4s[0]|sc[4]:5-4|sc[0]|",
        "15s[11]|m[7]:3-0|sc[7]:3-0|",
        "16qs[0]|q[32]|q[0]|",
        "...",
        "47qs[31]|q[63]|q[31]|",
        "48qs[32]|q[96]|q[64]|",
        "weightscale*level+offset",
    ] {
        assert!(lines.iter().any(|found| found == line), "no {line} in\n{text}");
    }
    assert!(text.contains("4.5 in the file") && lines.len() < 70, "{text}");
}

#[test]
fn every_built_in_scheme_is_explained() {
    let sandbox = Sandbox::without_rustc();
    let (all, table) =
        (sandbox.run("explain --json").json(), sandbox.run("explain").succeeds().stdout);
    assert_eq!(table.lines().count(), 1 + all.len());
    let q4_0 = all.iter().find(|line| line["scheme"] == "q4_0").unwrap();
    assert_eq!([&q4_0["bits_per_weight"], &q4_0["packed_bits_per_weight"]], [4.5, 4.5]);
    assert_eq!(q4_0["fields"][2]["bits"][17], json!([28, 29, 30, 31]));
    sandbox.run("explain iq4_ln").fails(2, "did you mean `iq4_nl`?");
    sandbox.run("explain q4_0 absent.gguf").fails(1, "absent.gguf");
}

#[test]
fn the_error_on_a_model_is_that_of_the_library() {
    fn rmse<S: Scheme>(shape: [usize; 2]) -> f64 {
        let values = values(shape[0] * shape[1]);
        let rounded = S::dequantize(&S::quantize(&values, shape).unwrap(), shape).unwrap();
        let squares = values.iter().zip(rounded).map(|(a, b)| f64::from(a - b).powi(2));
        (squares.sum::<f64>() / values.len() as f64).sqrt()
    }
    let sandbox = Sandbox::without_rustc();
    sandbox.write("three_bit.rs", include_str!("fixtures/three_bit.rs"));
    let tensors = [0, 1].map(|layer| floats(&format!("layers.{layer}.up.weight"), &[3, 256]));
    sandbox.write("m.safetensors", file(&tensors));
    let lines = sandbox.run("explain q4_k m.safetensors --scheme three_bit.rs --json").json();
    let expected = [rmse::<Q4K>([3, 256]), rmse::<three_bit::MyThreeBit>([3, 256])];
    for (at, expected) in expected.into_iter().enumerate() {
        assert!(
            (lines[at]["rmse"].as_f64().unwrap() / expected - 1.0).abs() < 1e-6,
            "{}",
            lines[at]
        );
        assert_eq!(lines[at]["weights"], 1536);
    }
    let text = sandbox.run("explain three_bit.rs m.safetensors").succeeds().stdout;
    assert!(text.contains("layers.{0-1}.up.weight"), "{text}");
}
