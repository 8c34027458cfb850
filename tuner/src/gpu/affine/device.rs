//! Affine quantization on a GPU, from the host's bytes to the host's bytes.

use nibblesmith::affine::{Affine, Burn, Storage};
use nibblesmith::cuda::{self, Input, Output, cudarc};
use nibblesmith::gpu::{Array, Number, Scales};
use wgpu::BufferUsages;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The type of some numbers, and how many there are.
pub type Numbers = (Number, usize);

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

    pub fn values<B>(&self, buffer: B) -> Array<B> {
        Array::new(buffer, self.values.0, self.values.1)
    }

    pub fn scales<B>(&self, buffers: impl Iterator<Item = B>) -> Option<Scales<B>> {
        let mut arrays = (self.parameters.iter().zip(buffers))
            .map(|(((number, len), _), buffer)| Array::new(buffer, *number, *len));
        Some(Scales::new(arrays.next()?))
            .map(|scales| arrays.fold(scales, Scales::with_zero_points))
    }
}

pub struct Cuda<'a>(pub &'a std::sync::Arc<cudarc::driver::CudaStream>, pub &'a mut cuda::Context);

impl Device for Cuda<'_> {
    const HAS_F64: bool = true;

    fn run<Q: Storage>(&mut self, call: &Call<Q>, results: &mut [u8]) -> Result<()> {
        let Self(stream, gpu) = self;
        let copy =
            |bytes: &[u8]| stream.clone_htod(if bytes.is_empty() { &[0][..] } else { bytes });
        let inputs = call.inputs().map(copy).collect::<std::result::Result<Vec<_>, _>>()?;
        let mut output = copy(results)?;
        let (from, to) = (Input::from(&inputs[0]), Output::from(&mut output));
        let scales = call.scales(inputs[1..].iter().map(Input::from));
        match (&call.layout, call.quantizes) {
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
        }?;
        results.copy_from_slice(&stream.clone_dtoh(&output)?[..results.len()]);
        Ok(())
    }
}

pub struct Wgpu<'a>(
    pub &'a wgpu::Device,
    pub &'a wgpu::Queue,
    pub &'a mut nibblesmith::wgpu::Context,
);

impl Device for Wgpu<'_> {
    const HAS_F64: bool = false;

    fn run<Q: Storage>(&mut self, call: &Call<Q>, results: &mut [u8]) -> Result<()> {
        let Self(device, queue, gpu) = self;
        let copy = |bytes: &[u8], usage| {
            let mut words = bytes.to_vec();
            words.resize(bytes.len().max(1).next_multiple_of(4), 0);
            let (size, usage) = (words.len() as u64, BufferUsages::COPY_DST | usage);
            let buffer = device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            });
            queue.write_buffer(&buffer, 0, &words);
            buffer
        };
        let inputs = Vec::from_iter(call.inputs().map(|bytes| copy(bytes, BufferUsages::STORAGE)));
        let output = copy(results, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        let (from, to) = (inputs[0].slice(..), output.slice(..));
        let scales = call.scales(inputs[1..].iter().map(|buffer| buffer.slice(..)));
        let mut encoder = device.create_command_encoder(&Default::default());
        let commands = &mut encoder;
        match (&call.layout, call.quantizes) {
            (Layout::Affine(a, shape), true) => {
                gpu.quantize_affine(commands, a, call.values(from), shape, scales, to)
            }
            (Layout::Affine(a, shape), false) => {
                gpu.dequantize_affine(commands, a, from, shape, scales, call.values(to))
            }
            (Layout::Burn(burn), true) => {
                gpu.quantize_burn(commands, *burn, call.values(from), scales.ok_or("no scale")?, to)
            }
            (Layout::Burn(burn), false) => {
                gpu.dequantize_burn(commands, *burn, from, call.values(to))
            }
        }?;

        let staging = copy(results, BufferUsages::MAP_READ);
        encoder.copy_buffer_to_buffer(&output, 0, &staging, 0, output.size());
        queue.submit([encoder.finish()]);
        staging.map_async(wgpu::MapMode::Read, .., drop);
        device.poll(wgpu::PollType::wait_indefinitely())?;
        results.copy_from_slice(&staging.get_mapped_range(..)?[..results.len()]);
        Ok(())
    }
}
