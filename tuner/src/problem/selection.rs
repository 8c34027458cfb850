//! The flags that choose kernels, sizes and hardware, which most commands share.

use clap::{Args, ValueEnum};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::gpu::ELEMENTS;
use nibblesmith_dsl::gpu::{self, Element};
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::{Mode, Signature};
use nibblesmith_dsl::ir::tensor;

use super::convolution::Convolution;
use super::shape::Shape;
use crate::base::lists::distinct;
use crate::base::usage::did_you_mean;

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
    pub backend: BackendName,
    /// An instruction set such as avx2; repeatable [default: the best here; for verify, all]
    #[arg(long = "isa", value_name = "SET", value_parser = isa)]
    pub isas: Vec<Isa>,
    /// On a GPU, the type of x and y: f32, f16 or bf16; repeatable [default: f32; for verify, all]
    #[arg(long = "element", value_name = "TYPE", value_parser = element)]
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

/// A value of `--backend`. Some commands need only this name, and open no device.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum BackendName {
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

    /// The signature in this mode, with the default group of activations.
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

impl BackendName {
    pub fn name(self) -> &'static str {
        self.gpu().map_or("cpu", gpu::Backend::name)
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

/// Codes are not asked for, since they follow from a kernel's mode.
fn element(text: &str) -> Result<Element, String> {
    let float = text.parse().ok().filter(|element| ELEMENTS.contains(element));
    float.ok_or_else(|| format!("`{text}` is no element type; they are f32, f16 and bf16"))
}

fn isa(text: &str) -> Result<Isa, String> {
    text.parse().map_err(|error| format!("{error}{}", did_you_mean(text, Isa::ALL.map(Isa::name))))
}
