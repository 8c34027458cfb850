//! Records a quantized product among an engine's own commands, on the engine's own wgpu device:
//! `cargo run --release --features wgpu --example own_device`.

use anyhow::{Result, ensure};
use nibblesmith::gpu::{Element, Tensor};
use nibblesmith::{Kernel, Scheme, formats::Q4_0};
use wgpu::util::{BufferInitDescriptor, DeviceExt};
use wgpu::{BufferUsages as Usage, InstanceDescriptor};

#[derive(Kernel)]
#[kernel(weights = Q4_0, backends = [wgsl])]
struct Linear;

pub(crate) fn main() -> Result<()> {
    // What the engine has already.
    let instance = wgpu::Instance::new(InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = pollster::block_on(instance.request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
    let buffer = |values: &[f32], usage| {
        let contents = &Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
        device.create_buffer_init(&BufferInitDescriptor { label: None, contents, usage })
    };
    let (m, n, k) = (2, 4, 64);
    let x = buffer(&vec![3.0; m * k], Usage::STORAGE);
    let y = buffer(&vec![0.0; m * n], Usage::STORAGE | Usage::COPY_SRC);
    let readable = buffer(&vec![0.0; m * n], Usage::MAP_READ | Usage::COPY_DST);

    // Once, when the model is loaded.
    let mut gpu = nibblesmith::wgpu::Context::new(&device, &queue)?;
    let w = gpu.pack::<Linear>(&Q4_0::quantize(&vec![0.5; n * k], [n, k])?, [n, k])?;

    // For each batch. Nothing runs until the engine submits.
    let mut encoder = device.create_command_encoder(&Default::default());
    let input = Tensor::new(x.slice(..), Element::F32, m * k);
    gpu.matmul(&mut encoder, &w, input, Tensor::new(y.slice(..), Element::F32, m * n))?;
    encoder.copy_buffer_to_buffer(&y, 0, &readable, 0, y.size());
    queue.submit([encoder.finish()]);

    readable.map_async(wgpu::MapMode::Read, .., |_| ());
    device.poll(wgpu::PollType::wait_indefinitely())?;
    let bytes = readable.get_mapped_range(..)?;
    let y = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes));
    println!("{} computed {y:?}", adapter.get_info().name);
    ensure!(y.iter().all(|y| (y - 96.0).abs() < 0.1), "each should be 64 * 3 * 0.5");
    Ok(())
}
