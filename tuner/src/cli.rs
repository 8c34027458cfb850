//! The commands and their flags.

use std::fmt::{self, Display};
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::gpu::{self, Element};
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::{Mode, Signature};
use nibblesmith_dsl::ir::tensor;

use crate::commands::completions::Completions;
use crate::commands::db::Db;
use crate::commands::explain::Explain;
use crate::commands::report::Report;
use crate::convolution::Convolution;
use crate::search::Strategy;
use crate::shape::Shape;
use crate::shard::Shard;
use crate::suggest::did_you_mean;

const MAX_THREADS: u64 = 1024;
const MAX_WEIGHT_MIB: u64 = 1 << 20;
const MAX_BUDGET: Duration = Duration::from_secs(30 * 24 * 3600);

/// Times nibblesmith's kernels on this machine and locks in the fastest.
#[derive(Parser)]
#[command(name = "nibblesmith", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Tune the kernels of the crate in this directory, a built-in set, or those of a model
    Tune(Tune),
    /// Time the winners, or the defaults where there are none
    Bench(Bench),
    /// Check every variant against the reference on this machine
    Verify(Verify),
    /// Say which variant a kernel gets, and why
    Why(Why),
    /// Print generated source
    Emit(Emit),
    /// Draw a scheme's bit layout, and give its numerics, size and error
    Explain(Explain),
    /// List instruction sets and GPUs, and why one is unavailable
    Devices(Devices),
    /// Draw the measurements as plots and one HTML page
    Report(Report),
    /// List, export, merge and prune the measurements
    Db(Db),
    /// Print a script that completes commands and flags in a shell
    Completions(Completions),
    /// Run candidates for another process
    #[command(hide = true)]
    Worker,
}

/// Which kernels a command works on.
#[derive(Args)]
pub struct Selection {
    /// A format such as q4_k or gptq:width=4,group=64, a scheme or kernel of this crate, or a .rs file; repeatable
    #[arg(long = "scheme", value_name = "NAME|FILE")]
    pub schemes: Vec<String>,
    /// A problem size such as 1x4096x4096; repeatable
    #[arg(long = "shape", value_name = "MxNxK")]
    pub shapes: Vec<Shape>,
    /// A convolution such as 1x64x56x56,128x64x3x3,stride=2,padding=1; repeatable
    #[arg(long = "conv", value_name = "INPUT,WEIGHTS[,OPTION]")]
    pub convs: Vec<Convolution>,
    /// The activation mode [default: a kernel's own; for a scheme, i8 where it allows]
    #[arg(long, ignore_case = true)]
    pub activations: Option<Activations>,
    /// How a scheme with codebooks is packed [default: a kernel's own; for a scheme, compact]
    #[arg(long, ignore_case = true)]
    pub packing: Option<Packing>,
    /// The back end
    #[arg(long, ignore_case = true, default_value = "cpu")]
    pub backend: Backend,
    /// An instruction set such as avx2; repeatable [default: the best here; for verify, all]
    #[arg(long = "isa", value_name = "SET", value_parser = isa)]
    pub isas: Vec<Isa>,
    /// On a GPU, the type of x and y: f32, f16 or bf16; repeatable [default: f32; for verify, all]
    #[arg(long = "element", value_name = "TYPE")]
    pub elements: Vec<Element>,
    /// Which GPU, as `devices` numbers them [default: 0; for emit, none]
    #[arg(long, value_name = "INDEX")]
    pub device: Option<usize>,
    #[command(flatten)]
    pub cargo: CargoFlags,
}

/// How cargo is to check the workspace, when the tuner learns its kernels.
#[derive(Args)]
pub struct CargoFlags {
    /// Only the kernels of this package and its dependencies; repeatable [default: the workspace]
    #[arg(short = 'p', long = "package", value_name = "SPEC")]
    pub packages: Vec<String>,
    /// Features to turn on, as for cargo; repeatable
    #[arg(short = 'F', long)]
    features: Vec<String>,
    /// Turn on every feature
    #[arg(long)]
    all_features: bool,
    /// Leave the default features off
    #[arg(long)]
    no_default_features: bool,
}

