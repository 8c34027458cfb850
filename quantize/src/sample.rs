//! Estimates what a matrix loses in each format, from some of its rows.

use std::rc::Rc;

use anyhow::Result;
use nibblesmith::model::Matrix;
use xxhash_rust::xxh3::Xxh3;

use crate::Hessian;
use crate::calibration::Calibration;
use crate::feedback::TASK_ROWS;
use crate::format::Format;
use crate::matrix::{Errors, measured};
use crate::source::{Source, weights};

/// A matrix gives a task's rows for each so many weights, so that a large one is judged more closely.
const WEIGHTS_PER_TASK: u64 = 1 << 22;
const MAX_TASKS: u64 = 8;
const MAX_EXPERTS: usize = 4;

pub struct Sample {
    /// A hash of all that its losses depend on.
    pub key: String,
    /// The KL divergence at a relative loss of 1, if the calibration has sensitivities.
    pub worth: Option<f64>,
    k: usize,
    /// Evenly spread rows of each of a few experts.
    parts: Vec<(Vec<f32>, Rc<Hessian>)>,
}

impl Sample {
    pub fn take(source: &Source, matrix: &Matrix, calibration: &Calibration) -> Result<Self> {
        let ([n, k], experts) = (matrix.shape(), matrix.experts().unwrap_or(1));
        let taken = experts.min(MAX_EXPERTS);
        let tasks = weights(matrix).div_ceil(WEIGHTS_PER_TASK).min(MAX_TASKS) as usize;
        let count = n.min(TASK_ROWS * tasks.div_ceil(taken));
        let (mut parts, mut hash, mut whole) = (Vec::new(), Xxh3::new(), Errors::default());
        for expert in (0..taken).map(|index| index * experts / taken) {
            let (mut rows, hessian) = (Vec::new(), calibration.hessian(matrix, expert)?);
            // A plain step would keep to the same place in each attention head.
            let place = |index: usize| index * n / count + index * 7919 % (n / count);
            let mut wanted = (0..count).map(place).peekable();
            source.for_slabs(matrix, expert, |first, slab| {
                whole += Errors::of(slab, slab, hessian.importance());
                while let Some(row) = wanted.next_if(|row| (row - first) * k < slab.len()) {
                    rows.extend(&slab[(row - first) * k..][..k]);
                }
                Ok(())
            })?;
            for values in rows.chunks(k).chain(hessian.values().chunks(k)) {
                hash.update(
                    Vec::from_iter(values.iter().map(|it| it.to_le_bytes())).as_flattened(),
                );
            }
            parts.push((rows, hessian));
        }
        let outputs = whole.weighted[1] * experts as f64 / taken as f64;
        let worth = calibration.sensitivity(matrix).map(|sensitivity| sensitivity * outputs);
        Ok(Self { key: format!("{:032x}", hash.digest128()), worth, k, parts })
    }

    /// The squared errors of the outputs, as a share of what the weights give them. `None` if the
    /// format cannot hold the weights.
    pub fn relative_loss(&self, format: &Format) -> Result<Option<f64>> {
        let mut sums = Errors::default();
        for (rows, hessian) in &self.parts {
            match measured(&format.scheme, rows, [rows.len() / self.k, self.k], hessian) {
                Ok((_, errors)) => sums += errors,
                Err(error) if is_refusal(&error) => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        Ok(Some(sums.relative()[1].powi(2)))
    }
}

fn is_refusal(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<nibblesmith::Error>().map(nibblesmith::Error::kind);
    kind == Some(nibblesmith::ErrorKind::InvalidInput)
}
