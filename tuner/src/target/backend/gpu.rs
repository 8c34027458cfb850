//! A GPU as a back end, under CUDA or wgpu, with one type of activations.

use anyhow::{Error, Result};
use nibblesmith::internal::gpu::variant;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::{Backend as GpuBackend, Element};
use nibblesmith_dsl::ir::signature::Op;
use nibblesmith_dsl::lock::{Device, Entry, Lock};

use super::{Backend, Behaviour, Ceiling, Toolchain};
use crate::base::machine::clock::OutOfTime;
use crate::base::{console, memory};
use crate::problem::kernel::Kernel;
use crate::problem::selection::Activations;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::source::project::Project;
use crate::target::case::Case;
use crate::target::gpu::{self, Cubins, Gpu, GpuLabel};
use crate::target::worker::Worker;

#[derive(Clone, Copy, PartialEq)]
pub struct GpuSet {
    pub gpu: &'static Gpu,
    pub input: Element,
}

/// A GPU takes `quantized` activations as codes, whatever was asked.
pub fn input_of(backend: GpuBackend, kernel: &Kernel, asked: Element) -> Element {
    if kernel.activations() == Activations::Quantized { backend.codes() } else { asked }
}

impl Behaviour for GpuSet {
    fn name(&self) -> &'static str {
        self.gpu.backend().name()
    }

    fn set_name(&self) -> String {
        format!("{}-{}", self.name(), self.input)
    }

    fn device(&self) -> &'static Device {
        self.gpu.device()
    }

    fn title(&self) -> String {
        self.gpu.title()
    }

    fn label(&self) -> Option<GpuLabel<'static>> {
        Some(self.gpu.label())
    }

    fn is_software(&self) -> bool {
        self.gpu.software
    }

    fn runs_on_host(&self) -> bool {
        self.gpu.software
    }

    fn lacks_clock(&self) -> Option<&str> {
        self.gpu.lacks_clock.as_deref()
    }

    fn place(&self, _: &Case) -> (&'static str, String, usize) {
        ("on", if self.gpu.software { "software" } else { "GPU" }.into(), 2)
    }

    /// One thread drives a GPU.
    fn threads(&self, _: &[usize]) -> Result<Vec<usize>> {
        Ok(vec![1])
    }

    fn uncached_weight_mib(&self) -> u64 {
        self.gpu.uncached_weight_mib()
    }

    fn bench_weight_mib(&self) -> u64 {
        self.uncached_weight_mib()
    }

    fn panel_bytes(&self, case: &Case) -> u64 {
        Layout::new(&case.kernel.signature).panel_bytes(case.shape().k)
    }

    fn require_memory(&self, what: &str, all: u64, one: u64) -> Result<()> {
        memory::require_memory(what, if self.gpu.software { all } else { one })?;
        self.gpu.require_memory(what, all)
    }

    fn for_kernel(&self, kernel: &Kernel) -> Backend {
        Backend::Gpu(Self { input: input_of(self.gpu.backend(), kernel, self.input), ..*self })
    }

    fn has_variants(&self, case: &Case) -> bool {
        match case.size {
            Size::Matmul(_) => true,
            Size::Conv(conv) => !conv.0.filter.is_depthwise(),
        }
    }

    fn refusal(&self, case: &Case) -> Option<&'static str> {
        (!case.has_variants()).then_some("is depthwise, which a GPU has no variants of")
    }

    fn default_variant(&self, case: &Case) -> Variant {
        self.candidates(case)[0]
    }

    fn candidates(&self, case: &Case) -> Vec<Variant> {
        let mut variants = self.gpu.candidates(&case.kernel.signature, self.input, case.size.key());
        variants
            .retain(|variant| case.kernel.op == Op::Matmul || variant.config.family().convolves());
        variants.into_iter().map(Variant::Gpu).collect()
    }

    fn look_up(&self, case: &Case, lock: &Lock) -> Result<Option<Variant>> {
        let (signature, shape) = (&case.kernel.signature, case.size.key());
        let rendered = gpu::kernel(signature, lock.clone());
        let matmul = gpu::matrix((&rendered, signature), &self.gpu.target, shape)?;
        let (variant, is_tuned) = variant(&matmul, shape.m, self.input);
        Ok(is_tuned.then_some(Variant::Gpu(variant)))
    }

    fn is_built(&self, _: &Kernel, _: &Lock, _: &Entry) -> bool {
        true
    }

    fn why_passed_over(&self, _: &Kernel, _: Variant) -> &'static str {
        "its shape is too unlike this one, or its variant is illegal here"
    }

    fn can_compile(&self) -> bool {
        true
    }

    fn toolchain(&self, project: &Project) -> Result<Toolchain> {
        Ok(Toolchain { rustc: None, cubins: Cubins::new(self.gpu, &project.cache_folder()?) })
    }

    fn worker(&self, toolchain: &Toolchain) -> Worker {
        Worker::for_gpu(self.gpu, toolchain.cubins.as_ref())
    }

    fn keeps_worker(&self) -> bool {
        true
    }

    fn estimate(&self, _: &Case, _: &Toolchain) -> (f64, f64) {
        (1.0, if self.gpu.software { 1e8 } else { 2e12 })
    }

    fn memory_ceiling(&self, _: usize, _: u64, toolchain: &Toolchain) -> Result<Option<Ceiling>> {
        let bytes = self.gpu.copy_bytes();
        self.gpu.require_memory("measuring the copy bandwidth", 2 * bytes as u64)?;
        Ok(Some(("copy", self.worker(toolchain).copy_bandwidth(bytes)?)))
    }

    fn peaks(&self, _: usize, toolchain: &Toolchain) -> Vec<Ceiling> {
        if self.gpu.backend() != GpuBackend::Cuda {
            return Vec::new();
        }
        let warn = |error: &Error| {
            if !error.is::<OutOfTime>() {
                console::note(format_args!("warning: the roofline gets no peaks: {error:#}"));
            }
        };
        let peaks = self.worker(toolchain).peaks().inspect_err(warn).ok().flatten();
        ["bf16", "i8"].into_iter().zip(peaks.into_iter().flatten()).collect()
    }
}
