//! The back end that kernels run on. Commands ask it what they need, and never which one it is.

mod cpu;
mod gpu;

use std::ops::Deref;

use anyhow::{Result, bail};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::gpu::Element;
use nibblesmith_dsl::lock::{Device, Entry, Lock};

pub use self::gpu::{GpuSet, input_of};
use super::case::Case;
use super::compiler::Compiler;
use super::gpu::{Cubins, Gpu, GpuLabel};
use super::worker::Worker;
use crate::base::machine;
use crate::problem::kernel::Kernel;
use crate::problem::selection::Selection;
use crate::problem::variant::Variant;
use crate::source::project::Project;

/// A device and one set of its variants, which can replace each other: those of an instruction
/// set, or of a GPU and a type of activations. Its methods are those of [`Behaviour`].
#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Cpu(Isa),
    Gpu(GpuSet),
}

/// What makes machine code for candidates, and keeps it.
#[derive(Default)]
pub struct Toolchain {
    pub rustc: Option<Compiler>,
    pub cubins: Option<Cubins>,
}

/// A limit of a device: its name in the database, and its GB/s or GFLOP/s.
pub type Ceiling = (&'static str, f64);

/// All in which back ends differ. Each case of [`Backend`] implements it in its own module.
pub trait Behaviour {
    /// As `--backend` spells it.
    fn name(&self) -> &'static str;
    /// The first word of its variants' names.
    fn set_name(&self) -> String;
    /// The device's key in the database and in lock files.
    fn device(&self) -> &'static Device;
    /// What the device's times are labelled with.
    fn title(&self) -> String;
    /// The fields that a GPU adds to JSON results.
    fn label(&self) -> Option<GpuLabel<'static>>;
    /// Whether the CPU stands in for a GPU.
    fn is_software(&self) -> bool;
    /// Whether kernels run on the host's processors, where other programs can disturb them.
    fn runs_on_host(&self) -> bool;
    /// Why the device cannot be timed, if it cannot.
    fn lacks_clock(&self) -> Option<&str>;
    /// The heading and cell of the column that says where `case` ran, and the decimals of its times.
    fn place(&self, case: &Case) -> (&'static str, String, usize);

    /// The thread counts to time, given those of `--threads`.
    fn threads(&self, asked: &[usize]) -> Result<Vec<usize>>;
    /// Enough MiB of weights that none are still cached when their turn comes again.
    fn uncached_weight_mib(&self) -> u64;
    /// The MiB of weights that `bench` rotates through by default.
    fn bench_weight_mib(&self) -> u64;
    /// The packed size of one panel of the weights of `case`.
    fn panel_bytes(&self, case: &Case) -> u64;
    /// Refuses work that needs more memory than there is. It needs `all` bytes with every copy of
    /// the weights, and `one` with a single copy.
    fn require_memory(&self, what: &str, all: u64, one: u64) -> Result<()>;

    /// The set that `kernel` runs in when this one is asked for.
    fn for_kernel(&self, kernel: &Kernel) -> Backend;
    /// Whether there is a choice of kernels. Some convolutions have one fixed kernel.
    fn has_variants(&self, case: &Case) -> bool;
    /// Why `case` is left out, if it cannot be timed here.
    fn refusal(&self, case: &Case) -> Option<&'static str>;
    fn default_variant(&self, case: &Case) -> Variant;
    /// The variants worth timing, the default first.
    fn candidates(&self, case: &Case) -> Vec<Variant>;
    /// The variant that a program would take from `lock`, whose entries are all for a matmul.
    fn look_up(&self, case: &Case, lock: &Lock) -> Result<Option<Variant>>;
    /// Whether a program that was built with `lock` has the code for `entry`.
    fn is_built(&self, kernel: &Kernel, lock: &Lock, entry: &Entry) -> bool;
    /// Why [`Self::look_up`] passes over an entry of this device and set that has `variant`.
    fn why_passed_over(&self, kernel: &Kernel, variant: Variant) -> &'static str;

    /// Whether code can be made for any variant. If not, only the carried tiles run.
    fn can_compile(&self) -> bool;
    fn toolchain(&self, project: &Project) -> Result<Toolchain>;
    /// A worker that has no weights yet.
    fn worker(&self, toolchain: &Toolchain) -> Worker;
    /// Whether one worker serves every set and kernel in turn, since opening the device is slow.
    fn keeps_worker(&self) -> bool;
    /// First guesses at the seconds that a candidate takes to get ready, and at the multiply-adds
    /// that `case` does in a second.
    fn estimate(&self, case: &Case, toolchain: &Toolchain) -> (f64, f64);

    /// Measures the bandwidth of memory, unless it is no limit or there is no time left.
    fn memory_ceiling(
        &self,
        threads: usize,
        weight_mib: u64,
        toolchain: &Toolchain,
    ) -> Result<Option<Ceiling>>;
    /// Measures how fast the set multiplies and adds, where it has a loop for that.
    fn peaks(&self, threads: usize, toolchain: &Toolchain) -> Vec<Ceiling>;
}

impl Backend {
    /// One for each set that the flags ask for. There is at least one, and all share a device.
    pub fn open(selection: &Selection) -> Result<Vec<Self>> {
        let Some(backend) = selection.backend.gpu() else {
            return Ok(machine::isas(&selection.isas)?.into_iter().map(Self::Cpu).collect());
        };
        // A process runs one command, which needs the device to its end.
        let gpu = &*Box::leak(Box::new(Gpu::find(backend, selection.device.unwrap_or(0))?));
        let inputs = selection.elements_or(&[Element::F32]);
        Ok(inputs.into_iter().map(|input| Self::Gpu(GpuSet { gpu, input })).collect())
    }

    /// Like [`Self::open`], but refuses a device that cannot be timed.
    pub fn open_for_timing(selection: &Selection) -> Result<Vec<Self>> {
        let backends = Self::open(selection)?;
        if let Some(reason) = backends[0].lacks_clock() {
            bail!("{} cannot be timed: {reason}", backends[0].title());
        }
        Ok(backends)
    }
}

impl Deref for Backend {
    type Target = dyn Behaviour;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Cpu(isa) => isa,
            Self::Gpu(set) => set,
        }
    }
}
