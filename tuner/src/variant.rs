//! A variant of any back end.

use std::fmt::{self, Display};

use nibblesmith_dsl::gpu::{self, Config};
use nibblesmith_dsl::variant as cpu;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variant {
    Cpu(cpu::Variant),
    Gpu(gpu::Variant),
}

impl Variant {
    pub fn cpu(self) -> Option<cpu::Variant> {
        if let Self::Cpu(variant) = self { Some(variant) } else { None }
    }

    pub fn gpu(self) -> Option<gpu::Variant> {
        if let Self::Gpu(variant) = self { Some(variant) } else { None }
    }

    /// Names what is compiled. Variants that differ only in how they are called share it.
    pub fn tile(self) -> String {
        match self {
            Self::Cpu(variant) => variant.tile.to_string(),
            Self::Gpu(variant) => gpu_tile(variant),
        }
    }

    /// Whether both are of one family, and so likely to suit the same problems.
    pub fn resembles(self, other: Self) -> bool {
        let expanded = |variant: Self| variant.cpu().map(|variant| variant.tile.expanded);
        expanded(self) == expanded(other)
    }
}

/// The same for every element type.
pub fn gpu_tile(variant: gpu::Variant) -> String {
    match variant.config {
        Config::Cuda(config) => config.tile.to_string(),
        Config::Wgsl(config) => config.tile.to_string(),
    }
}

impl Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu(variant) => variant.fmt(f),
            Self::Gpu(variant) => variant.fmt(f),
        }
    }
}
