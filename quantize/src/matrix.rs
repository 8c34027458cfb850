//! Quantizes one matrix as well as what is known of its inputs allows.

use std::cell::Cell;
use std::ops::AddAssign;

use anyhow::{Result, bail, ensure};
use nibblesmith::internal::Stepwise;
use nibblesmith::internal::tensor::{self, Held, Steps, Value};
use nibblesmith_dsl::ir::tensor::Declaration;
use nibblesmith_schemes::{Blocks, Kind, Scheme};
use rayon::prelude::*;

use crate::feedback::{self, PANEL, TASK_ROWS, TensorRows};
use crate::hessian::Hessian;

/// What quantizing some rows loses, as sums over them.
#[derive(Clone, Copy, Default)]
pub struct Errors {
    /// The squared errors, and the squared weights.
    pub plain: [f64; 2],
    /// The squared errors of the outputs, and the squared weights times their inputs' mean squares.
    pub weighted: [f64; 2],
}

impl Errors {
    /// The RMS of the errors over that of the weights: plain, and weighted.
    pub fn relative(&self) -> [f64; 2] {
        [self.plain, self.weighted]
            .map(|[errors, all]| if all > 0.0 { (errors / all).sqrt() } else { 0.0 })
    }

    /// `decoded` has a value for each of `weights`, and `importance` for each column.
    pub(crate) fn of(weights: &[f32], decoded: &[f32], importance: &[f32]) -> Self {
        let k = importance.len();
        let row = |(weights, decoded): (&[f32], &[f32])| {
            let mut sums = Self::default();
            for ((&weight, &decoded), &counts) in weights.iter().zip(decoded).zip(importance) {
                let plain = [weight - decoded, weight].map(|it| f64::from(it) * f64::from(it));
                sums += Self { plain, weighted: plain.map(|it| it * f64::from(counts)) };
            }
            sums
        };
        // Rows are added up in order, so that the number of threads changes no mix.
        let rows: Vec<Self> = weights.par_chunks(k).zip(decoded.par_chunks(k)).map(row).collect();
        let mut sums = Self::default();
        rows.into_iter().for_each(|row| sums += row);
        sums
    }
}

impl AddAssign for Errors {
    fn add_assign(&mut self, other: Self) {
        self.plain = [0, 1].map(|at| self.plain[at] + other.plain[at]);
        self.weighted = [0, 1].map(|at| self.weighted[at] + other.weighted[at]);
    }
}

/// The bytes of an `[n, k]` matrix in a block scheme.
pub fn quantize(
    scheme: &Scheme,
    weights: &[f32],
    shape: [usize; 2],
    hessian: Option<&Hessian>,
) -> Result<Vec<u8>> {
    let Kind::Blocks(blocks) = &scheme.kind else {
        bail!("{} is a tensor scheme, not a block scheme", scheme.origin.name)
    };
    let Some(hessian) = hessian else {
        let mut bytes = blocks.quantizer()?.quantize(weights, shape, None)?;
        blocks.fill_derived(&mut bytes, shape[1]);
        return Ok(bytes);
    };
    Ok(in_blocks(blocks, weights, shape, hessian)?.0)
}

/// The bytes of the blocks, or of each field of a tensor scheme, and what they lose.
pub(crate) fn measured(
    scheme: &Scheme,
    weights: &[f32],
    shape: [usize; 2],
    hessian: &Hessian,
) -> Result<(Vec<Vec<u8>>, Errors)> {
    let tensors = match &scheme.kind {
        Kind::Tensors(tensors) => tensors,
        Kind::Blocks(blocks) => {
            return in_blocks(blocks, weights, shape, hessian).map(|it| (vec![it.0], it.1));
        }
    };
    let declaration = &tensors.declaration;
    let (held, loss) = tensors
        .with_values(shape[1], |start| in_tensors(declaration, start, weights, shape, hessian))?;
    let values = Vec::from_iter(held.iter().map(Held::value));
    let decoded = tensor::dequantize(declaration, &values, shape)?;
    let mut errors = Errors::of(weights, &decoded, hessian.importance());
    errors.weighted[0] = loss.unwrap_or(errors.weighted[0]);
    let bytes = |value| match value {
        Value::Tensor(_, bytes) => bytes.into(),
        Value::Float(value) => value.to_le_bytes().into(),
        Value::Integer(_) | Value::Absent => Vec::new(),
    };
    Ok((values.into_iter().map(bytes).collect(), errors))
}

