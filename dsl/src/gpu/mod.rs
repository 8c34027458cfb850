//! What the GPU back ends share.
//!
//! Their kernels all compute, for each run of weights in which only the code changes,
//! `acc += scale * (dot(level, x) - zero * sum(x)) + offset * sum(x)`.

mod body;
pub mod bound;
pub mod codebooks;
mod contender;
pub mod cuda;
mod decoding;
mod family;
pub mod joint;
pub mod layout;
pub mod levels;
mod variant;
pub mod wgsl;

use std::fmt::{self, Display};
use std::str::FromStr;

pub use body::Body;
pub use contender::Contender;
pub use family::{Arithmetic, Family};
pub use variant::{Config, Problem, Variant};

use crate::lock::Device;

/// A language that GPU kernels are generated in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// WebGPU's shading language.
    Wgsl,
    /// CUDA C++, for compute capability 8.0 and later.
    Cuda,
}

/// The type of the values in a device buffer. A `bool` is a `U8`.
///
/// Products and convolutions take `F32`, `F16` and `Bf16`, and as codes `U8` and `I8`. The others
/// are for affine quantization.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the Rust type of that name")]
pub enum Element {
    F32,
    F16,
    Bf16,
    F64,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
}

/// What plans need to know of a device.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// The language of its kernels.
    pub backend: Backend,
    /// Its key in lock files.
    pub device: Device,
    /// CUDA's compute capability, such as 90 for 9.0. Other back ends have none.
    pub compute_capability: Option<u32>,
    /// Multiprocessors, which decide how far K is split.
    pub processors: usize,
    /// The most shared, or workgroup, memory that a block can have.
    pub shared_bytes: usize,
    /// The largest binding. Weights are cut into shards of at most this.
    pub binding_bytes: usize,
    /// The most buffers that one launch can bind.
    pub bindings: usize,
    /// The scratch that a pass of a convolution gathers patches into, unless one tile needs more.
    pub patch_bytes: u64,
    /// What the device adds to core WGSL.
    pub features: wgsl::Features,
}

impl Target {
    /// Whether it is an NVIDIA GPU of compute capability `least` or later.
    pub fn has_capability(&self, least: u32) -> bool {
        self.compute_capability.is_some_and(|own| own >= least)
    }
}

impl Backend {
    /// Its name in attributes, flags and files.
    pub fn name(self) -> &'static str {
        match self {
            Self::Wgsl => "wgsl",
            Self::Cuda => "cuda",
        }
    }

    /// What codes of either sign count as in the variants of a matmul or a convolution. Only CUDA
    /// multiplies them as integers.
    #[doc(hidden)]
    pub fn codes(self) -> Element {
        if self == Self::Cuda { Element::U8 } else { Element::F16 }
    }
}

impl Element {
    /// Its name in Rust, flags and files.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F64 => "f64",
            Self::U8 => "u8",
            Self::I8 => "i8",
            Self::U16 => "u16",
            Self::I16 => "i16",
            Self::U32 => "u32",
            Self::I32 => "i32",
            Self::U64 => "u64",
            Self::I64 => "i64",
        }
    }

    /// The size of one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::F16 | Self::Bf16 | Self::U16 | Self::I16 => 2,
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::F64 | Self::U64 | Self::I64 => 8,
        }
    }
}

/// Every back end.
pub const BACKENDS: [Backend; 2] = [Backend::Wgsl, Backend::Cuda];

/// The floats that products take.
pub const ELEMENTS: [Element; 3] = [Element::F32, Element::F16, Element::Bf16];

impl Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = BACKENDS.into_iter().find(|backend| backend.name() == text);
        found.ok_or_else(|| format!("`{text}` is no GPU back end; they are wgsl and cuda"))
    }
}

impl FromStr for Element {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = ELEMENTS.into_iter().chain([Self::U8]).find(|element| element.name() == text);
        found.ok_or_else(|| {
            format!("`{text}` is no element type; they are f32, f16, bf16 and for codes u8")
        })
    }
}
