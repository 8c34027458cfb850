//! The model that is read: which of its matrices are quantized, and their weights in pieces.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use nibblesmith::model::{Matrix, Model, Tensor, internal};
use nibblesmith_schemes::travel;
use rayon::prelude::*;

/// Parts of the names of matrices that stay as they are. They are small, and either their errors
/// cost much, as a router's do, or llama.cpp runs them only as floats.
const DELICATE: [&str; 31] = [
    "gate_inp",
    "router",
    "mlp.gate.",
    "moe.gate.",
    "expert_gate.",
    "position",
    "wpe.",
    "token_type",
    "rel_b",
    "attention_bias",
    "altup",
    "laurel",
    "per_layer_model_proj",
    "engram_gate",
    "tid2eid",
    "mudd_",
    "hc_",
    "indexer",
    "rel_pos",
    "patch_",
    "time_mix_first",
    "time_mix_w0",
    "time_mix_w1",
    "time_mix_w2",
    "time_mix_v0",
    "time_mix_v1",
    "time_mix_v2",
    "time_mix_a",
    "time_mix_g1",
    "time_mix_g2",
    "time_mix_decay",
];
/// A matrix with a shorter side is a gate or a table of a few rows, and stays too.
const LEAST_SIDE: usize = 16;
/// The weights that each thread gets of a slab.
const THREAD_WEIGHTS: usize = 1 << 21;
/// A slab has a multiple of these rows, which no Hadamard block of a transform crosses.
const SLAB_ROWS: usize = 1024;
/// The rows that one thread decodes at a time.
const READ_ROWS: usize = 256;

pub struct Source {
    pub model: Model,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let source = Self { model: travel::open(path)? };
        ensure!(
            !source
                .model
                .tensors()
                .iter()
                .any(|it| it.name().ends_with(".quantized.matrix.scheme")),
            "{} has layers that the Python package quantized; start from the original model",
            path.display()
        );
        let skipped = source.model.skipped().first();
        let reason =
            skipped.map(|it| format!("; {:?} is left out, since {}", it.name(), it.reason()));
        ensure!(
            source.matrices().next().is_some(),
            "{} has no matrix to quantize{}",
            path.display(),
            reason.unwrap_or_default()
        );
        Ok(source)
    }

    /// Those that get a format.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.model.matrices().iter().filter(|matrix| {
            let is_delicate = DELICATE.iter().any(|part| matrix.name().contains(part))
                || matrix.shape().iter().any(|side| *side < LEAST_SIDE);
            !is_delicate || self.lone_tensor(matrix).is_none()
        })
    }

    /// The tensor of a matrix, if that alone says what its weights are.
    pub fn lone_tensor(&self, matrix: &Matrix) -> Option<&Tensor> {
        let [name] = internal::members(&self.model, matrix) else { return None };
        let is_plain = !matrix.has_transform() && !internal::is_transposed(matrix);
        self.model.tensor(name).filter(|_| name == matrix.name() && is_plain)
    }

    /// The tensors that are part of none of [`matrices`](Self::matrices).
    pub fn others(&self) -> impl Iterator<Item = &Tensor> {
        let members = self.matrices().flat_map(|matrix| internal::members(&self.model, matrix));
        let members = HashSet::<&str>::from_iter(members.map(String::as_str));
        self.model.tensors().iter().filter(move |tensor| !members.contains(tensor.name()))
    }

    /// The number of all weights, and the bytes of those that are copied.
    pub fn totals(&self) -> (u64, u64) {
        let count = |tensor: &Tensor| tensor.shape().iter().product::<usize>() as u64;
        let all = self.matrices().map(weights).chain(self.others().map(count)).sum();
        (all, self.others().map(|tensor| internal::stored(tensor).bytes).sum())
    }

    /// Gives `action` the rows of one expert, a slab at a time, with the number of the first.
    pub(crate) fn for_slabs(
        &self,
        matrix: &Matrix,
        expert: usize,
        mut action: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let [n, k] = matrix.shape();
        let rows = (rayon::current_num_threads() * THREAD_WEIGHTS).div_ceil(k);
        let rows = rows.next_multiple_of(SLAB_ROWS).min(n);
        for first in (0..n).step_by(rows) {
            let (end, step) =
                (n.min(first + rows), if matrix.has_transform() { SLAB_ROWS } else { READ_ROWS });
            let read =
                |start| travel::rows(&self.model, matrix, expert, start..end.min(start + step));
            let pieces = (first..end).into_par_iter().step_by(step).map(read);
            let slab = pieces.collect::<Result<Vec<_>>>()?.concat();
            if let Some(at) = slab.iter().position(|weight| !weight.is_finite()) {
                let (row, column) = (first + at / k, at % k);
                bail!("the weight in row {row} and column {column} is {}", slab[at]);
            }
            action(first, &slab)?;
        }
        Ok(())
    }
}

/// With those of all its experts.
pub fn weights(matrix: &Matrix) -> u64 {
    (matrix.experts().unwrap_or(1) * matrix.shape()[0]) as u64 * matrix.shape()[1] as u64
}
