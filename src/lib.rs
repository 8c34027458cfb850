//! Describe a quantization format in a few lines, and get fast fused matmul kernels for it.
//!
//! - [`Scheme`](trait@Scheme) describes a format and quantizes to it; [`formats`] has the usual ones.
//! - [`TensorScheme`] does the same for formats with separate tensors, such as GPTQ and AWQ.
//! - [`Kernel`](trait@Kernel) generates kernels for one scheme or a list, and packs weights for them.
//! - [`Packed`] multiplies by packed weights, and [`Context`] does so on threads of your choosing.
//! - [`Epilogue`](trait@Epilogue) fuses a bias or an activation into the product.
//! - [`conv`] runs convolutions with the same schemes and epilogues.
//! - [`affine`] quantizes and dequantizes tensors as PyTorch, ONNX, IREE and Burn do.
//! - [`gpu`] plans the same products for CUDA and WGSL.
//! - [`gguf`] reads model files.

// Lets the derives' `::nibblesmith` paths work in this crate too.
extern crate self as nibblesmith;

pub mod affine;
mod blocks;
mod choice;
mod context;
pub mod conv;
mod cpu;
#[cfg(feature = "cudarc")]
pub mod cuda;
mod driver;
mod each;
mod element;
mod epilogue;
mod error;
mod experts;
mod float;
pub mod formats;
pub mod gguf;
pub mod gpu;
#[cfg(target_os = "linux")]
mod huge_pages;
mod kernel;
#[cfg_attr(target_os = "linux", path = "mapped/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "mapped/other.rs")]
mod mapped;
mod memory;
mod packed;
mod panels;
mod placement;
mod pool;
mod quantize;
mod records;
mod row_terms;
mod rows;
mod scheme;
mod settings;
mod tensor;
mod unpack;
#[cfg(feature = "wgpu")]
pub mod wgpu;
mod winners;

pub use choice::Format;
pub use context::Context;
pub use element::Element;
pub use epilogue::{Epilogue, Operand};
pub use error::{Error, ErrorKind, Result};
pub use float::Float;
pub use half::{bf16, f16};
pub use kernel::Kernel;
pub use nibblesmith_macros::{Epilogue, Kernel, Scheme};
pub use packed::{Packed, Variant};
pub use pool::use_pool;
pub use rows::{Rows, RowsMut};
pub use scheme::Scheme;
pub use settings::use_lock;
pub use tensor::{Floats, TensorScheme, Tensors, e4m3, e5m2, e8m0};

/// What generated code and the tuner use. Not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::__ggml_schemes as ggml_schemes;
    pub use crate::blocks::{BlockFormat, Blocks, Sizes};
    pub use crate::context::{run, scratch_bytes};
    pub use crate::cpu::{device, missing_features};
    pub use crate::driver::Routines;
    pub use crate::epilogue::runtime as epilogue;
    pub use crate::kernel::{KernelCode, KernelSource, KernelSpec};
    pub use crate::panels::Panels;
    pub use crate::quantize::Quantizer;
    pub use crate::records::{AnyScheme, Records, Weights};
    pub use crate::scheme::load_u32;
    pub use crate::settings::{active_isa, default_threads, run_time_lock};
    pub use crate::tensor::internal as tensor;
    pub use crate::winners::choose;
    pub use nibblesmith_dsl::ir::record::Words;
    pub use nibblesmith_macros::{add_ggml, finish_kernel};

    /// The source of every built-in scheme, for `nibblesmith explain`.
    pub const DECLARATIONS: &[&str] = &[
        include_str!("formats/floats.rs"),
        include_str!("formats/ggml.rs"),
        include_str!("formats/ggml_codebooks.rs"),
        include_str!("formats/checkpoints.rs"),
    ];

    #[cfg(feature = "cudarc")]
    pub mod cuda {
        pub use crate::cuda::internal::*;
    }

    #[cfg(feature = "wgpu")]
    pub mod wgpu {
        pub use crate::wgpu::internal::*;
    }

    pub mod conv {
        pub use crate::conv::internal::*;
    }

    pub mod gpu {
        pub use crate::gpu::internal::*;
    }
}

/// The manual's examples, as tests.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/kernels.md"))]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../docs/engines.md")]
struct EngineManual;

#[cfg(doctest)]
#[doc = concat!(include_str!("../docs/epilogues.md"), include_str!("../docs/numerics.md"))]
struct ArithmeticManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/gpu.md")]
#[cfg_attr(feature = "cudarc", doc = include_str!("../docs/cuda.md"))]
struct GpuManual;