/// What the commands that run kernels share.
#[derive(Args)]
pub struct Running {
    /// A thread count; repeatable [default: all cores; for verify, several counts]
    #[arg(long, value_name = "COUNT")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_THREADS))]
    pub threads: Vec<usize>,
    /// The database of measurements [default: .nibblesmith/measurements.db]
    #[arg(long, value_name = "FILE")]
    pub db: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Tune {
    /// A GGUF or safetensors file, or a model's folder, to tune for; --scheme quantizes its floats
    #[arg(conflicts_with_all = ["shapes", "convs"])]
    pub model: Option<PathBuf>,
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub running: Running,
    #[command(flatten)]
    pub searching: Searching,
    /// Measure nothing, and fail if the lock file lacks a current winner for a kernel
    #[arg(long, conflicts_with_all = ["strategy", "fresh", "shard"])]
    pub check: bool,
    /// The time that the run may take, such as 90s or 2m
    #[arg(long, value_name = "TIME", value_parser = budget, default_value = "60s")]
    pub budget: Duration,
    /// Rotate through copies of the weights that fill this many MiB; 0 keeps one copy hot
    /// [default: four times the last-level cache, or a GPU's L2]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u64).range(..=MAX_WEIGHT_MIB))]
    pub weight_mib: Option<u64>,
    /// The folder for the plots [default: .nibblesmith]
    #[arg(long, value_name = "DIR")]
    pub plots: Option<PathBuf>,
}

/// How `tune` searches.
#[derive(Args, Clone, Copy)]
pub struct Searching {
    /// The order in which candidates are timed
    #[arg(long, ignore_case = true, default_value = "guided")]
    pub strategy: Strategy,
    /// Time candidates again that the database already has
    #[arg(long)]
    pub fresh: bool,
    /// Search only part I of N, and leave the lock file to `db merge` and `db lock`
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
}

#[derive(Args)]
pub struct Why {
    /// A model whose formats and shapes to explain, as for `tune`
    #[arg(conflicts_with_all = ["shapes", "convs"])]
    pub model: Option<PathBuf>,
    #[command(flatten)]
    pub selection: Selection,
    /// A thread count; repeatable [default: all cores]
    #[arg(long, value_name = "COUNT")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_THREADS))]
    pub threads: Vec<usize>,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub running: Running,
    /// The time to spend measuring, in all [default: 600ms for each result]
    #[arg(long, value_name = "TIME", value_parser = budget)]
    pub budget: Option<Duration>,
    /// Rotate through copies of the weights that fill this many MiB; 0 keeps one copy hot
    /// [default: 1024, or four times a GPU's L2]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u64).range(..=MAX_WEIGHT_MIB))]
    pub weight_mib: Option<u64>,
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub running: Running,
    /// On a GPU, run only this many checks, with some of each kind [default: all]
    #[arg(long, value_name = "COUNT")]
    pub checks: Option<NonZero<usize>>,
}

#[derive(Args)]
pub struct Emit {
    #[command(flatten)]
    pub selection: Selection,
    /// Write files into this folder, instead of printing
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// With --backend cuda, compile the source to PTX
    #[arg(long)]
    pub ptx: bool,
    /// The oldest compute capability that the PTX runs on [default: 80]
    #[arg(long, value_name = "NUMBER", requires = "ptx", value_parser = clap::value_parser!(u32).range(80..))]
    pub arch: Option<u32>,
    /// Print one JSON object for each program
    #[arg(long, conflicts_with = "out")]
    pub json: bool,
}

#[derive(Args)]
pub struct Devices {
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Activations {
    I8,
    F32,
    I16,
    Quantized,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Packing {
    Compact,
    Wide,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Backend {
    Cpu,
    Wgsl,
    Cuda,
}

impl Activations {
    pub const ALL: [Self; 4] = [Self::I8, Self::I16, Self::F32, Self::Quantized];

    pub fn of(mode: Mode) -> Self {
        match mode {
            Mode::F32 => Self::F32,
            Mode::I8 { .. } => Self::I8,
            Mode::I16 { .. } => Self::I16,
            Mode::Quantized => Self::Quantized,
        }
    }

    pub fn name(self) -> &'static str {
        self.mode(0).name()
    }

    /// With the group that a kernel has if it gives none.
    pub fn signature(self, numerics: &Numerics) -> Result<Signature, String> {
        let group = if numerics.repeats { tensor::BLOCK } else { numerics.block };
        Signature::new(numerics.clone(), self.mode(group))
    }

    fn mode(self, group: usize) -> Mode {
        match self {
            Self::I8 => Mode::I8 { group },
            Self::I16 => Mode::I16 { group },
            Self::F32 => Mode::F32,
            Self::Quantized => Mode::Quantized,
        }
    }
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Wgsl => "wgsl",
            Self::Cuda => "cuda",
        }
    }

