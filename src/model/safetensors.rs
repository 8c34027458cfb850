//! The tensors of a safetensors model. Types that this reader does not know are only named.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::config::read_json;
use super::files;
use super::gguf::{io_error, quoted};
use super::storage::Tensor;
use crate::scheme::tensor::from_dtype;
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;

/// What the headers of all parts say.
#[derive(Default)]
pub(super) struct Headers {
    pub paths: Vec<PathBuf>,
    pub tensors: Vec<Tensor>,
    /// Their `__metadata__`.
    pub metadata: HashMap<String, String>,
}

/// A whole model, or any of its shards.
pub(super) fn read(path: &Path) -> Result<Headers> {
    files::require_regular(path).map_err(|error| cannot_read(error, path))?;
    Headers::read(files::parts(path)?)
}

/// The shards that an index lists.
pub(super) fn read_index(path: &Path) -> Result<Headers> {
    let (index, shown) = (read_json(path)?, path.display());
    let entries = index["weight_map"].as_object().and_then(|map| {
        map.iter().map(|(name, file)| Some((name, file.as_str()?))).collect::<Option<Vec<_>>>()
    });
    ensure!(entries.is_some(), InvalidFile, "{shown} is no index of a model's shards");
    let entries = entries.unwrap_or_default();
    let mut names = Vec::from_iter(HashSet::<&str>::from_iter(entries.iter().map(|it| it.1)));
    nibblesmith_dsl::sort_by(&mut names, Ord::cmp);
    for name in &names {
        let is_below = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(
            Path::new(name).components().all(is_below),
            InvalidFile,
            "{shown} names {name:?}, which is outside its folder"
        );
    }
    let parts = Vec::from_iter(names.iter().map(|name| path.with_file_name(name)));
    // Converters leave the index of their input beside shards of their own, which are fewer.
    if !parts.iter().any(|part| part.exists())
        && let Ok(shard) = files::only_model(&path.with_file_name("."), &[".safetensors"])
        && files::parts(&shard).is_ok_and(|shards| shards.len() > 1)
    {
        return read(&shard);
    }
    files::require_parts(&parts)?;
    let headers = Headers::read(parts)?;
    let found = HashSet::<&str>::from_iter(headers.tensors.iter().map(Tensor::name));
    for (name, file) in entries {
        ensure!(
            found.contains(name.as_str()),
            InvalidFile,
            "{shown} puts the tensor {} in {file:?}, which lacks it",
            quoted(name)
        );
    }
    Ok(headers)
}

pub(super) fn cannot_read(error: crate::Error, path: &Path) -> crate::Error {
    error.about(format_args!("cannot read {}", path.display()))
}

impl Headers {
    fn read(paths: Vec<PathBuf>) -> Result<Self> {
        let mut headers = Self::default();
        for path in paths {
            headers.add(&path).map_err(|error| cannot_read(error, &path))?;
            headers.paths.push(path);
        }
        Ok(headers)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let (entries, data_start, data_bytes) = header(path)?;
        let mut tensors = Vec::new();
        for (name, entry) in entries {
            if name == "__metadata__" {
                let pairs = entry.as_object().into_iter().flatten();
                let text =
                    |(key, value): (&String, &Value)| Some((key.clone(), value.as_str()?.into()));
                self.metadata.extend(pairs.filter_map(text));
                continue;
            }
            let (dtype, shape, [start, end]) = checked(&entry, data_bytes)
                .map_err(|error| error.about(format_args!("the tensor {}", quoted(&name))))?;
            let (file, bytes) = (self.paths.len(), data_start + start..data_start + end);
            tensors.push(Tensor {
                name,
                dtype,
                shape,
                type_id: None,
                file,
                bytes,
                most_padding: 0,
                described: None,
            });
        }
        nibblesmith_dsl::sort_by_key(&mut tensors, |it| (it.bytes.start, it.bytes.end));
        for [a, b] in tensors.array_windows() {
            ensure!(
                a.bytes.end <= b.bytes.start,
                InvalidFile,
                "the tensor {} starts at byte {}, inside {}",
                quoted(&b.name),
                b.bytes.start,
                quoted(&a.name)
            );
        }
        self.tensors.extend(tensors);
        Ok(())
    }
}

