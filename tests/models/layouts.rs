//! Layers as each writer names and lays them out. The right weights are worked out here.

use nibblesmith::formats::{Awq, Gptq, Q8_0};
use nibblesmith::{ErrorKind, Floats, Kernel, TensorScheme};
use serde_json::{Value, json};

use crate::files::*;
use crate::{Linear, assert_holds, assert_reads};

#[test]
fn fp8_has_its_scales_under_each_name_and_in_each_shape() {
    for (codes, scale, dtype, shape, block, config) in [
        ("a.weight", "a.scale", "F8_E8M0", &[2, 2][..], [128, 128], json!({})),
        ("a.weight", "a.qscale_weight", "F32", &[1], [192, 192], json!({})),
        (
            "a.weight",
            "a.weight_scale",
            "F32",
            &[],
            [192, 192],
            json!({"weight_block_size": [128, 128]}),
        ),
        ("a.weight", "a.weight_scale", "F32", &[192], [1, 192], json!({})),
        (
            "a._weight_qdata",
            "a._weight_scale",
            "F32",
            &[192, 1],
            [1, 192],
            json!({"quant_method": "torchao"}),
        ),
        (
            "a.weight",
            "a.weight_scale_inv",
            "F32",
            &[2, 2],
            [96, 96],
            json!({"weight_block_size": [96, 96]}),
        ),
        ("a.weight", "a.weight_scale_inv", "F32", &[2, 1, 2, 1], [128, 128], json!({})),
        ("a.weight", "a.weight_scale_inv", "F8_E8M0", &[192, 6], [1, 32], json!({})),
    ] {
        let (codes, scale) = (random(codes, "F8_E4M3", &[192, 192]), random(scale, dtype, shape));
        let expected = scaled(&codes.values(), 192, &scale.values(), block);
        let model = save_quantized(&[codes, scale, random("a.input_scale", "F32", &[])], config);
        assert_reads(&model, "a.weight", [192, 192], &expected);
    }
}

#[test]
fn mxfp4_is_read_from_signed_bytes_and_from_blocks() {
    for (codes, dtype, shape, scale, name) in [
        ("e.0.w1.weight", "I8", &[8, 32][..], "e.0.w1.scale", "e.0.w1.weight"),
        ("mlp1_weight.blocks", "U8", &[2, 4, 2, 16], "mlp1_weight.scales", "mlp1_weight"),
    ] {
        let groups = [&shape[..shape.len() / 2], &[2]].concat();
        let (codes, scale) = (random(codes, dtype, shape), random(scale, "F8_E8M0", &groups));
        let expected = scaled(&codes.fp4_values(), 64, &scale.values(), [1, 32]);
        let scale = if dtype == "U8" { scale.retyped("U8") } else { scale };
        let n = groups[groups.len() - 2];
        assert_reads(&save(&[codes, scale], json!({})), name, [n, 64], &expected);
    }
}

#[test]
fn torchao_says_in_the_metadata_whether_its_scales_are_swizzled() {
    let codes = random("a._weight_qdata", "U8", &[128, 64]);
    let scale = random("a._weight_scale", "F8_E8M0", &[128, 4]);
    let tiled = |at: usize| scale.values()[at / 4 % 32 * 16 + at / 128 * 4 + at % 4];
    for (is_swizzled, scales) in [(false, scale.values()), (true, (0..512).map(tiled).collect())] {
        let class = json!({"_type": "MXTensor", "_data": {"is_swizzled_scales": is_swizzled}});
        let file =
            safetensors(&[codes.clone(), scale.clone()], json!({"a.weight": class.to_string()}));
        let expected = scaled(&codes.fp4_values(), 128, &scales, [1, 32]);
        assert_reads(
            &save_files(&[("model.safetensors", &file)]),
            "a.weight",
            [128, 128],
            &expected,
        );
    }
}

