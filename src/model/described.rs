//! Matrices in a scheme that their container has no type for. Each is one tensor of bytes, and the
//! metadata names its scheme, or holds the scheme's declaration. That of a block scheme has a row for
//! each row, and that of a tensor scheme has the fields one after another.

use std::collections::BTreeMap;
use std::sync::Arc;

use nibblesmith_dsl::ir::types::Type;
use nibblesmith_dsl::same_name;
use serde_json::{Map, Value, json};

use super::gguf::quoted;
use super::storage::Tensor;
use crate::scheme::blocks::{BlockFormat, Sizes};
use crate::scheme::formats::list::BuiltIn;
use crate::scheme::tensor::from_dtype;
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
    /// `None` for a block scheme.
    pub fields: Option<Fields>,
}

/// A user's scheme. The library parses no declaration, and knows a scheme by its layout.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    /// The struct with its attributes.
    pub declaration: String,
    /// `None` for a tensor scheme.
    pub sizes: Option<Sizes>,
    /// The hash by which a kernel's scheme is known to be the same.
    pub layout: u64,
}

/// What a tensor in a tensor scheme holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Fields {
    /// That of the weights: experts, if it is a stack, then N and K.
    pub shape: Vec<usize>,
    /// As the tuner's `--scheme` takes them.
    pub settings: BTreeMap<String, String>,
    /// The name and the content of each, in the order of the struct and of the bytes.
    pub list: Vec<(String, Content)>,
}

/// One field of a tensor scheme.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    /// An optional tensor that is not there.
    Absent,
    /// A setting.
    Integer(i64),
    /// A tensor or a float, with so many bytes for each expert in turn.
    Bytes(Type, u64),
}

impl Content {
    /// What it takes of the tensor, for each expert.
    pub fn bytes(self) -> u64 {
        if let Self::Bytes(_, bytes) = self { bytes } else { 0 }
    }
}

