//! `quantize`, on small models written here.

use std::fs;

use nibblesmith::formats::{Gptq, Nvfp4Scaled, Q4_0};
use nibblesmith::model::Model;
use nibblesmith::{Floats, Kernel, Scheme, TensorScheme};
use serde_json::{Value, json};

use crate::explain::three_bit;
use crate::safetensors::{self, floats, values};
use crate::sandbox::{QUICK, Sandbox};

/// The same name and sizes as the fixture's, with one other level.
mod impostor {
    #[derive(nibblesmith::Scheme, Clone, Copy)]
    #[scheme(block = 32, value = d * LEVELS[q[i]])]
    #[table(LEVELS: [i8; 8] = [-31, -18, -10, -3, 3, 10, 19, 31])]
    #[unpack(q: [u3; 32] = |i| bits(qs, 3 * i))]
    #[repr(C)]
    pub struct MyThreeBit {
        d: nibblesmith::f16,
        qs: [u8; 12],
    }
}

#[derive(Kernel)]
#[kernel(weights = three_bit::MyThreeBit)]
struct Mine;

#[derive(Kernel)]
#[kernel(weights = impostor::MyThreeBit)]
struct Other;

mod columns {
    include!("fixtures/columns.rs");
}

#[derive(Kernel)]
#[kernel(weights = columns::Columns, activations = f32)]
struct MyTensors;

const COLUMNS: &str = include_str!("fixtures/columns.rs");
const DECLARATION: &str = include_str!("fixtures/three_bit.rs");
const UP: [&str; 2] = ["blk.0.ffn_up.weight", "blk.1.ffn_up.weight"];
const SCHEMES: &str = "--scheme q4_0 --scheme q8_0";

fn text(text: impl AsRef<[u8]>) -> Vec<u8> {
    [&(text.as_ref().len() as u64).to_le_bytes(), text.as_ref()].concat()
}

fn entry(key: &str, kind: u32, value: &[u8]) -> Vec<u8> {
    [&text(key), &kind.to_le_bytes()[..], value].concat()
}

fn list(key: &str, kind: u32, items: &[Vec<u8>]) -> Vec<u8> {
    entry(
        key,
        9,
        &[&kind.to_le_bytes()[..], &(items.len() as u64).to_le_bytes(), &items.concat()].concat(),
    )
}

fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Of tensors of `f32`.
fn gguf(metadata: &[Vec<u8>], tensors: &[(&str, &[usize], Vec<f32>)]) -> Vec<u8> {
    let long = |long: usize| (long as u64).to_le_bytes();
    let (mut header, mut data) = (b"GGUF\x03\0\0\0".to_vec(), Vec::new());
    header.extend([long(tensors.len()), long(metadata.len())].concat());
    header.extend(metadata.concat());
    for (name, shape, values) in tensors {
        header.extend([&text(name), &(shape.len() as u32).to_le_bytes()[..]].concat());
        header.extend(shape.iter().rev().flat_map(|size| long(*size)));
        header.extend([&[0; 4][..], &long(data.len())].concat());
        data.extend(bytes(values));
        data.resize(data.len().next_multiple_of(32), 0);
    }
    header.resize(header.len().next_multiple_of(32), 0);
    [header, data].concat()
}

fn tensor<'a>(name: &'a str, shape: &'a [usize]) -> (&'a str, &'a [usize], Vec<f32>) {
    (name, shape, values(shape.iter().product()))
}

/// With `model.gguf`: two like layers.
fn two_layers() -> Sandbox {
    let sandbox = Sandbox::without_rustc();
    sandbox.write("model.gguf", gguf(&[], &UP.map(|name| tensor(name, &[16, 64]))));
    sandbox
}

