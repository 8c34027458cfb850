//! Schemes, and quantizing to them.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use nibblesmith::internal::tensor;
use nibblesmith_quantize::{format, quantize, quantize_tensors};
use nibblesmith_schemes::source::{self, Declaration};
use nibblesmith_schemes::usage::did_you_mean;
use nibblesmith_schemes::{self as schemes, Choice, Kind, Origin, Settings, travel};
use pyo3::prelude::*;

use crate::error::Result;
use crate::values::{self, Array, BLOCKS, Field, Fields};

#[pyclass(frozen)]
pub struct Scheme {
    pub inner: Arc<schemes::Scheme>,
    /// Its text, which needs no other file. A built-in one has none.
    #[pyo3(get)]
    pub declaration: Option<String>,
}

#[pyfunction]
pub fn built_in_names() -> Vec<String> {
    schemes::built_in_names()
}

#[pymethods]
impl Scheme {
    /// `text` is a name as `--scheme` takes it.
    #[staticmethod]
    fn built_in(text: &str, settings: Settings) -> Result<Self> {
        let mut choice = Choice::parse(text)?;
        choice.settings.extend(settings);
        let unknown = || {
            let hint = did_you_mean(choice.name, schemes::built_in_names());
            format!("no built-in scheme is named `{}`{hint}", choice.name.escape_debug())
        };
        Ok(Self { inner: choice.built_in()?.with_context(unknown)?.into(), declaration: None })
    }

    #[staticmethod]
    fn from_text(text: &str, name: Option<&str>, settings: Settings) -> Result<Self> {
        let all = source::in_text(text)?;
        let is_alone = all.len() == 1;
        let declaration = choose(all, name)?.text();
        // Messages count the lines of the user's text.
        let inner =
            schemes::Scheme::from_text(if is_alone { text } else { &declaration }, &settings);
        Ok(Self { inner: inner?.into(), declaration: Some(declaration) })
    }

    #[staticmethod]
    fn from_file(path: PathBuf, name: Option<&str>, settings: Settings) -> Result<Self> {
        let open = || -> anyhow::Result<Self> {
            let found = choose(source::in_file(&path)?, name)?;
            let file = Some(path.clone().into());
            let inner = Origin { name: found.name.clone(), file, settings, text: None }.open()?;
            Ok(Self { declaration: Some(travel::text(&inner)?), inner: inner.into() })
        };
        Ok(open().with_context(|| format!("cannot use {}", path.display()))?)
    }

    #[getter]
    fn name(&self) -> &str {
        &self.inner.origin.name
    }

    #[getter]
    fn settings(&self) -> Settings {
        self.inner.origin.settings.clone()
    }

    #[getter]
    fn granule(&self) -> usize {
        match &self.inner.kind {
            Kind::Blocks(blocks) => blocks.sizes().block,
            Kind::Tensors(_) => 1,
        }
    }

    /// The bytes of a block and of a row's header, unless it is a tensor scheme.
    #[getter]
    fn block_sizes(&self) -> Option<(usize, usize)> {
        let Kind::Blocks(blocks) = &self.inner.kind else { return None };
        Some((blocks.sizes().block_bytes, blocks.sizes().header_bytes))
    }

    fn quantize(
        &self,
        py: Python,
        weights: Array<f32>,
        shape: [usize; 2],
        hessian: Option<&Hessian>,
    ) -> Result<Fields> {
        let (weights, hessian) = (weights.values(), hessian.map(|hessian| &hessian.0));
        py.detach(|| match &self.inner.kind {
            Kind::Blocks(_) => {
                let bytes = quantize(&self.inner, weights, shape, hessian)?;
                Ok(Fields::from([(BLOCKS.into(), Field::bytes(bytes))]))
            }
            Kind::Tensors(tensors) => tensors.with_values(shape[1], |start| {
                let scheme = &tensors.declaration;
                let held = match hessian {
                    Some(hessian) => quantize_tensors(scheme, start, weights, shape, hessian)?,
                    None => tensor::quantize(scheme, start, weights, shape, None)?,
                };
                Ok(values::fields(scheme, &held))
            }),
        })
    }

    /// What stands in for it, if rows of `k` weights are not whole blocks.
    fn fallback(&self, k: usize) -> Option<&str> {
        let Kind::Blocks(blocks) = &self.inner.kind else { return None };
        let is_cut = !k.is_multiple_of(blocks.sizes().block);
        is_cut.then(|| format::fallback(blocks.sizes(), k).unwrap_or("f16"))
    }
}

fn choose(mut all: Vec<Declaration>, name: Option<&str>) -> anyhow::Result<Declaration> {
    match name {
        Some(name) => source::named(all, name),
        None if all.len() == 1 => Ok(all.remove(0)),
        None => {
            let names = Vec::from_iter(all.iter().map(|it| it.name.as_str())).join(", ");
            Err(anyhow!("it declares {names}; give the name of one as the second argument"))
        }
    }
}

/// It keeps its factors, for the other matrices that have the same input.
#[pyclass(frozen)]
pub struct Hessian(nibblesmith_quantize::Hessian);

#[pymethods]
impl Hessian {
    /// `values` are `k` rows of `k`, or else only the diagonal.
    #[new]
    fn new(values: Array<f32>, k: usize) -> Result<Self> {
        let values = values.values().to_vec();
        Ok(Self(match values.len() == k {
            true => nibblesmith_quantize::Hessian::diagonal(values)?,
            false => nibblesmith_quantize::Hessian::full(values, k)?,
        }))
    }
}
