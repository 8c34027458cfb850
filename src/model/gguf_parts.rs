//! The tensors of a GGUF model, which may be split over several files.

use std::path::{Path, PathBuf};

use super::files;
use super::gguf::{self, Gguf};
use super::storage::Tensor;
use crate::Result;
use crate::sys::error::ensure;

/// The path of each part, all tensors, and the first part, which alone has the metadata.
pub(super) fn read(path: &Path) -> Result<(Vec<PathBuf>, Vec<Tensor>, Gguf)> {
    let given = Gguf::open(path)?;
    let count = count_of_parts(&given);
    let paths = if count == 1 { vec![path.into()] } else { files::parts(path)? };
    ensure!(
        paths.len() == count,
        InvalidFile,
        "{} is one of {count} parts, whose names must end like `-00001-of-{count:05}.gguf`",
        path.display()
    );
    let expected = given.get::<usize>("split.tensors.count").ok().filter(|_| count > 1);
    let (mut given, mut first, mut tensors) = (Some(given), None, Vec::new());
    for (index, part) in paths.iter().enumerate() {
        let file = given.take_if(|_| part == path).map_or_else(|| Gguf::open(part), Ok)?;
        let (own, total) = (file.get("split.no").unwrap_or(index), count_of_parts(&file));
        ensure!(
            (own, total) == (index, count),
            InvalidFile,
            "{} says that it is part {} of {total}, not {} of {count}",
            part.display(),
            own.saturating_add(1),
            index + 1
        );
        tensors.extend(file.tensors().iter().map(|it| Tensor { file: index, ..tensor(&file, it) }));
        first.get_or_insert(file);
    }
    let (expected, found) = (expected.unwrap_or(tensors.len()), tensors.len());
    ensure!(
        expected == found,
        InvalidFile,
        "the parts of {} have {found} tensors, not {expected}; are they of one model?",
        path.display()
    );
    Ok((paths, tensors, first.expect("a model has a part")))
}

/// One of the tensors of `file`.
pub(super) fn tensor<R>(file: &Gguf<R>, tensor: &gguf::Tensor) -> Tensor {
    let (id, known) = (tensor.type_id(), tensor.type_name());
    Tensor {
        name: tensor.name().into(),
        dtype: known.map_or_else(|| format!("type {id}"), Into::into),
        shape: tensor.shape().into(),
        type_id: Some(id),
        file: 0,
        described: None,
        bytes: tensor.byte_range(),
        most_padding: if known.is_some() { 0 } else { file.alignment() - 1 },
    }
}

fn count_of_parts(file: &Gguf) -> usize {
    file.get("split.count").unwrap_or(1).max(1)
}