#[test]
fn int8_is_read_by_rows_by_groups_and_as_bitsandbytes_has_it() {
    let codes = random("a.weight", "I8", &[8, 64]);
    let peaks = random("a.SCB", "F32", &[8]);
    let expected = scaled(
        &codes.values(),
        64,
        &Vec::from_iter(peaks.values().iter().map(|it| it / 127.0)),
        [1, 64],
    );
    let model =
        save(&[codes.clone(), peaks, tensor("a.weight_format", "U8", &[], &[0])], json!({}));
    assert_reads(&model, "a.weight", [8, 64], &expected);
    for groups in [1, 4] {
        let scales = random("a.weight_scale", "F32", &[8, groups]);
        let zeros = random("a.weight_zero_point", "I8", &[8, groups]);
        let centred = codes
            .values()
            .into_iter()
            .enumerate()
            .map(|(at, code)| code - zeros.values()[at * groups / 64]);
        let expected = scaled(&Vec::from_iter(centred), 64, &scales.values(), [1, 64 / groups]);
        assert_reads(
            &save(&[codes.clone(), scales, zeros], json!({})),
            "a.weight",
            [8, 64],
            &expected,
        );
    }
}

#[test]
fn bitnets_scale_divides_unless_its_class_says_otherwise() {
    let bytes = [0b10_01_00_10, 0b00_00_10_01].map(|byte| [byte; 32]).concat();
    let tensors =
        [tensor("a.weight", "U8", &[2, 32], &bytes), floats("a.weight_scale", &[1], &[4.0])];
    let auto = json!({"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "offline"});
    for (config, scale) in [(Value::Null, 0.25), (auto, 4.0)] {
        let rows = [1.0, 0.0, -1.0, 1.0, 0.0, -1.0, 1.0, -1.0].map(|level| [level * scale; 32]);
        assert_reads(&save_quantized(&tensors, config), "a.weight", [8, 32], rows.as_flattened());
    }
}

#[test]
fn gptqs_first_format_is_read_as_its_writer_reads_it() {
    let zeros = |stored: u32, mut config: Value| {
        config["bits"] = 4.into();
        let tensors = [
            words("a.qweight", &[4, 8], &[0; 32]),
            words("a.qzeros", &[1, 1], &[stored]),
            floats("a.scales", &[1, 8], &[-1.0; 8]),
        ];
        let weights = save_quantized(&tensors, config).dequantize("a.qweight").unwrap();
        Vec::from_iter(weights.chunks(32).take(3).map(|row| row[0]))
    };
    let by = |writer: &str| json!({"quant_method": "gptq", "meta": {"quantizer": ["optimum:1.24", writer]}});
    assert_eq!(zeros(0x7777_74f2, by("gptqmodel:2.0")), [3.0, 0.0, 6.0]);
    assert_eq!(zeros(0x7777_74f2, json!({"group_size": -1})), [3.0, 0.0, 6.0]);
    assert_eq!(zeros(0x7777_74f2, by("auto_gptq:0.7.1")), [3.0, 0.0, 5.0]);
    assert_eq!(zeros(0x7777_74f2, json!({"checkpoint_format": "gptq_v2"})), [2.0, 15.0, 4.0]);
    let auto_round = |packing| json!({"quant_method": "auto-round", "packing_format": packing});
    assert_eq!(zeros(0x7777_7452, auto_round("auto_round:auto_gptq")), [3.0, 6.0, 5.0]);
    assert_eq!(zeros(0x7777_7452, auto_round("auto_round")), [2.0, 5.0, 4.0]);

    // Three bits wrap around, also in the zero point that lies in two words.
    let tensors = [
        words("a.qweight", &[3, 32], &[0; 96]),
        words("a.qzeros", &[1, 3], &[0b01 << 30 | 0b010_111, 1, 0]),
        floats("a.scales", &[1, 32], &[-1.0; 32]),
    ];
    let weights = save_quantized(&tensors, json!({"bits": 3})).dequantize("a.weight").unwrap();
    assert_eq!([0, 1, 2, 10, 11].map(|row| weights[32 * row]), [0.0, 3.0, 1.0, 6.0, 1.0]);
}

#[test]
fn a_layer_has_the_width_among_the_configs_that_fits_it() {
    let config =
        json!({"quant_method": "gptq", "bits": 8, "dynamic": {"+:a": {"bits": 4}, "-:b": {}}});
    let whole = save_quantized(&gptq(), json!({"bits": 4})).dequantize("a.weight").unwrap();
    assert_reads(&save_quantized(&gptq(), config), "a.weight", [16, 64], &whole);

    // Ten codes of 3 bits to a word, and as many zero points.
    let tensors = [
        words("a.weight_packed", &[11, 4], &[0o7_654_321_076; 44]),
        floats("a.weight_scale", &[11, 1], &[1.0; 11]),
        words("a.weight_zero_point", &[2, 1], &[0o4_444_444_441, 2]),
        words("a.weight_shape", &[2], &[11, 32]),
    ];
    let group =
        |bits| json!({"weights": {"num_bits": bits, "symmetric": false, "strategy": "channel"}});
    let model = save_quantized(&tensors, json!({"config_groups": {"a": group(3), "b": group(8)}}));
    let zero = |row| [1.0, 4.0, 2.0][usize::from(row > 0) + usize::from(row > 9)];
    let expected =
        (0..11 * 32).map(|at| [6, 7, 0, 1, 2, 3, 4, 5, 6, 7][at % 32 % 10] as f32 - zero(at / 32));
    assert_reads(&model, "a.weight", [11, 32], &Vec::from_iter(expected));
}

#[test]
fn gpt2s_layers_are_turned_with_its_config_or_without() {
    let tensors = [
        random("h.0.mlp.c_fc.weight", "F32", &[8, 32]),
        random("h.0.mlp.c_fc.bias", "F32", &[32]),
        random("h.0.attn.c_proj.weight", "F32", &[8, 8]),
    ];
    for config in [json!({"model_type": "gpt2"}), json!({})] {
        let model = save(&tensors, config);
        assert_reads(&model, &tensors[0].name, [32, 8], &transposed(&tensors[0].values(), [8, 32]));
        assert_reads(&model, &tensors[2].name, [8, 8], &transposed(&tensors[2].values(), [8, 8]));
    }
    let linear = [random("h.0.mlp.c_fc.weight", "F32", &[32, 8]), tensors[1].clone()];
    assert_reads(&save(&linear, json!({})), &linear[0].name, [32, 8], &linear[0].values());
}

#[test]
fn mlx_keeps_the_config_of_a_model_whose_conventions_it_changes() {
    let by_mlx = |tensors: &[Tensor], model_type: &str| {
        let config =
            json!({"model_type": model_type, "quantization": {"bits": 4, "group_size": 64}});
        let file = safetensors(tensors, json!({"format": "mlx"}));
        save_files(&[("model.safetensors", &file), ("config.json", config.to_string().as_bytes())])
    };
    let square = [random("h.0.attn.c_proj.weight", "F32", &[8, 8])];
    assert_reads(&by_mlx(&square, "gpt2"), &square[0].name, [8, 8], &square[0].values());
    let ternary =
        [tensor("a.weight", "U8", &[1, 32], &[0xaa; 32]), floats("a.weight_scale", &[1], &[4.0])];
    assert_reads(&by_mlx(&ternary, "bitnet"), "a.weight", [4, 32], &[4.0; 128]);
    assert!(by_mlx(&ternary, "llama").skipped()[0].reason().contains("multiplies or divides"));

    let layer = |groups| {
        let ones = |name, value| floats(name, &[1, groups], &vec![value; groups]);
        [
            tensor("up_proj.weight", "U32", &[1, 32], &[1; 128]),
            ones("up_proj.scales", 1.0),
            ones("up_proj.biases", 0.0),
        ]
    };
    let own = json!({"bits": 4, "group_size": 32, "mode": "mxfp4", "up_proj": {"bits": 8}});
    assert_reads(
        &save(&layer(2), json!({"quantization": own})),
        "up_proj.weight",
        [1, 128],
        &[1.0; 128],
    );
    let unnamed = json!({"hidden_size": 128, "quantization": {"bits": 4, "group_size": 64}});
    assert!(save(&layer(4), unnamed).skipped()[0].reason().contains("another K"));
}

#[test]
fn awqs_activation_function_divides_the_input_of_the_down_projection() {
    let tensors = [
        words("mlp.c_proj.qweight", &[32, 1], &[0x1111_1111; 32]),
        words("mlp.c_proj.qzeros", &[1, 1], &[0]),
        floats("mlp.c_proj.scales", &[1, 8], &[1.0; 8]),
        floats("mlp.act.scales", &[32], &[4.0; 32]),
    ];
    let model = save_quantized(&tensors, json!({"quant_method": "awq"}));
    assert_reads(&model, "mlp.c_proj.weight", [8, 32], &[0.25; 256]);
}

#[test]
fn an_index_of_shards_that_are_gone_gives_way_to_those_that_are_there() {
    let shard = |name| safetensors(&[random(name, "F32", &[2, 2])], json!({}));
    let model = save_files(&[
        (
            "model.safetensors.index.json",
            br#"{"weight_map": {"a.weight": "model-00001-of-00005.safetensors"}}"#,
        ),
        ("model-00001-of-00002.safetensors", &shard("a.weight")),
        ("model-00002-of-00002.safetensors", &shard("b.weight")),
    ]);
    assert_eq!(model.matrices().len(), 2);
}

#[test]
fn every_layer_and_embedding_is_a_matrix_and_other_tensors_are_read_by_name() {
    let matrices = [
        "embed.weight",
        "l.0.conv.in_proj.weight",
        "vision_tower.fc1.weight",
        "l.0.attn.in_proj_weight",
    ];
    let others =
        [("l.0.conv.conv.weight", &[4, 1, 3][..]), ("l.0.A_log", &[4, 2]), ("norm.weight", &[4])];
    let shapes = matrices.map(|name| (name, &[4, 32][..])).into_iter().chain(others);
    let tensors = Vec::from_iter(shapes.map(|(name, shape)| random(name, "F32", shape)));
    let model = save(&tensors, json!({"hidden_size": 32}));
    assert_eq!(Vec::from_iter(model.matrices().iter().map(|it| it.name())), matrices);
    assert_eq!(
        Vec::from_iter(model.skipped().iter().map(|it| it.name())),
        [others[0].0, others[1].0]
    );
    for tensor in &tensors {
        assert_eq!(model.dequantize(&tensor.name).unwrap(), tensor.values());
        assert_eq!(model.read_tensor(&tensor.name).unwrap(), tensor.bytes);
    }
    assert_eq!(model.rows(1..3).dequantize("norm.weight").unwrap(), tensors[6].values()[1..3]);
    assert!(model.skipped().iter().all(|skipped| !skipped.is_of_unknown_layer()));
    assert_eq!(model.config().unwrap()["hidden_size"], 32);
    let error = Linear::load(&model, others[0].0).unwrap_err().to_string();
    assert!(error.ends_with("is left out: it is the filter of a convolution"), "{error}");
}

#[test]
fn a_list_packs_the_struct_of_any_of_its_tensor_schemes() {
    #[derive(Kernel)]
    #[kernel(weights = [Q8_0, Gptq, Awq])]
    #[only(width = 2, block = 32)]
    struct Few;

    let (qweight, qzeros) = (&[0x9999_9999, 0xaaaa_aaaa], &[0x8888_8888]);
    let awq = Awq { group: 128, qweight, qzeros, scales: Floats::F32(&[0.5; 8]) };
    assert_holds(&Few::pack_tensors(awq, [8, 2]).unwrap(), &awq.dequantize([8, 2]).unwrap());
    assert!(Few::supports("gptq") && Few::pack_as("q8_0", &[0; 34], [1, 32]).is_ok());
    assert!(
        Few::pack_as("awq", &[0; 34], [1, 32]).unwrap_err().to_string().contains("`pack_tensors`")
    );

    let codes = [random("a.weight", "F8_E4M3", &[1, 32]), random("a.weight_scale", "F32", &[1])];
    let eight = [
        random("a.qweight", "I32", &[8, 4]),
        random("a.qzeros", "I32", &[1, 1]),
        random("a.scales", "F32", &[1, 4]),
    ];
    for (tensors, message) in
        [(&codes[..], "named \"Fp8Block\"; it has Q8_0, Gptq, Awq"), (&eight, "`width = 8,")]
    {
        let model = save_quantized(tensors, json!({"bits": 8}));
        let error = Few::load(&model, "a.weight").unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(message),
            "{error}"
        );
        assert!(!Few::supports(&model.matrices()[0]));
    }
}
