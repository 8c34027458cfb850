//! Quantized safetensors checkpoints, made of the golden data's tensors under their usual names.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::model::cases;
use crate::safetensors::{Tensor, file};
use crate::sandbox::{QUICK, Sandbox};

struct Golden {
    header: Map<String, Value>,
    data: Vec<u8>,
}

impl Golden {
    fn read(name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/golden/checkpoints");
        let bytes = std::fs::read(folder.join(format!("{name}.safetensors"))).unwrap();
        let end = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        Self { header: serde_json::from_slice(&bytes[8..end]).unwrap(), data: bytes[end..].into() }
    }

    /// The tensor `from`, as the layer's `suffix`.
    fn tensor(&self, from: &str, suffix: &str) -> Tensor {
        let entry = &self.header[from];
        let numbers = |key: &str| serde_json::from_value::<Vec<usize>>(entry[key].clone()).unwrap();
        let (dtype, range) = (entry["dtype"].as_str().unwrap(), numbers("data_offsets"));
        let bytes = self.data[range[0]..range[1]].into();
        (format!("layers.0.up{suffix}"), dtype.to_owned().leak(), numbers("shape"), bytes)
    }

    fn parameter(&self, key: &str) -> Value {
        let text = self.header["__metadata__"]["params"].as_str().unwrap();
        serde_json::from_str::<Value>(text).unwrap()[key].clone()
    }

    /// A model folder. Each of `names` is a suffix, after the golden tensor's name if that differs.
    fn write(&self, sandbox: &Sandbox, names: &str, config: Value) {
        let pair = |name: &str| match name.split_once('=') {
            Some((from, suffix)) => self.tensor(from, suffix),
            None => self.tensor(name, &format!(".{name}")),
        };
        let tensors = Vec::from_iter(names.split(' ').map(pair));
        sandbox.write("m/model.safetensors", file(&tensors));
        sandbox.write("m/config.json", json!({"quantization_config": config}).to_string());
    }
}

const GPTQ: &str = "qweight qzeros scales g_idx";

#[test]
fn each_librarys_layer_decodes_to_its_golden_weights() {
    let sandbox = Sandbox::without_rustc();
    let bitsandbytes = |names: &str| {
        String::from("weight")
            + &String::from_iter(names.split(' ').map(|it| format!(" {it}=.weight.{it}")))
    };
    let plain = bitsandbytes("absmax quant_map quant_state.bitsandbytes__nf4");
    let nested = bitsandbytes(
        "absmax quant_map nested_absmax nested_quant_map quant_state.bitsandbytes__fp4",
    );
    // An error is a fingerprint of the weights, if it is taken in the same way.
    let error = |model: &str| {
        sandbox.run(&format!("explain q4_0 {model} --json")).json().remove(0)["rmse"].clone()
    };
    for (name, tensors) in [
        ("gptq3_act_order", GPTQ),
        ("awq_group32", "qweight qzeros scales"),
        ("bnb_nf4", &plain),
        ("bnb_fp4_nested", &nested),
        ("mlx5_bf16", "weight scales biases"),
        (
            "pack_quantized3_zero_points",
            "weight_packed weight_scale weight_zero_point weight_shape",
        ),
        ("fp8_block_128x128", "qdata=.weight scale=.weight_scale_inv"),
        ("fp8_block_row", "qdata=.weight scale=.weight_scale"),
        ("mxfp4_e2m1", "qdata=.weight_packed scale=.weight_scale"),
        ("nvfp4_two_level", "qdata=.weight scale=.weight_scale per_tensor_scale=.weight_scale_2"),
    ] {
        let golden = Golden::read(name);
        let config =
            json!({"bits": golden.parameter("bits"), "group_size": golden.parameter("group")});
        golden.write(&sandbox, tensors, config);
        sandbox.write("floats.safetensors", file(&[golden.tensor("y", ".weight")]));
        let expected = error("floats.safetensors");
        assert!(error("m") == expected && expected.as_f64().unwrap() > 0.0, "{name}");
    }
}

#[test]
fn gptq_is_tuned_in_its_own_format_and_a_layer_that_does_not_fit_is_named() {
    let sandbox = Sandbox::new();
    Golden::read("gptq4_act_order").write(&sandbox, GPTQ, json!({"quant_method": "gptq"}));
    sandbox.run(&format!("tune m {QUICK}")).succeeds();
    let cases = cases(&sandbox);
    assert!(cases.len() == 2 && cases[0].starts_with("gptq:group="), "{cases:?}");
    assert!(sandbox.sql("SELECT variant FROM failures").is_empty());

    let golden = Golden::read("gptq4_act_order");
    golden.write(&sandbox, "qweight qzeros qzeros=.scales g_idx", Value::Null);
    sandbox.run(&format!("tune m {QUICK}")).fails(1, "layers.0.up.qweight");
}