/// Each matrix's inputs are `k` nearly equal numbers.
fn hessians(k: usize, sensitivities: &[(&str, f32)]) -> Vec<u8> {
    let each = |item: fn(&(&str, f32)) -> Vec<u8>| Vec::from_iter(sensitivities.iter().map(item));
    let metadata = [
        list("nibblesmith.calibration.names", 8, &each(|it| text(it.0))),
        list("nibblesmith.calibration.hessians", 8, &each(|_| text("h"))),
        list("nibblesmith.calibration.sensitivities", 6, &each(|it| bytes(&[it.1]))),
    ];
    let values = (0..k * k).map(|at| if at % (k + 1) == 0 { 1.0 } else { 0.9 });
    gguf(&metadata, &[("h", &[k, k], values.collect())])
}

fn formats(sandbox: &Sandbox, path: &str) -> Vec<String> {
    Model::open(sandbox.path(path)).unwrap().matrices().iter().map(|it| it.format()).collect()
}

fn files(sandbox: &Sandbox) -> Vec<String> {
    let names = fs::read_dir(sandbox.path(""))
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names.filter(|name| name != ".nibblesmith"));
    names.sort();
    names
}

/// With `new`, padded with spaces, in place of each `old`.
fn edited(file: &[u8], old: &str, new: &str) -> Vec<u8> {
    let mut file = file.to_vec();
    while let Some(at) = file.windows(old.len()).position(|it| it == old.as_bytes()) {
        file[at..][..old.len()].copy_from_slice(format!("{new:0$}", old.len()).as_bytes());
    }
    file
}

fn relative_error(original: &[f32], decoded: &[f32]) -> f64 {
    let errors = original.iter().zip(decoded).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>();
    (errors / original.iter().map(|a| f64::from(*a).powi(2)).sum::<f64>()).sqrt()
}

#[test]
fn a_gguf_keeps_its_other_tensors_and_its_metadata_and_misfits_get_a_fallback() {
    let (sandbox, token) = (Sandbox::without_rustc(), list("tokens", 8, &[text(b"\xff\xfe")]));
    let tensors = [
        tensor("token_embd.weight", &[16, 256]),
        tensor("blk.0.attn_norm.weight", &[7]),
        tensor("blk.0.ffn_gate_inp.weight", &[16, 32]),
        tensor("blk.0.ffn_up_exps.weight", &[2, 16, 96]),
        ("blk.0.ffn_up_exps.scale", &[2], vec![2.0, 0.5]),
        tensor("blk.0.attn_q.weight", &[16, 40]),
    ];
    let metadata = [token.clone(), entry("general.file_type", 4, &[0; 4])];
    sandbox.write("model.gguf", gguf(&metadata, &tensors));
    let ran = sandbox.run("quantize model.gguf --scheme q5_k --out small.gguf --json");
    ran.fails(0, "2 of 3 matrices are not whole blocks of q5_k");
    let lines = ran.json();
    assert_eq!(formats(&sandbox, "small.gguf"), ["q5_k", "f32", "q5_0", "f16"]);

    let [before, after] =
        ["model.gguf", "small.gguf"].map(|it| Model::open(sandbox.path(it)).unwrap());
    for line in &lines[..3] {
        let [original, decoded] =
            [&before, &after].map(|it| it.dequantize(line["tensor"].as_str().unwrap()).unwrap());
        let error = relative_error(&original, &decoded);
        assert!(error < 0.04 && (error - line["error"].as_f64().unwrap()).abs() < 1e-6, "{line}");
    }
    for name in ["blk.0.attn_norm.weight", "blk.0.ffn_gate_inp.weight"] {
        assert_eq!(before.read_tensor(name).unwrap(), after.read_tensor(name).unwrap());
    }
    let file = after.gguf().unwrap();
    let stored: u64 = file.tensors().iter().map(|it| it.byte_range().count() as u64).sum();
    assert_eq!((file.tensors().len(), lines[3]["bytes"].as_u64()), (5, Some(stored)));
    assert!(file.value("nibblesmith.schemes").is_none());
    assert_eq!(file.get::<u32>("general.file_type").unwrap(), 16);
    assert!(
        fs::read(sandbox.path("small.gguf")).unwrap().windows(token.len()).any(|it| it == token)
    );

    sandbox.run("quantize model.gguf --like small.gguf --out again.gguf").succeeds();
    assert!(
        fs::read(sandbox.path("again.gguf")).unwrap()
            == fs::read(sandbox.path("small.gguf")).unwrap()
    );
}

