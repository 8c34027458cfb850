//! The weights that variants are timed on.

use anyhow::{Result, ensure};
use nibblesmith_check::weights::{Records, Weights, ordered_matrix};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::Signature;

use super::protocol::TimeSetup;

impl TimeSetup {
    /// The model's weights, or else random ones.
    pub fn weights(&self, signature: &Signature) -> Result<Weights> {
        let (numerics, shape) = (signature.numerics(), [self.n, self.k]);
        let Some(tensor) = &self.tensor else {
            let mut matrix = ordered_matrix(numerics, shape, 1);
            if let Some(origin) = &self.scheme {
                let (levels, gain) = (matrix.levels, matrix.gain);
                matrix = Matrix { levels, gain, ..origin.open()?.matrix(shape)? };
            }
            return Ok(Weights::repeating(signature, matrix));
        };
        let weights = tensor.weights()?;
        ensure!(
            weights.numerics.wide().is_same(&numerics.wide()),
            "the groups of {:?} need another kernel than those of its scheme's other tensors",
            tensor.layer.name()
        );
        let matrix = weights.matrix.clone();
        let records: Records =
            Box::new(move |row, block, lane, words| weights.read(row, block, lane, words));
        Ok(Weights { signature: signature.clone(), matrix, records })
    }
}