impl Described {
    /// Whether it is declared, and `format` reads its bytes as they are meant.
    pub(crate) fn is_read_by(&self, format: &BlockFormat) -> bool {
        self.declared.as_ref().is_some_and(|declared| {
            declared.sizes == Some(format.sizes)
                && format.layout().is_ok_and(|it| it == declared.layout)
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
    for (tensor, Described { name, declared, fields }) in tensors {
        let field = |(name, content): &(String, Content)| match content {
            Content::Absent => json!({ "name": name }),
            Content::Integer(value) => json!({ "name": name, "value": value }),
            Content::Bytes(ty, bytes) => {
                json!({ "name": name, "type": ty.to_string(), "bytes": bytes })
            }
        };
        let entry = fields.as_ref().map_or(json!(name), |Fields { shape, settings, list }| {
            let fields = Vec::from_iter(list.iter().map(field));
            json!({ "scheme": name, "settings": settings, "shape": shape, "fields": fields })
        });
        names.insert(tensor.into(), entry);
        if let Some(Declared { declaration, sizes, layout }) = declared {
            let mut entry =
                json!({ "declaration": declaration, "layout": format!("{layout:016x}") });
            if let Some(sizes) = sizes {
                entry["block"] = sizes.block.into();
                entry["block_bytes"] = sizes.block_bytes.into();
                entry["header_bytes"] = sizes.header_bytes.into();
            }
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
    built_in: BuiltIn,
) -> Result<()> {
    let invalid = |message: String| ErrorKind::InvalidFile.error(message);
    let all: Value = serde_json::from_str(text).map_err(|error| invalid(error.to_string()))?;
    ensure!(
        all["version"] == VERSION,
        Unsupported,
        "its version is not {VERSION}; update this program"
    );
    let listed = all["tensors"].as_object().ok_or_else(|| invalid("it lists no tensors".into()))?;
    for (tensor, entry) in listed {
        // Another tool may have removed tensors, and kept the metadata.
        let Some(&place) = places.get(tensor) else { continue };
        let incomplete =
            |what: &str, name| invalid(format!("the {what} of {} is incomplete", quoted(name)));
        let name = entry.get("scheme").unwrap_or(entry).as_str();
        let name = name.ok_or_else(|| invalid(format!("{} has no scheme", quoted(tensor))))?;
        let fields = entry
            .is_object()
            .then(|| fields(entry).ok_or_else(|| incomplete("description", tensor)));
        let declared = all["declared"].get(name).map(|it| {
            declared(it, fields.is_none()).ok_or_else(|| incomplete("declaration", name))
        });
        let scheme = Described {
            name: name.into(),
            declared: declared.transpose()?,
            fields: fields.transpose()?,
        };
        let lacking = || {
            ErrorKind::Unsupported
                .error(format!("this version does not have the scheme {}", quoted(name)))
        };
        let tensor = &mut tensors[place];
        tensor.shape = match (&scheme.fields, &scheme.declared) {
            (Some(_), None) if built_in.tensor_scheme(name).is_none() => return Err(lacking()),
            (Some(fields), _) => shape_of_fields(tensor, fields)?,
            (None, declared) => {
                let known = built_in.blocks.iter().find(|format| same_name(format.name, name));
                let sizes = declared.as_ref().and_then(|it| it.sizes).or(known.map(|it| it.sizes));
                shape_of_rows(tensor, name, sizes.ok_or_else(lacking)?)?
            }
        };
        // A user's scheme may have a built-in one's name.
        tensor.dtype = match scheme.declared {
            Some(_) => format!("scheme {}", name.escape_debug()),
            None => name.to_lowercase(),
        };
        (tensor.type_id, tensor.described) = (None, Some(Arc::new(scheme)));
    }
    Ok(())
}

fn fields(entry: &Value) -> Option<Fields> {
    let length = |it: &Value| usize::try_from(it.as_u64()?).ok().filter(|it| *it > 0);
    let setting = |(key, value): (&String, &Value)| Some((key.clone(), value.as_str()?.into()));
    let field = |it: &Value| {
        let content = match (it.get("value"), it.get("type")) {
            (Some(value), _) => Content::Integer(value.as_i64()?),
            (_, Some(ty)) => Content::Bytes(from_dtype(ty.as_str()?)?, it["bytes"].as_u64()?),
            _ => Content::Absent,
        };
        Some((it["name"].as_str()?.into(), content))
    };
    Some(Fields {
        shape: entry["shape"]
            .as_array()
            .filter(|it| it.len() >= 2)?
            .iter()
            .map(length)
            .collect::<Option<_>>()?,
        settings: entry["settings"].as_object()?.iter().map(setting).collect::<Option<_>>()?,
        list: entry["fields"].as_array()?.iter().map(field).collect::<Option<_>>()?,
    })
}

fn declared(entry: &Value, has_blocks: bool) -> Option<Declared> {
    let size = |key: &str| entry[key].as_u64().filter(|size| *size < 1 << 24).map(|it| it as usize);
    let positive = |key| size(key).filter(|size| *size > 0);
    let sizes = || {
        let (block, block_bytes) = (positive("block")?, positive("block_bytes")?);
        Some(Sizes { block, block_bytes, header_bytes: size("header_bytes")? })
    };
    Some(Declared {
        declaration: entry["declaration"].as_str()?.into(),
        sizes: if has_blocks { Some(sizes()?) } else { None },
        layout: u64::from_str_radix(entry["layout"].as_str()?, 16).ok()?,
    })
}

fn is_bytes(tensor: &Tensor) -> bool {
    ["i8", "u8"].contains(&tensor.dtype.as_str()) && !tensor.shape.contains(&0)
}

fn shape_of_rows(tensor: &Tensor, scheme: &str, sizes: Sizes) -> Result<Vec<usize>> {
    let (Tensor { name, shape, dtype, .. }, scheme) = (tensor, quoted(scheme));
    let k = shape
        .last()
        .filter(|_| is_bytes(tensor) && shape.len() >= 2)
        .and_then(|bytes| bytes.checked_sub(sizes.header_bytes))
        .filter(|bytes| *bytes > 0 && bytes.is_multiple_of(sizes.block_bytes))
        .and_then(|bytes| (bytes / sizes.block_bytes).checked_mul(sizes.block));
    let Some(k) = k else {
        let message =
            format!("{} is {shape:?} of {dtype:?}, not rows of bytes of {scheme}", quoted(name));
        return Err(ErrorKind::InvalidFile.error(message));
    };
    let rows = &shape[..shape.len() - 1];
    sizes.bytes(&scheme, [rows.iter().product(), k])?;
    Ok([rows, &[k]].concat())
}

fn shape_of_fields(tensor: &Tensor, Fields { shape, list, .. }: &Fields) -> Result<Vec<usize>> {
    let count = |sides: &[usize]| sides.iter().fold(1u64, |all, it| all.saturating_mul(*it as u64));
    let each = list.iter().fold(0u64, |all, field| all.saturating_add(field.1.bytes()));
    let (needed, given) = (each.saturating_mul(count(&shape[..shape.len() - 2])), tensor.len());
    ensure!(
        // A code has at least one bit.
        is_bytes(tensor) && needed == given as u64 && count(shape) / 8 <= needed,
        InvalidFile,
        "{} is {given} bytes of {:?}, not the fields of {shape:?} weights, which are listed with {needed}",
        quoted(&tensor.name),
        tensor.dtype
    );
    Ok(shape.clone())
}
