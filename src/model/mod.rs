//! Reads a model from GGUF or safetensors files, in whatever format it was quantized.
//!
#![doc = include_str!("../../docs/loading.md")]

mod config;
mod convert;
mod decode;
mod described;
mod files;
#[doc(hidden)]
pub mod gguf;
mod gguf_parts;
#[doc(hidden)]
pub mod internal;
mod matrix;
mod part;
mod recognize;
mod safetensors;
mod selection;
mod storage;
mod transform;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use nibblesmith_dsl::same_name;
use serde_json::Value;

use crate::scheme::blocks::BlockFormat;
use crate::scheme::formats::list::BuiltIn;
use crate::sys::error::ensure;
use crate::{Error, Result, Transform};
use config::Config;
use gguf::{Gguf, quoted};
use matrix::Named;
pub use matrix::{Matrix, Skipped};
pub use part::{Part, Source};
pub(crate) use recognize::Claims;
use recognize::Found;
pub(crate) use selection::Selection;
pub use storage::Tensor;
use storage::{KnownFile, Storage};

/// The keys under which configs say how many experts a token meets.
const EXPERTS_PER_TOKEN: [&str; 9] = [
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_k",
    "moe_topk",
    "moe_top_k",
    "num_selected_experts",
    "n_activated_experts",
];

/// A model whose headers have been read and checked. Weights are read on demand, from any thread.
pub struct Model {
    folder: PathBuf,
    storage: Storage,
    tensors: Vec<Tensor>,
    /// The place of each name in `tensors`. A layer's tensors are neighbours here.
    places: BTreeMap<String, usize>,
    /// The first part of a GGUF model.
    gguf: Option<Gguf>,
    config: Config,
    /// The `__metadata__` of safetensors files.
    metadata: HashMap<String, String>,
    built_in: BuiltIn,
    claims: Claims,
    found: Found,
}

