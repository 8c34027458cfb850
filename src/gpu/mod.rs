//! GPU kernels as plans: source, bindings, grids and packed weights, for a [`Matmul`], for
//! [`Experts`] or for a [`Convolution`].
//!
//! Nothing here needs a GPU crate, so an engine can launch plans in its own way. The features
//! `cuda` and `wgpu` add modules of those names that do it for you. `docs/gpu.md` is the manual.
//!
//! ```
//! use nibblesmith::gpu::{Element, Fused, Matmul, Target, Tensor};
//! use nibblesmith::{Kernel, formats::Q4_0};
//!
//! #[derive(Kernel)]
//! #[kernel(weights = Q4_0, activations = i8, backends = [cuda])]
//! struct Linear;
//!
//! let matmul = Matmul::new::<Linear>(&Target::cuda(), [64, 256])?;
//! let shards = matmul.pack(&[0; 64 * 8 * 18])?; // upload these once
//! let (x, y) = (Tensor::new((), Element::F16, 3 * 256), Tensor::new((), Element::F16, 3 * 64));
//! let plan = matmul.plan(&x, &Fused::none(), &y)?;
//! for dispatch in &plan.dispatches {
//!     assert!(plan.source().contains(dispatch.entry));
//! }
//! # Ok::<(), nibblesmith::Error>(())
//! ```

mod affine;
mod call;
mod chooser;
mod convolution;
mod cuda;
mod each;
mod epilogue;
mod experts;
mod gated;
mod kernel;
mod load;
mod matmul;
mod matrix;
mod packer;
#[cfg(any(feature = "cudarc", feature = "wgpu"))]
mod packing_methods;
mod parameters;
mod plan;
mod stacker;
mod table;
mod target;
mod tensor;
mod variant;
mod wgsl;
mod window;

pub use affine::Scales;
pub use convolution::Convolution;
pub use epilogue::Fused;
pub use experts::Experts;
pub use matmul::Matmul;
pub use nibblesmith_dsl::gpu::wgsl::Dialect;
pub use nibblesmith_dsl::gpu::{Backend, Element};
pub use plan::{Binding, Dispatch, Plan, Resource};
pub use target::Target;
pub use tensor::Tensor;
pub use variant::Variant;

use kernel::GpuKernel;
#[cfg(any(feature = "cudarc", feature = "wgpu"))]
pub(crate) use packing_methods::packing_methods;

/// What generated code and the tuner use.
pub(crate) mod internal {
    pub use super::convolution::{convolution_of, forced_convolution, geometry};
    pub use super::epilogue::{Formula, Value, fused};
    pub use super::kernel::GpuKernel;
    pub use super::matmul::{
        forced, matmul_for, matmul_of, pack_opened, pack_records, problem, variant,
    };
    pub use super::stacker::{Stacker, Store};
    pub use super::target::{description, with_patch_bytes};
}
