//! Models whose matrices have a transform.

use std::io::Cursor;

use nibblesmith::formats::F32;
use nibblesmith::gguf::Gguf;
use nibblesmith::model::Model;
use nibblesmith::{Kernel, Scheme, Transform};
use serde_json::{Value, json};

use crate::files::{Tensor, floats, gguf, random, save, save_gguf, save_quantized, scaled};
use crate::left_out::assert_left_out;
use crate::{Linear, assert_holds, assert_reads};

#[derive(Scheme)]
#[scheme(value = scales[n] * q)]
#[unpack(q: i8 = codes[n][k])]
#[checkpoint(input_vector = "suh", input_hadamard = 16, output_hadamard = 8, output_vector = "svh")]
struct Rotated<'a> {
    #[shape(N, K)]
    codes: &'a [i8],
    #[shape(N)]
    scales: &'a [f32],
}

#[derive(Kernel)]
#[kernel(weights = [Rotated, F32])]
#[tiling(m = 1)]
struct Own;

/// `u * H(row)` for each row, from the definition of `H`.
fn unrotated(stored: &[f32], u: &[f32], block: usize) -> Vec<f32> {
    let value = |at: usize| {
        let sign = |c: usize| if (at & c).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        let sum: f64 = (0..block).map(|c| sign(c) * f64::from(stored[at - at % block + c])).sum();
        (sum / (block as f64).sqrt()) as f32 * u[at % u.len()]
    };
    (0..stored.len()).map(value).collect()
}

fn signs() -> Vec<f32> {
    Transform::signs(16 + 48, 7)
}

/// The keys of a Bonsai 2 file, with `changes`.
fn bonsai(changes: Value) -> Value {
    let mut keys = json!({
        "version": 1, "block_size": 16, "sign_mode": "explicit", "gdn_v_grouped": true,
        "transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension",
        "weight_names": ["a.weight", "a_exps.weight", "blk.0.ssm_out.weight"],
        "inverse_weight_names": ["token_embd.weight"], "sign_widths": [16, 48],
        "sign_values": Vec::from_iter(signs().iter().map(|&sign| sign as i32)),
    });
    keys.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let keys = keys.as_object().unwrap().iter().filter(|(_, value)| !value.is_null());
    let mut all = json!({
        "general.architecture": "qwen35", "qwen35.ssm.time_step_rank": 6, "qwen35.ssm.group_count": 2,
    });
    keys.for_each(|(key, value)| all[format!("prism.hadamard.{key}")] = value.clone());
    all
}

fn bonsai_tensors() -> Vec<Tensor> {
    let shapes: [(_, &[usize]); 5] = [
        ("a.weight", &[4, 48]),
        ("token_embd.weight", &[4, 16]),
        ("a_exps.weight", &[2, 16, 16]),
        ("blk.0.ssm_out.weight", &[4, 48]),
        ("plain.weight", &[4, 48]),
    ];
    shapes.map(|(name, shape)| random(name, "F32", shape)).into()
}

#[test]
fn bonsai_is_read_with_its_rotations() {
    let (tensors, signs) = (bonsai_tensors(), signs());
    let (narrow, wide) = signs.split_at(16);
    let expected = |index: usize, u| unrotated(&tensors[index].values(), u, 16);
    // The input has the value heads 0, 3, 1, 4, 2 and 5 of the stored weights, each 8 wide.
    let grouped = expected(3, wide);
    let tiled = grouped.chunks(48).flat_map(|row| [0, 3, 1, 4, 2, 5].map(|at| &row[8 * at..][..8]));
    let all = [
        expected(0, wide),
        expected(1, narrow),
        expected(2, narrow),
        tiled.flatten().copied().collect(),
        tensors[4].values(),
    ];
    let model = save_gguf(bonsai(json!({})), &tensors);
    let file = Gguf::read(Cursor::new(gguf(bonsai(json!({})), &tensors))).unwrap();
    for (Tensor { name, shape, .. }, expected) in tensors.iter().zip(all) {
        assert_reads(&model, name, *shape.last_chunk().unwrap(), &expected);
        assert_holds(&Linear::load(&file, name).unwrap(), &model.dequantize(name).unwrap());
        assert_eq!(model.matrix(name).unwrap().has_transform(), name != "plain.weight");
    }
    assert_eq!(
        model.transform("a.weight"),
        Ok(Transform::new().input_vector(wide).input_hadamard(16))
    );
    let error = model.columns(0..16).dequantize("blk.0.ssm_out.weight").unwrap_err();
    assert!(error.to_string().contains("reorders the input"), "{error}");

    let tied = bonsai(json!({"sign_mode": "identity", "version": 2, "tied_output": true}));
    assert_reads(&save_gguf(tied, &tensors), "a.weight", [4, 48], &expected(0, &[1.0]));
}

