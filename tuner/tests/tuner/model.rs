//! `tune MODEL`, on small files written here.

use serde_json::{Value, json};

use crate::gpus::with_emulator;
use crate::safetensors::{file, floats};
use crate::sandbox::{QUICK, Sandbox};

/// A ggml type's id, and the bytes of 32 weights.
type Type = (u32, u64);
const F32: Type = (0, 128);
const Q4_0: Type = (2, 18);
const Q8_0: Type = (8, 34);
const F16: Type = (1, 64);
const UNKNOWN: Type = (900, 8);

/// A model that routes each token to two experts. Shapes are outermost first.
fn gguf(tensors: &[(&str, Type, &[u64])]) -> Vec<u8> {
    gguf_with(&[("tiny.expert_used_count", 2)], tensors)
}

fn gguf_with(numbers: &[(&str, u32)], tensors: &[(&str, Type, &[u64])]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let word = |word: u32| word.to_le_bytes().to_vec();
    let long = |long: u64| long.to_le_bytes().to_vec();
    let mut header =
        vec![b"GGUF".to_vec(), word(3), long(tensors.len() as u64), long(1 + numbers.len() as u64)];
    header.extend([text("general.architecture"), word(8), text("tiny")]);
    header.extend(numbers.iter().flat_map(|(key, value)| [text(key), word(4), word(*value)]));
    let mut offset = 0;
    for (name, (id, bytes), shape) in tensors {
        header.extend([text(name), word(shape.len() as u32)]);
        header.extend(shape.iter().rev().map(|size| long(*size)));
        header.extend([word(*id), long(offset)]);
        offset += (shape.iter().product::<u64>() / 32 * bytes).next_multiple_of(32);
    }
    let mut file = header.concat();
    file.resize(file.len().next_multiple_of(32), 0);
    file.extend((0..offset).map(|index| (index * 7 % 59) as u8));
    file
}

fn tune(file: Vec<u8>) -> (Sandbox, Vec<Value>) {
    let sandbox = Sandbox::without_rustc();
    sandbox.write("model.gguf", file);
    let lines = sandbox.run(&format!("tune model.gguf --json {QUICK}")).json();
    (sandbox, lines)
}

pub fn cases(sandbox: &Sandbox) -> Vec<String> {
    sandbox.sql("SELECT concat_ws(' ', scheme, m, n, k, tensor) FROM cases ORDER BY 1")
}

#[test]
fn time_per_token_counts_each_matmul_as_often_as_it_runs() {
    let (sandbox, lines) = tune(gguf(&[
        ("token_embd.weight", Q8_0, &[40, 32]),
        ("blk.0.attn_norm.weight", F32, &[32]),
        ("blk.0.attn_q.weight", Q4_0, &[16, 32]),
        ("blk.1.attn_q.weight", Q4_0, &[16, 32]),
        ("blk.0.ffn_up_exps.weight", Q4_0, &[8, 8, 64]),
        ("blk.0.attn_v.weight", F16, &[16, 32]),
        ("blk.0.attn_k.weight", UNKNOWN, &[16, 32]),
    ]));
    assert_eq!(
        cases(&sandbox),
        [
            "q4_0 1 16 32 blk.0.attn_q.weight",
            "q4_0 1 8 64 blk.0.ffn_up_exps.weight",
            "q4_0 128 8 64 blk.0.ffn_up_exps.weight",
            "q4_0 512 16 32 blk.0.attn_q.weight",
            "q8_0 1 40 32 token_embd.weight",
        ]
    );
    assert_eq!(sandbox.locked().len(), 5);
    let why = sandbox.run("why model.gguf --json --isa portable --threads 1").json();
    assert_eq!(why.iter().filter(|line| line["tuned"] == true).count(), 5);
    let [.., f16, unknown, generation, prompt] = &lines[..] else { panic!("{lines:?}") };
    for (line, format, name) in [(f16, "f16", "attn_v"), (unknown, "type 900", "attn_k")] {
        let tensors = json!([format!("blk.0.{name}.weight")]);
        assert_eq!((&line["missing_format"], &line["tensors"]), (&json!(format), &tensors));
    }
    for (of_case, of_total) in [("default_us", "default_us"), ("median_us", "tuned_us")] {
        let time = |m: u64, n: u64| {
            let line = lines.iter().find(|line| line["m"] == m && line["n"] == n).unwrap();
            line[of_case].as_f64().unwrap()
        };
        let one = time(1, 40) + 2.0 * time(1, 16) + 2.0 * time(1, 8);
        let many = time(1, 40) + 2.0 * time(512, 16) + 8.0 * time(128, 8);
        assert!((generation[of_total].as_f64().unwrap() - one).abs() < 0.01, "{generation}");
        assert!((prompt[of_total].as_f64().unwrap() - many / 512.0).abs() < 0.01, "{prompt}");
    }
}

