//! Stacks of experts: their order of axes, their scales, and loading them.

use std::io::Cursor;

use nibblesmith::formats::Q8_0;
use nibblesmith::gguf::Gguf;
use nibblesmith::{Context, Kernel, Scheme};
use serde_json::json;

use crate::files::*;
use crate::{Linear, assert_holds, assert_reads, rows};

const UP: &str = "l.0.mlp.experts.gate_up_proj";
const DOWN: &str = "l.0.mlp.experts.down_proj";

#[test]
fn the_sizes_of_a_model_tell_which_way_its_fused_experts_lie() {
    let sized = |ty| json!({"model_type": ty, "text_config": {"hidden_size": 32}});
    // With 16 or 32 between the projections, one of the two is square.
    for (inner, config) in
        [(8, sized("qwen3_vl_moe")), (16, sized("gpt_oss")), (32, sized("new")), (8, json!({}))]
    {
        for is_turned in [false, true] {
            let shapes = [(UP, [2 * inner, 32]), (DOWN, [32, inner])];
            let stored = |[n, k]: [usize; 2]| if is_turned { [k, n] } else { [n, k] };
            let tensors = shapes
                .map(|(name, shape)| random(name, "F32", &[&[3], &stored(shape)[..]].concat()));
            let model = save(&tensors, config.clone());
            for ((name, shape), tensor) in shapes.into_iter().zip(&tensors) {
                let values = tensor.values();
                assert_reads(
                    &model,
                    name,
                    shape,
                    &if is_turned { transposed(&values, stored(shape)) } else { values },
                );
            }
        }
    }
    let square = [random(UP, "F32", &[2, 32, 32])];
    assert!(save(&square, sized("qwen3_vl_moe")).skipped()[0].reason().contains("which dimension"));
    assert_reads(
        &save(&square, sized("llama4")),
        UP,
        [32, 32],
        &transposed(&square[0].values(), [32, 32]),
    );
    // MLX's conversion of such a model has linear layers.
    for name in ["l.0.mlp.experts.down_proj.weight", "l.0.block_sparse_moe.input_linear.weight"] {
        let linear = [random(name, "F32", &[2, 32, 32])];
        assert_reads(&save(&linear, sized("gpt_oss")), name, [32, 32], &linear[0].values());
    }
}

#[test]
fn fused_experts_of_fp8_are_read_either_way() {
    let codes = random(UP, "F8_E4M3", &[2, 256, 128]);
    let scale = random(&format!("{UP}_scale_inv"), "F32", &[2, 2, 1]);
    let stored = scaled(&codes.values(), 128, &scale.values(), [128, 128]);
    let tensors = [codes, scale, random(&format!("{UP}_bias"), "F32", &[2, 256])];
    assert_reads(&save(&tensors, json!({})), UP, [256, 128], &stored);
    assert_reads(
        &save(&tensors, json!({"hidden_size": 256})),
        UP,
        [128, 256],
        &transposed(&stored, [256, 128]),
    );
}

#[test]
fn a_scale_for_each_output_of_turned_experts_is_a_row_or_a_column() {
    let codes = random(DOWN, "F8_E4M3", &[1, 64, 32]);
    for (suffix, shape) in [("_scale", [1, 32, 1]), ("_weight_scale", [1, 1, 32])] {
        let scale = random(&format!("{DOWN}{suffix}"), "F32", &shape);
        let expected = scaled(&transposed(&codes.values(), [64, 32]), 64, &scale.values(), [1, 64]);
        assert_reads(
            &save(&[codes.clone(), scale], json!({"hidden_size": 32})),
            DOWN,
            [32, 64],
            &expected,
        );
    }
}

#[test]
fn each_expert_of_a_gguf_stack_has_its_own_scale() {
    for n in [5, 16] {
        let bytes = Q8_0::quantize(&random("", "F32", &[3 * n, 32]).values(), [3 * n, 32]).unwrap();
        let scales = [0.5, 1.0, -4.0];
        let expected =
            scaled(&Q8_0::dequantize(&bytes, [3 * n, 32]).unwrap(), 32, &scales, [n, 32]);
        let tensors = [
            tensor("up_exps.weight", "8", &[3, n, 32], &bytes),
            floats("up_exps.scale", &[3], &scales),
            floats("up_exps.input_scale", &[3], &[9.0; 3]),
        ];
        let model = save_gguf(json!({}), &tensors);
        assert_reads(&model, "up_exps.weight", [n, 32], &expected);
        assert!(
            Linear::load(&model, "up_exps.weight")
                .unwrap_err()
                .to_string()
                .contains("`load_experts`")
        );
        assert_holds(
            &Linear::load(&model.experts(2..3), "up_exps.weight").unwrap(),
            &expected[64 * n..],
        );

        let file = std::sync::Arc::new(Gguf::read(Cursor::new(gguf(json!({}), &tensors))).unwrap());
        assert_holds(&Linear::load(&file, "up_exps.weight").unwrap(), &expected);
        assert_holds(
            &Linear::load_experts(&file, "up_exps.weight").unwrap()[0],
            &expected[..32 * n],
        );
    }
}

#[test]
fn a_star_stands_for_the_number_of_each_expert() {
    let expert = |index: usize| {
        let named = move |tensor: Tensor| Tensor {
            name: tensor.name.replace("a.", &format!("experts.{index}.up.")),
            ..tensor
        };
        let mut tensors = gptq();
        tensors[0].bytes.rotate_left(4 * index);
        tensors.into_iter().map(named)
    };
    let model = save(&Vec::from_iter((0..12).flat_map(expert)), json!({}));
    let experts = Linear::load_experts(&model, "experts.*.up.weight").unwrap();
    let all = model.dequantize("experts.*.up.weight").unwrap();
    assert_eq!(all, Vec::from_iter(experts.iter().flat_map(rows)));
    assert_eq!(all[10 * 1024..][..1024], model.dequantize("experts.10.up.weight").unwrap());
    assert_eq!(Linear::load_experts(&model.experts(4..6), "experts.*.up.weight").unwrap().len(), 2);

    let (x, mut y, mut alone) = ([1.0; 64], [0.0; 32], [0.0; 16]);
    Context::new().matmul_experts(&experts, &[3, 11], &x, &mut y).unwrap();
    experts[11].matmul(&x, &mut alone).unwrap();
    assert_eq!(y[16..], alone);

    let gap = save(&Vec::from_iter([0, 2].into_iter().flat_map(expert)), json!({}));
    let error = Linear::load_experts(&gap, "experts.*.up.weight").unwrap_err();
    assert_eq!(error.to_string(), "the model has no matrix \"experts.1.up.weight\"");
}

#[test]
fn the_experts_of_a_token_are_found_under_each_name() {
    let count = |config| save(&[], config).experts_per_token();
    for key in ["top_k_experts", "moe_k", "moe_topk", "moe_top_k", "num_experts_per_token"] {
        assert_eq!(
            [count(json!({key: 2})), count(json!({"text_config": {key: [3, 3]}}))],
            [Some(2), Some(3)]
        );
    }
    assert_eq!([count(json!({"top_k": 50})), count(json!({"moe_topk": [1, 2]}))], [None; 2]);
}