#[test]
fn a_users_scheme_travels_with_its_tables_and_loads_only_where_its_layout_is_declared() {
    let sandbox = two_layers();
    let levels = "[-31, -18, -10, -3, 3, 10, 18, 31]";
    sandbox.write("levels.txt", levels);
    sandbox.write("my3.rs", DECLARATION.replace(levels, "include(\"levels.txt\")"));
    sandbox.run("quantize model.gguf --scheme my3.rs --out mine.gguf").succeeds();
    ["my3.rs", "levels.txt"].iter().for_each(|name| fs::remove_file(sandbox.path(name)).unwrap());

    let bytes =
        three_bit::MyThreeBit::quantize_weighted(&values(1024), [16, 64], &[1.0; 64]).unwrap();
    let expected = three_bit::MyThreeBit::dequantize(&bytes, [16, 64]).unwrap();
    let (model, mut row) = (Model::open(sandbox.path("mine.gguf")).unwrap(), [0.0; 64]);
    assert!(model.skipped()[0].reason().contains("`MyThreeBit` is declared"));
    Mine::load(&model.rows(3..9), UP[1]).unwrap().dequantize_row(1, &mut row).unwrap();
    assert_eq!(row, expected[4 * 64..][..64]);
    let known = Model::open_for::<Mine>(sandbox.path("mine.gguf")).unwrap();
    assert_eq!(known.dequantize(UP[0]).unwrap(), expected);
    for model in [&model, &known] {
        let complaint = Other::load(model, UP[0]).map(drop).unwrap_err().to_string();
        assert!(complaint.contains("`MyThreeBit` with another layout"), "{complaint}");
    }
    // Files hold this hash, so it must never change.
    let described: Value =
        serde_json::from_str(model.gguf().unwrap().get("nibblesmith.schemes").unwrap()).unwrap();
    assert_eq!(described["declared"]["MyThreeBit"]["layout"], "9b9cd61c119fd1bb");

    sandbox.run("quantize mine.gguf --scheme f32 --out wide.gguf").succeeds();
    assert_eq!(
        Model::open(sandbox.path("wide.gguf")).unwrap().dequantize(UP[0]).unwrap(),
        expected
    );
    let with_rustc = Sandbox::new();
    with_rustc.write("mine.gguf", fs::read(sandbox.path("mine.gguf")).unwrap());
    let lines = with_rustc.run(&format!("tune mine.gguf --json {QUICK}")).json();
    assert_eq!(lines[0]["scheme"], "MyThreeBit");
}

