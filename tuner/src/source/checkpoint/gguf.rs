//! The tensors of a GGUF model, which may be split over several files.

use std::path::Path;

use anyhow::{Result, ensure};
use nibblesmith::gguf::Gguf;

use super::files::{self, Settings, Stored};

pub fn read(path: &Path) -> Result<(Vec<Stored>, Settings)> {
    let given = Gguf::open(path)?;
    let count = number(&given, "split.count").unwrap_or(1).max(1);
    let parts = if count == 1 { vec![path.into()] } else { files::parts(path)? };
    ensure!(
        parts.len() == count,
        "{} is one of {count} parts, whose names must end like `-00001-of-{count:05}.gguf`",
        path.display()
    );
    let (mut tensors, mut experts_used) = (Vec::new(), None);
    for (index, part) in parts.iter().enumerate() {
        let other = (part != path).then(|| Gguf::open(part)).transpose()?;
        let file = other.as_ref().unwrap_or(&given);
        let own = number(file, "split.no").unwrap_or(index);
        let total = number(file, "split.count").unwrap_or(1).max(1);
        ensure!(
            (own, total) == (index, count),
            "{} says that it is part {} of {total}, not {} of {count}",
            part.display(),
            own.saturating_add(1),
            index + 1
        );
        // Only the first part has the metadata.
        experts_used = experts_used.or_else(|| {
            let architecture: &str = file.get("general.architecture").ok()?;
            number(file, &format!("{architecture}.expert_used_count"))
        });
        tensors.extend(file.tensors().iter().map(|tensor| Stored {
            name: tensor.name().into(),
            ty: tensor.type_name().map_or_else(|| format!("type {}", tensor.type_id()), Into::into),
            shape: tensor.shape().into(),
            file: part.into(),
            bytes: tensor.byte_range(),
        }));
    }
    let expected = number(&given, "split.tensors.count").filter(|_| count > 1);
    let (expected, found) = (expected.unwrap_or(tensors.len()), tensors.len());
    ensure!(
        expected == found,
        "the parts of {} have {found} tensors, not {expected}; are they of one model?",
        path.display()
    );
    Ok((tensors, Settings::Gguf { experts_used }))
}

fn number(file: &Gguf, key: &str) -> Option<usize> {
    file.get(key).ok()
}
