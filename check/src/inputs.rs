//! Seeded activations, and the weights that they are multiplied by.

use std::fmt;

use fastrand::Rng;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use crate::weights::Weights;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    Random,
    /// Each block is all of one code, against activations of the largest magnitude.
    Extreme,
    /// Rows of activations that are zero, subnormal, huge, on ties, infinite and NaN.
    Degenerate,
}

impl Fill {
    pub const ALL: [Self; 3] = [Self::Random, Self::Extreme, Self::Degenerate];
}

/// The operands of one matmul.
pub struct Inputs {
    pub weights: Weights,
    pub m: usize,
    pub x: Vec<f32>,
    /// `None` unless the values are those of one fill.
    pub fill: Option<Fill>,
}

impl Inputs {
    pub fn new(signature: &Signature, [m, n, k]: [usize; 3], fill: Fill, rng: &mut Rng) -> Self {
        Self::of(signature, m, Matrix::new([n, k]), fill, rng)
    }

    pub fn of(signature: &Signature, m: usize, matrix: Matrix, fill: Fill, rng: &mut Rng) -> Self {
        let k = matrix.k;
        let weights = Weights::seeded(signature, matrix, fill == Fill::Extreme, rng.u64(..));
        let first_kind = rng.usize(..7);
        let mut activation = |row: usize, i: usize| match (fill, (first_kind + row) % 7) {
            (Fill::Extreme, _) => [1.0, -1.0][row % 2],
            (Fill::Degenerate, 0) => 0.0,
            (Fill::Degenerate, 1) => f32::from_bits(rng.u32(..300)),
            (Fill::Degenerate, 2) => (rng.f32() - 0.5) * 1e30,
            (Fill::Degenerate, 3) if i.is_multiple_of(4) => 127.0,
            (Fill::Degenerate, 3) => rng.i8(-99..99) as f32 + 0.5,
            (Fill::Degenerate, 4) if i == k / 2 => f32::NEG_INFINITY,
            (Fill::Degenerate, 5) if i == k - 1 => f32::NAN,
            _ => rng.f32() * 2.0 - 1.0,
        };
        // In this mode, activations are cast to codes.
        let gain = if signature.mode() == Mode::Quantized { 128.0 } else { 1.0 };
        let x = (0..m * k).map(|at| gain * activation(at / k, at % k)).collect();
        Self { weights, m, x, fill: Some(fill) }
    }

    /// Inputs whose `x` is [`mixed_activations`].
    pub fn mixed(weights: Weights, m: usize) -> Self {
        Self { x: mixed_activations(m, weights.matrix.k), weights, m, fill: None }
    }

    pub fn shape(&self) -> [usize; 3] {
        [self.m, self.weights.matrix.n, self.weights.matrix.k]
    }
}

impl fmt::Display for Inputs {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [m, n, k] = self.shape();
        write!(f, "{}, {m}x{n}x{k}", self.weights.signature)?;
        self.fill.map_or(Ok(()), |fill| write!(f, ", {fill:?}"))
    }
}

/// Random rows among large, zero and wide-ranging ones. All are finite.
pub fn mixed_activations(m: usize, k: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(0);
    let activation = |index: usize| match index / k % 7 {
        1 => 4096.0,
        2 => -4096.0,
        3 => [-1.0, 1.0][rng.usize(..2)],
        4 => 0.0,
        5 => (rng.f32() - 0.5) * 2f32.powi(rng.i32(-20..20)),
        _ => rng.f32() - 0.5,
    };
    (0..m * k).map(activation).collect()
}

/// A value to quantize: mostly on or beside `tie`, which lies on or halfway between codes, and at times special.
pub fn around_tie(tie: f64, rng: &mut Rng) -> f64 {
    match rng.u8(..10) {
        0 => {
            rng.choice([f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0]).unwrap()
        }
        1 => f32::from_bits(rng.u32(..)).into(),
        2 => tie / f64::from(1 << rng.u32(..20)),
        3 => (tie as f32).next_up().into(),
        4 => (tie as f32).next_down().into(),
        5 => tie * rng.f64(),
        _ => tie,
    }
}
