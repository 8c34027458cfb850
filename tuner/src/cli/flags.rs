//! The commands and their flags.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};

use super::commands::completions::Completions;
use super::commands::db::Db;
use super::commands::explain::Explain;
use super::commands::quantize::Quantize;
use super::commands::report::Report;
use crate::base::usage::WrongUsage;
use crate::problem::selection::{BackendName, Selection};
use crate::tune::session::Searching;

const MAX_THREADS: u64 = 1024;
pub const MAX_WEIGHT_MIB: u64 = 1 << 20;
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
    /// Write a model in one format, or in the best mix for a size and a time
    Quantize(Quantize),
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
    /// With --backend cuda, the oldest compute capability to run on; adds the kernels that are no defaults yet, and 90 wgmma [default: 80]
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u32).range(80..))]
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

impl Command {
    /// Refuses flags that the back end would ignore.
    pub fn check_flags(&self) -> Result<()> {
        let (selection, threads) = match self {
            Self::Tune(Tune { selection, running, .. })
            | Self::Quantize(Quantize { selection, running, .. })
            | Self::Bench(Bench { selection, running, .. })
            | Self::Verify(Verify { selection, running, .. }) => (selection, &running.threads[..]),
            Self::Why(Why { selection, threads, .. }) => (selection, &threads[..]),
            Self::Emit(Emit { selection, .. }) => (selection, &[][..]),
            _ => return Ok(()),
        };
        let (backend, is_cpu) = (selection.backend, selection.backend == BackendName::Cpu);
        for (flag, is_given, applies) in [
            ("--isa", !selection.isas.is_empty(), is_cpu),
            ("--threads", !threads.is_empty(), is_cpu),
            ("--element", !selection.elements.is_empty(), !is_cpu),
            ("--device", selection.device.is_some(), !is_cpu),
            ("--checks", matches!(self, Self::Verify(Verify { checks: Some(_), .. })), !is_cpu),
            (
                "--ptx",
                matches!(self, Self::Emit(Emit { ptx: true, .. })),
                backend == BackendName::Cuda,
            ),
            (
                "--arch",
                matches!(self, Self::Emit(Emit { arch: Some(_), .. })),
                backend == BackendName::Cuda,
            ),
        ] {
            let complaint = format!("{flag} does not apply to --backend {}", backend.name());
            ensure!(applies || !is_given, WrongUsage(complaint));
        }
        Ok(())
    }
}

fn budget(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text)
        .map_err(|_| "write a number and a unit, such as 600ms, 90s or 2m")?;
    if duration.is_zero() || duration > MAX_BUDGET {
        return Err("a budget is above zero and at most 30 days".into());
    }
    Ok(duration)
}
