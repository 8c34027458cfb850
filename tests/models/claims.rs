//! Users' schemes in model files.

use nibblesmith::gguf::Gguf;
use nibblesmith::model::Model;
use nibblesmith::{Floats, Kernel, Scheme, f16};
use serde_json::json;

use crate::files::*;
use crate::{Linear, assert_holds};

#[derive(Scheme, Clone, Copy)]
#[scheme(block = 4, value = d * e * q[i], gguf = 900)]
#[row(e: f32)]
#[repr(C)]
struct Tiny {
    d: f16,
    q: [i8; 4],
}

#[derive(Scheme)]
#[scheme(g = k / group, value = gain * scales[g][n] * (q - bias))]
#[unpack(q: u4 = bits(codes[n], 4 * k))]
#[checkpoint(quant_method = "mine", codes = "w.q", group = "group_length", bias = 8, ignore = ["seed"])]
struct Mine<'a> {
    group: usize,
    #[one_of(0, 8)]
    bias: u8,
    gain: f32,
    #[shape(N, K / 2)]
    codes: &'a [u8],
    #[shape(G, N)]
    scales: Floats<'a>,
}

#[derive(Kernel)]
#[kernel(weights = [Tiny, Mine])]
#[tiling(m = 1)]
struct Own;

#[test]
fn a_block_scheme_claims_a_type_id() {
    let values = random("", "F32", &[3, 8]).values();
    let bytes = Tiny::quantize(&values, [3, 8]).unwrap();
    let expected = Tiny::dequantize(&bytes, [3, 8]).unwrap();
    let tensors =
        [tensor("a.weight", "900", &[3, 8], &bytes), tensor("b.weight", "900", &[3, 8], &[0; 96])];
    let saved = save_gguf(json!({}), &tensors);
    assert!(
        saved.matrices().is_empty()
            && Linear::load(&saved, "a.weight").is_err()
            && Own::supports(900)
    );
    assert_holds(&Own::load(&saved, "a.weight").unwrap(), &expected);
    assert_holds(
        &Own::load(&Gguf::open(saved.1.path().join("model.gguf")).unwrap(), "a.weight").unwrap(),
        &expected,
    );
    assert!(Own::load(&saved, "b.weight").unwrap_err().to_string().contains("but the file has 96"));

    let model = Model::open_for::<Own>(saved.1.path()).unwrap();
    assert_eq!(model.matrices()[0].shape(), [3, 8]);
    assert_eq!(model.rows(1..2).columns(4..8).dequantize("a.weight").unwrap(), expected[12..16]);
}

#[test]
fn a_tensor_scheme_claims_the_tensors_of_its_method() {
    let (codes, scales) = (random("a.w.q", "U8", &[6, 32]), random("a.scales", "F32", &[2, 6]));
    let levels = Vec::from_iter(
        codes
            .bytes
            .iter()
            .flat_map(|byte| [byte & 15, byte >> 4])
            .map(|q| 2.0 * (f32::from(q) - 8.0)),
    );
    let expected = scaled(&levels, 64, &transposed(&scales.values(), [2, 6]), [1, 32]);
    let tensors = [codes, scales, floats("a.gain", &[], &[2.0]), words("a.seed", &[], &[1])];
    let saved =
        save_quantized(&tensors, json!({"quant_method": "mine", "group_length": 32, "seed": 1}));
    assert!(saved.matrices().is_empty());
    assert_holds(&Own::load(&saved, "a.weight").unwrap(), &expected);
    let model = Model::open_for::<Own>(saved.1.path()).unwrap();
    assert_eq!(
        (model.matrices()[0].shape(), model.matrices()[0].format()),
        ([6, 64], "mine".into())
    );
    assert!(model.skipped().is_empty() && model.dequantize("a.weight").unwrap() == expected);

    for (config, message) in [
        (json!({"quant_method": "other", "group_length": 32}), "no matrix"),
        (json!({"quant_method": "mine"}), "no number `group_length`"),
        (json!({"quant_method": "mine", "group_length": 16}), "has the shape"),
        (json!({"quant_method": "mine", "group_length": 32, "turn": 1}), "setting \"turn\""),
    ] {
        let error = Own::load(&save_quantized(&tensors, config), "a.weight").unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}
