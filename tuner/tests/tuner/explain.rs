//! `explain`.

use nibblesmith::Scheme;
use nibblesmith::formats::Q4K;
use serde_json::json;

use crate::safetensors::{file, floats, values};
use crate::sandbox::Sandbox;

#[path = "fixtures/three_bit.rs"]
pub mod three_bit;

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

#[test]
fn a_folder_with_a_schemes_name_is_the_model_unless_another_is_given() {
    let sandbox = Sandbox::without_rustc();
    let model = file(&[floats("up.weight", &[32, 256])]);
    sandbox.write("gptq/model.safetensors", &model);
    sandbox.write("other.safetensors", &model);
    sandbox.write("awq/notes.txt", "");
    for (subjects, scheme, weights) in [
        ("q4_0 gptq", "q4_0", json!(8192)),
        ("gptq gptq", "gptq", json!(8192)),
        ("gptq other.safetensors", "gptq", json!(8192)),
        ("--scheme gptq", "gptq", json!(null)),
        ("awq", "awq", json!(null)),
    ] {
        let lines = sandbox.run(&format!("explain --json {subjects}")).json();
        let found = json!([lines.len(), lines[0]["scheme"], lines[0]["weights"]]);
        assert_eq!(found, json!([1, scheme, weights]), "{subjects}");
    }
}

#[cfg(unix)]
#[test]
fn a_named_pipe_is_read_only_if_the_user_names_it() {
    let sandbox = Sandbox::without_rustc();
    let pipe = |name: &str| assert!(sandbox.command("mkfifo", name).status().unwrap().success());
    sandbox.write("m/model.safetensors", file(&[floats("up.weight", &[1, 32])]));
    sandbox.write("i/config.json", "{}");
    for name in ["m/quantize_config.json", "m/config.json", "i/model.safetensors.index.json"] {
        pipe(name);
        let command = format!("explain {}", &name[..1]);
        sandbox.run(&command).fails(1, &format!("{name}: it is not a file"));
    }
    sandbox.write("Cargo.toml", "[workspace]");
    pipe("pipe.rs");
    sandbox.run("explain q4_0").succeeds();
    let line = r#"{"peer":"a","format":"b","m":1,"n":1,"k":1,"median_us":1}"#;
    std::thread::scope(|scope| {
        scope.spawn(|| sandbox.write("pipe.rs", line));
        assert_eq!(sandbox.run("db import --json pipe.rs").json()[0]["added"], 1);
    });
}

#[cfg(target_os = "linux")]
#[test]
fn refused_memory_is_an_error() {
    let sandbox = Sandbox::without_rustc().with_variable("RAYON_NUM_THREADS", "1");
    // A sparse file, whose one tensor has 256 MiB.
    let entry = json!({"dtype": "BF16", "shape": [8192, 16384], "data_offsets": [0, 1 << 28]});
    let header = json!({"up.weight": entry}).to_string();
    let length = header.len() as u64;
    sandbox.write("m.safetensors", [&length.to_le_bytes(), header.as_bytes()].concat());
    let model = std::fs::File::options().append(true).open(sandbox.path("m.safetensors"));
    model.unwrap().set_len(8 + length + (1 << 28)).unwrap();
    for limit_mib in [200, 500] {
        let tuner = env!("CARGO_BIN_EXE_nibblesmith");
        let script =
            format!("ulimit -d {}; exec \"$0\" explain q4_0 m.safetensors", limit_mib << 10);
        let output = sandbox.command("sh", "-c").args([&script, tuner]).output().unwrap();
        crate::sandbox::Ran::from(output).fails(1, "no memory for the decoded weights");
    }
}
