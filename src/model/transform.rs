//! A matrix's transform as a model has it, and the part of it that a window needs.

use std::ops::Range;

use nibblesmith_dsl::ir::transform::{Side, Transform};

use super::storage::{Storage, Tensor};
use crate::scheme::tensor::Window;
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

#[derive(Clone, Default)]
pub(super) struct StoredTransform {
    /// What is known without reading a tensor. All experts share it.
    pub fixed: Transform,
    /// The floats of the input's vector and of the output's. In a stack, each expert has a part.
    pub vectors: [Option<Tensor>; 2],
    /// Whether the input's vector is stored as its reciprocal.
    pub divides_input: bool,
}

impl StoredTransform {
    pub fn is_some(&self) -> bool {
        self.fixed.is_some() || self.vectors.iter().any(Option::is_some)
    }

    /// Whether it is the same for any rows of any expert.
    pub fn suits_all_rows(&self) -> bool {
        !self.fixed.output.is_some() && self.vectors.iter().all(Option::is_none)
    }

    /// The transform of `window`, in one of `count` experts.
    pub fn read(
        &self,
        storage: &Storage,
        (expert, count): (usize, usize),
        window: &Window,
    ) -> Result<Transform> {
        let mut whole = self.fixed.clone();
        for (side, tensor) in [&mut whole.input, &mut whole.output].into_iter().zip(&self.vectors) {
            if let Some(tensor) = tensor {
                side.vector = Some(storage.floats(&tensor.part(expert, count))?.into());
            }
        }
        if let Some(vector) = whole.input.vector.as_mut().filter(|_| self.divides_input) {
            *vector = vector.iter().map(|divisor| divisor.recip()).collect();
        }
        whole.validate(window.whole).map_err(|error| ErrorKind::InvalidFile.error(error))?;
        if window.shape() == window.whole {
            return Ok(whole);
        }
        ensure!(
            whole.order.is_none() || window.columns.len() == window.whole[1],
            "its transform reorders the input, so the columns {:?} cannot be read alone",
            window.columns
        );
        Ok(Transform {
            input: cut(&whole.input, "columns", &window.columns)?,
            output: cut(&whole.output, "rows", &window.rows)?,
            order: whole.order,
        })
    }
}

fn cut(side: &Side, what: &str, range: &Range<usize>) -> Result<Side> {
    let block = side.block;
    ensure!(
        range.start.is_multiple_of(block) && range.end.is_multiple_of(block),
        "the {what} {range:?} cut through a Hadamard block of its transform, which has {block}"
    );
    Ok(side.part(range.clone()))
}
