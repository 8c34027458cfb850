//! The weights of one matmul of a model.

use std::ffi::OsString;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use nibblesmith::model::{Matrix, Model, internal};
use serde::{Deserialize, Serialize};

use crate::base::memory::require_memory;
use crate::scheme::{Origin, Scheme, Weights, travel};

/// A matrix of a model, or a stack of them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layer {
    pub name: String,
    pub shape: [usize; 2],
    pub held: usize,
    /// The scheme that it is stored in, with the settings that decide its kernel.
    pub stored_as: Origin,
}

/// The weights that a case is timed on: the first matrix of a layer.
#[derive(Clone, Serialize, Deserialize)]
pub struct ModelTensor {
    pub model: OsString,
    pub layer: Layer,
    /// What they are quantized to first.
    pub scheme: Option<Origin>,
}

impl Layer {
    pub fn of(matrix: &Matrix) -> Self {
        Self {
            name: matrix.name().into(),
            shape: matrix.shape(),
            held: matrix.experts().unwrap_or(1),
            stored_as: travel::origin(matrix),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Layers for which this is the same have the same scheme.
    pub fn format(&self) -> String {
        self.stored_as.label()
    }

    pub fn is_float(&self) -> bool {
        self.stored_as.text.is_none()
            && ["f16", "bf16", "f32"].contains(&self.stored_as.name.as_str())
    }

    pub fn scheme(&self) -> Result<Scheme> {
        self.stored_as.open()
    }

    /// One matrix of the stack as `[N, K]` floats.
    pub fn values(&self, model: &Model, index: usize) -> Result<Vec<f32>> {
        self.require_memory()?;
        travel::rows(model, self.matrix(model)?, index, 0..self.shape[0])
    }

    /// The first matrix of the stack in its own format.
    fn weights(&self, model: &Model) -> Result<Weights> {
        self.require_memory()?;
        let matrix = self.matrix(model)?;
        if let Some(blocks) = travel::declared_blocks(matrix)? {
            let bytes = internal::read_rows(model, matrix, blocks.sizes(), 0..self.shape[0])?;
            return blocks.read(&bytes, self.shape);
        }
        let mut weights = None;
        internal::with_records(model, &self.name, &mut |records| {
            let read = |row, block, lane, words: &mut _| records.read(row, block, lane, words);
            weights = Some(Weights::new(records.numerics(), records.matrix.clone(), &read));
            Ok(())
        })?;
        weights.expect("the records were read")
    }

    fn matrix<'m>(&self, model: &'m Model) -> Result<&'m Matrix> {
        model.matrix(&self.name).with_context(|| format!("the model no longer has {:?}", self.name))
    }

    /// For the floats, their records and a second copy.
    fn require_memory(&self) -> Result<()> {
        let [n, k] = self.shape;
        require_memory(&format!("the tensor {:?}", self.name), 12 * n as u64 * k as u64)
    }
}

impl ModelTensor {
    pub fn weights(&self) -> Result<Weights> {
        let (Self { layer, scheme, .. }, model) = (self, self.open()?);
        let Some(origin) = scheme else { return layer.weights(&model) };
        let weights = origin.open()?.quantize(&layer.values(&model, 0)?, layer.shape);
        weights.with_context(|| format!("cannot quantize the tensor {:?}", layer.name))
    }

    /// A worker times many tensors of one model, and reads its headers once.
    fn open(&self) -> Result<Arc<Model>> {
        static LAST: Mutex<Option<(OsString, Arc<Model>)>> = Mutex::new(None);
        let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, model)) = last.as_ref().filter(|(path, _)| *path == self.model) {
            return Ok(model.clone());
        }
        Ok(last.insert((self.model.clone(), Arc::new(travel::open(&self.model)?))).1.clone())
    }
}
