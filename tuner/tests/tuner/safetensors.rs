//! `tune MODEL` on safetensors.

use nibblesmith::bf16;
use serde_json::{Map, Value, json};

use crate::model::cases;
use crate::sandbox::{QUICK, Sandbox};

/// A name, a type, a shape and the bytes.
pub type Tensor = (String, &'static str, Vec<usize>, Vec<u8>);

pub fn file(tensors: &[Tensor]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::<u8>::new());
    header.insert("__metadata__".into(), json!({"format": "pt"}));
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend(bytes);
    }
    let header = Value::from(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

/// Values that `bf16` holds exactly.
pub fn values(count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| bf16::from_f32(random.f32() - 0.5).to_f32()).collect()
}

pub fn floats(name: &str, shape: &[usize]) -> Tensor {
    let values = values(shape.iter().product()).into_iter();
    let bytes = values.flat_map(|value| bf16::from_f32(value).to_le_bytes());
    (name.into(), "BF16", shape.into(), bytes.collect())
}

#[test]
fn a_folder_its_index_and_any_shard_give_the_same_model() {
    let sandbox = Sandbox::without_rustc();
    let shards = [
        vec![floats("model.embed_tokens.weight", &[40, 32]), floats("model.norm.weight", &[32])],
        Vec::from_iter(
            (0..4)
                .map(|at| floats(&format!("model.layers.0.mlp.experts.{at}.w1.weight"), &[8, 64])),
        ),
    ];
    let name = |at: usize| format!("model-0000{}-of-00002.safetensors", at + 1);
    let mut places = Map::new();
    for (at, shard) in shards.iter().enumerate() {
        sandbox.write(&format!("m/{}", name(at)), file(shard));
        places.extend(shard.iter().map(|tensor| (tensor.0.clone(), name(at).into())));
    }
    let index = "m/model.safetensors.index.json";
    sandbox.write(index, json!({"weight_map": places}).to_string());
    sandbox.write("m/config.json", "\u{feff}{\"num_experts_per_tok\": 2,\r\n\"limit\": Infinity}");
    let tune = |path: &str| sandbox.run(&format!("tune {path} --json --scheme q4_0 {QUICK}"));
    let lines = tune("m").json();
    let expected = [
        "q4_0 1 40 32 model.embed_tokens.weight",
        "q4_0 1 8 64 model.layers.0.mlp.experts.0.w1.weight",
        "q4_0 256 8 64 model.layers.0.mlp.experts.0.w1.weight",
    ];
    assert_eq!(cases(&sandbox), expected);
    let [expert, _, output, generation, _] = &lines[..] else { panic!("{lines:?}") };
    let time = |line: &Value, key: &str| line[key].as_f64().unwrap();
    let one = time(output, "median_us") + 2.0 * time(expert, "median_us");
    assert!((time(generation, "tuned_us") - one).abs() < 0.01, "{lines:?}");
    for path in [index, &format!("m/{}", name(1))] {
        assert_eq!(tune(&format!("{path} --check")).json().len(), 3);
    }

    sandbox.write(&format!("m/{}", name(1)), file(&shards[1][1..]));
    tune("m")
        .fails(1, "experts.0.w1.weight\" in \"model-00002-of-00002.safetensors\", which lacks it");
    std::fs::remove_file(sandbox.path(&format!("m/{}", name(1)))).unwrap();
    for path in ["m", &format!("m/{}", name(0))] {
        tune(path).fails(1, "lacks 1 of its 2 parts, such as m/model-00002-of-00002.safetensors");
    }
}