fn in_blocks(
    blocks: &Blocks,
    weights: &[f32],
    shape: [usize; 2],
    hessian: &Hessian,
) -> Result<(Vec<u8>, Errors)> {
    check_shape(weights, shape, hessian)?;
    let (quantizer, importance) = (blocks.quantizer()?, hessian.importance());
    if hessian.is_full()
        && let Some(stepwise) = quantizer.stepwise(weights, shape)?
    {
        let (mut bytes, loss) = with_feedback(&stepwise, weights, hessian)?;
        blocks.fill_derived(&mut bytes, shape[1]);
        let mut errors = Errors::of(weights, &blocks.dequantize(&bytes, shape)?, importance);
        errors.weighted[0] = loss;
        // Where the scheme cannot hold the weights, errors only pile up. The plain search says why.
        if errors.relative().iter().any(|error| *error < 0.9) {
            return Ok((bytes, errors));
        }
    }
    let mut bytes = quantizer.quantize(weights, shape, Some(importance))?;
    blocks.fill_derived(&mut bytes, shape[1]);
    let errors = Errors::of(weights, &blocks.dequantize(&bytes, shape)?, importance);
    Ok((bytes, errors))
}

fn with_feedback(
    stepwise: &Stepwise,
    weights: &[f32],
    hessian: &Hessian,
) -> Result<(Vec<u8>, f64)> {
    let factor = hessian.factor(stepwise.block(), stepwise.span())?;
    let k = factor.order.len();
    let task = |weights: &[f32]| {
        let rows = weights.chunks(PANEL * k).map(|panel| panel.len() / k);
        let mut panels = rows.clone().map(|_| stepwise.panel()).collect::<Result<Vec<_>, _>>()?;
        let loss = feedback::run(&factor, weights, &mut panels)?;
        let bytes = panels.into_iter().zip(rows).map(|(panel, rows)| panel.into_bytes(rows));
        Ok((bytes.collect::<Result<Vec<_>, _>>()?.concat(), loss))
    };
    let done = weights.par_chunks(TASK_ROWS * k).map(task).collect::<Result<Vec<_>>>()?;
    let (bytes, losses): (Vec<_>, Vec<f64>) = done.into_iter().unzip();
    Ok((bytes.concat(), losses.iter().sum()))
}

/// The fields of an `[n, k]` matrix in a tensor scheme. There is one of `settings` for each.
pub fn quantize_tensors(
    declaration: &Declaration,
    settings: &[Value],
    weights: &[f32],
    shape: [usize; 2],
    hessian: &Hessian,
) -> Result<Vec<Held<'static>>> {
    Ok(in_tensors(declaration, settings, weights, shape, hessian)?.0)
}

/// Also returns the loss, if there was error feedback.
fn in_tensors(
    declaration: &Declaration,
    settings: &[Value],
    weights: &[f32],
    shape @ [_, k]: [usize; 2],
    hessian: &Hessian,
) -> Result<(Vec<Held<'static>>, Option<f64>)> {
    check_shape(weights, shape, hessian)?;
    let span = tensor::span(declaration, settings, shape)?;
    if !hessian.is_full() || !k.is_multiple_of(span) {
        let importance = Some(hessian.importance());
        return Ok((tensor::quantize(declaration, settings, weights, shape, importance)?, None));
    }
    let (factor, loss) = (hessian.factor(k, span)?, Cell::new(None));
    let steer = |steps: &Steps, codes: &mut [u8]| {
        let codes = codes.par_chunks_mut(TASK_ROWS / PANEL * steps.panel_bytes);
        let tasks = weights.par_chunks(TASK_ROWS * k).zip(codes).enumerate();
        let losses = tasks.map(|(task, (weights, codes))| {
            let panels =
                (task * TASK_ROWS..).step_by(PANEL).zip(codes.chunks_mut(steps.panel_bytes));
            let panels = panels.map(|(first_row, codes)| TensorRows { steps, first_row, codes });
            feedback::run(&factor, weights, &mut Vec::from_iter(panels))
        });
        loss.set(Some(losses.collect::<Result<Vec<_>, _>>()?.iter().sum()));
        Ok(())
    };
    let importance = Some(&factor.importance[..]);
    let held = tensor::steered(declaration, settings, weights, shape, importance, Some(&steer))?;
    Ok((held, loss.get()))
}

fn check_shape(weights: &[f32], [n, k]: [usize; 2], hessian: &Hessian) -> Result<()> {
    let (given, inputs) = (weights.len(), hessian.importance().len());
    ensure!(n.checked_mul(k) == Some(given), "{given} weights are no {n} x {k} matrix");
    ensure!(inputs == k && k > 0, "the Hessian is of {inputs} inputs, but the matrix has {k}");
    Ok(())
}
