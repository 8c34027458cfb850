//! A variant of any back end.

use std::fmt::{self, Display};
use std::str::FromStr;

use nibblesmith_dsl::cpu::variant as cpu;
use nibblesmith_dsl::gpu::{self, Arithmetic, Contender};

const OTHER_FAMILY: f64 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variant {
    Cpu(cpu::Variant),
    Gpu(gpu::Variant),
}

impl Variant {
    pub fn cpu(self) -> Option<cpu::Variant> {
        if let Self::Cpu(variant) = self { Some(variant) } else { None }
    }

    /// Variants of different kinds say little about each other's speed: each
    /// [contender](gpu::Variant::contender), and among the rest each arithmetic.
    pub fn kind(self) -> (Option<Contender>, Arithmetic) {
        match self {
            Self::Gpu(gpu) if gpu.contender().is_none() => (None, gpu.config.family().arithmetic()),
            Self::Gpu(gpu) => (gpu.contender(), Arithmetic::Mode),
            Self::Cpu(_) => (None, Arithmetic::Mode),
        }
    }

    /// Names what is compiled. Variants that differ only in how they are called share it.
    pub fn tile(self) -> String {
        match self {
            Self::Cpu(variant) => variant.tile.to_string(),
            Self::Gpu(variant) => gpu_tile(variant),
        }
    }

    pub fn traits(self) -> Traits {
        let name = self.to_string();
        let words = name.split('_').skip(1).flat_map(|word| word.split_inclusive('x'));
        let split = |word: &str| {
            let number = word.trim_matches(char::is_alphabetic).parse::<f64>().unwrap_or(1.0);
            (word.replace(char::is_numeric, ""), number.max(1.0).ln())
        };
        Traits(words.map(split).collect())
    }
}

/// The words of a variant's name, each as its letters and the logarithm of its number.
#[derive(PartialEq)]
pub struct Traits(Vec<(String, f64)>);

impl Traits {
    /// About 1 for each choice in which they differ much. Another family is far away.
    pub fn distance(&self, other: &Self) -> f64 {
        let letters = |(a, b): (&(String, f64), &(String, f64))| a.0 == b.0;
        if self.0.len() != other.0.len() || !self.0.iter().zip(&other.0).all(letters) {
            return OTHER_FAMILY;
        }
        let gaps = self.0.iter().zip(&other.0).map(|(a, b)| (a.1 - b.1).abs());
        gaps.filter(|gap| *gap > 0.0).map(|gap| 0.3 + 0.5 * gap).sum()
    }
}

impl FromStr for Variant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self::Cpu).or_else(|_| text.parse().map(Self::Gpu))
    }
}

/// The name of the variant's tile, which is the same for every element type.
pub fn gpu_tile(variant: gpu::Variant) -> String {
    variant.config.family().to_string()
}

impl Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu(variant) => variant.fmt(f),
            Self::Gpu(variant) => variant.fmt(f),
        }
    }
}
