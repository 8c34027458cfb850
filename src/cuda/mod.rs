//! Runs [plans](crate::gpu) on your CUDA stream and buffers, with `cudarc`.
//!
//! The driver and NVRTC are loaded at run time, so no toolkit is needed to build. A call only
//! queues work on the stream; the first with a new variant, element type or epilogue compiles it,
//! unless the cache on disk has it or [`Context::compile_ahead`] has seen it.
//!
//! ```no_run
//! use nibblesmith::cuda::{Context, cudarc::driver::CudaContext};
//! use nibblesmith::{Epilogue, Kernel, formats::Q4_0};
//!
//! #[derive(Kernel)]
//! #[kernel(weights = Q4_0, activations = i8, backends = [cpu, cuda])]
//! struct Linear;
//!
//! #[derive(Epilogue)]
//! #[epilogue(silu(acc + bias[n]))]
//! struct Gate<'a> { bias: &'a [f32] }
//!
//! let stream = CudaContext::new(0)?.default_stream();
//! let mut gpu = Context::new(stream.clone())?;
//! let w = gpu.pack::<Linear>(&[0; 64 * 8 * 18], [64, 256])?;
//! let (x, bias) = (stream.clone_htod(&[1.0f32; 3 * 256])?, stream.clone_htod(&[0.5f32; 64])?);
//! let mut y = stream.alloc_zeros::<f32>(3 * 64)?;
//! gpu.matmul_with(&w, &x, Gate::on_gpu(&bias), &mut y)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod affine;
mod buffers;
mod compile;
mod context;
mod conv;
mod cubins;
mod device;
mod driver;
mod each;
mod experts;
mod foreign;
mod launch;
mod nvrtc;
mod packing;
mod programs;

pub use buffers::{Input, Output};
pub use compile::ptx;
pub use context::{Context, Packed};
pub use conv::PackedConv;
/// The version of the crate that this module's arguments come from.
pub use cudarc;
pub use device::open;
pub use packing::PackedExperts;

/// What the tuner and the tests use.
pub(crate) mod internal {
    pub use super::compile::{Compiled, Source, cubin};
    pub use super::context::{load_cubin, run, upload};
    pub use super::conv::upload_conv;
    pub use super::cubins::{Code, Cubins};
    pub use super::foreign::launch_on;
    pub use super::nvrtc::nvrtc_version;
    pub use super::programs::use_cache;
}
