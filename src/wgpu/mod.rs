//! Records [plans](crate::gpu) into your `wgpu` encoder or compute pass, on your buffers.
//!
//! Nothing is submitted, awaited or copied to the host. The first call with a new variant, element
//! type or epilogue compiles it. `docs/wgsl.md` is the manual.
//!
//! ```no_run
//! use nibblesmith::gpu::{Element, Tensor};
//! use nibblesmith::wgpu::{Context, wgpu};
//! use nibblesmith::{Epilogue, Kernel, formats::Q4_0};
//!
//! #[derive(Kernel)]
//! #[kernel(weights = Q4_0, activations = i8, backends = [cpu, wgsl])]
//! struct Linear;
//!
//! #[derive(Epilogue)]
//! #[epilogue(silu(acc + bias[n]))]
//! struct Gate<'a> { bias: &'a [f32] }
//!
//! # fn run(device: wgpu::Device, queue: wgpu::Queue, [x, bias, y]: [wgpu::Buffer; 3]) -> nibblesmith::Result<()> {
//! let mut gpu = Context::new(&device, &queue)?;
//! let w = gpu.pack::<Linear>(&[0; 64 * 8 * 18], [64, 256])?;
//! let x = Tensor::new(x.slice(..), Element::F32, 3 * 256);
//! let bias = Tensor::new(bias.slice(..), Element::F32, 64);
//! let y = Tensor::new(y.slice(1024..), Element::F16, 3 * 64);
//!
//! let mut encoder = device.create_command_encoder(&Default::default());
//! gpu.matmul_with(&mut encoder, &w, x, Gate::on_gpu(bias), y)?;
//! queue.submit([encoder.finish()]);
//! # Ok(()) }
//! ```

mod affine;
mod buffers;
mod context;
mod conv;
mod device;
mod each;
mod experts;
mod packing;
mod parameters;
mod pipelines;
mod recorder;

/// The version of the crate that this module's arguments come from.
pub use ::wgpu;
pub use context::{Context, Packed};
pub use conv::PackedConv;
pub use packing::PackedExperts;
pub use recorder::Recorder;

/// What the tuner and the tests use.
pub(crate) mod internal {
    pub use super::context::{compile, run, upload};
    pub use super::conv::upload_conv;
}
