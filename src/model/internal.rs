//! What the tuner and the Python package use. Not a stable interface.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

pub use super::config::{QUANTIZATION_KEYS, QUANTIZERS_FILES, find};
pub use super::decode::{fields, with_records};
pub use super::described::{Content, Declared, Described, Fields, KEY, metadata};
pub use super::files::main_file;
use super::gguf::quoted;
pub use super::gguf::raw::raw_metadata;
pub use super::matrix::settings;
use super::matrix::{Layout, Named};
pub use super::recognize::Parse;
use super::storage::Storage;
use super::{Claims, Matrix, Model, Tensor};
use crate::scheme::blocks::Sizes;
use crate::scheme::formats::list::BuiltIn;
use crate::sys::error::ensure;
use crate::{Error, Result};

/// What it takes to copy a tensor into another file.
pub struct Stored<'a> {
    /// Its length.
    pub bytes: u64,
    /// Its GGUF type, unless it is described.
    pub type_id: Option<u32>,
    /// Its scheme, if the metadata gives that.
    pub described: Option<&'a Described>,
}

/// How its file has it.
pub fn stored(tensor: &Tensor) -> Stored<'_> {
    let bytes = tensor.bytes.end - tensor.bytes.start;
    Stored { bytes, type_id: tensor.type_id, described: tensor.described.as_deref() }
}

/// Like [`Model::open`], but it also lists the matrices whose scheme the file declares. Those of a
/// block scheme only [`read_rows`] reads.
#[inline]
pub fn open_with_declared(path: &Path, parse: Parse) -> Result<Model> {
    Model::open_with(path, BuiltIn::new(), Claims { parse: Some(parse), ..Claims::default() })
}

/// The name and the declaration of a matrix's scheme, if its file has them.
pub fn declared(matrix: &Matrix) -> Option<(&str, &Declared)> {
    let Described { name, declared, .. } = match &matrix.layout {
        Layout::Blocks { tensor, .. } => tensor.described.as_deref()?,
        Layout::Tensors { described, .. } => described.as_deref()?,
    };
    Some((name, declared.as_ref()?))
}

/// The bytes of some rows of a matrix in a block scheme of these sizes. Those of experts follow each other.
pub fn read_rows(
    model: &Model,
    matrix: &Matrix,
    sizes: Sizes,
    rows: Range<usize>,
) -> Result<Vec<u8>> {
    let Layout::Blocks { tensor, is_transposed: false } = &matrix.layout else {
        return Err(Error::new(format!(
            "{} is not stored as rows of blocks",
            quoted(&matrix.name)
        )));
    };
    let start = |row| sizes.bytes(&tensor.dtype, [row, matrix.shape[1]]);
    let (first, end) = (start(rows.start)?, start(rows.end)?);
    ensure!(first <= end && end <= tensor.len(), "{} has no rows {rows:?}", quoted(&matrix.name));
    let bytes = tensor.bytes.start + first as u64..tensor.bytes.start + end as u64;
    model.storage.read(&Tensor { bytes, ..tensor.clone() })
}

/// The names of all tensors of one of the model's matrices, its codes first.
pub fn members<'m>(model: &'m Model, matrix: &Matrix) -> &'m [String] {
    match model.found.names.get(&matrix.name) {
        Some(Named::Matrix(index)) => &model.found.members[*index],
        _ => &[],
    }
}

/// Whether its floats are stored as `[K, N]`.
pub fn is_transposed(matrix: &Matrix) -> bool {
    matches!(matrix.layout, Layout::Blocks { is_transposed: true, .. })
}

/// The files with its tensors. Of a GGUF model, the first has the metadata.
pub fn paths(model: &Model) -> Vec<&Path> {
    let Storage::Files(files) = &model.storage else { return Vec::new() };
    files.iter().map(|file| file.path.as_path()).collect()
}

/// The `__metadata__` of its safetensors files.
pub fn safetensors_metadata(model: &Model) -> &HashMap<String, String> {
    &model.metadata
}
