//! The tensors of a safetensors model. Types that this reader does not know are only named.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::files::{self, Settings, Stored};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// A whole model, or any of its shards.
pub fn read(path: &Path) -> Result<(Vec<Stored>, Settings)> {
    fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    read_parts(&files::parts(path)?, path)
}

pub fn read_index(path: &Path) -> Result<(Vec<Stored>, Settings)> {
    let index = serde_json::from_value(json(path)?);
    let Index { weight_map } =
        index.with_context(|| format!("{} is no index of a model's shards", path.display()))?;
    let mut parts = Vec::new();
    for name in BTreeSet::from_iter(weight_map.values()) {
        let is_below =
            name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_below, "{} names {name:?}, which is outside its folder", path.display());
        parts.push(path.with_file_name(name));
    }
    files::require_parts(&parts)?;
    let (tensors, settings) = read_parts(&parts, path)?;
    let found = BTreeSet::from_iter(tensors.iter().map(|tensor| &tensor.name));
    if let Some((name, file)) = weight_map.iter().find(|(name, _)| !found.contains(name)) {
        bail!("{} puts the tensor {name:?} in {file:?}, which lacks it", path.display());
    }
    Ok((tensors, settings))
}

/// The JSON file of this name beside `path`, or null.
fn json_beside(path: &Path, name: &str) -> Result<Value> {
    let path = path.with_file_name(name);
    if path.exists() { json(&files::regular(path)?) } else { Ok(Value::Null) }
}

fn read_parts(parts: &[PathBuf], given: &Path) -> Result<(Vec<Stored>, Settings)> {
    let mut tensors = Vec::new();
    for part in parts {
        tensors.extend(header(part).with_context(|| format!("cannot read {}", part.display()))?);
    }
    let config = json_beside(given, "config.json")?;
    // A config may have two such keys, of which MLX's own is the first.
    let quantization =
        match ["quantization", "quantization_config"].iter().find_map(|it| config.get(it)) {
            Some(part) => part.clone(),
            None => json_beside(given, "quantize_config.json")?,
        };
    Ok((tensors, Settings::Safetensors { config, quantization }))
}

fn json(path: &Path) -> Result<Value> {
    let parse = || -> Result<Value> {
        let bytes = fs::read(path)?;
        ensure!(!bytes.contains(&0), "it is not UTF-8 text; if it is UTF-16, save it as UTF-8");
        let text = String::from_utf8_lossy(&bytes);
        let text = text.trim_start_matches('\u{feff}');
        // Python writes these, though JSON has none.
        let tamed = || text.replace("Infinity", "0").replace("NaN", "0");
        Ok(serde_json::from_str(text).or_else(|_| serde_json::from_str(&tamed()))?)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

fn header(path: &Path) -> Result<Vec<Stored>> {
    // Asked before opening, because opening a named pipe blocks.
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a file");
    let (size, mut file, mut start) = (metadata.len(), File::open(path)?, [0; 8]);
    ensure!(size >= LENGTH_BYTES, "its {size} bytes are too few for a header");
    file.read_exact(&mut start)?;
    ensure!(&start != b"version ", "it is a Git LFS pointer; fetch the model with `git lfs pull`");
    let length = u64::from_le_bytes(start);
    ensure!(
        length <= MAX_HEADER_BYTES.min(size - LENGTH_BYTES),
        "it claims a header of {length} bytes, in a file of {size}; \
         it is truncated, corrupt or not safetensors"
    );
    let mut text = Vec::new();
    file.take(length).read_to_end(&mut text)?;
    let mut entries: BTreeMap<String, Value> =
        serde_json::from_slice(&text).context("its header is damaged")?;
    entries.remove("__metadata__");
    let stored = |(name, entry): (String, Value)| {
        let checked = Entry::checked(entry, size - LENGTH_BYTES - length);
        let Entry { dtype, shape, data_offsets } =
            checked.with_context(|| format!("the tensor {name:?}"))?;
        let [start, end] = data_offsets.map(|offset| LENGTH_BYTES + length + offset);
        Ok(Stored { name, ty: dtype.to_lowercase(), shape, file: path.into(), bytes: start..end })
    };
    let mut tensors = entries.into_iter().map(stored).collect::<Result<Vec<_>>>()?;
    tensors.sort_by_key(|tensor| (tensor.bytes.start, tensor.bytes.end));
    if let Some([a, b]) = tensors.array_windows().find(|[a, b]| a.bytes.end > b.bytes.start) {
        bail!("the tensor {:?} starts at byte {}, inside {:?}", b.name, b.bytes.start, a.name);
    }
    Ok(tensors)
}

impl Entry {
    fn checked(entry: Value, data_bytes: u64) -> Result<Self> {
        let entry: Self = serde_json::from_value(entry)?;
        let Self { dtype, shape, data_offsets: [start, end] } = &entry;
        ensure!(
            start <= end && *end <= data_bytes,
            "it takes bytes {start} to {end} of the data, which has {data_bytes}; \
             the file is truncated or corrupt"
        );
        let times = |product: u64, size: &usize| product.checked_mul((*size).max(1) as u64);
        let elements = shape.iter().try_fold(1, times).filter(|count| *count < 1 << 56);
        let elements = elements.with_context(|| format!("its shape {shape:?} is too large"))?;
        let (elements, given) = (if shape.contains(&0) { 0 } else { elements }, end - start);
        let needed = bits(dtype).map_or(given, |bits| (elements * u64::from(bits)).div_ceil(8));
        ensure!(needed == given, "{shape:?} of {dtype} takes {needed} bytes, not {given}");
        Ok(entry)
    }
}

/// A type's name has its width: `BF16`, `I32`, `F8_E4M3`.
fn bits(dtype: &str) -> Option<u8> {
    dtype.trim_start_matches(char::is_alphabetic).split('_').next()?.parse().ok()
}
