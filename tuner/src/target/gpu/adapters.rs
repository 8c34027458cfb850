//! Finds and opens wgpu's adapters.

use anyhow::{Context as _, Result, ensure};
use nibblesmith::wgpu::Context;
use wgpu::{Adapter, Backends, DeviceType, Features, Limits};

use super::{Gpu, Listing};

/// Each creates its own pipelines, which takes most of a check's time.
const MOST_WORKERS: usize = 8;

pub fn describe(index: usize) -> Result<Gpu> {
    description(index, &adapter(index)?)
}

pub fn list() -> Result<Vec<Listing>> {
    let listing = |(index, adapter): (usize, &Adapter)| Listing {
        name: Some(adapter.get_info().name),
        gpu: description(index, adapter),
    };
    Ok(adapters()?.iter().enumerate().map(listing).collect())
}

pub fn adapter(index: usize) -> Result<Adapter> {
    let adapters = adapters()?;
    let count = adapters.len();
    adapters
        .into_iter()
        .nth(index)
        .with_context(|| format!("there is no wgpu adapter {index}; this machine has {count}"))
}

/// Within WebGPU's default limits, so that the winners suit any program on this device.
pub fn open(adapter: &Adapter) -> Result<(wgpu::Device, wgpu::Queue)> {
    let (optional, limits) =
        (Features::SUBGROUP | Features::SHADER_F16 | Features::TIMESTAMP_QUERY, adapter.limits());
    let usual = Limits::defaults().or_worse_values_from(&limits);
    let descriptor = wgpu::DeviceDescriptor {
        required_features: optional & adapter.features(),
        required_limits: Limits { max_buffer_size: limits.max_buffer_size, ..usual },
        ..Default::default()
    };
    pollster::block_on(adapter.request_device(&descriptor))
        .with_context(|| format!("cannot open {}", adapter.get_info().name))
}

/// The likeliest to be wanted first.
fn adapters() -> Result<Vec<Adapter>> {
    // Without any back end, wgpu would panic.
    let has_backend = !wgpu::Instance::enabled_backend_features().is_empty();
    ensure!(has_backend, "this program was built without its feature `adapters`");
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let mut adapters = pollster::block_on(instance.enumerate_adapters(Backends::all()));
    ensure!(
        !adapters.is_empty(),
        "wgpu found no adapter; it needs a Vulkan, Metal or Direct3D 12 driver"
    );
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::Cpu => 2,
        _ => 1,
    });
    Ok(adapters)
}

fn description(index: usize, adapter: &Adapter) -> Result<Gpu> {
    let ((device, queue), info) = (open(adapter)?, adapter.get_info());
    let has_clock = device.features().contains(Features::TIMESTAMP_QUERY);
    Ok(Gpu {
        index,
        target: Context::new(&device, &queue)?.target().clone(),
        software: info.device_type == DeviceType::Cpu,
        compiler: format!("{} {} {}", info.backend, info.driver, info.driver_info).trim().into(),
        lacks_clock: (!has_clock).then(|| "it lacks timestamp queries".into()),
        compute_capability: None,
        cache_bytes: None,
        free_bytes: None,
        most_workers: MOST_WORKERS,
    })
}
