//! Writes small models.

use std::fs;

use nibblesmith::model::Model;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub dtype: &'static str,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// A model, and the folder that it lies in.
pub struct Saved(pub Model, pub TempDir);

impl std::ops::Deref for Saved {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.0
    }
}

pub fn tensor(name: &str, dtype: &'static str, shape: &[usize], bytes: &[u8]) -> Tensor {
    Tensor { name: name.into(), dtype, shape: shape.into(), bytes: bytes.into() }
}

pub fn floats(name: &str, shape: &[usize], values: &[f32]) -> Tensor {
    tensor(name, "F32", shape, &Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes())))
}

pub fn words(name: &str, shape: &[usize], values: &[u32]) -> Tensor {
    tensor(name, "I32", shape, &Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes())))
}

/// Seeded values. Floats and scales lie near 1, and no code of FP8 is NaN.
pub fn random(name: &str, dtype: &'static str, shape: &[usize]) -> Tensor {
    let count: usize = shape.iter().product();
    let mut rng = fastrand::Rng::with_seed((count + name.len()) as u64);
    let mut bytes = |count, byte: fn(&mut fastrand::Rng) -> u8| {
        Vec::from_iter((0..count).map(|_| byte(&mut rng)))
    };
    let bytes = match dtype {
        "F32" => {
            return floats(
                name,
                shape,
                &Vec::from_iter(
                    bytes(count, |it| it.u8(1..)).iter().map(|&it| f32::from(it) / 64.0),
                ),
            );
        }
        "F8_E8M0" => bytes(count, |it| it.u8(124..130)),
        "F8_E4M3" => bytes(count, |it| it.u8(..) & 0xf7),
        "I32" | "U32" => bytes(4 * count, |it| it.u8(..)),
        _ => bytes(count, |it| it.u8(..)),
    };
    tensor(name, dtype, shape, &bytes)
}

impl Tensor {
    /// Worked out here, without the library.
    pub fn values(&self) -> Vec<f32> {
        let each = |value: fn(u8) -> f32| self.bytes.iter().map(|&byte| value(byte)).collect();
        match self.dtype {
            "F32" => self.bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect(),
            "I8" => each(|byte| f32::from(byte as i8)),
            "F8_E8M0" => each(|byte| 2f32.powi(i32::from(byte) - 127)),
            "F8_E4M3" => each(|byte| {
                let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7) / 8.0);
                let magnitude =
                    (mantissa + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - 7);
                if byte >= 128 { -magnitude } else { magnitude }
            }),
            other => panic!("{other}"),
        }
    }

    /// Its bytes as two codes of FP4 each.
    pub fn fp4_values(&self) -> Vec<f32> {
        const LEVELS: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        let level =
            |code: u8| LEVELS[usize::from(code & 7)] * if code & 8 == 0 { 1.0 } else { -1.0 };
        self.bytes.iter().flat_map(|byte| [level(byte & 15), level(byte >> 4)]).collect()
    }

    pub fn retyped(self, dtype: &'static str) -> Self {
        Self { dtype, ..self }
    }
}

/// `codes` in rows of `k`, times a scale for each `block` of rows and columns.
pub fn scaled(codes: &[f32], k: usize, scales: &[f32], [rows, columns]: [usize; 2]) -> Vec<f32> {
    let scale = |at: usize| scales[at / k / rows * k.div_ceil(columns) + at % k / columns];
    codes.iter().enumerate().map(|(at, code)| code * scale(at)).collect()
}

/// Each `[rows, columns]` of `values`, turned.
pub fn transposed(values: &[f32], [rows, columns]: [usize; 2]) -> Vec<f32> {
    let turn = |matrix: &[f32]| {
        Vec::from_iter((0..matrix.len()).map(|at| matrix[at % rows * columns + at / rows]))
    };
    values.chunks(rows * columns).flat_map(turn).collect()
}

pub fn safetensors(tensors: &[Tensor], metadata: Value) -> Vec<u8> {
    let (mut header, mut data) = (Map::from_iter([("__metadata__".into(), metadata)]), Vec::new());
    for Tensor { name, dtype, shape, bytes } in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        header
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        data.extend_from_slice(bytes);
    }
    let header = Value::from(header).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

pub fn save_files(files: &[(&str, &[u8])]) -> Saved {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    Saved(Model::open(folder.path()).unwrap(), folder)
}

pub fn save(tensors: &[Tensor], config: Value) -> Saved {
    let (file, config) = (safetensors(tensors, json!({})), config.to_string());
    save_files(&[("model.safetensors", &file), ("config.json", config.as_bytes())])
}

pub fn save_quantized(tensors: &[Tensor], quantization: Value) -> Saved {
    save(tensors, json!({"quantization_config": quantization}))
}

/// A tensor's `dtype` is its type id, or `F32`. Metadata are numbers, flags, words, or lists.
pub fn gguf(metadata: Value, tensors: &[Tensor]) -> Vec<u8> {
    let word = |word: u32| word.to_le_bytes().to_vec();
    let long = |long: usize| (long as u64).to_le_bytes().to_vec();
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let metadata = metadata.as_object().unwrap();
    let mut header = vec![b"GGUF".to_vec(), word(3), long(tensors.len()), long(metadata.len())];
    for (key, value) in metadata {
        header.push(text(key));
        let item = |item: &Value| {
            item.as_i64().map_or_else(|| text(item.as_str().unwrap()), |it| word(it as u32))
        };
        match value {
            Value::Bool(flag) => header.extend([word(7), vec![u8::from(*flag)]]),
            Value::Array(items) => {
                let kind = if items.iter().all(Value::is_string) { 8 } else { 5 };
                header.extend([word(9), word(kind), long(items.len())]);
                header.extend(items.iter().map(item));
            }
            _ => header.extend([word(if value.is_string() { 8 } else { 4 }), item(value)]),
        }
    }
    let mut data = Vec::new();
    for Tensor { name, dtype, shape, bytes } in tensors {
        header.extend([text(name), word(shape.len() as u32)]);
        header.extend(shape.iter().rev().map(|size| long(*size)));
        header.extend([word(dtype.parse().unwrap_or(0)), long(data.len())]);
        data.extend(bytes);
        data.resize(data.len().next_multiple_of(32), 0);
    }
    let mut file = header.concat();
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

pub fn save_gguf(metadata: Value, tensors: &[Tensor]) -> Saved {
    save_files(&[("model.gguf", &gguf(metadata, tensors))])
}

/// A layer `a` of GPTQ with 4 bits, N = 16, K = 64 and groups of 32.
pub fn gptq() -> Vec<Tensor> {
    let (codes, zeros) = (random("a.qweight", "I32", &[8, 16]), random("a.qzeros", "I32", &[2, 2]));
    let order = words("a.g_idx", &[64], &Vec::from_iter((0..64).map(|k| k * 5 % 64 / 32)));
    vec![codes, zeros, random("a.scales", "F32", &[2, 16]), order]
}