#[test]
fn a_model_is_tuned_on_a_gpu_with_its_own_weights() {
    let Some(sandbox) = with_emulator(Sandbox::without_rustc()) else { return };
    sandbox.write("model.gguf", gguf(&[("output.weight", Q4_0, &[32, 256])]));
    let lines =
        sandbox.run("tune model.gguf --json --backend cuda --weight-mib 0 --budget 50ms").json();
    assert_eq!(cases(&sandbox), ["q4_0 1 32 256 output.weight"]);
    let [case, generation, _] = &lines[..] else { panic!("{lines:?}") };
    assert_eq!(
        (&generation["tuned_us"], &generation["software"]),
        (&case["median_us"], &json!(true))
    );
}

#[test]
fn times_on_synthetic_weights_do_not_stand_for_a_models() {
    let sandbox = Sandbox::without_rustc();
    sandbox.write("model.gguf", gguf(&[("output.weight", Q4_0, &[40, 32])]));
    let is_recalled = |what: &str| {
        let ran = sandbox.run(&format!("tune {what} {QUICK} --strategy exhaustive")).succeeds();
        ran.stderr.contains("the database had 1 of 1")
    };
    let runs = ["--scheme q4_0 --shape 1x40x32", "model.gguf", "model.gguf"];
    assert_eq!(runs.map(is_recalled), [false, false, true]);
}

#[test]
fn an_embedding_that_is_not_the_output_layer_is_no_matmul() {
    let (sandbox, _) =
        tune(gguf(&[("token_embd.weight", Q8_0, &[40, 32]), ("output.weight", Q4_0, &[40, 32])]));
    assert_eq!(cases(&sandbox), ["q4_0 1 40 32 output.weight"]);
}

#[test]
fn a_file_that_cannot_be_tuned_is_refused() {
    let sandbox = Sandbox::without_rustc();
    let whole = gguf(&[("blk.0.a.weight", F16, &[16, 32]), ("blk.1.a.weight", F16, &[16, 32])]);
    sandbox.write("truncated.gguf", &whole[..whole.len() - 100]);
    sandbox.write("text.gguf", "not a model at all, just some text");
    sandbox.write("lacking.gguf", whole);
    for name in ["absent.gguf", "truncated.gguf", "text.gguf"] {
        sandbox.run(&format!("tune {name}")).fails(1, name);
    }
    sandbox.run("tune lacking.gguf").fails(1, "f16: blk.{0-1}.a.weight");
}

#[test]
fn any_part_of_a_split_model_stands_for_all() {
    let sandbox = Sandbox::without_rustc();
    let name = |part: u32| format!("parts/tiny-0000{part}-of-00002.gguf");
    let part = |number, tensor| {
        let split = [("split.no", number), ("split.count", 2), ("split.tensors.count", 2)];
        gguf_with(&split, &[tensor])
    };
    let first = part(0, ("token_embd.weight", Q8_0, &[40, 32][..]));
    let second = part(1, ("output.weight", Q4_0, &[24, 32][..]));
    let tune = |path: &str| sandbox.run(&format!("tune {path} {QUICK}"));
    sandbox.write(&name(1), &first);
    tune(&name(1)).fails(1, "lacks 1 of its 2 parts, such as parts/tiny-00002-of-00002.gguf");
    sandbox.write(&name(2), &first);
    tune(&name(1)).fails(1, "says that it is part 1 of 2, not 2 of 2");
    sandbox.write(&name(2), &second[..second.len() - 40]);
    tune(&name(1)).fails(1, "00002-of-00002.gguf: tensor \"output.weight\" needs a file of");
    sandbox.write("renamed.gguf", &first);
    tune("renamed.gguf").fails(1, "is one of 2 parts");
    sandbox.write(&name(2), &second);
    for path in [&name(1), &name(2), "parts"] {
        tune(path).succeeds();
    }
    assert_eq!(cases(&sandbox), ["q4_0 1 24 32 output.weight"; 3]);
    tune("parts --scheme q8_0").fails(2, "has no matmul with any");
}

#[test]
fn a_tensor_beyond_the_schemes_range_is_saturated_and_one_that_cannot_be_quantized_ends_no_run() {
    let sandbox = Sandbox::without_rustc();
    let write = |value: f32| {
        let odd = ("down.weight".into(), "F32", vec![1, 32], value.to_le_bytes().repeat(32));
        sandbox.write("m.safetensors", file(&[floats("up.weight", &[64, 64]), odd]));
    };
    let tune = format!("tune m.safetensors --scheme q4_0 {QUICK}");
    write(f32::NAN);
    for command in [&tune, "explain q4_0 m.safetensors"] {
        let ran = sandbox.run(command).succeeds();
        assert!(
            ran.stderr.contains("\"down.weight\": ") && ran.stderr.contains("NaN"),
            "{}",
            ran.stderr
        );
    }
    assert_eq!(sandbox.locked().len(), 4);
    write(1e15);
    sandbox.run(&tune).succeeds();
    assert_eq!(sandbox.locked().len(), 4);
    for scheme in ["q4_0", "gptq:group=32"] {
        let line = &sandbox.run(&format!("explain --json {scheme} m.safetensors")).json()[0];
        assert!(line["relative_rmse"].as_f64().unwrap() > 0.99, "{line}");
    }
}
