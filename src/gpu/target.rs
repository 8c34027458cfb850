use nibblesmith_dsl::gpu::cuda::OLDEST_CAPABILITY;
use nibblesmith_dsl::gpu::wgsl::{DEFAULT_SHARED_BYTES, Dialect, Features};
use nibblesmith_dsl::gpu::{self, Backend};
use nibblesmith_dsl::lock::Device;

use crate::Result;
use crate::sys::error::ensure;

/// The device that plans are made for.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Target(pub(crate) gpu::Target);

impl Target {
    /// Any NVIDIA GPU of compute capability 8.0 or later.
    pub fn cuda() -> Self {
        Self(gpu::Target {
            backend: Backend::Cuda,
            device: Device { microarchitecture: String::new(), name: String::new() },
            compute_capability: Some(OLDEST_CAPABILITY),
            processors: 108,
            shared_bytes: 99 << 10,
            binding_bytes: usize::MAX,
            bindings: usize::MAX,
            patch_bytes: 16 << 20,
            features: Features::default(),
        })
    }

    /// Any WebGPU device: the default limits, and no optional feature.
    pub fn wgsl() -> Self {
        Self(gpu::Target {
            backend: Backend::Wgsl,
            compute_capability: None,
            processors: 32,
            shared_bytes: DEFAULT_SHARED_BYTES,
            binding_bytes: 128 << 20,
            bindings: 8,
            ..Self::cuda().0
        })
    }

    /// Takes the winners of a lock file's `device` line with these words, such as `sm_90` and
    /// `NVIDIA H100 80GB HBM3`.
    pub fn named(mut self, microarchitecture: &str, name: &str) -> Self {
        let words = |text: &str, gap| {
            text.replace(|c: char| c == '#' || c.is_control(), " ")
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(gap)
        };
        self.0.device =
            Device { microarchitecture: words(microarchitecture, "-"), name: words(name, " ") };
        self
    }

    /// Sets the compute capability of a CUDA device, such as 90 for 9.0. Plans use only the
    /// kernels that it can run. The default is 80, and planning for less is an error.
    pub fn compute_capability(mut self, capability: u32) -> Self {
        self.0.compute_capability = self.0.compute_capability.and(Some(capability));
        self
    }

    /// Sets the number of multiprocessors, which defaults try to fill.
    pub fn processors(mut self, count: usize) -> Self {
        self.0.processors = count;
        self
    }

    /// Sets the most shared, or workgroup, memory that a block can have.
    pub fn shared_bytes(mut self, bytes: usize) -> Self {
        self.0.shared_bytes = bytes;
        self
    }

    /// Sets the size of the largest storage binding in WGSL, of which up to 1 GiB is used.
    pub fn binding_bytes(self, bytes: usize) -> Self {
        // Kernels index in 32 bits, and sizes of bindings are multiples of 4.
        self.in_wgsl(|target| target.binding_bytes = bytes.min(1 << 30) / 4 * 4)
    }

    /// Sets the number of storage buffers that a WGSL kernel can bind.
    pub fn bindings(self, count: usize) -> Self {
        self.in_wgsl(|target| target.bindings = count)
    }

    /// Lets WGSL use subgroups, spelt for the compiler of `dialect`.
    pub fn subgroups(self, dialect: Option<Dialect>) -> Self {
        self.in_wgsl(|target| target.features.subgroups = dialect)
    }

    /// Lets WGSL use the language feature `packed_4x8_integer_dot_product`.
    pub fn packed_dot(self, present: bool) -> Self {
        self.in_wgsl(|target| target.features.packed_dot = present)
    }

    /// Lets WGSL use the device feature `shader-f16`.
    pub fn f16(self, present: bool) -> Self {
        self.in_wgsl(|target| target.features.f16 = present)
    }

    fn in_wgsl(mut self, change: impl FnOnce(&mut gpu::Target)) -> Self {
        if self.0.backend == Backend::Wgsl {
            change(&mut self.0);
        }
        self
    }

    /// The language of its kernels.
    pub fn backend(&self) -> Backend {
        self.0.backend
    }

    /// The [compute capability](Self::compute_capability), which only a CUDA target has.
    pub fn get_compute_capability(&self) -> Option<u32> {
        self.0.compute_capability
    }

    /// All that the target knows, unless it is too old for every kernel.
    pub(crate) fn checked(&self) -> Result<&gpu::Target> {
        if let Some(capability) = self.0.compute_capability {
            let name = Some(&self.0.device.name[..]).filter(|name| !name.is_empty());
            ensure!(
                capability >= OLDEST_CAPABILITY,
                Unsupported,
                "{} has compute capability {}.{}, and these kernels need 8.0 or later",
                name.unwrap_or("the target"),
                capability / 10,
                capability % 10
            );
        }
        Ok(&self.0)
    }
}

/// The same device, on which a pass of a convolution takes this much scratch.
pub fn with_patch_bytes(target: &Target, patch_bytes: u64) -> Target {
    Target(gpu::Target { patch_bytes, ..target.0.clone() })
}

/// All that a target knows.
pub fn description(target: &Target) -> &gpu::Target {
    &target.0
}
