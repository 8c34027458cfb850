//! What is not understood is left out with the reason, and spoils no other layer.

use std::io::Cursor;

use nibblesmith::gguf::Gguf;
use nibblesmith::model::Model;
use nibblesmith::{ErrorKind, Kernel};
use serde_json::{Value, json};

use crate::Linear;
use crate::files::*;

#[track_caller]
pub fn assert_left_out(model: &Model, reason: &str) {
    let names = Vec::from_iter(model.matrices().iter().map(|it| it.name()));
    assert!(!names.contains(&"a.weight"), "{reason}");
    let skipped = model.skipped();
    assert!(
        skipped[0].name().starts_with("a.") && skipped[0].reason().contains(reason),
        "{skipped:?}"
    );
    assert!(model.dequantize("a.weight").is_err() && Linear::load(model, "a.weight").is_err());
}

fn with(mut tensors: Vec<Tensor>, more: Tensor) -> Vec<Tensor> {
    tensors.retain(|tensor| tensor.name != more.name);
    [tensors, vec![more]].concat()
}

#[test]
fn a_layer_that_cannot_be_read_leaves_the_others() {
    let fp8 =
        || vec![random("a.weight", "F8_E4M3", &[16, 64]), random("a.weight_scale", "F32", &[1])];
    let packed = || {
        let scale = random("a.weight_scale", "F32", &[16, 2]);
        vec![
            random("a.weight_packed", "I32", &[16, 16]),
            scale,
            words("a.weight_shape", &[2], &[16, 64]),
        ]
    };
    let group = |bits| json!({"weights": {"num_bits": bits, "group_size": 32}});
    let changed = |key: &str, value: Value| json!({"config_groups": {"a": {"weights": {"num_bits": 8, "group_size": 32, key: value}}}});
    let awq = |rows, columns| {
        let scales = random("a.scales", "F32", &[2, 16]);
        vec![
            random("a.qweight", "I32", &[rows, columns]),
            random("a.qzeros", "I32", &[2, 2]),
            scales,
        ]
    };
    let mlx = vec![
        random("a.weight", "U32", &[4, 8]),
        random("a.scales", "F32", &[4, 1]),
        random("a.biases", "F32", &[4, 1]),
    ];
    let plain = || vec![random("a.weight", "F32", &[4, 32])];
    let nvfp4 =
        vec![random("a.weight", "U8", &[4, 16]), random("a.weight_scale", "F8_E4M3", &[4, 2])];
    let (none, method) = (Value::Null, |name| json!({"quant_method": name}));
    for (tensors, config, reason) in [
        (with(fp8(), random("a.pre_quant_scale", "F32", &[4])), none.clone(), "of 64 floats"),
        (with(plain(), random("a.weight_scale", "F32", &[4, 1])), none.clone(), "`weight_scale`"),
        (with(gptq(), random("a.lora_A.bin", "F32", &[4])), none.clone(), "`lora_A.bin`"),
        (with(fp8(), random("a.weight_scale", "F32", &[3])), none.clone(), "fit none"),
        (
            with(fp8(), random("a.weight_zero_point", "F8_E4M3", &[4])),
            none.clone(),
            "with zero points",
        ),
        (fp8()[..1].into(), none.clone(), "no scales"),
        (fp8(), method("quark"), "method \"quark\""),
        (fp8(), json!({"weight_scale_semantics": "inverse"}), "setting \"weight_scale_semantics\""),
        (nvfp4, none.clone(), "not the one of the whole tensor"),
        (gptq(), json!({"rotation": "hadamard"}), "setting \"rotation\""),
        (gptq(), json!({"dynamic": {"a": {"planes": 2}}}), "setting \"planes\""),
        (gptq(), json!({"checkpoint_format": "marlin"}), "layout \"marlin\""),
        (gptq(), json!({"bits": 8}), "`qweight` has the shape [8, 16]"),
        (gptq()[..3].into(), json!({"desc_act": true}), "no `g_idx`"),
        (
            with(gptq(), random("a.qweight", "I32", &[16, 8])),
            json!({"bits": 4}),
            "has the shape [16, 8]",
        ),
        (awq(16, 8), method("awq"), "`qweight` has the shape [16, 8]"),
        (awq(64, 2), json!({"quant_method": "awq", "version": "GEMV"}), "layout \"gemv\""),
        (awq(64, 2), json!({"quant_method": "awq", "group_size": 16}), "`qzeros` has the shape"),
        (packed(), none.clone(), "fit both"),
        (packed(), json!({"config_groups": {"a": group(7), "b": group(8)}}), "fit both"),
        (packed(), json!({"config_groups": {"a": group(4)}}), "`weight_packed` has the shape"),
        (packed(), changed("symmetric", false.into()), "fit none"),
        (packed(), changed("actorder", "group".into()), "fit none"),
        (packed(), changed("sub_block_structure", json!([1, 8])), "\"sub_block_structure\""),
        (mlx.clone(), none.clone(), "`bits` and `group_size`"),
        (mlx.clone(), json!({"bits": 8, "group_size": 64}), "`weight` has the shape"),
        (mlx, json!({"bits": 4, "group_size": 64, "mode": "turbo"}), "mode \"turbo\""),
        (vec![random("a.trellis", "U8", &[4, 4, 64])], method("exl3"), "EXL3"),
        (
            vec![
                random("a._weight_qdata", "U8", &[4, 16]),
                random("a._weight_scale", "F8_E8M0", &[4, 1]),
            ],
            none,
            "torchao",
        ),
    ] {
        let model =
            save_quantized(&with(tensors, random("lm_head.weight", "F32", &[4, 32])), config);
        assert_left_out(&model, reason);
        assert!(Linear::load(&model, "lm_head.weight").is_ok());
    }
}

