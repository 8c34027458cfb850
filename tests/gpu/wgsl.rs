//! WGSL through wgpu, on a GPU if there is one and else on a software adapter such as lavapipe.

mod direct3d;
mod kernels;
mod launcher;
mod limits;

use std::sync::LazyLock;

use nibblesmith::Result;
use nibblesmith::gpu::Target;
use nibblesmith::internal::wgpu::upload;
use nibblesmith::wgpu::Context;
use wgpu::util::{BufferInitDescriptor, DeviceExt};
use wgpu::{Buffer, BufferUsages, CommandEncoder, Features, Limits};

use crate::device::{Device, Fuse, Host, Weights};
use crate::skip::skip;

pub struct Wgpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub context: Context,
}

/// With the optional features that the adapter has, or `None` after reporting a skip.
pub fn open() -> Option<Wgpu> {
    open_with(Features::SUBGROUP | Features::SHADER_F16, Limits::defaults())
}

/// With no optional feature.
pub fn open_plain() -> Option<Wgpu> {
    let mut gpu = open_with(Features::empty(), Limits::defaults())?;
    gpu.context.set_target(Target::wgsl()).unwrap();
    Some(gpu)
}

fn adapter() -> Option<wgpu::Adapter> {
    static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
        let descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
        wgpu::Instance::new(descriptor)
    });
    let adapter = pollster::block_on(INSTANCE.request_adapter(&Default::default()));
    adapter.map_err(|error| skip(format!("wgpu has no adapter: {error}"))).ok()
}

fn open_with(features: Features, required_limits: Limits) -> Option<Wgpu> {
    let adapter = adapter()?;
    let required_features = features & adapter.features();
    let descriptor =
        wgpu::DeviceDescriptor { required_features, required_limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    Some(Wgpu { context: Context::new(&device, &queue).unwrap(), device, queue })
}

#[test]
fn the_example_with_a_device_of_its_own_runs() {
    if adapter().is_some() {
        crate::own_device::main().unwrap();
    }
}

impl Wgpu {
    /// Its size is rounded up to whole words.
    pub fn copy(&self, contents: &[u8]) -> Buffer {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        self.device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage })
    }

    pub fn encoder(&self) -> CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// Submits `commands`, and gives the first `len` bytes of `buffer` after them.
    pub fn finish(&self, mut commands: CommandEncoder, buffer: &Buffer, len: usize) -> Vec<u8> {
        let staging = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: buffer.size().max(4),
            usage: BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        commands.copy_buffer_to_buffer(buffer, 0, &staging, 0, buffer.size());
        self.queue.submit([commands.finish()]);
        staging.map_async(wgpu::MapMode::Read, .., |result| result.unwrap());
        self.device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        staging.get_mapped_range(..).unwrap()[..len].to_vec()
    }
}

impl Device for Wgpu {
    const KEEPS_NAN: bool = true;

    fn target(&self) -> Target {
        self.context.target().clone()
    }

    fn matmul(
        &mut self,
        weights: &Weights,
        x: &Host,
        epilogue: &impl Fuse,
        operands: &[Host],
        y: &mut Host,
    ) -> Result<()> {
        let w = upload(&self.context, weights.matmul.clone(), &weights.shards)?;
        let (x_buffer, y_buffer) = (self.copy(&x.bytes), self.copy(&y.bytes));
        let buffers: Vec<_> = operands.iter().map(|operand| self.copy(&operand.bytes)).collect();
        let tensors = operands.iter().zip(&buffers).map(|(host, copy)| host.tensor(copy.slice(..)));
        let (epilogue, mut commands) = (epilogue.fuse(&Vec::from_iter(tensors)), self.encoder());
        let (x, output) = (x.tensor(x_buffer.slice(..)), y.tensor(y_buffer.slice(..)));
        self.context.matmul_with(&mut commands, &w, x, epilogue, output)?;
        y.bytes = self.finish(commands, &y_buffer, y.bytes.len());
        Ok(())
    }

    fn dequantize(&mut self, weights: &Weights, y: &mut Host) -> Result<()> {
        let w = upload(&self.context, weights.matmul.clone(), &weights.shards)?;
        let (buffer, mut commands) = (self.copy(&y.bytes), self.encoder());
        self.context.dequantize(&mut commands, &w, y.tensor(buffer.slice(..)))?;
        y.bytes = self.finish(commands, &buffer, y.bytes.len());
        Ok(())
    }
}

suite!(open);

#[test]
fn a_list_packs_as_the_chosen_scheme() {
    use nibblesmith::formats::{Iq4Nl, Q4_0};
    use nibblesmith::gpu::{Element, Tensor};

    #[derive(nibblesmith::Kernel)]
    #[kernel(weights = [Q4_0, Iq4Nl], backends = wgsl)]
    struct Listed;

    let Some(mut gpu) = open() else { return };
    let block = [&[0x00, 0x3c][..], &[0xaa; 16]].concat();
    assert!(
        gpu.context.pack::<Listed>(&block, [1, 32]).unwrap_err().to_string().contains("pack_as")
    );
    let (x, y) = (gpu.copy(&1f32.to_le_bytes().repeat(32)), gpu.copy(&[0; 4]));
    for (name, weight) in [("q4_0", 2f32), ("iq4_nl", 25.0)] {
        let w = gpu.context.pack_as::<Listed>(name, &block, [1, 32]).unwrap();
        let [input, output] = [(&x, 32), (&y, 1)]
            .map(|(buffer, len)| Tensor::new(buffer.slice(..), Element::F32, len));
        let mut commands = gpu.encoder();
        gpu.context.matmul(&mut commands, &w, input, output).unwrap();
        assert_eq!(gpu.finish(commands, &y, 4), (32.0 * weight).to_le_bytes());
    }
}

mod without_optional_features {
    suite!(super::open_plain:
        awkward_numerics,
        gaps_between_rows_are_neither_read_nor_written,
        sums_that_overflow_narrow_accumulators
    );
}
