//! What the suite needs of a back end.

use nibblesmith::gpu::{Element, Matmul, Target, Tensor};
use nibblesmith::{Result, bf16, f16};

pub use crate::layers::device::Fuse;

/// A device. Each call copies its tensors there, and `y` back.
pub trait Device {
    /// Whether a result that is not finite on the CPU is sure not to be here.
    const KEEPS_NAN: bool;

    fn target(&self) -> Target;

    fn matmul(
        &mut self,
        weights: &Weights,
        x: &Host,
        epilogue: &impl Fuse,
        operands: &[Host],
        y: &mut Host,
    ) -> Result<()>;

    fn dequantize(&mut self, weights: &Weights, y: &mut Host) -> Result<()>;
}

pub struct Weights {
    pub matmul: Matmul,
    pub shards: Vec<Vec<u8>>,
}

/// A tensor in the host's memory.
#[derive(Clone)]
pub struct Host {
    pub bytes: Vec<u8>,
    pub element: Element,
    /// Rows, and their stride.
    pub strides: Option<(usize, usize)>,
}

impl Host {
    /// Rounds the values.
    pub fn new(values: &[f32], element: Element) -> Self {
        let bytes = match element {
            Element::F16 => values.iter().flat_map(|&v| f16::from_f32(v).to_le_bytes()).collect(),
            Element::Bf16 => values.iter().flat_map(|&v| bf16::from_f32(v).to_le_bytes()).collect(),
            _ => values.iter().flat_map(|v| v.to_le_bytes()).collect(),
        };
        Self { bytes, element, strides: None }
    }

    /// Rows of `width` values, with `gap` times `filler` between them.
    pub fn gapped(values: &[f32], element: Element, width: usize, gap: usize, filler: f32) -> Self {
        let rows: Vec<&[f32]> = values.chunks(width).collect();
        let strides = Some((rows.len(), width + gap));
        Self { strides, ..Self::new(&rows.join(&vec![filler; gap][..]), element) }
    }

    pub fn values(&self) -> Vec<f32> {
        let halves = self.bytes.as_chunks().0.iter().copied();
        match self.element {
            Element::F16 => halves.map(|bytes| f16::from_le_bytes(bytes).into()).collect(),
            Element::Bf16 => halves.map(|bytes| bf16::from_le_bytes(bytes).into()).collect(),
            _ => self.bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        }
    }

    /// Describes the copy in `buffer`.
    pub fn tensor<B>(&self, buffer: B) -> Tensor<B> {
        let tensor = Tensor::new(buffer, self.element, self.bytes.len() / self.element.bytes());
        match self.strides {
            Some((rows, stride)) => tensor.strided(rows, stride),
            None => tensor,
        }
    }
}
