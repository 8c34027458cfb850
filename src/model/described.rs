//! Matrices in a block scheme that their container has no type for. Each is a tensor of bytes with
//! a row for each row, and the metadata names its scheme, or holds the scheme's declaration.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use nibblesmith_dsl::same_name;
use serde_json::{Map, Value, json};

use super::gguf::quoted;
use super::storage::Tensor;
use crate::scheme::blocks::{BlockFormat, Sizes};
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// The key of the metadata, whose value is JSON text.
pub const KEY: &str = "nibblesmith.schemes";
const VERSION: u64 = 1;

/// A scheme as a file describes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Described {
    /// The name of a built-in scheme, or of the struct that is declared.
    pub name: String,
    /// `None` for a built-in scheme.
    pub declared: Option<Declared>,
}

/// A user's scheme. The library parses no declaration, and knows a scheme by its layout.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    /// The struct with its attributes.
    pub declaration: String,
    /// Its sizes.
    pub sizes: Sizes,
    /// What [`Sizes::layout`] gives for it.
    pub layout: u64,
}

impl Described {
    /// Whether it is declared, and `format` reads its bytes as they are meant.
    pub(crate) fn is_read_by(&self, format: &BlockFormat) -> bool {
        self.declared.as_ref().is_some_and(|declared| {
            declared.sizes == format.sizes && format.layout().is_ok_and(|it| it == declared.layout)
        })
    }

    /// Why none of the schemes with these names reads it.
    pub(crate) fn refusal<'a>(&self, mut names: impl Iterator<Item = &'a str>) -> String {
        let name = self.name.escape_debug();
        match names.any(|other| same_name(other, &self.name)) {
            true => format!(
                "the file declares `{name}` with another layout than this program does; \
                 the metadata `{KEY}` has its declaration"
            ),
            false => format!(
                "its scheme `{name}` is declared in the metadata `{KEY}`, and only a kernel that \
                 lists the same declaration reads it"
            ),
        }
    }
}

/// The value of [`KEY`] for tensors in these schemes, of which no two have one name.
pub fn metadata<'a>(tensors: impl Iterator<Item = (&'a str, &'a Described)>) -> String {
    let (mut names, mut all) = (Map::new(), Map::new());
    for (tensor, Described { name, declared }) in tensors {
        names.insert(tensor.into(), name.as_str().into());
        if let Some(Declared { declaration, sizes, layout }) = declared {
            let entry = json!({
                "declaration": declaration,
                "layout": format!("{layout:016x}"),
                "block": sizes.block,
                "block_bytes": sizes.block_bytes,
                "header_bytes": sizes.header_bytes,
            });
            all.insert(name.clone(), entry);
        }
    }
    json!({ "version": VERSION, "tensors": names, "declared": all }).to_string()
}

/// Gives the tensors that `text` describes their scheme, and their shape in weights.
pub(super) fn apply(
    text: &str,
    tensors: &mut [Tensor],
    places: &BTreeMap<String, usize>,
    built_in: &[BlockFormat],
) -> Result<()> {
    let invalid = |message: String| ErrorKind::InvalidFile.error(message);
    let all: Value = serde_json::from_str(text).map_err(|error| invalid(error.to_string()))?;
    ensure!(
        all["version"] == VERSION,
        Unsupported,
        "its version is not {VERSION}; update this program"
    );
    let listed = all["tensors"].as_object().ok_or_else(|| invalid("it lists no tensors".into()))?;
    let mut schemes = HashMap::new();
    for (tensor, scheme) in listed {
        // Another tool may have removed tensors, and kept the metadata.
        let Some(&place) = places.get(tensor) else { continue };
        let name =
            scheme.as_str().ok_or_else(|| invalid(format!("{} has no scheme", quoted(tensor))))?;
        if !schemes.contains_key(name) {
            let incomplete =
                || invalid(format!("the declaration of {} is incomplete", quoted(name)));
            let declared = all["declared"].get(name).map(|it| declared(it).ok_or_else(incomplete));
            schemes.insert(
                name,
                Arc::new(Described { name: name.into(), declared: declared.transpose()? }),
            );
        }
        let scheme = &schemes[name];
        let known = built_in.iter().find(|format| same_name(format.name, name));
        let sizes = scheme.declared.as_ref().map(|it| it.sizes).or(known.map(|it| it.sizes));
        let lacking = || format!("this version does not have the scheme {}", quoted(name));
        let sizes = sizes.ok_or_else(|| ErrorKind::Unsupported.error(lacking()))?;
        describe(&mut tensors[place], scheme, sizes)?;
    }
    Ok(())
}

fn declared(entry: &Value) -> Option<Declared> {
    let size = |key: &str| entry[key].as_u64().filter(|size| *size < 1 << 24).map(|it| it as usize);
    let positive = |key| size(key).filter(|size| *size > 0);
    Some(Declared {
        declaration: entry["declaration"].as_str()?.into(),
        sizes: Sizes {
            block: positive("block")?,
            block_bytes: positive("block_bytes")?,
            header_bytes: size("header_bytes")?,
        },
        layout: u64::from_str_radix(entry["layout"].as_str()?, 16).ok()?,
    })
}

fn describe(tensor: &mut Tensor, scheme: &Arc<Described>, sizes: Sizes) -> Result<()> {
    let is_bytes = ["i8", "u8"].contains(&tensor.dtype.as_str()) && tensor.shape.len() >= 2;
    let row = tensor.shape.last().filter(|_| is_bytes && !tensor.shape.contains(&0));
    let k = row
        .and_then(|bytes| bytes.checked_sub(sizes.header_bytes))
        .filter(|bytes| *bytes > 0 && bytes.is_multiple_of(sizes.block_bytes))
        .and_then(|bytes| (bytes / sizes.block_bytes).checked_mul(sizes.block));
    let Some((k, last)) = k.zip(tensor.shape.len().checked_sub(1)) else {
        let Tensor { name, shape, dtype, .. } = tensor;
        let (name, scheme) = (quoted(name), quoted(&scheme.name));
        let message = format!("{name} is {shape:?} of {dtype:?}, not rows of bytes of {scheme}");
        return Err(ErrorKind::InvalidFile.error(message));
    };
    sizes.bytes(&quoted(&scheme.name), [tensor.shape[..last].iter().product(), k])?;
    // A user's scheme may have a built-in one's name.
    tensor.dtype = match scheme.declared {
        Some(_) => format!("scheme {}", scheme.name.escape_debug()),
        None => scheme.name.to_lowercase(),
    };
    (tensor.shape[last], tensor.type_id, tensor.described) = (k, None, Some(scheme.clone()));
    Ok(())
}