#[test]
fn a_rotation_that_is_not_understood_leaves_the_matrix_out() {
    let tensors = &bonsai_tensors()[..1];
    for (changes, reason) in [
        (json!({"version": 3}), "version 3"),
        (json!({"seed": 3}), "the key \"prism.hadamard.seed\""),
        (json!({"axis": "output"}), "`prism.hadamard.axis` \"output\""),
        (json!({"sign_mode": "seeded"}), "`prism.hadamard.sign_mode` \"seeded\""),
        (json!({"weight_names": null}), "weight_names"),
        (json!({"block_size": null}), "block_size"),
        (json!({"block_size": 32}), "k = 48 is not a multiple"),
        (json!({"sign_widths": [32, 32]}), "does not have k = 48"),
        (json!({"sign_widths": [-1, 65]}), "does not divide the 64 values"),
        (json!({"sign_values": vec![2; 64]}), "other than 1 and -1"),
    ] {
        assert_left_out(&save_gguf(bonsai(changes.clone()), tensors), reason);
        let file = Gguf::read(Cursor::new(gguf(bonsai(changes), tensors))).unwrap();
        assert!(Linear::load(&file, "a.weight").unwrap_err().to_string().contains(reason));
    }
}

#[test]
fn a_scale_before_the_quantizer_multiplies_the_input() {
    let (codes, scale) =
        (random("a.weight", "F8_E4M3", &[4, 64]), floats("a.weight_scale", &[], &[2.0]));
    for name in ["a.pre_quant_scale", "a._weight_act_pre_scale"] {
        let u = random(name, "F32", &[64]);
        let expected = unrotated(&scaled(&codes.values(), 64, &[2.0], [4, 64]), &u.values(), 1);
        let config = json!({"quant_method": "modelopt", "pre_quant_scale": true});
        let model = save_quantized(&[codes.clone(), scale.clone(), u], config);
        assert_reads(&model, "a.weight", [4, 64], &expected);
    }
}

#[test]
fn each_expert_has_its_own_vectors_and_ranges_are_whole_blocks() {
    let tensors = [
        random("experts.codes", "I8", &[2, 16, 32]),
        random("experts.scales", "F32", &[2, 16]),
        random("experts.suh", "F32", &[2, 32]),
        random("experts.svh", "F32", &[2, 16]),
    ];
    let (saved, name) = (save(&tensors, json!({})), "experts.weight");
    let model = Model::open_for::<Own>(saved.1.path()).unwrap();
    let [codes, scales, u, v] = tensors.each_ref().map(Tensor::values);
    let stored = scaled(&codes, 32, &scales, [1, 32]);
    let (whole, experts) =
        (model.dequantize(name).unwrap(), Own::load_experts(&model, name).unwrap());
    for (at, (stored, weights)) in stored.chunks(512).zip(whole.chunks(512)).enumerate() {
        let input = Transform::new().input_vector(&u[32 * at..][..32]).input_hadamard(16);
        let transform = input.output_hadamard(8).output_vector(&v[16 * at..][..16]);
        assert_eq!(weights, transform.unfold(stored, [16, 32]).unwrap());
        assert_holds(&experts[at], weights);
        let part = model.experts(at..at + 1).rows(8..16).columns(16..32);
        let cut = Vec::from_iter(weights.chunks(32).skip(8).flat_map(|row| &row[16..]).copied());
        assert_holds(&Own::load(&part, name).unwrap(), &cut);
    }
    for (part, range) in [(model.rows(4..16), "rows 4..16"), (model.columns(0..8), "columns 0..8")]
    {
        let error = Own::load_experts(&part, name).unwrap_err().to_string();
        assert!(error.contains(&format!("the {range} cut through a Hadamard block")), "{error}");
    }
    assert!(model.transform(name).unwrap_err().to_string().contains("of their own"));
}
