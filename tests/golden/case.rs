//! One golden file: its tensors, what was done to them, and how close a result must be.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::{env, fs};

use nibblesmith::{bf16, f16};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

#[derive(Clone)]
pub struct Case {
    pub op: String,
    pub params: Value,
    /// The absolute and the relative error allowed.
    pub tolerance: [f64; 2],
    pub tensors: HashMap<String, Tensor>,
}

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// The files of each family, in `tests/golden` or in the folder that `NIBBLESMITH_GOLDEN` names.
pub fn families() -> BTreeMap<String, Vec<PathBuf>> {
    let own = || Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden");
    let named = env::var_os("NIBBLESMITH_GOLDEN").filter(|folder| !folder.is_empty());
    let root = named.map_or_else(own, PathBuf::from);
    let root = root.canonicalize().unwrap_or_else(|error| panic!("{}: {error}", root.display()));
    let mut families = BTreeMap::new();
    find_cases(&root, &mut families);
    assert!(!families.is_empty(), "there is no case in {}", root.display());
    families
}

fn find_cases(folder: &Path, families: &mut BTreeMap<String, Vec<PathBuf>>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            find_cases(&path, families);
        } else if path.extension().is_some_and(|extension| extension == "safetensors") {
            let family = folder.file_name().unwrap_or_default().to_string_lossy();
            families.entry(family.into_owned()).or_default().push(path);
        }
    }
}

impl Case {
    pub fn read(path: &Path) -> Self {
        let file = fs::read(path).unwrap();
        let (_, header) = SafeTensors::read_metadata(&file).unwrap();
        let metadata = header.metadata().as_ref().expect("a case has metadata");
        let tolerance = match metadata["tolerance"].as_str() {
            "exact" => [0.0; 2],
            json => {
                let bounds: Value = serde_json::from_str(json).unwrap();
                ["abs", "rel"].map(|name| bounds[name].as_f64().unwrap_or(0.0))
            }
        };
        let tensors = SafeTensors::deserialize(&file).unwrap().tensors();
        let tensors = tensors.into_iter().map(|(name, view)| {
            (
                name,
                Tensor {
                    dtype: view.dtype(),
                    shape: view.shape().into(),
                    bytes: view.data().into(),
                },
            )
        });
        Self {
            op: metadata["op"].clone(),
            params: serde_json::from_str(&metadata["params"]).unwrap(),
            tolerance,
            tensors: tensors.collect(),
        }
    }

    /// The parameter `name`, which is a string.
    pub fn text(&self, name: &str) -> &str {
        self.params[name].as_str().unwrap_or_else(|| panic!("the case has no parameter `{name}`"))
    }

    pub fn optional(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    pub fn tensor(&self, name: &str) -> &Tensor {
        self.optional(name).unwrap_or_else(|| panic!("the case has no tensor `{name}`"))
    }

    /// Compares `got` with the tensor `name`, as numbers and within the case's tolerance.
    pub fn expect(&self, name: &str, got: impl IntoIterator<Item: Into<f64>>) {
        let expected = self.tensor(name).numbers();
        let got: Vec<f64> = got.into_iter().map(Into::into).collect();
        assert_eq!(got.len(), expected.len(), "the length of {name}");
        let [absolute, relative] = self.tolerance;
        for (at, (got, expected)) in got.into_iter().zip(expected).enumerate() {
            let same = got == expected || got.is_nan() && expected.is_nan();
            let close = expected.is_finite()
                && (got - expected).abs() <= absolute + relative * expected.abs();
            assert!(same || close, "{name}[{at}] is {got}, not {expected}");
        }
    }
}

impl Tensor {
    /// The elements, each made from its bytes, as by `f32::from_le_bytes`.
    pub fn elements<T, const SIZE: usize>(&self, read: impl Fn([u8; SIZE]) -> T) -> Vec<T> {
        assert_eq!(self.dtype.bitsize(), 8 * SIZE, "the width of {}", self.dtype);
        self.bytes.as_chunks().0.iter().map(|bytes| read(*bytes)).collect()
    }

    /// The elements as numbers, whatever their type.
    pub fn numbers(&self) -> Vec<f64> {
        match self.dtype {
            Dtype::F64 => self.elements(f64::from_le_bytes),
            Dtype::F32 => self.elements(|bytes| f32::from_le_bytes(bytes).into()),
            Dtype::F16 => self.elements(|bytes| f16::from_le_bytes(bytes).into()),
            Dtype::BF16 => self.elements(|bytes| bf16::from_le_bytes(bytes).into()),
            Dtype::BOOL | Dtype::U8 => self.elements(|[byte]| byte.into()),
            Dtype::I8 => self.elements(|bytes| i8::from_le_bytes(bytes).into()),
            Dtype::U16 => self.elements(|bytes| u16::from_le_bytes(bytes).into()),
            Dtype::I16 => self.elements(|bytes| i16::from_le_bytes(bytes).into()),
            Dtype::U32 => self.elements(|bytes| u32::from_le_bytes(bytes).into()),
            Dtype::I32 => self.elements(|bytes| i32::from_le_bytes(bytes).into()),
            Dtype::U64 => self.elements(|bytes| u64::from_le_bytes(bytes) as f64),
            Dtype::I64 => self.elements(|bytes| i64::from_le_bytes(bytes) as f64),
            other => panic!("cannot read {other} as numbers"),
        }
    }
}
