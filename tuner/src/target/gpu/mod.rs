//! The GPU back ends. A command only describes the device; workers run kernels on it.

mod adapters;
mod cubins;
mod cuda;
pub mod design;
mod open_device;
pub mod queue;
mod timer;
mod trial;
mod warmer;
mod wgsl;

use std::sync::Arc;

use anyhow::{Result, ensure};
use nibblesmith::gpu::{Backend, Element, Matmul, Target};
use nibblesmith::internal::gpu::{GpuKernel, description, matmul_of};
use nibblesmith_check::weights::ordered_matrix;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::{Problem, Variant};
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock;
use serde::Serialize;

pub use cubins::Cubins;
pub use nibblesmith_check::gpu::kernel;
pub use nibblesmith_check::gpu::variants::Check;
pub use open_device::{OpenDevice, open};
pub use trial::{KernelTrial, Trial};

use crate::problem::shape::Shape;

/// What weights must fill to be out of a cache of unknown size.
const UNKNOWN_CACHE_MIB: u64 = 256;
/// Software is slow, and its figure is only there to be marked as such.
const SOFTWARE_COPY_MIB: u64 = 2;

/// A device that can run kernels.
#[derive(PartialEq)]
pub struct Gpu {
    /// What `--device` calls it.
    pub index: usize,
    pub target: Target,
    /// Whether a CPU stands in for it.
    pub software: bool,
    /// What turns source into its machine code.
    pub compiler: String,
    /// Why it cannot be timed, if it cannot.
    pub lacks_clock: Option<String>,
    /// A CUDA device's compute capability, such as 90.
    compute_capability: Option<u32>,
    cache_bytes: Option<u64>,
    free_bytes: Option<u64>,
    /// How many processes may check kernels on it at once.
    most_workers: usize,
}

/// What every JSON object about a GPU has.
#[derive(Serialize)]
pub struct GpuLabel<'a> {
    device: &'a str,
    software: bool,
}

/// A device, or why it cannot be used.
pub struct Listing {
    pub name: Option<String>,
    pub gpu: Result<Gpu>,
}

impl Gpu {
    pub fn find(backend: Backend, index: usize) -> Result<Self> {
        match backend {
            Backend::Cuda => cuda::describe(index),
            _ => adapters::describe(index),
        }
    }

    /// Every device of a back end, in the order of their indices, or why there is none.
    pub fn list(backend: Backend) -> Result<Vec<Listing>> {
        match backend {
            Backend::Cuda => cuda::list(),
            _ => adapters::list(),
        }
    }

    pub fn backend(&self) -> Backend {
        self.target.backend()
    }

    pub fn device(&self) -> &lock::Device {
        &description(&self.target).device
    }

    pub fn title(&self) -> String {
        format!(
            "{}{}",
            self.device().name,
            if self.software { " (software, not a GPU)" } else { "" }
        )
    }

    pub fn label(&self) -> GpuLabel<'_> {
        GpuLabel { device: &self.device().name, software: self.software }
    }

    pub fn require_memory(&self, what: &str, needed: u64) -> Result<()> {
        let free = self.free_bytes.unwrap_or(u64::MAX);
        let (needed_mib, free_mib, name) =
            (needed.div_ceil(1 << 20), free >> 20, &self.device().name);
        ensure!(
            needed <= free,
            "{what} needs {needed_mib} MiB of device memory, and {name} has {free_mib} free"
        );
        Ok(())
    }

    /// The size of each of two buffers whose copying measures the memory rather than a cache.
    pub fn copy_bytes(&self) -> usize {
        let mib = match self.cache_bytes {
            _ if self.software => SOFTWARE_COPY_MIB,
            Some(_) => 2 * self.uncached_weight_mib(),
            None => UNKNOWN_CACHE_MIB,
        };
        (mib << 20) as usize
    }

    /// Enough MiB of weights that none are still cached when their turn comes again.
    pub fn uncached_weight_mib(&self) -> u64 {
        self.cache_bytes.map_or(UNKNOWN_CACHE_MIB, |bytes| (4 * bytes).div_ceil(1 << 20))
    }

    /// The variants worth timing, the default first.
    pub fn candidates(&self, signature: &Signature, input: Element, shape: Shape) -> Vec<Variant> {
        self.problem(&Layout::new(signature), input, shape).candidates()
    }

    /// See [`Problem::contenders`].
    pub fn contenders(&self, signature: &Signature, input: Element, shape: Shape) -> Vec<Variant> {
        self.problem(&Layout::new(signature), input, shape).contenders()
    }

    fn problem<'a>(&'a self, layout: &'a Layout, input: Element, shape: Shape) -> Problem<'a> {
        Problem { layout, target: description(&self.target), input, shape: shape.sizes() }
    }
}

/// For weights in order, whose blocks share nothing.
pub fn matrix(
    (kernel, signature): (&Arc<GpuKernel>, &Signature),
    target: &Target,
    Shape { n, k, .. }: Shape,
) -> Result<Matmul> {
    Ok(matmul_of(kernel.clone(), target, &ordered_matrix(signature.numerics(), [n, k], 1))?)
}

/// What every device of a back end can do.
pub fn any_device(backend: Backend) -> Target {
    if backend == Backend::Cuda { Target::cuda() } else { Target::wgsl() }
}
