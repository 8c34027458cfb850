//! The weights of one matmul of a model.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::types::Type;
use serde::{Deserialize, Serialize};

use super::files::{Files, Stored};
use super::quantized::{Module, Parts, module_of};
use super::roles::{Role, Roles};
use crate::base::memory::{self, require_memory};
use crate::problem::shape::MAX_SIZE;
use crate::scheme::{Kind, Origin, Scheme, Tensors, Weights};

/// A matrix, or a stack of them, in a model's files.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layer {
    /// Its weights, or their codes.
    tensor: Stored,
    parts: Option<Parts>,
    pub shape: [usize; 2],
    pub held: usize,
    is_transposed: bool,
}

/// The weights that a case is timed on: the first matrix of a layer.
#[derive(Clone, Serialize, Deserialize)]
pub struct ModelTensor {
    pub layer: Layer,
    /// What they are quantized to first.
    pub scheme: Option<Origin>,
}

impl Layer {
    pub fn all(files: &Files) -> Result<Vec<(Self, Role)>> {
        let (roles, mut layers) = (Roles::of(files), Vec::new());
        let tensors = &BTreeMap::from_iter(files.tensors.iter().map(|it| (&*it.name, it)));
        for tensor in files.tensors.iter().filter(|tensor| !tensor.shape.contains(&0)) {
            let (name, &[ref stack @ .., rows, columns]) = (&tensor.name, &tensor.shape[..]) else {
                continue;
            };
            let is_fused = stack.len() == 1 && name.contains(".experts.") && name.ends_with("proj");
            let Some(module) = module_of(name).or(is_fused.then_some(name)) else { continue };
            // These have a dimension for the bytes of a group.
            let extra = usize::from(name.ends_with("_blocks"));
            let held = stack.iter().rev().skip(extra).product();
            let Some(role) = roles.role(module, held) else { continue };
            let config = files.quantization();
            let found =
                config.map(|config| Module { name: module, tensors, config }.recognize(tensor));
            let is_transposed = roles.is_transposed(module) && tensor.float_format().is_some();
            let (parts, shape @ [n, k]) = match found.transpose()?.flatten() {
                Some((parts, shape)) => (Some(parts), shape),
                None => (None, if is_transposed { [columns, rows] } else { [rows, columns] }),
            };
            let fits = |size| (1..=MAX_SIZE).contains(size);
            ensure!(
                shape.iter().all(fits),
                "the tensor {name:?} is {n}x{k}, but a side is 1 to {MAX_SIZE}"
            );
            layers.push((Self { tensor: tensor.clone(), parts, shape, held, is_transposed }, role));
        }
        ensure!(!layers.is_empty(), "{} has no matmul tensor", files.path.display());
        Ok(layers)
    }

    pub fn name(&self) -> &str {
        &self.tensor.name
    }

    /// Layers for which this is the same have the same [`scheme`](Self::scheme).
    pub fn format(&self) -> String {
        self.parts.as_ref().map_or_else(|| self.tensor.ty.clone(), |parts| parts.origin.label())
    }

    pub fn is_float(&self) -> bool {
        self.parts.is_none() && self.tensor.float_format().is_some()
    }

    pub fn scheme(&self) -> Result<Scheme> {
        match &self.parts {
            Some(parts) => parts.origin.open(),
            None => Scheme::of_format(&self.tensor.ty)
                .context("this version does not have their format"),
        }
    }

    /// Why its values are not known, if its format is.
    pub fn doubt(&self) -> Option<&str> {
        self.parts.as_ref()?.doubt.as_deref()
    }

    /// One matrix of the stack as `[N, K]` floats.
    pub fn values(&self, index: usize) -> Result<Vec<f32>> {
        let [n, k] = self.shape;
        // The floats, their records and a second copy.
        require_memory(&format!("the tensor {:?}", self.name()), 12 * n as u64 * k as u64)?;
        if let Some(doubt) = self.doubt() {
            bail!("{doubt}");
        } else if !self.is_float() {
            return self.weights(index)?.values();
        }
        let stored = self.tensor.floats(index, self.held)?;
        let transposed = || memory::collect((0..n * k).map(|at| stored[at % k * n + at / k]));
        if self.is_transposed { transposed() } else { Ok(stored) }
    }

    /// One matrix of the stack in its own format.
    fn weights(&self, index: usize) -> Result<Weights> {
        let scheme = self.scheme()?;
        let weights = match (&scheme.kind, &self.parts) {
            (Kind::Tensors(tensors), Some(parts)) => self.read_parts(tensors, parts, index)?,
            (Kind::Blocks(blocks), _) if !self.is_transposed => {
                blocks.read(&self.tensor.read_part(index, self.held)?, self.shape)?
            }
            _ => scheme.quantize(&self.values(index)?, self.shape)?,
        };
        Ok(weights)
    }

    fn read_parts(&self, scheme: &Tensors, parts: &Parts, index: usize) -> Result<Weights> {
        let mut found = BTreeMap::new();
        for member in &scheme.declaration.members {
            let Some(tensor) = parts.tensors.get(&member.name) else { continue };
            let is_widened = member.ty == Some(Type::Float(FloatFormat::F32));
            let read = if is_widened && tensor.float_format().is_some() {
                let floats = tensor.floats(index, self.held)?;
                ("f32", memory::collect(floats.into_iter().map(f32::to_le_bytes))?.into_flattened())
            } else {
                (&*tensor.ty, tensor.read_part(index, self.held)?)
            };
            found.insert(&*member.name, read);
        }
        let settings = parts.origin.settings.clone().into_iter().chain(parts.own.clone()).collect();
        Tensors::new(scheme.declaration.clone(), &settings)?.read(&found, self.shape)
    }
}

impl ModelTensor {
    pub fn weights(&self) -> Result<Weights> {
        let Self { layer, scheme } = self;
        let weights = || match scheme {
            Some(origin) => origin.open()?.quantize(&layer.values(0)?, layer.shape),
            None => layer.weights(0),
        };
        weights().with_context(|| format!("cannot use the tensor {:?}", layer.name()))
    }
}
