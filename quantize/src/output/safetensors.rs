//! The header of a safetensors file, and the files that lie beside one.

use std::cmp::Reverse;
use std::fs;
use std::path::Path;

use anyhow::Result;
use nibblesmith::model::internal;
use serde_json::{Map, Value, json};

use super::{Entry, FLOATS};
use crate::source::Source;

/// The endings of configs, tokenizers, templates and licences. Weights in other formats stay behind.
const COMPANIONS: [&str; 9] = ["", "json", "txt", "model", "tiktoken", "jinja", "py", "md", "yaml"];

/// Also sorts `entries`: the format allows no padding, so the widest types go first to be aligned.
pub(super) fn header(
    source: &Source,
    entries: &mut [Entry],
    schemes: Option<String>,
) -> Result<Vec<u8>> {
    entries.sort_by_key(|entry| {
        Reverse(entry.bytes / entry.shape.iter().product::<usize>().max(1) as u64)
    });
    let mut metadata = internal::safetensors_metadata(&source.model).clone();
    metadata.remove(internal::KEY);
    metadata.extend(schemes.map(|json| (internal::KEY.into(), json)));
    let (mut all, mut offset) = (Map::from_iter([("__metadata__".into(), json!(metadata))]), 0);
    for Entry { name, shape, bytes, dtype, described, .. } in entries {
        let dtype = if described.is_some() { "U8".into() } else { dtype.to_uppercase() };
        let entry =
            json!({ "dtype": dtype, "shape": shape, "data_offsets": [offset, offset + *bytes] });
        all.insert(name.to_string(), entry);
        offset += *bytes;
    }
    let mut text = serde_json::to_vec(&all)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes(), &text[..]].concat())
}

/// Copies the config, the tokenizer and the like into `folder`.
pub(super) fn copy_companions(source: &Source, folder: &Path) -> Result<()> {
    let model = &source.model;
    // Another quantizer's settings go, unless layers that could not be read still need them.
    let holds_no_codes = |dtype| FLOATS.contains(&dtype) || ["i64", "bool"].contains(&dtype);
    let is_plain = |name| model.tensor(name).is_some_and(|it| holds_no_codes(it.dtype()));
    let drops_settings =
        model.skipped().iter().all(|it| is_plain(it.name()) && !it.is_of_unknown_layer());
    for entry in fs::read_dir(Path::new(".").join(model.folder()))? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_companion = COMPANIONS.iter().any(|it| path.extension().unwrap_or_default() == *it);
        let is_outdated = name.ends_with(".index.json")
            || drops_settings && internal::QUANTIZERS_FILES.contains(&&*name);
        if is_companion && !is_outdated && !name.starts_with('.') && path.is_file() {
            // `fs::copy` would keep a read-only file so.
            std::io::copy(
                &mut fs::File::open(&path)?,
                &mut fs::File::create(folder.join(&*name))?,
            )?;
        }
    }
    if let Some(config) = model.config().filter(|_| drops_settings) {
        let mut plain = config.clone();
        remove_settings(&mut plain);
        if plain != *config {
            let name =
                if folder.join("config.json").exists() { "config.json" } else { "params.json" };
            fs::write(folder.join(name), format!("{plain:#}\n"))?;
        }
    }
    Ok(())
}

fn remove_settings(config: &mut Value) {
    if let Some(config) = config.as_object_mut() {
        config.retain(|key, _| !internal::QUANTIZATION_KEYS.contains(&key.as_str()));
        config.values_mut().for_each(remove_settings);
    }
}
