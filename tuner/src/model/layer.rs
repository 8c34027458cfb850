//! The weights of one matmul of a model.

use anyhow::{Context, Result, ensure};
use nibblesmith_dsl::numerics::FloatFormat;
use serde::{Deserialize, Serialize};

use super::files::{Files, Stored};
use super::roles::{Role, Roles};
use crate::case::require_memory;
use crate::scheme::{Origin, Scheme, Weights};
use crate::shape::MAX_SIZE;

/// A matrix, or a stack of them, in a model's files.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layer {
    pub tensor: Stored,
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
        for tensor in files.tensors.iter().filter(|tensor| !tensor.shape.contains(&0)) {
            let (name, &[ref stack @ .., rows, columns]) = (&tensor.name, &tensor.shape[..]) else {
                continue;
            };
            let is_fused = stack.len() == 1 && name.contains(".experts.") && name.ends_with("proj");
            let Some(module) = name.strip_suffix(".weight").or(is_fused.then_some(name)) else {
                continue;
            };
            let held = stack.iter().product();
            let Some(role) = roles.role(module, held) else { continue };
            let is_transposed = roles.is_transposed(module);
            let shape @ [n, k] = if is_transposed { [columns, rows] } else { [rows, columns] };
            ensure!(
                n.max(k) <= MAX_SIZE,
                "the tensor {name:?} is {n}x{k}, beyond {MAX_SIZE} a side"
            );
            layers.push((Self { tensor: tensor.clone(), shape, held, is_transposed }, role));
        }
        ensure!(!layers.is_empty(), "{} has no matmul tensor", files.path.display());
        Ok(layers)
    }

    pub fn name(&self) -> &str {
        &self.tensor.name
    }

    /// What the model calls its format.
    pub fn format(&self) -> &str {
        &self.tensor.ty
    }

    pub fn float_format(&self) -> Option<FloatFormat> {
        let formats = [FloatFormat::F16, FloatFormat::Bf16, FloatFormat::F32];
        formats.into_iter().find(|format| format.name() == self.format())
    }

    /// That of its format, if this version has it.
    pub fn scheme(&self) -> Option<Scheme> {
        Scheme::built_in(self.format())
    }

    /// One matrix of the stack as `[N, K]` floats.
    pub fn values(&self, index: usize) -> Result<Vec<f32>> {
        let [n, k] = self.shape;
        // The floats, their records and a second copy.
        require_memory(&format!("the tensor {:?}", self.name()), 12 * n as u64 * k as u64)?;
        let Some(format) = self.float_format() else { return Ok(self.weights(index)?.values()) };
        let (bytes, size) = (self.tensor.read_part(index, self.held)?, format.bytes());
        let value = |at: usize| {
            let at = if self.is_transposed { at % k * n + at / k } else { at };
            let bytes = bytes[at * size..][..size].iter();
            format.value(bytes.rfold(0, |bits, &byte| bits << 8 | u32::from(byte)))
        };
        Ok((0..n * k).map(value).collect())
    }

    /// One matrix of the stack in its own format.
    fn weights(&self, index: usize) -> Result<Weights> {
        let scheme = self.scheme().context("its format is not built in")?;
        if self.is_transposed && self.float_format().is_some() {
            return scheme.quantize(&self.values(index)?, self.shape);
        }
        scheme.read(&self.tensor.read_part(index, self.held)?, self.shape)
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