#[test]
fn a_rotation_at_run_time_leaves_floats_out_too() {
    let model = |location| {
        let transforms = json!({"config_groups": {"v": {"type": "hadamard", "apply": [{"location": location}]}}});
        save_quantized(
            &[random("a.weight", "F32", &[4, 32])],
            json!({"transform_config": transforms}),
        )
    };
    assert_left_out(&model("input"), "rotates");
    assert!(model("input").skipped()[0].is_of_unknown_layer());
    assert_eq!(model("weight_input").matrices().len(), 1);

    let step = json!({"location": "input", "targets": ["re:.*down_proj$"]});
    let layers = ["up_proj.weight", "down_proj.weight"].map(|name| random(name, "F32", &[4, 32]));
    let model = save_quantized(
        &layers,
        json!({"transform_config": {"config_groups": {"r4": {"apply": [step]}}}}),
    );
    assert_eq!(
        (model.matrices()[0].name(), model.skipped()[0].name()),
        ("up_proj.weight", "down_proj.weight")
    );
}

#[test]
fn files_that_disagree_are_not_guessed_at() {
    let config = json!({"quantization_config": {"checkpoint_format": "gptq"}}).to_string();
    let model = save_files(&[
        ("model.safetensors", &safetensors(&gptq(), json!({}))),
        ("config.json", config.as_bytes()),
        ("quantize_config.json", br#"{"checkpoint_format": "gptq_v2"}"#),
    ]);
    assert_left_out(&model, "disagree");
}

#[test]
fn gguf_leaves_out_what_is_rotated_or_scaled_in_an_unknown_way() {
    let weights = ["a.weight", "b.weight"].map(|name| random(name, "F32", &[4, 32]));
    for (metadata, more, reason) in [
        (json!({"prism.hadamard.weight_names": ["a.weight"]}), None, "block_size"),
        (json!({}), Some(random("a.scale", "F32", &[4])), "not one float"),
        (json!({}), Some(floats("a.scale", &[1], &[f32::NAN])), "not finite"),
    ] {
        let tensors = Vec::from_iter(weights.iter().cloned().chain(more));
        assert_left_out(&save_gguf(metadata.clone(), &tensors), reason);
        let file = Gguf::read(Cursor::new(gguf(metadata, &tensors))).unwrap();
        assert!(Linear::load(&file, "a.weight").unwrap_err().to_string().contains(reason));
        assert!(Linear::load(&file, "b.weight").is_ok());
    }
    assert!(save_gguf(json!({"prism.hadamard.version": 2}), &weights).matrices().is_empty());
}

#[test]
fn a_family_that_no_scheme_can_be_is_named() {
    let layer = |names: &[&str]| {
        Vec::from_iter(names.iter().map(|it| random(&format!("a.{it}"), "F32", &[4, 8])))
    };
    for (tensors, method, name) in [
        (layer(&["codes", "codebooks", "scales"]), None, "AQLM's additive codebooks"),
        (layer(&["centroids.weight", "res_centroids.weight", "indices"]), None, "VPTQ"),
        (layer(&["col_vals", "row_offsets", "dense_weights"]), None, "SpQR's sparse outliers"),
        (layer(&["compressed", "bitmask"]), None, "2:4 or unstructured sparsity"),
        (layer(&["weight_packed", "meta"]), None, "2:4 sparsity"),
        ([gptq(), layer(&["pairs", "theta"])].concat(), None, "ParoQuant"),
        (vec![random("a.codes", "I32", &[4, 8])], Some("aqlm"), "AQLM"),
        (gptq(), Some("gptq_marlin_24"), "2:4 sparsity"),
    ] {
        let tensors = [tensors, vec![random("b.weight", "F32", &[4, 8])]].concat();
        let model = save_quantized(&tensors, json!({"quant_method": method}));
        assert_left_out(&model, name);
        assert!(
            model.skipped().iter().all(|it| it.reason().contains(name)),
            "{:?}",
            model.skipped()
        );
        assert_eq!(Vec::from_iter(model.matrices().iter().map(|it| it.name())), ["b.weight"]);
    }
}

#[test]
fn a_file_that_changes_is_an_error() {
    for tensors in [gptq(), vec![random("a.weight", "F32", &[4, 32])]] {
        let model = save(&tensors, json!({}));
        std::fs::write(model.1.path().join("model.safetensors"), vec![0; 4096]).unwrap();
        let error = Linear::load(&model, "a.weight").unwrap_err();
        assert!(
            error.kind() == ErrorKind::Io && error.to_string().contains("has changed"),
            "{error}"
        );
    }
}
