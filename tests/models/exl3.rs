//! The layers of ExLlamaV3. `tests/golden` compares whole layers with another implementation.

use nibblesmith::formats::{Exl3, Exl3Mul1};
use nibblesmith::{Kernel, TensorScheme, Transform};
use serde_json::{Value, json};

use crate::files::{Tensor, floats, random, save_quantized, tensor, words};
use crate::left_out::assert_left_out;

#[derive(Kernel)]
#[kernel(weights = [exl3])]
#[only(width = 3)]
#[tiling(m = 1)]
struct Trellis;

const SHAPE: [usize; 2] = [256, 384];

fn config() -> Value {
    json!({"quant_method": "exl3", "version": "1.7.4", "bits": 3.1, "head_bits": 6, "calibration": {"rows": 100}})
}

fn trellis(length: usize) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(1);
    let bytes = Vec::from_iter((0..24 * 16 * length * 2).map(|_| rng.u8(..)));
    tensor("a.trellis", "I16", &[24, 16, length], &bytes)
}

fn layer() -> Vec<Tensor> {
    vec![trellis(48), random("a.suh", "F32", &[384]), random("a.svh", "F32", &[256])]
}

fn integers(tensor: &Tensor) -> Vec<i16> {
    tensor.bytes.as_chunks().0.iter().map(|bytes| i16::from_le_bytes(*bytes)).collect()
}

fn unfolded(stored: &[f32], input: &[f32], output: &[f32]) -> Vec<f32> {
    let rotations = Transform::new().input_hadamard(128).output_hadamard(128);
    rotations.input_vector(input).output_vector(output).unfold(stored, SHAPE).unwrap()
}

#[test]
fn a_layer_has_its_codebook_and_its_transform_whole_and_in_ranges() {
    let mut tensors = layer();
    tensors.push(words("a.mul1", &[], &[0x83dc_d12d]));
    let stored =
        Exl3Mul1 { width: 3, scale: 1.0, trellis: &integers(&tensors[0]) }.dequantize(SHAPE);
    let expected = unfolded(&stored.unwrap(), &tensors[1].values(), &tensors[2].values());
    let model = save_quantized(&tensors, config());
    assert!(model.skipped().is_empty(), "{:?}", model.skipped());
    assert!(model.dequantize("a.weight").unwrap() == expected);

    let part = model.rows(128..256).columns(128..384);
    let rows = expected.chunks(384).skip(128).flat_map(|row| &row[128..]);
    let expected = Vec::from_iter(rows.copied());
    assert!(part.dequantize("a.weight").unwrap() == expected);
    let (x, mut y) = (Vec::from_iter((0..256).map(|at| (at % 7) as f32 - 2.5)), [0.0f32; 128]);
    Trellis::load(&part, "a.weight").unwrap().matmul(&x, &mut y).unwrap();
    for (row, y) in expected.chunks(256).zip(y) {
        let terms = || row.iter().zip(&x).map(|(w, x)| w * x);
        assert!((y - terms().sum::<f32>()).abs() <= 1e-4 * terms().map(f32::abs).sum::<f32>());
    }
}

#[test]
fn early_files_have_packed_signs() {
    let signs = [("a.su", 384), ("a.sv", 256)].map(|(name, length)| {
        let signs = Transform::signs(length, length as u64);
        let byte =
            |signs: &[f32]| signs.iter().rfold(0, |byte, sign| byte << 1 | u8::from(*sign < 0.0));
        (tensor(name, "I16", &[length / 16], &Vec::from_iter(signs.chunks(8).map(byte))), signs)
    });
    let tensors = [trellis(48), signs[0].0.clone(), signs[1].0.clone()];
    let stored = Exl3 { width: 3, scale: 1.0, trellis: &integers(&tensors[0]) }.dequantize(SHAPE);
    let expected = unfolded(&stored.unwrap(), &signs[0].1, &signs[1].1);
    assert!(save_quantized(&tensors, config()).dequantize("a.weight").unwrap() == expected);
}

#[test]
fn a_layer_that_is_not_understood_is_left_out_by_name() {
    let narrow = tensor("a.trellis", "I16", &[24, 4, 48], &[0; 24 * 4 * 96]);
    for (changed, reason) in [
        (vec![trellis(40)], "half widths, such as these 2.5 bits"),
        (vec![trellis(144)], "`width` is 9"),
        (vec![trellis(50)], "`trellis` has the shape"),
        (vec![words("a.mcg", &[], &[0x1234_5677])], "the multiplier 0x12345677"),
        (vec![words("a.mcg", &[], &[1]), words("a.mul1", &[], &[1])], "two of EXL3's codebooks"),
        (vec![words("a.mul1", &[2], &[1, 1])], "not one 32-bit integer"),
        (vec![floats("a.svh", &[2], &[1.0, 2.0])], "not a vector of 256 floats"),
        (vec![narrow, random("a.svh", "F32", &[64])], "128"),
    ] {
        let mut tensors = layer();
        tensors.retain(|tensor| changed.iter().all(|other| other.name != tensor.name));
        assert_left_out(&save_quantized(&[tensors, changed].concat(), config()), reason);
    }
    assert_left_out(&save_quantized(&layer()[..2], config()), "no `svh`");
}
