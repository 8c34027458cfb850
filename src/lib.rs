//! Describe a quantization format in a few lines, and get fast fused matmul kernels for it.
//!
//! - [`Scheme`](trait@Scheme) describes a format and quantizes to it; [`formats`] has the usual ones.
//! - [`TensorScheme`] does the same for formats with separate tensors, such as GPTQ and AWQ.
//! - [`Kernel`](trait@Kernel) generates kernels for one scheme or a list, and packs weights for them.
//! - [`Packed`] multiplies by packed weights, and [`Context`] does so on threads of your choosing.
//! - [`Epilogue`](trait@Epilogue) fuses a bias or an activation into the product.
//! - [`Transform`] puts vectors and Hadamard rotations around any matrix.
//! - [`conv`] runs convolutions with the same schemes and epilogues.
//! - [`affine`] quantizes and dequantizes tensors as PyTorch, ONNX, IREE and Burn do.
//! - [`gpu`] plans the same products for CUDA and WGSL.
//! - [`model`] reads GGUF and safetensors models, and [`gguf`] a GGUF file's metadata.

// Lets the derives' `::nibblesmith` paths work in this crate too.
extern crate self as nibblesmith;

mod cpu;
#[cfg(feature = "cudarc")]
pub mod cuda;
pub mod gpu;
mod kernel;
pub mod model;
mod scheme;
mod spec;
mod sys;
mod values;
#[cfg(feature = "wgpu")]
pub mod wgpu;

#[doc = include_str!("../docs/conv.md")]
pub mod conv {
    pub use crate::cpu::conv::{Images, PackedConv};
    pub use crate::kernel::ConvKernel;
    pub use crate::values::conv::Shape::{Nchw, Nhwc};
    pub use crate::values::conv::{Conv, Shape};
}

pub use cpu::context::Context;
pub use cpu::packed::{Packed, Variant};
pub use half::{bf16, f16};
pub use kernel::Kernel;
#[doc(inline)]
pub use model::gguf;
pub use nibblesmith_macros::{Epilogue, Kernel, Scheme};
pub use scheme::Scheme;
pub use scheme::formats;
pub use scheme::tensor::{Floats, TensorScheme, Tensors, e4m3, e5m2, e8m0};
pub use spec::choice::Format;
pub use sys::error::{Error, ErrorKind, Result};
pub use sys::pool::use_pool;
pub use sys::settings::use_lock;
pub use values::affine;
pub use values::element::Element;
pub use values::epilogue::{Epilogue, Operand};
pub use values::float::Float;
pub use values::rows::{Rows, RowsMut};
pub use values::transform::Transform;

/// What generated code and the tuner use. Not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::__block_schemes as block_schemes;
    pub use crate::__bonsai_schemes as bonsai_schemes;
    pub use crate::__checkpoints_schemes as checkpoints_schemes;
    pub use crate::__exl3_schemes as exl3_schemes;
    pub use crate::__ggml_schemes as ggml_schemes;
    pub use crate::__ik_schemes as ik_schemes;
    pub use crate::cpu::context::{context_on, run, scratch_bytes};
    pub use crate::cpu::panels::Panels;
    pub use crate::cpu::winners::choose;
    pub use crate::scheme::blocks::{BlockFormat, Blocks, Sizes};
    pub use crate::scheme::calculation::read_words;
    pub use crate::scheme::formats::list::Declare;
    pub use crate::scheme::load_u32;
    pub use crate::scheme::packing::PanelRecords;
    pub use crate::scheme::quantize::{Column, Panel, Quantizer, Stepwise};
    pub use crate::scheme::reader::BlockReader;
    pub use crate::scheme::records::Records;
    pub use crate::scheme::tensor::internal as tensor;
    pub use crate::spec::Routines;
    pub use crate::spec::{AnyScheme, Weights};
    pub use crate::spec::{KernelCode, KernelSource, KernelSpec};
    pub use crate::sys::detect::{device, missing_features};
    #[cfg(target_os = "linux")]
    pub use crate::sys::huge_pages::forgo_huge_pages;
    pub use crate::sys::settings::{active_isa, default_threads, run_time_lock};
    pub use crate::values::epilogue::runtime as epilogue;
    pub use crate::values::transform::parts as transform;
    pub use nibblesmith_dsl::ir::record::Words;
    pub use nibblesmith_macros::{add_list, finish_kernel};

    /// The source of every built-in scheme, for `nibblesmith explain`.
    pub const DECLARATIONS: &[&str] = &[
        include_str!("scheme/formats/floats.rs"),
        include_str!("scheme/formats/ggml.rs"),
        include_str!("scheme/formats/ggml_codebooks.rs"),
        include_str!("scheme/formats/ik.rs"),
        include_str!("scheme/formats/ik_computed.rs"),
        include_str!("scheme/formats/bonsai.rs"),
        include_str!("scheme/formats/checkpoints.rs"),
        include_str!("scheme/formats/exl3.rs"),
    ];

    #[cfg(feature = "cudarc")]
    pub mod cache {
        pub use crate::sys::cache::{read, write};
        pub use crate::sys::settings::cache_folder as folder;
    }

    #[cfg(feature = "cudarc")]
    pub mod cuda {
        pub use crate::cuda::internal::*;
    }

    #[cfg(feature = "wgpu")]
    pub mod wgpu {
        pub use crate::wgpu::internal::*;
    }

    pub mod conv {
        pub use crate::cpu::conv::internal::*;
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
#[doc = concat!(include_str!("../docs/engines.md"), include_str!("../docs/transforms.md"))]
struct EngineManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/computed.md")]
struct ComputedManual;

#[cfg(doctest)]
#[doc = concat!(include_str!("../docs/epilogues.md"), include_str!("../docs/numerics.md"))]
struct ArithmeticManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/gpu.md")]
#[cfg_attr(feature = "cudarc", doc = include_str!("../docs/cuda.md"))]
struct GpuManual;
