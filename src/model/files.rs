//! Finds the files that a path stands for.

use std::fs;
use std::path::{Path, PathBuf};

use super::gguf::io_error;
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// More parts than five digits can number.
const MAX_PARTS: usize = 100_000;

/// All files of a name such as `model-00002-of-00005.gguf`, which must exist; of another, itself.
pub(super) fn parts(path: &Path) -> Result<Vec<PathBuf>> {
    let Some((stem, (written, count), extension)) = split_name(path) else {
        return Ok(vec![path.into()]);
    };
    let part = |index| path.with_file_name(format!("{stem}-{index:05}-of-{written}.{extension}"));
    // The shards of a few published models count from 0.
    let first = usize::from(!part(0).exists());
    let last = if first == 0 && !part(count).exists() { count - 1 } else { count };
    let all = Vec::from_iter((first..=last).map(part));
    require_parts(&all)?;
    Ok(all)
}

pub(super) fn require_parts(all: &[PathBuf]) -> Result<()> {
    let missing = Vec::from_iter(all.iter().filter(|part| !part.exists()));
    ensure!(
        missing.is_empty(),
        Io,
        "the model lacks {} of its {} parts, such as {}",
        missing.len(),
        all.len(),
        missing[0].display()
    );
    Ok(())
}

/// Asked before a file is opened, because opening a named pipe blocks.
pub(super) fn require_regular(path: &Path) -> Result<()> {
    ensure!(path.metadata().map_err(io_error)?.is_file(), InvalidFile, "it is not a file");
    Ok(())
}

/// What comes before a part's number, the count of parts as text and as a number, and the extension.
fn split_name(path: &Path) -> Option<(&str, (&str, usize), &str)> {
    let (rest, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let (rest, written) = rest.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    let (number, count): (usize, usize) = (index.parse().ok()?, written.parse().ok()?);
    (index.len() == 5 && number <= count && (1..MAX_PARTS).contains(&count)).then_some((
        stem,
        (written, count),
        extension,
    ))
}

pub(super) fn has_suffix(path: &Path, suffix: &str) -> bool {
    path.to_string_lossy().to_lowercase().ends_with(suffix)
}

/// The file that stands for the one model in `folder`.
pub fn main_file(folder: &Path) -> Result<PathBuf> {
    // The order is that of Transformers. Converters leave the index of their input behind.
    let usual = ["model.safetensors", "model.safetensors.index.json"].map(|name| folder.join(name));
    if let Some(file) = usual.into_iter().find(|file| file.exists()) {
        return Ok(file);
    }
    only_model(folder, &[".safetensors.index.json", ".safetensors", ".gguf"])
}

/// The one model in `folder` whose files have the first of these suffixes that any file has.
pub(super) fn only_model(folder: &Path, suffixes: &[&str]) -> Result<PathBuf> {
    let entries = fs::read_dir(folder)
        .map_err(|error| io_error(error).about(format_args!("cannot read {}", folder.display())))?;
    let mut all = Vec::from_iter(entries.flatten().map(|entry| entry.path()));
    // macOS leaves `._NAME` beside each file that it copies.
    all.retain(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] != b'.'));
    nibblesmith_dsl::sort_by(&mut all, Ord::cmp);
    for suffix in suffixes {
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
    Err(ErrorKind::Io.error(format!("{} has no .safetensors or .gguf file", folder.display())))
}