impl Model {
    /// Opens a GGUF or safetensors file, any part of one that is split, an index of shards, or a
    /// folder with one model. A layer that cannot be read is no error, but is [skipped](Self::skipped).
    ///
    /// # Errors
    /// If a file or a part is missing, or a header or a JSON file beside it is damaged.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), BuiltIn::new(), Claims::default())
    }

    pub(crate) fn open_with(path: &Path, built_in: BuiltIn, claims: Claims) -> Result<Self> {
        let file = if path.is_dir() { files::main_file(path)? } else { path.into() };
        let (paths, mut tensors, gguf, config, metadata);
        let is_index = files::has_suffix(&file, ".json");
        if is_index || files::has_suffix(&file, ".safetensors") {
            let headers =
                if is_index { safetensors::read_index(&file) } else { safetensors::read(&file) };
            safetensors::Headers { paths, tensors, metadata } = headers?;
            (gguf, config) = (None, Config::beside(&file)?);
        } else {
            let first;
            (paths, tensors, first) = gguf_parts::read(&file)?;
            (gguf, config, metadata) = (Some(first), Config::default(), HashMap::new());
        }
        let mut places = BTreeMap::new();
        for (place, Tensor { name, .. }) in tensors.iter().enumerate() {
            let is_new = places.insert(name.clone(), place).is_none();
            let (shown, name) = (path.display(), || quoted(name));
            ensure!(is_new, InvalidFile, "two parts of {shown} have the tensor {}", name());
        }
        let in_gguf = gguf.as_ref().and_then(|file| file.get(described::KEY).ok());
        if let Some(text) = in_gguf.or(metadata.get(described::KEY).map(String::as_str)) {
            described::apply(text, &mut tensors, &places, built_in).map_err(|error| {
                error.about(format_args!("{}: the metadata `{}`", path.display(), described::KEY))
            })?;
        }
        let storage =
            Storage::Files(paths.iter().map(|it| KnownFile::new(it)).collect::<Result<_>>()?);
        let (folder, found) = (file.with_file_name(""), Found::default());
        let mut model = Self {
            folder,
            storage,
            tensors,
            places,
            gguf,
            config,
            metadata,
            built_in,
            claims,
            found,
        };
        model.found = Found::in_model(&model);
        Ok(model)
    }

    /// Every matrix that can be read, in the order of the files. Embeddings are among them.
    pub fn matrices(&self) -> &[Matrix] {
        &self.found.matrices
    }

    /// The matrix with this [name](Matrix::name), or whose codes are the tensor of this name.
    pub fn matrix(&self, name: &str) -> Option<&Matrix> {
        let Named::Matrix(index) = self.found.names.get(name)? else { return None };
        Some(&self.found.matrices[*index])
    }

    /// Every other tensor of two or more dimensions, with the reason.
    pub fn skipped(&self) -> &[Skipped] {
        &self.found.skipped
    }

    /// The weights of a matrix row by row, and of a stack expert by expert. It also gives the values
    /// of any other tensor of floats, such as a norm or a bias.
    ///
    /// # Errors
    /// If there is no such name, if the layer is [skipped](Self::skipped) because its weights are not
    /// known, if its tensors hold an impossible value, or if a file cannot be read.
    pub fn dequantize(&self, name: &str) -> Result<Vec<f32>> {
        Part::all(self).dequantize(name)
    }

    /// The transform that the stored weights of a matrix have around them. Loading and dequantizing
    /// apply it already.
    ///
    /// # Errors
    /// If there is no such matrix, if its experts may differ in theirs, or if a file cannot be read.
    pub fn transform(&self, name: &str) -> Result<Transform> {
        Part::all(self).transform(name)
    }

    /// Only these outputs of each matrix.
    pub fn rows(&self, rows: Range<usize>) -> Part<'_> {
        Part::all(self).rows(rows)
    }

    /// Only these inputs of each matrix. For a block scheme they must be whole blocks.
    pub fn columns(&self, columns: Range<usize>) -> Part<'_> {
        Part::all(self).columns(columns)
    }

    /// Only these experts of each stack.
    pub fn experts(&self, experts: Range<usize>) -> Part<'_> {
        Part::all(self).experts(experts)
    }

    /// How many experts each token meets, if the model says so.
    pub fn experts_per_token(&self) -> Option<usize> {
        if let Some(file) = &self.gguf {
            let architecture: &str = file.get("general.architecture").ok()?;
            return file.get(&format!("{architecture}.expert_used_count")).ok();
        }
        let count = |value: &Value| match value.as_array() {
            // A list has an entry for each layer.
            Some(all) => all.first().filter(|first| all.iter().all(|it| it == *first))?.as_u64(),
            None => value.as_u64(),
        };
        EXPERTS_PER_TOKEN.iter().find_map(|key| count(self.config.find(key)?)?.try_into().ok())
    }

    /// All tensors as the files have them, in their order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor with this name in the files.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        Some(&self.tensors[*self.places.get(name)?])
    }

    /// The bytes of a tensor, as they are stored.
    ///
    /// # Errors
    /// If there is no such tensor, or its file cannot be read.
    pub fn read_tensor(&self, name: &str) -> Result<Vec<u8>> {
        let missing = || Error::new(format!("the model has no tensor {}", quoted(name)));
        self.storage.read(self.tensor(name).ok_or_else(missing)?)
    }

    /// The file with a GGUF model's metadata. Of a split model it is the first part.
    pub fn gguf(&self) -> Option<&Gguf> {
        self.gguf.as_ref()
    }

    /// The `config.json` beside safetensors files, or else their `params.json`.
    pub fn config(&self) -> Option<&Value> {
        Some(&self.config.model).filter(|config| !config.is_null())
    }

    /// The folder of its files, where a tokenizer may lie too.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The scheme of a type of tensor, which one of `claims` may have in place of a built-in one.
    fn block_format(&self, claims: &Claims, dtype: &str, id: Option<u32>) -> Option<BlockFormat> {
        let built_in = || self.built_in.blocks.iter().find(|format| same_name(format.name, dtype));
        claims.for_type(id).or_else(built_in).copied()
    }

    /// The matrix `name`, or one for each number from 0 on that can stand for its `*`.
    fn find_all(&self, name: &str, claims: &Claims) -> Result<Vec<Matrix>> {
        let Some((before, after)) = name.split_once('*').filter(|_| self.matrix(name).is_none())
        else {
            return Ok(vec![self.find(name, claims)?]);
        };
        let number = |tensor: &Tensor| {
            let rest = tensor.name.strip_prefix(before)?;
            rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse::<usize>().ok()
        };
        let last = self.starting_with(before).filter_map(number).max().unwrap_or(0);
        (0..=last).map(|expert| self.find(&format!("{before}{expert}{after}"), claims)).collect()
    }

    fn find(&self, name: &str, claims: &Claims) -> Result<Matrix> {
        let outcome = match (recognize::claimed(self, name, claims), self.found.names.get(name)) {
            (Some(outcome), _) => outcome,
            (None, Some(Named::Matrix(index))) => Ok(self.found.matrices[*index].clone()),
            (None, Some(Named::LeftOut(error))) => Err(error.clone()),
            (None, None) if self.tensor(name).is_some() => Err(recognize::no_matrix(self, name)),
            (None, None) => {
                return Err(Error::new(format!("the model has no matrix {}", quoted(name))));
            }
        };
        outcome.map_err(|error| error.about(format_args!("{} is left out", quoted(name))))
    }

    fn starting_with<'m>(&'m self, prefix: &str) -> impl Iterator<Item = &'m Tensor> {
        use std::ops::Bound::{Included, Unbounded};
        let later = self.places.range::<str, _>((Included(prefix), Unbounded));
        later
            .take_while(move |(name, _)| name.starts_with(prefix))
            .map(|(_, at)| &self.tensors[*at])
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Model");
        fields.field("folder", &self.folder).field("matrices", &self.matrices().len());
        fields.field("skipped", &self.skipped().len()).finish_non_exhaustive()
    }
}
