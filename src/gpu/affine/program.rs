//! A source is the template, after constants that are written here.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use nibblesmith_dsl::ir::types::Type;

use super::operands::{bits, is_signed};
use super::parameters::definitions;
use crate::gpu::plan::Program;
use crate::gpu::{Backend, Element};
use crate::values::affine::internal::Direction;
use crate::values::affine::{Precision, Rounding};

nibblesmith_macros::affine_sources!();

pub(super) const THREADS: usize = 256;

/// All that a source depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Specialization {
    pub backend: Backend,
    pub direction: Direction,
    pub real: Precision,
    pub encoding: Type,
    pub arithmetic: Precision,
    pub divides: bool,
    pub adds_first: bool,
    pub rounding: Option<Rounding>,
    /// The type of the buffer, unless the value is a parameter word.
    pub scales: Option<Precision>,
    pub zeros: Option<Element>,
    /// The axes of the tiling; 0 if it has a single block.
    pub rank: usize,
    /// Whether indices need 64 bits.
    pub huge: bool,
    /// The words of Burn's parameters that are written after the codes.
    pub trailer_words: usize,
}

impl Specialization {
    /// The elements that a thread takes: in WGSL a word of results, in CUDA 16 bytes of values.
    pub fn group(&self) -> usize {
        match (self.backend, self.direction) {
            (Backend::Cuda, _) => (128 / self.real.bits()).max(4),
            (_, Direction::Quantize) => 32 / self.encoding.width() as usize,
            (_, Direction::Dequantize) => 32 / self.real.bits(),
        }
    }

    /// Writing a source out takes longer than a small kernel runs, so only the first call does.
    pub fn program(self) -> Arc<Program> {
        static PROGRAMS: LazyLock<Mutex<HashMap<Specialization, Arc<Program>>>> =
            LazyLock::new(Mutex::default);
        let mut programs = PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
        programs.entry(self).or_insert_with(|| self.write()).clone()
    }

    fn write(&self) -> Arc<Program> {
        let Self { backend, direction, real, encoding, .. } = self;
        let label = format!("affine_{backend}_{direction:?}_{real}_{encoding}").to_lowercase();
        Program::new(&label, if *backend == Backend::Cuda { self.cuda() } else { self.wgsl() })
    }

    fn cuda(&self) -> String {
        let own = [
            ("GROUP", self.group()),
            ("INDEX_BITS", if self.huge { 64 } else { 32 }),
            ("HAS_SCALES", self.scales.is_some().into()),
            ("HAS_ZEROS", self.zeros.is_some().into()),
        ];
        let flags = self.flags().map(|(name, flag)| (name, flag.into()));
        let constants = self.numbers().into_iter().chain(flags).chain(own);
        let lines = constants.map(|(name, value)| format!("#define {name} {value}\n"));
        lines.collect::<String>() + "\n" + &definitions(self.backend, self.rank) + CUDA
    }

    fn wgsl(&self) -> String {
        let mut lines = Vec::new();
        lines.extend(self.numbers().map(|(name, value)| format!("const {name} = {value}u;")));
        lines.extend(self.flags().map(|(name, value)| format!("const {name} = {value};")));
        lines.push(String::new());

        let parameters = [("scale", self.scales.is_some()), ("zero", self.zeros.is_some())];
        let bound = parameters.iter().filter(|(_, bound)| *bound);
        let variables = ["<storage, read> source".into(), "<storage, read_write> results".into()]
            .into_iter()
            .chain(bound.map(|(name, _)| format!("<storage, read> {name}s")))
            .map(|buffer| buffer + ": array<u32>")
            .chain(["<uniform> p: Parameters".into()]);
        lines.extend(
            variables.zip(0..).map(|(var, at)| format!("@group(0) @binding({at}) var{var};")),
        );
        lines.push(String::new());
        lines.extend(parameters.map(|(name, bound)| {
            let word = if bound { format!("{name}s[at]") } else { format!("p.{name}") };
            format!("fn {name}_word(at: u32) -> u32 {{ return {word}; }}")
        }));
        lines.join("\n") + "\n\n" + &definitions(self.backend, self.rank) + WGSL
    }

    fn numbers(&self) -> [(&'static str, usize); 12] {
        let scales = self.scales.unwrap_or(self.arithmetic.at_least_f32());
        [
            ("THREADS", THREADS),
            ("RANK", self.rank),
            ("REAL_BITS", self.real.bits()),
            ("REAL_MANTISSA", mantissa_bits(self.real)),
            ("ARITHMETIC_BITS", self.arithmetic.bits()),
            ("ARITHMETIC_MANTISSA", mantissa_bits(self.arithmetic)),
            ("SCALE_BITS", scales.bits()),
            ("SCALE_MANTISSA", mantissa_bits(scales)),
            ("ZERO_BITS", self.zeros.map_or(32, bits)),
            ("CODE_BITS", self.encoding.width() as usize),
            (
                "FP8_MANTISSA",
                match self.encoding {
                    Type::Mini { mantissa, .. } => mantissa as usize,
                    _ => 0,
                },
            ),
            ("TRAILER_WORDS", self.trailer_words),
        ]
    }

    fn flags(&self) -> [(&'static str, bool); 7] {
        [
            ("QUANTIZE", self.direction == Direction::Quantize),
            ("CODE_SIGNED", !matches!(self.encoding, Type::Unsigned(_))),
            ("ZERO_SIGNED", self.zeros.is_some_and(is_signed)),
            ("DIVIDES", self.divides),
            ("ADDS_FIRST", self.adds_first),
            ("ROUNDS", self.rounding.is_some()),
            ("TIES_AWAY", self.rounding == Some(Rounding::TiesAway)),
        ]
    }
}

fn mantissa_bits(precision: Precision) -> usize {
    match precision {
        Precision::F64 => 52,
        Precision::F32 => 23,
        Precision::F16 => 10,
        Precision::Bf16 => 7,
    }
}
