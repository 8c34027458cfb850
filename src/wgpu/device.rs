//! What a device offers, and what went wrong with it.

use std::fmt::Display;
use std::pin::pin;
use std::task::{self, Poll, Waker};

use nibblesmith_dsl::gpu::wgsl::MAX_THREADS;
use wgpu::{
    Backend, Buffer, BufferDescriptor, BufferUsages, Device, DeviceType, ErrorFilter, Features,
};

use crate::gpu::{Dialect, Target};
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// All that `device` is known to offer.
pub fn describe(device: &Device) -> Result<Target> {
    let (info, limits, features) = (device.adapter_info(), device.limits(), device.features());
    let threads =
        limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
    ensure!(
        threads as usize >= MAX_THREADS,
        Unsupported,
        "{} was opened with workgroups of at most {threads} threads, and these kernels need \
         WebGPU's default of {MAX_THREADS}",
        info.name
    );
    // WebGPU does not tell the number of multiprocessors.
    let (design, processors) = match info.device_type {
        DeviceType::Cpu => ("software".into(), 2),
        DeviceType::DiscreteGpu => (format!("{}-{:04x}", info.backend, info.vendor), 64),
        _ => (format!("{}-{:04x}", info.backend, info.vendor), 16),
    };
    let binding_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
    let in_browser = info.backend == Backend::BrowserWebGpu;
    let subgroups = features.contains(Features::SUBGROUP) && info.subgroup_min_size >= 4;
    Ok(Target::wgsl()
        .named(&design, &info.name)
        .processors(processors)
        .shared_bytes(limits.max_compute_workgroup_storage_size as usize)
        .binding_bytes(binding_bytes.try_into().unwrap_or(usize::MAX))
        .bindings(limits.max_storage_buffers_per_shader_stage as usize)
        .subgroups(subgroups.then_some(if in_browser { Dialect::Browser } else { Dialect::Wgpu }))
        // Only the instance knows whether a browser has packed dot products.
        .packed_dot(!in_browser)
        .f16(features.contains(Features::SHADER_F16)))
}

pub fn allocate(device: &Device, what: &str, size: u64, usage: BufferUsages) -> Result<Buffer> {
    let descriptor = BufferDescriptor { label: Some(what), size, usage, mapped_at_creation: false };
    let action = format!("allocating {size} bytes of {what}");
    checked(device, &action, || device.create_buffer(&descriptor))
}

/// Runs `work`, and turns what wgpu reports meanwhile into an error about `action`. A browser
/// reports later, so there errors are left to the device's own handler.
pub fn checked<T>(device: &Device, action: impl Display, work: impl FnOnce() -> T) -> Result<T> {
    if cfg!(target_family = "wasm") {
        return Ok(work());
    }
    let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
    let scopes = filters.map(|filter| device.push_error_scope(filter));
    let (value, mut first) = (work(), None);
    for scope in scopes.into_iter().rev() {
        first = first.or(if_ready(scope.pop()).flatten());
    }
    // Otherwise wgpu tells of a loss only through a callback, which is the engine's.
    #[cfg(not(target_family = "wasm"))]
    ensure!(
        device.as_core().is_none_or(|core| core.is_valid()),
        Device,
        "{action} failed: the device is lost or destroyed"
    );
    match first {
        None => Ok(value),
        Some(wgpu::Error::OutOfMemory { .. }) => Err(ErrorKind::OutOfMemory
            .error(format!("{action} failed: the device's memory is exhausted"))),
        Some(error) => {
            Err(ErrorKind::Device.error(format!("{action} failed: {}", error.to_string().trim())))
        }
    }
}

/// Natively, wgpu's reports are ready at once.
pub fn if_ready<T>(future: impl Future<Output = T>) -> Option<T> {
    match pin!(future).poll(&mut task::Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}
