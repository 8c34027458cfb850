//! Epilogues that between them have every kind of operand and the functions that devices round.

use anyhow::Result;
use nibblesmith::Epilogue;
use nibblesmith::gpu::{Element, Fused};
use nibblesmith_dsl::gpu::bound::Expected;
use serde::{Deserialize, Serialize};

use super::array::{self, Array, Form};
use super::device::Device;
use crate::problem::shape::Shape;

/// No formula below is steeper in `acc * scale`.
const SLOPE: f64 = 2.0;
/// What a device's functions and roundings may add, for each unit of the values.
const ROUNDING: f64 = 1e-4;

#[derive(Epilogue)]
#[epilogue(silu(acc * scale + bias[n]) * gain[m] + skip[m][n])]
struct Gate<'a> {
    scale: f32,
    bias: &'a [f32],
    gain: &'a [f32],
    skip: &'a [f32],
}

#[derive(Epilogue)]
#[epilogue(y[m][n] + gelu(acc * scale + absent[n]) - 0.5 * gelu_tanh(acc * scale + bias[n]))]
struct Accumulate<'a> {
    scale: f32,
    absent: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
}

#[derive(Epilogue)]
#[epilogue(tanh(acc * scale) + sigmoid(acc * scale) - 0.5)]
struct Squash {
    scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Formula {
    Gate,
    Accumulate,
    /// Its results are bounded, so it can be applied again and again.
    Squash,
}

/// A formula and its operands, on a device or on the host.
pub struct Finish<B> {
    formula: Formula,
    scale: f32,
    /// By column, by row and by element.
    operands: [Array<B>; 3],
}

impl<B> Finish<B> {
    pub fn new(
        formula: Formula,
        scale: f32,
        Shape { m, n, .. }: Shape,
        output: Element,
        fill: impl Fn(Form) -> B,
    ) -> Self {
        let forms = [(Element::F32, 1, n), (output, 1, m), (output, m, n)];
        let forms = forms.map(|(element, rows, width)| Form::dense(element, rows, width));
        Self { formula, scale, operands: forms.map(|form| Array { buffer: fill(form), form }) }
    }

    pub fn fused<'a, C>(finish: Option<&'a Self>, bind: impl Fn(&'a B) -> C) -> Fused<C> {
        let Some(&Self { formula, scale, ref operands }) = finish else { return Fused::none() };
        let [bias, gain, skip] = operands.each_ref().map(|it| it.form.tensor(bind(&it.buffer)));
        match formula {
            Formula::Gate => Gate::on_gpu(scale, bias, gain, skip),
            Formula::Accumulate => Accumulate::on_gpu(scale, None, Some(bias)),
            Formula::Squash => Squash::on_gpu(scale),
        }
    }
}

impl Finish<Vec<f32>> {
    /// With a scale that brings `sums` to where the functions bend.
    pub fn random(formula: Formula, sums: &[Expected], shape: Shape, output: Element) -> Self {
        let mean = sums.iter().map(|sum| sum.value.abs()).sum::<f64>() / sums.len() as f64;
        let fill =
            |Form { element, rows, width, .. }| array::random(rows * width, element, width as u64);
        Self::new(formula, mean.max(1e-30).recip() as f32, shape, output, fill)
    }

    pub fn upload<D: Device>(&self, device: &mut D) -> Result<Finish<D::Buffer>> {
        let [bias, gain, skip] =
            self.operands.each_ref().map(|it| device.array(it.form, &it.buffer));
        Ok(Finish { formula: self.formula, scale: self.scale, operands: [bias?, gain?, skip?] })
    }

    /// What the CPU's epilogue makes of the sum in a row and a column, whose output was `old`.
    pub fn apply(&self, sum: Expected, [row, column]: [usize; 2], old: f32) -> Expected {
        let ([bias, gain, skip], scale) =
            (self.operands.each_ref().map(|it| &it.buffer[..]), self.scale);
        let (n, acc, mut y) = (bias.len(), [sum.value as f32], [old]);
        match self.formula {
            Formula::Gate => Gate { scale, bias, gain, skip }.finish(row, column, n, &acc, &mut y),
            Formula::Accumulate => Accumulate { scale, absent: None, bias: Some(bias) }
                .finish(row, column, n, &acc, &mut y),
            Formula::Squash => Squash { scale }.finish(row, column, n, &acc, &mut y),
        }
        let scale = f64::from(scale);
        let tolerance = SLOPE * scale * sum.tolerance + ROUNDING * (1.0 + scale * sum.value.abs());
        Expected { value: y[0].into(), tolerance }
    }
}
