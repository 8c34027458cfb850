//! Affine quantization on a GPU, from the host's bytes to the host's bytes.

use nibblesmith::affine::{Affine, Burn, Storage};
use nibblesmith::gpu::{Element, Scales, Tensor};

pub use crate::target::gpu::hosted::{Cuda, Result, Wgpu};

/// The type of some numbers, and how many there are.
pub type Numbers = (Element, usize);

pub struct Call<'a, Q> {
    pub layout: Layout<'a, Q>,
    pub quantizes: bool,
    pub values: Numbers,
    /// The values, or the codes.
    pub source: &'a [u8],
    /// Nothing, the scales, or those and the zero points.
    pub parameters: &'a [(Numbers, Vec<u8>)],
}

pub enum Layout<'a, Q> {
    Affine(&'a Affine<Q>, &'a [usize]),
    Burn(Burn),
}

pub trait Device {
    const HAS_F64: bool;

    /// Copies `results` to the device first, and all of it back.
    fn run<Q: Storage>(&mut self, call: &Call<Q>, results: &mut [u8]) -> Result<()>;
}

impl<Q> Call<'_, Q> {
    /// The source, then the parameters.
    pub fn inputs(&self) -> impl Iterator<Item = &[u8]> {
        [self.source].into_iter().chain(self.parameters.iter().map(|(_, bytes)| &bytes[..]))
    }

    pub fn values<B>(&self, buffer: B) -> Tensor<B> {
        Tensor::new(buffer, self.values.0, self.values.1)
    }

    pub fn scales<B>(&self, buffers: impl Iterator<Item = B>) -> Option<Scales<B>> {
        let mut arrays = (self.parameters.iter().zip(buffers))
            .map(|(((number, len), _), buffer)| Tensor::new(buffer, *number, *len));
        Some(Scales::new(arrays.next()?))
            .map(|scales| arrays.fold(scales, Scales::with_zero_points))
    }
}

impl Device for Cuda<'_> {
    const HAS_F64: bool = true;

    fn run<Q: Storage>(&mut self, call: &Call<Q>, results: &mut [u8]) -> Result<()> {
        self.with_copies(call.inputs(), results, |gpu, inputs, to| {
            let (from, scales) = (inputs[0], call.scales(inputs[1..].iter().copied()));
            Ok(match (&call.layout, call.quantizes) {
                (Layout::Affine(a, shape), true) => {
                    gpu.quantize_affine(a, call.values(from), shape, scales, to)
                }
                (Layout::Affine(a, shape), false) => {
                    gpu.dequantize_affine(a, from, shape, scales, call.values(to))
                }
                (Layout::Burn(burn), true) => {
                    gpu.quantize_burn(*burn, call.values(from), scales.ok_or("no scale")?, to)
                }
                (Layout::Burn(burn), false) => gpu.dequantize_burn(*burn, from, call.values(to)),
            }?)
        })
    }
}

impl Device for Wgpu<'_> {
    const HAS_F64: bool = false;

    fn run<Q: Storage>(&mut self, call: &Call<Q>, results: &mut [u8]) -> Result<()> {
        self.with_copies(call.inputs(), results, |gpu, commands, inputs, to| {
            let (from, scales) = (inputs[0], call.scales(inputs[1..].iter().copied()));
            Ok(match (&call.layout, call.quantizes) {
                (Layout::Affine(a, shape), true) => {
                    gpu.quantize_affine(commands, a, call.values(from), shape, scales, to)
                }
                (Layout::Affine(a, shape), false) => {
                    gpu.dequantize_affine(commands, a, from, shape, scales, call.values(to))
                }
                (Layout::Burn(burn), true) => gpu.quantize_burn(
                    commands,
                    *burn,
                    call.values(from),
                    scales.ok_or("no scale")?,
                    to,
                ),
                (Layout::Burn(burn), false) => {
                    gpu.dequantize_burn(commands, *burn, from, call.values(to))
                }
            }?)
        })
    }
}
