//! Layers with seeded faults are read or left out, and nothing panics.

use nibblesmith::Kernel;
use serde_json::{Value, json};

use crate::files::*;
use crate::{Linear, rows};

const SUFFIXES: &str = ".weight .qweight .qzeros .scales .biases .g_idx .weight_packed .weight_scale \
    .weight_shape .weight_zero_point .weight_g_idx .weight_scale_2 .SCB .scale ._weight_qdata \
    ._weight_scale _blocks _scales _scale_inv .weight.absmax .global_scale";
const TYPES: [&str; 7] = ["F32", "I32", "U32", "U8", "I8", "F8_E4M3", "F8_E8M0"];

fn layers() -> Vec<Vec<Tensor>> {
    let layer = |parts: &[(&str, &'static str, &[usize])]| {
        parts
            .iter()
            .map(|(suffix, dtype, shape)| random(&format!("a{suffix}"), dtype, shape))
            .collect()
    };
    let mut packed: Vec<_> = layer(&[
        (".weight_packed", "I32", &[8, 4]),
        (".weight_scale", "F32", &[8, 1]),
        (".weight_zero_point", "I8", &[8, 1]),
    ]);
    packed.push(words("a.weight_shape", &[2], &[8, 32]));
    vec![
        gptq(),
        packed,
        layer(&[
            (".qweight", "I32", &[32, 1]),
            (".qzeros", "I32", &[1, 1]),
            (".scales", "F32", &[1, 8]),
        ]),
        layer(&[
            (".weight", "U32", &[8, 4]),
            (".scales", "F32", &[8, 1]),
            (".biases", "F32", &[8, 1]),
        ]),
        layer(&[(".weight", "F8_E4M3", &[8, 32]), (".weight_scale", "F32", &[8, 1])]),
        layer(&[
            (".weight", "U8", &[8, 16]),
            (".weight_scale", "F8_E4M3", &[8, 2]),
            (".weight_scale_2", "F32", &[]),
        ]),
        layer(&[("_blocks", "U8", &[2, 8, 1, 16]), ("_scales", "U8", &[2, 8, 1])]),
        layer(&[
            (".experts.up_proj", "F8_E4M3", &[2, 8, 32]),
            (".experts.up_proj_scale", "F32", &[2, 1, 32]),
        ]),
    ]
}

#[test]
fn no_layer_makes_the_reader_panic() {
    let (layers, mut outcomes) = (layers(), [0; 2]);
    for seed in nibblesmith_check::seeds(0..1500) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut tensors = rng.choice(&layers).unwrap().clone();
        for _ in 0..rng.usize(..3) {
            let Tensor { mut name, mut dtype, mut shape, .. } =
                tensors.swap_remove(rng.usize(..tensors.len()));
            let size = rng.choice([0, 1, 1, 2, 3, 8, 32]).unwrap();
            match rng.u8(..6) {
                0 => {
                    name = format!("a{}", rng.choice(Vec::from_iter(SUFFIXES.split(' '))).unwrap())
                }
                1 => dtype = rng.choice(TYPES).unwrap(),
                2 => shape.insert(rng.usize(..=shape.len()), size),
                3 => shape.reverse(),
                4 => _ = shape.pop(),
                _ => shape.iter_mut().take(1).for_each(|first| *first = size),
            }
            tensors.retain(|tensor| tensor.name != name);
            tensors.push(random(&name, dtype, &shape));
        }
        let mut number = || {
            rng.choice([
                json!(4),
                json!(4),
                json!(32),
                json!(32),
                json!(0),
                json!(-1),
                json!(3),
                json!(u64::MAX),
                json!("4"),
                Value::Null,
            ])
            .unwrap()
        };
        let weights = json!({"num_bits": number(), "group_size": number()});
        let settings = json!({"bits": number(), "group_size": number(), "weight_block_size": [number(), number()], "config_groups": {"a": {"weights": weights}}});
        let model = save(&tensors, json!({"quantization_config": settings, "hidden_size": 8}));
        for matrix in model.matrices() {
            let (weights, packed) =
                (model.dequantize(matrix.name()), Linear::load_experts(&model, matrix.name()));
            assert_eq!(weights.is_ok(), packed.is_ok(), "seed {seed}");
            let Ok((weights, packed)) = weights.and_then(|weights| Ok((weights, packed?))) else {
                continue;
            };
            let same = |(a, b): (f32, f32)| a == b || a.is_nan() && b.is_nan();
            assert!(weights.into_iter().zip(packed.iter().flat_map(rows)).all(same), "seed {seed}");
        }
        outcomes[usize::from(model.matrices().is_empty())] += 1;
    }
    assert!(outcomes.iter().all(|count| *count > 0), "{outcomes:?}");
}