#[test]
fn a_declaration_in_a_file_names_no_file_and_must_have_the_layout_that_it_claims() {
    let sandbox = two_layers();
    sandbox.write("my3.rs", DECLARATION);
    sandbox.write("t.txt", "-31 -18 -10 -3 3 10 18 31");
    sandbox.run("quantize model.gguf --scheme my3.rs --out mine.gguf").succeeds();
    let file = fs::read(sandbox.path("mine.gguf")).unwrap();
    for (old, new, complaint) in [
        ("[-31, -18, -10, -3, 3, 10, 18, 31]", r#"include(\"t.txt\")"#, "is a file"),
        ("18, 31]", "19, 31]", "another layout"),
        (r#""block_bytes":14"#, r#""block_bytes":15"#, "not rows of bytes"),
        (r#""block":32"#, r#""block":0"#, "incomplete"),
    ] {
        sandbox.write("edited.gguf", edited(&file, old, new));
        sandbox.run("quantize edited.gguf --scheme q8_0 --out out.gguf").fails(1, complaint);
    }
}

#[test]
fn built_in_tensor_schemes_are_written_to_both_containers_and_mix_with_block_schemes() {
    let (sandbox, stack) = (two_layers(), "mlp.experts.weight");
    let tensors = [floats(stack, &[2, 16, 64]), floats("mlp.router.weight", &[16, 64])];
    sandbox.write("model.safetensors", safetensors::file(&tensors));
    sandbox.run("quantize model.safetensors --scheme nvfp4scaled --out fp4.safetensors").succeeds();
    assert_eq!(formats(&sandbox, "fp4.safetensors"), ["bf16", "nvfp4scaled"]);
    // Each expert has a scale for the whole matrix, which only its quantizing tells.
    let expected = Vec::from_iter(values(2048).chunks(1024).flat_map(|expert| {
        let tensors =
            Nvfp4Scaled::default().quantize_weighted(expert, [16, 64], &[1.0; 64]).unwrap();
        tensors.lend().dequantize([16, 64]).unwrap()
    }));
    let model = Model::open(sandbox.path("fp4.safetensors")).unwrap();
    assert_eq!(model.dequantize(stack).unwrap(), expected);
    assert_eq!(model.experts(1..2).rows(3..4).dequantize(stack).unwrap(), expected[1216..1280]);

    let ran = sandbox.run("quantize model.gguf --scheme gptq:group=32 --out gptq.gguf --json");
    let (g_idx, scales) = (&Vec::from_iter((0..64).map(|it| it / 32)), Floats::F16(&[]));
    let gptq = Gptq { width: 4, zero_bias: 0, qweight: &[], qzeros: &[], scales, g_idx };
    let tensors = gptq.quantize_weighted(&values(1024), [16, 64], &[1.0; 64]).unwrap();
    let decoded = Model::open(sandbox.path("gptq.gguf")).unwrap().dequantize(UP[1]).unwrap();
    assert_eq!(decoded, tensors.lend().dequantize([16, 64]).unwrap());
    let (line, bytes) = (&ran.json()[1], tensors.iter().map(|it| it.2.len()).sum::<usize>());
    assert_eq!((&line["format"], &line["bytes"]), (&json!("gptq:group=32"), &json!(bytes)));
    assert!(
        (relative_error(&values(1024), &decoded) - line["error"].as_f64().unwrap()).abs() < 1e-6
    );
    for source in ["model.gguf --like gptq.gguf", "gptq.gguf --scheme gptq:group=32"] {
        sandbox.run(&format!("quantize {source} --out again.gguf")).succeeds();
        let [first, again] =
            ["gptq.gguf", "again.gguf"].map(|it| fs::read(sandbox.path(it)).unwrap());
        assert!(first == again, "{source}");
    }

    let file = fs::read(sandbox.path("gptq.gguf")).unwrap();
    sandbox.write("edited.gguf", edited(&file, r#""qzeros""#, r#""scales""#));
    sandbox.run("quantize edited.gguf --scheme q8_0 --out out.gguf").fails(1, "has `qzeros`");

    sandbox.write("stats.gguf", hessians(64, &[(UP[0], 1.0), (UP[1], 50.0)]));
    let schemes = "--scheme awq:group=32 --scheme q8_0 --calibration stats.gguf";
    sandbox.run(&format!("quantize model.gguf {schemes} --bits 7 --out mix.gguf")).succeeds();
    assert_eq!(formats(&sandbox, "mix.gguf"), ["awq", "q8_0"]);
}

#[test]
fn a_users_tensor_scheme_travels_too() {
    let sandbox = two_layers();
    sandbox.write("columns.rs", COLUMNS);
    sandbox.run("quantize model.gguf --scheme columns.rs:group=32 --out mine.gguf").succeeds();
    sandbox.write("columns.rs", COLUMNS.replace("q - 8", "q - 7"));
    sandbox.run("quantize model.gguf --scheme columns.rs:group=32 --out other.gguf").succeeds();
    fs::remove_file(sandbox.path("columns.rs")).unwrap();

    let settings = columns::Columns { group: 32, ..Default::default() };
    let tensors = settings.quantize_weighted(&values(1024), [16, 64], &[1.0; 64]).unwrap();
    let expected = tensors.lend().dequantize([16, 64]).unwrap();
    let (model, mut row) = (Model::open(sandbox.path("mine.gguf")).unwrap(), [0.0; 64]);
    assert!(model.skipped()[0].reason().contains("`Columns` is declared"));
    MyTensors::load(&model.rows(3..9), UP[1]).unwrap().dequantize_row(1, &mut row).unwrap();
    assert_eq!(row, expected[4 * 64..][..64]);
    let other = Model::open(sandbox.path("other.gguf")).unwrap();
    let complaint = MyTensors::load(&other, UP[0]).map(drop).unwrap_err().to_string();
    assert!(complaint.contains("`Columns` with another layout"), "{complaint}");
    // Files hold these hashes, so they must never change.
    let schemes =
        [columns::Columns::declaration(), Gptq::declaration(), Nvfp4Scaled::declaration()];
    assert_eq!(
        schemes.map(nibblesmith::internal::tensor::layout),
        [11962336227604975926, 13983980981571972994, 9140947714432933594]
    );

    sandbox.run("quantize mine.gguf --scheme f32 --out wide.gguf").succeeds();
    let wide = Model::open(sandbox.path("wide.gguf")).unwrap();
    assert_eq!(wide.dequantize(UP[0]).unwrap(), expected);
    let file = fs::read(sandbox.path("mine.gguf")).unwrap();
    for (old, new, complaint) in [
        ("q - 8", "q - 7", "another layout"),
        (r#""bytes":512"#, r#""bytes":513"#, "not the fields of"),
        (r#""shape":[16,64]"#, r#""shape":[16,96]"#, "`codes` has 512 values"),
        (r#""type":"f16""#, r#""type":"u16""#, "has the type U16"),
        (r#""settings""#, r#""seatings""#, "incomplete"),
    ] {
        sandbox.write("edited.gguf", edited(&file, old, new));
        sandbox.run("quantize edited.gguf --scheme q8_0 --out out.gguf").fails(1, complaint);
    }
    let with_rustc = Sandbox::new();
    with_rustc.write("mine.gguf", file);
    assert_eq!(
        with_rustc.run(&format!("tune mine.gguf --json {QUICK}")).json()[0]["scheme"],
        "Columns:group=32"
    );
}

#[test]
fn safetensors_get_rows_of_bytes_and_a_folder_gets_the_config() {
    let sandbox = Sandbox::without_rustc();
    let codes = Vec::from_iter((0..16 * 32).map(|at| (at * 37 % 251) as u8));
    let tensors = [
        floats("h.0.attn.c_attn.weight", &[32, 48]),
        floats("h.0.attn.c_attn.bias", &[48]),
        ("h.0.proj.weight".into(), "I8", vec![16, 32], codes),
        ("h.0.proj.weight_scale".into(), "F32", vec![16, 1], bytes(&[0.01; 16])),
    ];
    sandbox.write("m/model.safetensors", safetensors::file(&tensors));
    let settings = json!({"quant_method": "compressed-tensors", "format": "int-quantized"});
    sandbox.write(
        "m/config.json",
        json!({"model_type": "gpt2", "quantization_config": settings}).to_string(),
    );
    sandbox.write("m/tokenizer.json", "{}");
    sandbox.run("quantize m --scheme q8_0 --out small").succeeds();
    sandbox.run("quantize m --scheme q8_0 --out small.safetensors").succeeds();

    let file = fs::read(sandbox.path("small.safetensors")).unwrap();
    let theirs = ::safetensors::SafeTensors::deserialize(&file).unwrap();
    assert_eq!((theirs.len(), theirs.tensor(&tensors[0].0).unwrap().shape()), (3, &[48, 34][..]));
    let before = Model::open(sandbox.path("m")).unwrap();
    for after in ["small", "small.safetensors"].map(|it| Model::open(sandbox.path(it)).unwrap()) {
        for (name, ..) in &tensors[..3] {
            let [original, decoded] = [&before, &after].map(|it| it.dequantize(name).unwrap());
            assert!(
                original.len() == decoded.len() && relative_error(&original, &decoded) < 0.01,
                "{name}"
            );
        }
    }
    assert_eq!(formats(&sandbox, "small"), ["q8_0", "q8_0"]);
    assert_eq!(
        serde_json::from_str::<Value>(&sandbox.read("small/config.json")).unwrap(),
        json!({"model_type": "gpt2"})
    );
    assert_eq!(sandbox.read("small/tokenizer.json"), "{}");
    sandbox.run("quantize m --scheme q8_0 --out m").fails(2, "is not an empty folder");
    sandbox.run("quantize m --scheme q8_0 --out m.gguf").fails(2, "container of the input");
}

#[test]
fn a_vector_is_folded_in_once_and_a_layer_that_is_left_out_keeps_its_settings() {
    let sandbox = Sandbox::without_rustc();
    let tensors = [
        floats("mlp.fc2.weight", &[16, 32]),
        ("mlp.act.scales".into(), "F32", vec![32], bytes(&[4.0; 32])),
        floats("mlp.down.weight", &[16, 32]),
    ];
    sandbox.write("m/model.safetensors", safetensors::file(&tensors));
    let step = json!({"location": "input", "targets": ["re:.*down$"]});
    let settings = json!({"transform_config": {"config_groups": {"r": {"apply": [step]}}}});
    sandbox.write("m/config.json", json!({"quantization_config": settings}).to_string());
    sandbox.run("quantize m --scheme q8_0 --out small").succeeds();
    let models = ["m", "small"].map(|it| Model::open(sandbox.path(it)).unwrap());
    let [before, after] = models.each_ref().map(|it| it.dequantize("mlp.fc2.weight").unwrap());
    assert!(relative_error(&before, &after) < 0.01);
    assert!(models[1].dequantize("mlp.down.weight").is_err());

    let sandbox = two_layers();
    sandbox.run("quantize model.gguf --scheme q8_1 --out out.gguf").fails(1, "take q8_0");
}

#[test]
fn both_formats_of_an_importance_matrix_weigh_the_columns() {
    let (sandbox, importance) =
        (two_layers(), Vec::from_iter((0..64).map(|at| (1 << (at % 9)) as f32)));
    let sums = Vec::from_iter(importance.iter().map(|mean| 4.0 * mean));
    let names = UP.map(|name| [format!("{name}.in_sum2"), format!("{name}.counts")]);
    let tensors = names
        .each_ref()
        .map(|[a, b]| [(&**a, &[1, 64][..], sums.clone()), (&**b, &[1, 1], vec![4.0])]);
    sandbox.write("imatrix.gguf", gguf(&[], tensors.as_flattened()));
    let word = |word: usize| (word as u32).to_le_bytes().to_vec();
    let old =
        UP.map(|name| [word(name.len()), name.into(), word(4), word(64), bytes(&sums)].concat());
    sandbox.write("imatrix.dat", [word(2), old.concat()].concat());
    let expected = Q4_0::quantize_weighted(&values(1024), [16, 64], &importance).unwrap();
    for file in ["imatrix.gguf", "imatrix.dat"] {
        sandbox
            .run(&format!("quantize model.gguf --scheme q4_0 --calibration {file} --out out.gguf"))
            .succeeds();
        assert!(
            Model::open(sandbox.path("out.gguf")).unwrap().read_tensor(UP[1]).unwrap() == expected
        );
    }
}

#[test]
fn a_mix_gives_its_bits_to_the_sensitive_matrix_and_a_second_target_measures_nothing() {
    let sandbox = two_layers();
    sandbox.write("stats.gguf", hessians(64, &[(UP[0], 1.0), (UP[1], 50.0)]));
    let run = |bits| {
        sandbox.run(&format!("quantize model.gguf --calibration stats.gguf {SCHEMES} --bits {bits} --out mix.gguf --json"))
    };
    assert_eq!(run(7.0).json()[2]["bits"], 6.5);
    assert_eq!(formats(&sandbox, "mix.gguf"), ["q4_0", "q8_0"]);
    run(6.4).fails(0, "the database had 4 of 4 losses");
    assert_eq!(formats(&sandbox, "mix.gguf"), ["q4_0", "q4_0"]);
    // The two layers are alike, and so share their rows.
    assert_eq!(sandbox.sql("SELECT id FROM losses").len(), 2);

    // The inputs are nearly equal, so feedback makes each row's errors cancel.
    let sums = |decoded: Vec<f32>| {
        let errors = Vec::from_iter(decoded.iter().zip(values(1024)).map(|(a, b)| a - b));
        errors.chunks(64).map(|row| row.iter().sum::<f32>().powi(2)).sum::<f32>()
    };
    let plain =
        Q4_0::dequantize(&Q4_0::quantize(&values(1024), [16, 64]).unwrap(), [16, 64]).unwrap();
    let with_feedback = Model::open(sandbox.path("mix.gguf")).unwrap().dequantize(UP[0]).unwrap();
    assert!(sums(with_feedback) < 0.2 * sums(plain));
}

#[test]
fn a_limit_on_time_goes_by_the_database_and_the_report_draws_both_curves() {
    let sandbox = two_layers();
    let command = format!(
        "quantize model.gguf {SCHEMES} --isa portable --threads 1 --weight-mib 0 --out mix.gguf --json"
    );
    sandbox.run(&format!("{command} --bits 9 --timed")).succeeds();
    assert_eq!(formats(&sandbox, "mix.gguf"), ["q8_0", "q8_0"]);
    sandbox.sql("UPDATE measurements SET median_us = (SELECT iif(scheme = 'q8_0', 300.0, 100.0) FROM cases WHERE id = case_id)");
    let ran = sandbox.run(&format!("{command} --time-per-token 450us"));
    ran.fails(0, "the database had 2 of 2 times");
    assert_eq!(
        (&ran.json()[2]["token_us"], sandbox.sql("SELECT id FROM cases").len()),
        (&json!(400.0), 2)
    );
    sandbox.run(&format!("{command} --time-per-token 150us")).fails(1, "the fastest takes 0.200");

    sandbox.run("report --out site").succeeds();
    for what in ["size", "speed"] {
        let svg = sandbox.read(&format!("site/quality-{what}-model-gguf.svg"));
        roxmltree::Document::parse(&svg).unwrap();
        assert!(
            ["q4_0: 4.50 bits", "q8_0: 8.50 bits", "mix.gguf: 6.50 bits"]
                .iter()
                .all(|it| svg.contains(it))
        );
        assert!(sandbox.read("site/index.html").contains(&format!("Quality against {what}")));
    }
}

#[test]
fn a_database_of_the_fourth_schema_gets_the_new_tables_and_keeps_its_rows() {
    let sandbox = crate::history::with(&[crate::history::SEARCH]);
    sandbox
        .sql("DROP TABLE losses; DROP TABLE mixes; DELETE FROM _sqlx_migrations WHERE version = 5");
    sandbox.write("model.gguf", gguf(&[], &[tensor(UP[0], &[16, 64])]));
    sandbox.run(&format!("quantize model.gguf {SCHEMES} --bits 5 --out mix.gguf")).succeeds();
    assert_eq!(sandbox.sql("SELECT id FROM losses UNION SELECT case_id FROM winners").len(), 3);
}

#[test]
fn a_run_that_fails_says_why_and_leaves_no_file() {
    let sandbox = two_layers();
    sandbox.write("narrow.gguf", hessians(32, &[(UP[0], 1.0), (UP[1], 1.0)]));
    sandbox.write("shallow.gguf", hessians(64, &[(UP[0], 1.0)]));
    sandbox.write(
        "deep.gguf",
        hessians(64, &[(UP[0], 1.0), (UP[1], 1.0), ("blk.2.ffn_up.weight", 1.0)]),
    );
    sandbox.write("foreign.gguf", hessians(64, &[("fc.weight", 1.0)]));
    sandbox.write("text.txt", "Some prose.");
    sandbox.write(
        "nan.gguf",
        gguf(&[], &[tensor(UP[0], &[16, 64]), (UP[1], &[16, 32], vec![f32::NAN; 512])]),
    );
    sandbox.write("out.gguf", "the old one");
    let before = files(&sandbox);
    for (arguments, status, complaint) in [
        (
            "model.gguf --scheme q4_0 --calibration narrow.gguf",
            1,
            "another model: \"blk.0.ffn_up.weight\" has 64 inputs",
        ),
        ("model.gguf --scheme q4_0 --calibration shallow.gguf", 1, "another model: it lacks 1"),
        ("model.gguf --scheme q4_0 --calibration deep.gguf", 1, "another model: the model has no"),
        ("model.gguf --scheme q4_0 --calibration foreign.gguf", 1, "another model: it has names"),
        ("model.gguf --scheme q4_0 --calibration nan.gguf", 1, "is it a model?"),
        ("model.gguf --scheme q4_0 --calibration text.txt", 1, "neither GGUF nor"),
        ("model.gguf --scheme q4_0 --scheme q8_0 --bits 4", 1, "the smallest has 4.500"),
        (
            "nan.gguf --scheme q4_0",
            1,
            "\"blk.1.ffn_up.weight\": the weight in row 0 and column 0 is NaN",
        ),
        ("model.gguf --scheme q4_0 --scheme q8_0", 2, "--bits to mix them"),
        ("model.gguf --scheme bnb4nested", 1, "can be read but not written"),
        ("model.gguf --scheme q4_0 --threads 1", 2, "how to time"),
    ] {
        sandbox.run(&format!("quantize {arguments} --out out.gguf")).fails(status, complaint);
    }
    sandbox.run("quantize model.gguf --scheme q4_0 --out ./model.gguf").fails(2, "is an input");
    sandbox
        .run("quantize model.gguf --scheme q4_0 --out no/out.gguf")
        .fails(1, "folder does not exist");
    #[cfg(unix)]
    {
        sandbox.write(
            "full.sh",
            "ulimit -f 1; exec \"$1\" quantize model.gguf --scheme q8_0 --out out.gguf",
        );
        let output =
            sandbox.command("sh", "full.sh").arg(env!("CARGO_BIN_EXE_nibblesmith")).output();
        crate::sandbox::Ran::from(output.unwrap()).fails(1, "cannot write");
        fs::remove_file(sandbox.path("full.sh")).unwrap();
    }
    assert_eq!((files(&sandbox), sandbox.read("out.gguf")), (before, "the old one".into()));
}

#[cfg(unix)]
#[test]
fn an_interrupt_leaves_no_file() {
    let sandbox = Sandbox::without_rustc();
    let names = Vec::from_iter((0..400).map(|layer| format!("blk.{layer}.ffn_up.weight")));
    let one = tensor("", &[16, 256]);
    sandbox.write(
        "model.gguf",
        gguf(&[], &Vec::from_iter(names.iter().map(|name| (&**name, one.1, one.2.clone())))),
    );
    let mut command = sandbox.tuner("quantize model.gguf --scheme iq1_s --out out.gguf");
    let mut child = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let has_draft = |name: &String| sandbox.path(name).join("model.safetensors").exists();
    while !files(&sandbox).iter().any(has_draft) && child.try_wait().unwrap().is_none() {
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    sandbox.command("sh", "-c").arg(format!("kill -INT {}", child.id())).status().unwrap();
    crate::sandbox::Ran::from(child.wait_with_output().unwrap()).fails(1, "interrupted");
    assert_eq!(files(&sandbox), ["model.gguf"]);
}
