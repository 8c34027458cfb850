//! One call on a GPU, from the host's bytes to the host's bytes.

use nibblesmith::cuda::{self, Input, Output, cudarc};
use wgpu::{BufferSlice, BufferUsages, CommandEncoder};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub struct Cuda<'a>(pub &'a std::sync::Arc<cudarc::driver::CudaStream>, pub &'a mut cuda::Context);

pub struct Wgpu<'a>(
    pub &'a wgpu::Device,
    pub &'a wgpu::Queue,
    pub &'a mut nibblesmith::wgpu::Context,
);

impl Cuda<'_> {
    /// Copies `inputs` and `results` to the device for `call`, and then `results` back.
    pub fn with_copies<'a>(
        &mut self,
        inputs: impl Iterator<Item = &'a [u8]>,
        results: &mut [u8],
        call: impl for<'b> FnOnce(&mut cuda::Context, &[Input<'b>], Output<'b>) -> Result<()>,
    ) -> Result<()> {
        let Self(stream, gpu) = self;
        let copy =
            |bytes: &[u8]| stream.clone_htod(if bytes.is_empty() { &[0][..] } else { bytes });
        let inputs = inputs.map(copy).collect::<std::result::Result<Vec<_>, _>>()?;
        let mut output = copy(results)?;
        call(gpu, &Vec::from_iter(inputs.iter().map(Input::from)), Output::from(&mut output))?;
        results.copy_from_slice(&stream.clone_dtoh(&output)?[..results.len()]);
        Ok(())
    }
}

impl Wgpu<'_> {
    /// Like [`Cuda::with_copies`].
    pub fn with_copies<'a>(
        &mut self,
        inputs: impl Iterator<Item = &'a [u8]>,
        results: &mut [u8],
        call: impl for<'b> FnOnce(
            &mut nibblesmith::wgpu::Context,
            &mut CommandEncoder,
            &[BufferSlice<'b>],
            BufferSlice<'b>,
        ) -> Result<()>,
    ) -> Result<()> {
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
        let inputs = Vec::from_iter(inputs.map(|bytes| copy(bytes, BufferUsages::STORAGE)));
        let output = copy(results, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
        let slices = Vec::from_iter(inputs.iter().map(|buffer| buffer.slice(..)));
        let mut encoder = device.create_command_encoder(&Default::default());
        call(gpu, &mut encoder, &slices, output.slice(..))?;

        let staging = copy(results, BufferUsages::MAP_READ);
        encoder.copy_buffer_to_buffer(&output, 0, &staging, 0, output.size());
        queue.submit([encoder.finish()]);
        staging.map_async(wgpu::MapMode::Read, .., drop);
        device.poll(wgpu::PollType::wait_indefinitely())?;
        results.copy_from_slice(&staging.get_mapped_range(..)?[..results.len()]);
        Ok(())
    }
}
