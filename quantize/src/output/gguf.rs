//! The header of a GGUF file.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use nibblesmith::gguf::Gguf;
use nibblesmith::model::{Matrix, internal};

use super::{Entry, FLOATS};
use crate::source::Source;

const VERSION: u32 = 3;
const USUAL_ALIGNMENT: u64 = 32;
/// The tensor type of bytes.
const I8: u32 = 24;
/// The types of values.
const U32: u32 = 4;
const STRING: u32 = 8;
/// The revision of ggml's block layouts.
const QUANTIZATION_VERSION: u32 = 2;
/// The start of the keys that declare a rotation. The weights that are written have none.
const ROTATION: &str = "prism.hadamard.";

/// What llama.cpp calls a file that is mostly in each format.
const FILE_TYPES: [(&str, u32); 28] = [
    ("f32", 0),
    ("f16", 1),
    ("q4_0", 2),
    ("q4_1", 3),
    ("q8_0", 7),
    ("q5_0", 8),
    ("q5_1", 9),
    ("q2_k", 10),
    ("q3_k", 11),
    ("q4_k", 14),
    ("q5_k", 16),
    ("q6_k", 18),
    ("iq2_xxs", 19),
    ("iq2_xs", 20),
    ("iq3_xxs", 23),
    ("iq1_s", 24),
    ("iq4_nl", 25),
    ("iq3_s", 26),
    ("iq2_s", 29),
    ("iq4_xs", 30),
    ("iq1_m", 31),
    ("bf16", 32),
    ("tq1_0", 36),
    ("tq2_0", 37),
    ("mxfp4", 38),
    ("nvfp4", 39),
    ("q1_0", 40),
    ("q2_0", 41),
];

/// With its padding, and the alignment of the tensors that follow.
pub(super) fn header(
    source: &Source,
    file: &Gguf,
    entries: &[Entry],
    schemes: Option<String>,
) -> Result<(Vec<u8>, u64)> {
    let model = &source.model;
    let is_rotated = model.matrices().iter().any(Matrix::has_transform);
    let is_quantized = |name| model.tensor(name).is_some_and(|it| !FLOATS.contains(&it.dtype()));
    if let Some(unread) = model.skipped().iter().find(|it| is_rotated && is_quantized(it.name())) {
        bail!("{:?} may be rotated, and cannot be read: {}", unread.name(), unread.reason());
    }
    let mut metadata = internal::raw_metadata(internal::paths(model)[0])?;
    let replaced = [internal::KEY, "general.file_type", "general.quantization_version"];
    metadata.retain(|(key, _)| {
        !(replaced.contains(&key.as_str())
            || key.starts_with("split.")
            || is_rotated && key.starts_with(ROTATION))
    });
    let values = [
        schemes.map(|json| (STRING, text(&json))),
        file_type(entries).map(|id| (U32, id.to_le_bytes().into())),
        Some((U32, QUANTIZATION_VERSION.to_le_bytes().into())),
    ];
    for (key, value) in replaced.into_iter().zip(values) {
        let entry =
            |(kind, value): (u32, _)| [text(key), kind.to_le_bytes().into(), value].concat();
        metadata.extend(value.map(|value| (key.into(), entry(value))));
    }

    let mut header = [*b"GGUF", VERSION.to_le_bytes()].concat();
    header
        .extend([entries.len(), metadata.len()].map(|it| (it as u64).to_le_bytes()).as_flattened());
    metadata.iter().for_each(|(_, entry)| header.extend(entry));
    let (alignment, mut offset) = (file.get("general.alignment").unwrap_or(USUAL_ALIGNMENT), 0u64);
    for entry in entries {
        header.extend(text(entry.name));
        header.extend((entry.shape.len() as u32).to_le_bytes());
        header.extend(entry.shape.iter().rev().flat_map(|size| (*size as u64).to_le_bytes()));
        header.extend(entry.type_id.unwrap_or(I8).to_le_bytes());
        header.extend(offset.to_le_bytes());
        offset += entry.bytes.next_multiple_of(alignment);
    }
    header.resize(header.len().next_multiple_of(alignment as usize), 0);
    Ok((header, alignment))
}

/// That of the format with the most bytes, if it is ggml's.
fn file_type(entries: &[Entry]) -> Option<u32> {
    let mut bytes = BTreeMap::<_, u64>::new();
    for entry in entries {
        *bytes.entry(entry.type_id.map(|_| entry.dtype)).or_default() += entry.bytes;
    }
    let commonest = bytes.into_iter().max_by_key(|(_, bytes)| *bytes)?.0?;
    FILE_TYPES.iter().find(|(name, _)| *name == commonest).map(|(_, id)| *id)
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}