#[test]
fn each_scheme_quantizes_the_tensors_that_it_fits() {
    let sandbox = Sandbox::without_rustc();
    sandbox.write("config.json", r#"{"model_type": "gpt2", "tie_word_embeddings": false}"#);
    let tensors = [
        floats("wte.weight", &[8, 256]),
        floats("h.0.mlp.c_fc.weight", &[256, 32]),
        floats("h.0.mlp.c_proj.weight", &[32, 16]),
    ];
    sandbox.write("model.safetensors", file(&tensors));
    let ran = sandbox.run(&format!("tune . --scheme q4_k --scheme q8_0 {QUICK}")).succeeds();
    assert!(ran.stderr.contains("\"h.0.mlp.c_proj.weight\" with K = 32"), "{}", ran.stderr);
    let generation =
        sandbox.sql("SELECT concat_ws(' ', scheme, n, k) FROM cases WHERE m = 1 ORDER BY 1");
    assert_eq!(generation, ["q4_k 32 256", "q8_0 16 32", "q8_0 32 256"]);
}

#[test]
fn the_time_per_token_has_only_what_a_token_meets() {
    let sandbox = Sandbox::without_rustc();
    let tensors = [
        floats("embed.weight", &[56, 32]),
        floats("head.weight", &[48, 32]),
        floats("layers.0.conv.in_proj.weight", &[40, 32]),
        floats("layers.0.conv.conv.weight", &[32, 1, 3]),
        floats("layers.0.experts.up_proj", &[4, 24, 32]),
        floats("vision_tower.layers.0.fc1.weight", &[16, 32]),
        floats("mtp.layers.0.up_proj.weight", &[8, 32]),
    ];
    sandbox.write("m/model.safetensors", file(&tensors));
    for (config, experts) in [(json!({"text_config": {"top_k_experts": 1}}), 1.0), (json!({}), 4.0)]
    {
        sandbox.write("m/config.json", config.to_string());
        let ran = sandbox.run(&format!("tune m --json --scheme q4_0 {QUICK}")).succeeds();
        assert!(ran.stderr.contains("leaves out 2 matrices"), "{}", ran.stderr);
        assert_eq!(ran.stderr.contains("does not say how many experts"), experts == 4.0);
        let lines = ran.json();
        let time = |n: u64| {
            let line = lines.iter().find(|line| line["m"] == 1 && line["n"] == n);
            line.map(|line| line["median_us"].as_f64().unwrap())
        };
        let [.., convolution, generation, _] = &lines[..] else { panic!("{lines:?}") };
        let one = time(48).unwrap() + time(40).unwrap() + experts * time(24).unwrap();
        assert!((generation["tuned_us"].as_f64().unwrap() - one).abs() < 0.01, "{lines:?}");
        assert!(time(56).is_none() && time(16).is_some());
        assert_eq!(convolution["tensors"], json!(["layers.0.conv.conv.weight"]));
    }
}

#[test]
fn a_damaged_model_is_refused_with_the_cause() {
    let sandbox = Sandbox::without_rustc();
    let whole = file(&[floats("a.weight", &[4, 32]), floats("b.weight", &[4, 32])]);
    let edited = |old: &str, new: &str| {
        let at = whole.windows(old.len()).position(|bytes| bytes == old.as_bytes()).unwrap();
        [&whole[..at], new.as_bytes(), &whole[at + old.len()..]].concat()
    };
    for (bytes, message) in [
        (Vec::new(), "0 bytes are too few"),
        (b"version https://git-lfs".to_vec(), "git lfs pull"),
        (whole[..40].to_vec(), "in a file of 40"),
        (whole[..whole.len() - 1].to_vec(), "bytes 256 to 512 of the data, which has 511"),
        (edited("{", "["), "its header is damaged"),
        (edited("[4,32]", "[5,32]"), "takes 320 bytes, not 256"),
        (edited("BF16", "E4M3"), "takes 128 bytes, not 256"),
        (edited("[4,32]", "[-4,3]"), "the tensor \"a.weight\""),
        (edited("[256,512]", "[255,511]"), "inside \"a.weight\""),
        (file(&[floats("norm.weight", &[32])]), "has no matmul tensor"),
    ] {
        sandbox.write("m.safetensors", bytes);
        sandbox.run(&format!("tune m.safetensors --scheme q4_0 {QUICK}")).fails(1, message);
    }
    sandbox.write("m.safetensors", &whole);
    sandbox.run("tune m.safetensors --scheme q4_k").fails(2, "block of 256 does not divide");
    sandbox.write("other.safetensors", &whole);
    sandbox.run("tune .").fails(1, "has 2 models");
    sandbox.write("empty/notes.txt", "");
    sandbox.run("tune empty").fails(1, "has no .safetensors or .gguf file");
    sandbox.write("index.json", r#"{"weight_map": {"a.weight": "../m.safetensors"}}"#);
    sandbox.run("tune index.json").fails(1, "outside its folder");
    sandbox.write("config.json", "{\n\"a\": }");
    sandbox.run("tune m.safetensors").fails(1, "config.json: expected value at line 2");
}
