//! GGUF files with the types of ik_llama.cpp and of Bonsai 2.

use nibblesmith::Kernel;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::assert_holds;
use crate::files::{save_gguf, tensor};

#[derive(Kernel)]
#[kernel(weights = [ik, bonsai])]
#[tiling(m = 1)]
struct Forks;

/// Checks a matrix of the type `id` as a whole, in a range, and as two experts.
fn assert_loads(name: &str, id: u32, bytes: &[u8], [n, k]: [usize; 2], expected: &[f32]) {
    let dtype = id.to_string().leak();
    let tensors = [("a.weight", &[n, k][..]), ("b.weight", &[2, n / 2, k])];
    let model = save_gguf(json!({}), &tensors.map(|(it, shape)| tensor(it, dtype, shape, bytes)));
    let described = model.gguf().unwrap().tensor("a.weight").unwrap();
    assert_eq!((described.type_name(), described.byte_range().count()), (Some(name), bytes.len()));

    let weights = model.dequantize("a.weight").unwrap();
    let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-6 * b.abs();
    assert!(weights.len() == n * k && weights.iter().zip(expected).all(is_near), "{name}");
    assert_holds(&Forks::load(&*model, "a.weight").unwrap(), &weights);
    assert_holds(&Forks::pack_as(id, bytes, [n, k]).unwrap(), &weights);
    assert_holds(&Forks::load_experts(&*model, "b.weight").unwrap()[1], &weights[n / 2 * k..]);

    let part = model.rows(1..n).columns(256..k);
    let cut = Vec::from_iter(weights.chunks(k).skip(1).flat_map(|row| &row[256..]).copied());
    assert!(part.dequantize("a.weight").unwrap() == cut, "{name}");
    assert_holds(&Forks::load(&part, "a.weight").unwrap(), &cut);
}

#[test]
fn each_type_of_ik_loads_with_the_weights_that_it_decodes_there() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/ik");
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = Vec::from_iter(
        paths.filter(|path| path.to_str().unwrap().ends_with("_random.safetensors")),
    );
    assert_eq!(paths.len(), Forks::specs().len() - 2);
    for file in paths.iter().map(|path| std::fs::read(path).unwrap()) {
        let (_, header) = SafeTensors::read_metadata(&file).unwrap();
        let params: Value = header.metadata().as_ref().unwrap()["params"].parse().unwrap();
        let tensors = SafeTensors::deserialize(&file).unwrap();
        let [data, y] = ["data", "y"].map(|name| tensors.tensor(name).unwrap());
        let weights =
            Vec::from_iter(y.data().as_chunks().0.iter().copied().map(f32::from_le_bytes));
        let (name, id) = (params["format"].as_str().unwrap(), params["type_id"].as_u64().unwrap());
        assert_loads(name, id as u32, data.data(), y.shape().try_into().unwrap(), &weights);
    }
}

/// No other implementation was at hand, so these weights follow the formats' definitions.
#[test]
fn each_type_of_bonsai_loads_with_the_weights_of_its_definition() {
    let two_bits = |codes: &[u8], i: usize| u32::from(codes[i / 4] >> (2 * (i % 4)) & 3);
    let digit = |codes: &[u8], i: usize| {
        let (byte, place) = match i {
            ..80 => (i % 16, i / 16),
            80..120 => (16 + (i - 80) % 8, (i - 80) / 8),
            _ => (24 + (i - 120) % 2, (i - 120) / 2),
        };
        u32::from(codes[byte]) * 3u32.pow(place as u32) % 256 * 3 / 256
    };
    type Code = fn(&[u8], usize) -> u32;
    let formats: [(_, _, _, Code); 2] = [("pq2_0", 142, 32, two_bits), ("ptq1_0", 143, 26, digit)];
    let mut rng = fastrand::Rng::with_seed(1);
    for (name, id, length, code) in formats {
        let (mut bytes, mut weights) = (Vec::new(), Vec::new());
        for scale in (1..=16).map(|block| nibblesmith::f16::from_f32(block as f32 / 8.0)) {
            let codes = Vec::from_iter((0..length).map(|_| rng.u8(..)));
            weights.extend((0..128).map(|i| scale.to_f32() * (code(&codes, i) as f32 - 1.0)));
            let scale = &scale.to_le_bytes()[..];
            bytes.extend(if id == 142 { [scale, &codes] } else { [&codes, scale] }.concat());
        }
        assert_loads(name, id, &bytes, [4, 512], &weights);
    }
}

#[test]
fn interleaved_rows_and_reused_ids_are_left_out_by_name() {
    for (id, bytes, reason) in [
        ("339", 16 * 144, "iq4_k_r4"),
        ("339", 16 * 144, "interleaves 4 rows"),
        ("202", 16 * 144, "interleaves 8 rows"),
        ("134", 8 * (2 + 8 * 13), "iq1_bn"),
        // ik_llama.cpp's retired IQ2_TN.
        ("142", 8 * (4 + 2 * 64), "does not have the size of pq2_0"),
    ] {
        let model = save_gguf(json!({}), &[tensor("a.weight", id, &[8, 512], &vec![0; bytes])]);
        assert!(model.matrices().is_empty());
        let error = Forks::load(&*model, "a.weight").unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
        assert_eq!(error.kind(), nibblesmith::ErrorKind::Unsupported);
    }
}
