use nibblesmith_dsl::gpu::{self, Backend};
use nibblesmith_dsl::lock::Device;

/// The device that plans are made for.
#[derive(Clone, Debug, PartialEq)]
pub struct Target(pub(crate) gpu::Target);

impl Target {
    /// Any NVIDIA GPU of compute capability 8.0 or later.
    pub fn cuda() -> Self {
        Self(gpu::Target {
            backend: Backend::Cuda,
            device: Device { microarchitecture: String::new(), name: String::new() },
            processors: 108,
            shared_bytes: 99 << 10,
            binding_bytes: usize::MAX,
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

    /// Its language.
    pub fn backend(&self) -> Backend {
        self.0.backend
    }
}

/// All that a target knows.
pub fn description(target: &Target) -> &gpu::Target {
    &target.0
}
