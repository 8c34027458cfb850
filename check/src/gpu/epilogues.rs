//! Epilogues that between them have every kind of operand and the functions that devices round.

use nibblesmith::Epilogue;
use nibblesmith::gpu::{Element, Fused, Tensor};
use nibblesmith_dsl::gpu::bound::Expected;
use serde::{Deserialize, Serialize};

use super::{Form, Fuse};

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

/// A formula, and the factor that it puts on sums.
pub(super) struct Scaled {
    pub formula: Formula,
    pub scale: f32,
}

impl Formula {
    /// The operands that any formula may read: by column, by row and by element.
    pub(super) fn operands([m, n]: [usize; 2], output: Element) -> [Form; 3] {
        [Form::dense(Element::F32, 1, n), Form::dense(output, 1, m), Form::dense(output, m, n)]
    }

    /// This formula, with a scale that brings `sums` to where the functions bend.
    pub(super) fn scaled_for(self, sums: &[Expected]) -> Scaled {
        let mean = sums.iter().map(|sum| sum.value.abs()).sum::<f64>() / sums.len() as f64;
        Scaled { formula: self, scale: mean.max(1e-30).recip() as f32 }
    }
}

impl Fuse for Scaled {
    fn fuse<B: Clone>(&self, operands: &[Tensor<B>]) -> Fused<B> {
        let [bias, gain, skip] = [0, 1, 2].map(|index| operands[index].clone());
        match self.formula {
            Formula::Gate => Gate::on_gpu(self.scale, bias, gain, skip),
            Formula::Accumulate => Accumulate::on_gpu(self.scale, None, Some(bias)),
            Formula::Squash => Squash::on_gpu(self.scale),
        }
    }
}

impl Scaled {
    /// What the CPU's epilogue makes of the sum in a row and a column, whose output was `old`.
    pub fn apply(
        &self,
        [bias, gain, skip]: &[Vec<f32>; 3],
        sum: Expected,
        [row, column]: [usize; 2],
        old: f32,
    ) -> Expected {
        let (scale, n, acc, mut y) = (self.scale, bias.len(), [sum.value as f32], [old]);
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
