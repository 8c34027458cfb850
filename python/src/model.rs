//! A model's files, through the library's one reader.

use std::path::PathBuf;

use anyhow::Context;
use nibblesmith::model::{self, internal};
use nibblesmith_schemes::{Kind, travel};
use pyo3::prelude::*;

use crate::error::Result;
use crate::matrix::describe;
use crate::scheme::Scheme;
use crate::values::{self, BLOCKS, Bytes, Field, Fields};

#[pyclass(frozen)]
pub struct Model(model::Model);

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python, path: PathBuf) -> Result<Self> {
        py.detach(|| Ok(Self(travel::open(path)?)))
    }

    /// `None` unless it is a GGUF model.
    #[getter]
    fn architecture(&self) -> Option<&str> {
        Some(self.0.gguf()?.get("general.architecture").unwrap_or_default())
    }

    /// An integer of a GGUF model's metadata.
    fn integer(&self, key: &str) -> Option<usize> {
        self.0.gguf()?.get(key).ok()
    }

    /// The name, the format, the shape and the number of experts of each.
    fn matrices(&self) -> Vec<(&str, String, [usize; 2], Option<usize>)> {
        let all = self.0.matrices().iter();
        all.map(|it| (it.name(), it.format(), it.shape(), it.experts())).collect()
    }

    /// The name and the reason of each, and whether it belongs to a layer whose weights are unknown.
    fn skipped(&self) -> Vec<(&str, &str, bool)> {
        self.0
            .skipped()
            .iter()
            .map(|it| (it.name(), it.reason(), it.is_of_unknown_layer()))
            .collect()
    }

    /// Whether a matrix is other than its tensor of that name as Transformers would read it.
    fn is_rewritten(&self, name: &str) -> bool {
        let is_described = |it| model::internal::stored(it).described.is_some();
        self.0.matrix(name).is_some_and(model::Matrix::has_transform)
            || self.0.tensor(name).is_some_and(is_described)
    }

    /// Whether a GGUF model scales its positions.
    fn scales_rope(&self) -> bool {
        let is_scaling = |(key, value): (&str, &nibblesmith::gguf::Value)| {
            key.ends_with(".rope.scaling.type")
                && <&str>::try_from(value).is_ok_and(|it| it != "none")
                || key.ends_with(".rope.scaling.factor")
                    && f32::try_from(value).is_ok_and(|it| it > 1.0)
        };
        self.0.gguf().is_some_and(|file| file.metadata().any(is_scaling))
            || self.0.tensors().iter().any(|it| it.name().starts_with("rope_f"))
    }

    /// The name, the type and the shape of each.
    fn tensors(&self) -> Vec<(&str, &str, &[usize])> {
        self.0.tensors().iter().map(|it| (it.name(), it.dtype(), it.shape())).collect()
    }

    fn read_tensor(&self, py: Python, name: &str) -> Result<Bytes> {
        py.detach(|| Ok(Bytes(self.0.read_tensor(name)?)))
    }

    /// The bytes of `f32` values.
    fn dequantize(&self, py: Python, name: &str) -> Result<Bytes<f32>> {
        py.detach(|| Ok(Bytes(travel::dequantize(&self.0, name)?)))
    }

    /// Matrices with the same label have the same scheme.
    fn label(&self, name: &str) -> Result<String> {
        let origin = travel::origin(self.matrix(name)?);
        Ok(origin.label() + origin.text.as_deref().unwrap_or_default())
    }

    fn scheme(&self, name: &str) -> Result<Scheme> {
        let inner = travel::scheme(self.matrix(name)?)?;
        Ok(Scheme { declaration: inner.origin.text.clone(), inner: inner.into() })
    }

    /// One expert of a stack, or a matrix as its expert 0, as it is stored in its `scheme`.
    fn fields(&self, py: Python, name: &str, expert: usize, scheme: &Scheme) -> Result<Fields> {
        py.detach(|| {
            let (held, scale) = internal::fields(&self.0, name, expert)?;
            let mut fields = match &scheme.inner.kind {
                Kind::Tensors(tensors) => values::fields(&tensors.declaration, &held),
                Kind::Blocks(blocks) => {
                    let matrix = self.matrix(name)?;
                    let rows = expert * matrix.shape()[0]..(expert + 1) * matrix.shape()[0];
                    let bytes = internal::read_rows(&self.0, matrix, blocks.sizes(), rows)?;
                    Fields::from([(BLOCKS.into(), Field::bytes(bytes))])
                }
            };
            let transform = self.0.experts(expert..expert + 1).transform(name)?;
            describe(&mut fields, scale, nibblesmith::internal::transform(&transform));
            Ok(fields)
        })
    }
}

impl Model {
    fn matrix(&self, name: &str) -> anyhow::Result<&model::Matrix> {
        self.0.matrix(name).with_context(|| format!("the model has no matrix {name:?}"))
    }
}
