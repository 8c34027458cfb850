//! Ranges of rows and columns, for tensor parallelism.

use std::ops::Range;

use nibblesmith::Kernel;
use nibblesmith::model::Model;
use serde_json::json;

use crate::files::*;
use crate::{Linear, assert_holds, written};

fn cut(whole: &[f32], [n, k]: [usize; 2], rows: &Range<usize>, columns: &Range<usize>) -> Vec<f32> {
    let kept = whole.chunks(k).enumerate().filter(|(row, _)| rows.contains(&(row % n)));
    kept.flat_map(|(_, row)| row[columns.clone()].to_vec()).collect()
}

#[test]
fn any_range_has_the_weights_of_the_whole() {
    let state =
        json!({"shape": [9, 22], "blocksize": 64, "nested_blocksize": 2, "nested_offset": 0.5})
            .to_string();
    let crossing_rows = [
        random("a.weight", "U8", &[99, 1]),
        random("a.weight.absmax", "U8", &[4]),
        random("a.weight.quant_map", "F32", &[16]),
        random("a.weight.nested_absmax", "F32", &[2]),
        random("a.weight.nested_quant_map", "F32", &[256]),
        tensor("a.weight.quant_state.bitsandbytes__nf4", "U8", &[state.len()], state.as_bytes()),
    ];
    let awq = [
        random("a.qweight", "I32", &[96, 3]),
        random("a.qzeros", "I32", &[3, 3]),
        random("a.scales", "F32", &[3, 24]),
    ];
    let bitnet = [random("a.weight", "U8", &[5, 40]), random("a.weight_scale", "F32", &[1])];
    let turned = [random("experts.down_proj", "F32", &[2, 24, 40])];
    let saved = [&gptq()[..], &crossing_rows, &awq, &bitnet, &turned]
        .map(|it| save(it, json!({"hidden_size": 40})));
    let written =
        Vec::from_iter(written::cases().into_iter().map(|(path, _)| Model::open(path).unwrap()));
    let mut rng = fastrand::Rng::with_seed(17);
    for model in written.iter().chain(saved.iter().map(|saved| &saved.0)) {
        let matrix = model.matrices().last().unwrap();
        let (name, shape @ [n, k]) = (matrix.name(), matrix.shape());
        let (whole, block) =
            (model.dequantize(name).unwrap(), if model.gguf().is_some() { 64 } else { 1 });
        for _ in 0..4 {
            let mut range = |count: usize| {
                let start = rng.usize(..count);
                start..rng.usize(start..count) + 1
            };
            let (rows, blocks) = (range(n), range(k / block));
            let columns = blocks.start * block..blocks.end * block;
            let (part, expected) = (
                model.rows(rows.clone()).columns(columns.clone()),
                cut(&whole, shape, &rows, &columns),
            );
            assert!(part.dequantize(name).unwrap() == expected, "{matrix:?} {rows:?} {columns:?}");
            let experts = Linear::load_experts(&part, name).unwrap();
            experts
                .iter()
                .zip(expected.chunks(rows.len() * columns.len()))
                .for_each(|(it, weights)| assert_holds(it, weights));
        }
        assert_eq!(Linear::load_experts(&model.rows(3..3), name).unwrap()[0].shape(), [0, k]);
        assert_eq!(Linear::load_experts(&model.columns(0..0), name).unwrap()[0].shape(), [n, 0]);
    }
}

#[test]
fn a_range_outside_the_matrix_or_within_a_block_is_refused() {
    let model = save_gguf(json!({}), &[tensor("a.weight", "8", &[2, 64], &[0; 136])]);
    for (part, message) in [
        (model.rows(1..3), "has 2 rows"),
        (model.columns(Range { start: 64, end: 32 }), "has 64 columns"),
        (model.experts(0..2), "has 1 experts"),
        (model.columns(16..64), "cut through a block of Q8_0"),
    ] {
        let error = Linear::load(&part, "a.weight").unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
