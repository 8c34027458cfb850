//! The CPU as a back end, with one instruction set.

use anyhow::Result;
use nibblesmith::internal::{self, choose, conv};
use nibblesmith_dsl::cpu::panel::PanelLayout;
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::lock::{Device, Entry, Lock};

use super::{Backend, Behaviour, Ceiling, Toolchain};
use crate::base::machine::{self, clock};
use crate::base::{console, memory};
use crate::problem::kernel::Kernel;
use crate::problem::selection::Activations;
use crate::problem::size::Size;
use crate::problem::variant::Variant;
use crate::source::project::Project;
use crate::target::case::Case;
use crate::target::compiler::Compiler;
use crate::target::gpu::GpuLabel;
use crate::target::roofline::{bandwidth, peaks};
use crate::target::worker::Worker;

const BENCH_WEIGHT_MIB: u64 = 1024;
/// With less to read, a thread's pass is too short to time.
const MIN_MIB_A_THREAD: u64 = 16;
/// How fast a slow machine gets through filling a buffer and reading it in every way.
const BYTES_A_SECOND: f64 = 5e8;

impl Behaviour for Isa {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn set_name(&self) -> String {
        self.to_string()
    }

    fn device(&self) -> &'static Device {
        internal::device()
    }

    fn title(&self) -> String {
        self.device().name.clone()
    }

    fn label(&self) -> Option<GpuLabel<'static>> {
        None
    }

    fn is_software(&self) -> bool {
        false
    }

    fn runs_on_host(&self) -> bool {
        true
    }

    fn lacks_clock(&self) -> Option<&str> {
        None
    }

    fn place(&self, case: &Case) -> (&'static str, String, usize) {
        ("threads", case.threads.to_string(), 1)
    }

    fn threads(&self, asked: &[usize]) -> Result<Vec<usize>> {
        machine::threads(asked)
    }

    fn uncached_weight_mib(&self) -> u64 {
        machine::uncached_weight_mib()
    }

    fn bench_weight_mib(&self) -> u64 {
        BENCH_WEIGHT_MIB
    }

    fn panel_bytes(&self, case: &Case) -> u64 {
        let blocks = case.shape().k.div_ceil(case.kernel.block());
        PanelLayout::new(&case.kernel.signature).bytes_of(blocks) as u64
    }

    fn require_memory(&self, what: &str, all: u64, _: u64) -> Result<()> {
        memory::require_memory(what, all)
    }

    fn for_kernel(&self, _: &Kernel) -> Backend {
        Backend::Cpu(*self)
    }

    fn has_variants(&self, case: &Case) -> bool {
        match case.size {
            Size::Matmul(_) => true,
            Size::Conv(conv) => conv::has_variants(&case.kernel.signature, *self, &conv.0.filter),
        }
    }

    fn refusal(&self, _: &Case) -> Option<&'static str> {
        None
    }

    fn default_variant(&self, case: &Case) -> Variant {
        Variant::Cpu(case.kernel.space(*self).default_for(case.shape().m))
    }

    fn candidates(&self, case: &Case) -> Vec<Variant> {
        if !case.has_variants() {
            return vec![case.default_variant()];
        }
        case.kernel.space(*self).candidates(case.shape().m).into_iter().map(Variant::Cpu).collect()
    }

    fn look_up(
        &self,
        Case { kernel, size, threads, .. }: &Case,
        lock: &Lock,
    ) -> Result<Option<Variant>> {
        let (space, shape) = (kernel.space(*self), size.key().sizes());
        Ok(choose(lock, &kernel.signature, &space, *self, shape, *threads).map(Variant::Cpu))
    }

    fn is_built(&self, kernel: &Kernel, lock: &Lock, entry: &Entry) -> bool {
        let locked = lock.devices.values().flatten().filter_map(Entry::variant);
        let mut tiles = locked.map(|it| it.tile).chain(kernel.space(*self).default_tiles());
        entry.variant().is_none_or(|variant| tiles.any(|tile| tile == variant.tile))
    }

    fn why_passed_over(&self, kernel: &Kernel, variant: Variant) -> &'static str {
        if variant.cpu().is_some_and(|variant| !kernel.space(*self).allows(variant)) {
            "its variant is illegal, or outside the kernel's #[tiling]"
        } else {
            "its M has another default, so it says little about this one"
        }
    }

    fn can_compile(&self) -> bool {
        Compiler::exists()
    }

    fn toolchain(&self, project: &Project) -> Result<Toolchain> {
        Ok(Toolchain { rustc: Compiler::for_project(project)?, cubins: None })
    }

    fn worker(&self, _: &Toolchain) -> Worker {
        Worker::for_cpu(*self)
    }

    fn keeps_worker(&self) -> bool {
        false
    }

    fn estimate(&self, case: &Case, toolchain: &Toolchain) -> (f64, f64) {
        let rate = if case.kernel.activations() == Activations::F32 { 3e10 } else { 6e10 };
        let preparing = if toolchain.rustc.is_some() { 0.5 } else { 0.02 };
        (preparing, rate * case.threads.min(machine::cores()) as f64)
    }

    /// Memory is no limit to one hot copy of the weights, which a `weight_mib` of 0 asks for.
    fn memory_ceiling(
        &self,
        threads: usize,
        weight_mib: u64,
        _: &Toolchain,
    ) -> Result<Option<Ceiling>> {
        Ok((weight_mib > 0).then(|| read_bandwidth(threads)).flatten().map(|rate| ("read", rate)))
    }

    fn peaks(&self, threads: usize, _: &Toolchain) -> Vec<Ceiling> {
        ["i8", "f32"].into_iter().zip(peaks(*self, threads).into_iter().flatten()).collect()
    }
}

fn read_bandwidth(threads: usize) -> Option<f64> {
    let wanted = machine::uncached_weight_mib().max(MIN_MIB_A_THREAD * threads as u64) << 20;
    let bytes = wanted.min(machine::memory().map_or(u64::MAX, |all| all / 4));
    if clock::time_left().ok()?.as_secs_f64() < bytes as f64 / BYTES_A_SECOND {
        return None;
    }
    let warn = |error: &_| {
        console::note(format_args!("warning: cannot measure the memory's bandwidth: {error}"))
    };
    Some(bandwidth::Memory::new(bytes as usize).inspect_err(warn).ok()?.fastest(threads, 1).1)
}
