//! Checks on a GPU. Each operation has one harness, which runs on any [`Device`]:
//! [`matmul`] (with dequantizing), [`layers`] (convolutions and quantized tensors), [`engines`]
//! (several matrices, gated products and experts), [`transforms`] and [`affine`].

pub mod affine;
mod array;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
pub mod engines;
pub mod epilogues;
pub mod layers;
pub mod matmul;
pub mod transforms;
pub mod variants;
#[cfg(feature = "wgpu")]
pub mod wgsl;

use std::sync::Arc;

pub use array::{Array, Codes, Form, Host};
pub use device::{Device, Fuse};
use nibblesmith::internal::gpu::GpuKernel;
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock::Lock;

/// A kernel that can run any variant, and otherwise chooses as a program built with `lock` does.
pub fn kernel(signature: &Signature, lock: Lock) -> Arc<GpuKernel> {
    // SAFETY: it is the generator's own function.
    unsafe { GpuKernel::rendered(signature, lock, nibblesmith_templates::gpu_body) }
}

fn wrong(detail: impl std::fmt::Display) -> anyhow::Error {
    crate::FailureKind::Wrong.because(detail).into()
}

/// The failure of a call that the launcher or the driver would not take, or did not finish.
pub fn refused(error: impl std::fmt::Display) -> anyhow::Error {
    crate::FailureKind::Crash.because(error).into()
}