    pub fn gpu(self) -> Option<gpu::Backend> {
        match self {
            Self::Cpu => None,
            Self::Wgsl => Some(gpu::Backend::Wgsl),
            Self::Cuda => Some(gpu::Backend::Cuda),
        }
    }
}

impl Selection {
    pub fn has_sizes(&self) -> bool {
        !self.shapes.is_empty() || !self.convs.is_empty()
    }

    pub fn elements_or(&self, default: &[Element]) -> Vec<Element> {
        distinct(if self.elements.is_empty() { default } else { &self.elements }.iter().copied())
    }
}

impl CargoFlags {
    pub fn arguments(&self) -> Vec<String> {
        let packages = self.packages.iter().map(|package| format!("--package={package}"));
        let features = self.features.iter().map(|features| format!("--features={features}"));
        let switches = [
            self.all_features.then_some("--all-features"),
            self.no_default_features.then_some("--no-default-features"),
        ];
        packages.chain(features).chain(switches.into_iter().flatten().map(Into::into)).collect()
    }
}

impl Command {
    /// Refuses flags that the back end would ignore.
    pub fn check_flags(&self) -> Result<()> {
        let (selection, threads) = match self {
            Self::Tune(Tune { selection, running, .. })
            | Self::Bench(Bench { selection, running, .. })
            | Self::Verify(Verify { selection, running, .. }) => (selection, &running.threads[..]),
            Self::Why(Why { selection, threads, .. }) => (selection, &threads[..]),
            Self::Emit(Emit { selection, .. }) => (selection, &[][..]),
            _ => return Ok(()),
        };
        let (backend, is_cpu) = (selection.backend, selection.backend == Backend::Cpu);
        for (flag, is_given, applies) in [
            ("--isa", !selection.isas.is_empty(), is_cpu),
            ("--threads", !threads.is_empty(), is_cpu),
            ("--element", !selection.elements.is_empty(), !is_cpu),
            ("--device", selection.device.is_some(), !is_cpu),
            ("--checks", matches!(self, Self::Verify(Verify { checks: Some(_), .. })), !is_cpu),
            ("--ptx", matches!(self, Self::Emit(Emit { ptx: true, .. })), backend == Backend::Cuda),
        ] {
            let complaint = format!("{flag} does not apply to --backend {}", backend.name());
            ensure!(applies || !is_given, WrongUsage(complaint));
        }
        Ok(())
    }
}

fn isa(text: &str) -> Result<Isa, String> {
    text.parse().map_err(|error| format!("{error}{}", did_you_mean(text, Isa::ALL.map(Isa::name))))
}

fn budget(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|_| "write a number and a unit, such as 600ms, 90s or 2m")?;
    if duration.is_zero() || duration > MAX_BUDGET {
        return Err("a budget is above zero and at most 30 days".into());
    }
    Ok(duration)
}

/// A mistake in the arguments that shows only after parsing. It exits with status 2.
#[derive(Debug)]
pub struct WrongUsage(pub String);

impl Display for WrongUsage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongUsage {}

/// The values of a repeatable flag, each once, in the order given. Long lists need `group::by`.
pub fn distinct<T: PartialEq>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(&value) {
            kept.push(value);
        }
    }
    kept
}
