//! Packed weights of either kind, and the activations that they take.

use anyhow::Result;
use nibblesmith::internal::{Panels, active_isa, conv};
use nibblesmith_dsl::ir::conv::Geometry;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::values::Records;
use crate::problem::convolution::Convolution;

#[derive(Clone)]
pub enum Packed {
    Matmul(Panels),
    Conv(Box<(conv::Weights, Geometry)>),
}

pub struct Input {
    pub floats: Vec<f32>,
    /// In `quantized` mode, the codes that they stand for, with a scale of 1 and no zero point.
    pub codes: Option<Vec<i8>>,
}

impl Packed {
    pub fn new(
        signature: &Signature,
        conv: Option<Convolution>,
        matrix: Matrix,
        read: &Records,
    ) -> Result<Self> {
        let Some(Convolution(geometry)) = conv else {
            return Ok(Self::Matmul(Panels::pack_matrix(signature, matrix, read)?));
        };
        let weights = conv::Weights::pack(signature, active_isa()?, geometry.filter, matrix, read)?;
        Ok(Self::Conv((weights, geometry).into()))
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Matmul(panels) => panels.bytes(),
            Self::Conv(conv) => conv.0.bytes(),
        }
    }
}

impl Input {
    pub fn new(mode: Mode, floats: Vec<f32>) -> Self {
        let codes = (mode == Mode::Quantized).then(|| floats.iter().map(|x| *x as i8).collect());
        Self { floats, codes }
    }
}
