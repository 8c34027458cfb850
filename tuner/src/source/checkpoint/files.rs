//! Finds a model's files, and lists their tensors.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nibblesmith_dsl::ir::numerics::FloatFormat;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{gguf, safetensors};
use crate::base::memory::{self, require_memory};

/// More parts than five digits can number.
const MAX_PARTS: usize = 100_000;

/// A tensor in a file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    pub name: String,
    /// In lower case, such as `q4_k`, `bf16` or `i32`.
    pub ty: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub file: OsString,
    pub bytes: Range<u64>,
}

pub struct Files {
    pub path: PathBuf,
    pub tensors: Vec<Stored>,
    pub settings: Settings,
}

/// What a model says about itself besides its tensors.
pub enum Settings {
    Gguf {
        experts_used: Option<usize>,
    },
    /// Its `config.json`, and the part of that or of another file that is about quantization. Either
    /// may be null.
    Safetensors {
        config: Value,
        quantization: Value,
    },
}

impl Files {
    /// Takes a GGUF or safetensors file, any part of one that is split, an index or a folder.
    pub fn open(path: &Path) -> Result<Self> {
        let file = if path.is_dir() { regular(main_file(path)?)? } else { path.into() };
        let (tensors, settings) = if has_suffix(&file, ".json") {
            safetensors::read_index(&file)?
        } else if has_suffix(&file, ".safetensors") {
            safetensors::read(&file)?
        } else {
            gguf::read(&file)?
        };
        let mut names = BTreeSet::new();
        if let Some(twice) = tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
            bail!("two parts of {} have the tensor {:?}", path.display(), twice.name);
        }
        Ok(Self { path: path.into(), tensors, settings })
    }

    /// `None` for GGUF, whose tensors stand alone.
    pub fn quantization(&self) -> Option<&Value> {
        let Settings::Safetensors { quantization, .. } = &self.settings else { return None };
        Some(quantization)
    }
}

impl Stored {
    pub fn float_format(&self) -> Option<FloatFormat> {
        let formats = [FloatFormat::F16, FloatFormat::Bf16, FloatFormat::F32];
        formats.into_iter().find(|format| format.name() == self.ty)
    }

    /// One of `count` equal parts of its values.
    pub fn floats(&self, index: usize, count: usize) -> Result<Vec<f32>> {
        let complaint = || format!("{:?} is {:?}, not f16, bf16 or f32", self.name, self.ty);
        let format = self.float_format().with_context(complaint)?;
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte));
        let bytes = self.read_part(index, count)?;
        memory::collect(bytes.chunks(format.bytes()).map(|bytes| format.value(bits(bytes))))
    }

    /// One of `count` equal parts of its bytes.
    pub fn read_part(&self, index: usize, count: usize) -> Result<Vec<u8>> {
        let length = (self.bytes.end - self.bytes.start) / count as u64;
        require_memory(&format!("the tensor {:?}", self.name), length)?;
        let (mut bytes, mut file) = (memory::zeros(length as usize)?, File::open(&self.file)?);
        file.seek(SeekFrom::Start(self.bytes.start + index as u64 * length))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

/// All files of a name such as `model-00002-of-00005.gguf`, which must exist; of another, itself.
pub fn parts(path: &Path) -> Result<Vec<PathBuf>> {
    let Some((stem, count, extension)) = split_name(path) else { return Ok(vec![path.into()]) };
    let part = |index| path.with_file_name(format!("{stem}-{index:05}-of-{count}.{extension}"));
    // The shards of a few published models count from 0.
    let first = usize::from(!part(0).exists());
    let last = count.parse::<usize>()?;
    let last = if first == 0 && !part(last).exists() { last - 1 } else { last };
    let all = Vec::from_iter((first..=last).map(part));
    require_parts(&all)?;
    Ok(all)
}

pub fn require_parts(all: &[PathBuf]) -> Result<()> {
    let missing = Vec::from_iter(all.iter().filter(|part| !part.exists()));
    let [first, ..] = missing[..] else { return Ok(()) };
    bail!(
        "the model lacks {} of its {} parts, such as {}",
        missing.len(),
        all.len(),
        first.display()
    )
}

/// For a file that the user did not name. Opening a named pipe would block.
pub fn regular(path: PathBuf) -> Result<PathBuf> {
    ensure!(path.is_file(), "cannot read {}: it is not a file", path.display());
    Ok(path)
}

/// What comes before a part's number, the count of parts, and the extension.
fn split_name(path: &Path) -> Option<(&str, &str, &str)> {
    let (rest, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let (rest, count) = rest.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    let (number, total): (usize, usize) = (index.parse().ok()?, count.parse().ok()?);
    (index.len() == 5 && number <= total && (1..MAX_PARTS).contains(&total))
        .then_some((stem, count, extension))
}

fn has_suffix(path: &Path, suffix: &str) -> bool {
    path.to_string_lossy().to_lowercase().ends_with(suffix)
}

/// The file that stands for the one model in `folder`.
pub fn main_file(folder: &Path) -> Result<PathBuf> {
    let usual = ["model.safetensors.index.json", "model.safetensors"].map(|name| folder.join(name));
    if let Some(file) = usual.into_iter().find(|file| file.exists()) {
        return Ok(file);
    }
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()));
    let mut all = Vec::from_iter(entries?.flatten().map(|entry| entry.path()));
    // macOS leaves `._NAME` beside each file that it copies.
    all.retain(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] != b'.'));
    all.sort();
    for suffix in [".safetensors.index.json", ".safetensors", ".gguf"] {
        let mut models = Vec::from_iter(all.iter().filter(|path| has_suffix(path, suffix)));
        models.dedup_by(|a, b| split_name(a).is_some() && split_name(a) == split_name(b));
        ensure!(
            models.len() < 2,
            "{} has {} models, such as {} and {}; name one",
            folder.display(),
            models.len(),
            models[0].display(),
            models[1].display()
        );
        if let Some(model) = models.pop() {
            return Ok(model.clone());
        }
    }
    bail!("{} has no .safetensors or .gguf file", folder.display())
}