/// A file's entries, where its data starts, and how long that is.
fn header(path: &Path) -> Result<(serde_json::Map<String, Value>, u64, u64)> {
    files::require_regular(path)?;
    let (mut file, mut start) = (File::open(path).map_err(io_error)?, [0; 8]);
    let size = file.metadata().map_err(io_error)?.len();
    ensure!(size >= LENGTH_BYTES, InvalidFile, "its {size} bytes are too few for a header");
    file.read_exact(&mut start).map_err(io_error)?;
    ensure!(
        &start != b"version ",
        InvalidFile,
        "it is a Git LFS pointer; fetch the model with `git lfs pull`"
    );
    let length = u64::from_le_bytes(start);
    ensure!(
        length <= MAX_HEADER_BYTES.min(size - LENGTH_BYTES),
        InvalidFile,
        "it claims a header of {length} bytes, in a file of {size}; \
         it is truncated, corrupt or not safetensors"
    );
    let mut text = Vec::new();
    file.take(length).read_to_end(&mut text).map_err(io_error)?;
    let damaged = |cause| ErrorKind::InvalidFile.error(format!("its header is damaged: {cause}"));
    match serde_json::from_slice(&text).map_err(|error| damaged(error.to_string()))? {
        Value::Object(entries) => {
            Ok((entries, LENGTH_BYTES + length, size - LENGTH_BYTES - length))
        }
        _ => Err(damaged("it is no JSON object".into())),
    }
}

/// An entry's type, shape and offsets.
fn checked(entry: &Value, data_bytes: u64) -> Result<(String, Vec<usize>, [u64; 2])> {
    let numbers = |key: &str| -> Option<Vec<u64>> {
        entry[key].as_array()?.iter().map(Value::as_u64).collect()
    };
    let offsets = numbers("data_offsets").and_then(|offsets| <[u64; 2]>::try_from(offsets).ok());
    let (Some(dtype), Some(shape), Some([start, end])) =
        (entry["dtype"].as_str(), numbers("shape"), offsets)
    else {
        let message = "it needs a `dtype`, a `shape` of whole numbers and two `data_offsets`";
        return Err(ErrorKind::InvalidFile.error(message));
    };
    ensure!(
        start <= end && end <= data_bytes,
        InvalidFile,
        "it takes bytes {start} to {end} of the data, which has {data_bytes}; \
         the file is truncated or corrupt"
    );
    // Zeros are left out, and room is left, so that no product of dimensions and a width overflows.
    let elements = shape.iter().fold(1, |all: u64, size| all.saturating_mul(*size.max(&1)));
    let most = (usize::MAX as u64).min(1 << 56);
    ensure!(elements < most, InvalidFile, "its shape {shape:?} is too large");
    let (elements, given) = (if shape.contains(&0) { 0 } else { elements }, end - start);
    let needed = bits(dtype).map_or(given, |bits| (elements * u64::from(bits)).div_ceil(8));
    ensure!(needed == given, InvalidFile, "{shape:?} of {dtype} takes {needed} bytes, not {given}");
    let shape = shape.into_iter().map(|size| size as usize).collect();
    Ok((dtype.to_lowercase(), shape, [start, end]))
}

/// A type's name has its width: `BF16`, `I32`, `F8_E4M3`.
fn bits(dtype: &str) -> Option<u8> {
    let in_name = || dtype.trim_start_matches(char::is_alphabetic).split('_').next()?.parse().ok();
    from_dtype(dtype).map(|ty| ty.width() as u8).or_else(in_name)
}
