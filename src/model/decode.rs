//! Reading weights without a kernel.

use super::gguf::quoted;
use super::matrix::{Layout, Matrix};
use super::part::Part;
use super::selection::{Action, Selection};
use super::{Model, Tensor};
use crate::scheme::tensor::ANY_CASE;
use crate::scheme::tensor::internal::Held;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{ErrorKind, Result, Transform};

impl Part<'_> {
    /// As [`Model::dequantize`], for these rows, columns and experts. The values of a tensor of one
    /// dimension count as rows, so a bias is cut as its matrix is.
    pub fn dequantize(&self, name: &str) -> Result<Vec<f32>> {
        let model = self.model;
        let plain = model.tensor(name).filter(|_| !model.found.names.contains_key(name));
        let matrices = match plain {
            Some(tensor) => vec![as_matrix(tensor)],
            None => model.find_all(name, &model.claims)?,
        };
        let selection = self.of(name, matrices)?;
        let [n, k] = selection.shape();
        if n * k == 0 {
            return Ok(Vec::new());
        }
        let mut weights = memory::zeroed(selection.count() * n * k, "the decoded weights")?;
        for (index, weights) in weights.chunks_mut(n * k).enumerate() {
            read(model, &selection, index, &mut |records| records.decode(weights))?;
        }
        Ok(weights)
    }

    /// As [`Model::transform`], for these rows, columns and experts.
    pub fn transform(&self, name: &str) -> Result<Transform> {
        let selection = self.of(name, self.model.find_all(name, &self.model.claims)?)?;
        ensure!(
            selection.count() == 1 || selection.shares_transform(),
            "the experts of {} have transforms of their own; choose one with `Model::experts`",
            quoted(name)
        );
        selection.transform(0).map(Transform).map_err(|error| selection.blame(0, error))
    }
}

/// Any tensor, with its last dimension as columns and all others as rows.
fn as_matrix(tensor: &Tensor) -> Matrix {
    let shape = match tensor.shape.split_last() {
        Some((&length, [])) if tensor.element().is_some() => [length, 1],
        Some((&k, rows)) => [rows.iter().product(), k],
        None => [1, 1],
    };
    let layout = Layout::Blocks { tensor: tensor.clone(), is_transposed: false };
    Matrix::new(tensor.name.clone(), shape, None, layout)
}

/// The fields of a tensor scheme's matrix, and what multiplies all weights of any matrix. A matrix
/// that is no stack is its expert 0.
pub fn fields(model: &Model, name: &str, expert: usize) -> Result<(Vec<Held<'static>>, f32)> {
    let selection =
        model.experts(expert..expert + 1).of(name, model.find_all(name, &model.claims)?)?;
    let fields = selection.fields(0).map_err(|error| selection.blame(0, error))?;
    Ok((fields, selection.tensor_scale(0)))
}

/// Gives `action` the records of a matrix, or of the first expert of a stack.
pub fn with_records(model: &Model, name: &str, action: Action) -> Result<()> {
    let selection = Part::all(model).of(name, model.find_all(name, &model.claims)?)?;
    read(model, &selection, 0, action)
}

fn read(model: &Model, selection: &Selection, index: usize, action: Action) -> Result<()> {
    let matrix = selection.matrix(index);
    let outcome = match matrix.block_type() {
        None => selection.read_tensors(index, ANY_CASE, action),
        Some((dtype, id)) => {
            let declared = matrix.declared().and_then(|it| model.claims.for_declared(it)).copied();
            let format = declared
                .or_else(|| model.block_format(&model.claims, dtype, id))
                .ok_or_else(|| {
                    let name = quoted(&matrix.name);
                    let message = format!("{name} is {dtype:?}; `read_tensor` gives its bytes");
                    ErrorKind::Unsupported.error(message)
                })?;
            selection.read_blocks(index..index + 1, &format, action)
        }
    };
    outcome.map_err(|error| selection.blame(index, error))
}
