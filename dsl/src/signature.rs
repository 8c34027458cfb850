//! Numerics together with an activation mode: everything that decides a kernel's result.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::matrix::Matrix;
use crate::numerics::{MAX_BLOCK, Numerics, QUAD};
use crate::{GENERATOR_VERSION, gcd, stable_hash};

/// The largest magnitude of an `i8` activation. Leaving out -128 keeps the range symmetric.
pub const ACTIVATION_MAX: i32 = 127;

/// How activations enter the product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// As they are, against decoded weights.
    F32,
    /// Quantized to 8 bits on the fly.
    I8 {
        /// Activations that share a scale.
        group: usize,
    },
}

/// A valid pair of numerics and mode.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    numerics: Numerics,
    mode: Mode,
}

impl Signature {
    /// Pairs them, or says why the scheme cannot have that mode.
    pub fn new(numerics: Numerics, mode: Mode) -> Result<Self, String> {
        numerics.validate()?;
        if let Mode::I8 { group } = mode {
            let block = numerics.block;
            if numerics.integer_levels().is_none() {
                return Err(
                    "`i8` activations need levels that are integers of at most 8 bits, and \
                            this scheme's are not; use `f32`"
                        .into(),
                );
            }
            if !(QUAD..=MAX_BLOCK).contains(&group) || !group.is_multiple_of(QUAD) {
                return Err(format!(
                    "an activation group is a multiple of 4 up to {MAX_BLOCK}, not {group}"
                ));
            }
            if !block.is_multiple_of(group) && !group.is_multiple_of(block) {
                return Err(format!(
                    "an activation group of {group} must divide the block of {block}, or be a multiple of it"
                ));
            }
        }
        Ok(Self { numerics, mode })
    }

    /// The scheme's numerics.
    pub fn numerics(&self) -> &Numerics {
        &self.numerics
    }

    /// With [bound](Numerics::bound_to) numerics.
    pub fn bound_to(&self, matrix: &Matrix) -> Self {
        Self { numerics: self.numerics.bound_to(matrix), mode: self.mode }
    }

    /// The activation mode.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The weights whose products are summed in integers before a fold into `f32`: a run in
    /// which no float changes, cut short enough for the sum to fit `i32`.
    pub fn span(&self) -> usize {
        let numerics = &self.numerics;
        let Mode::I8 { group } = self.mode else { return numerics.block };
        let unchanging =
            numerics.floats().iter().flatten().map(|float| float.group).fold(group, gcd);
        let level = numerics.integer_levels().into_iter().flatten().map(i32::abs).fold(1, i32::max);
        let zero = numerics.zero.map_or(0, |zero| zero.magnitude());
        let small = numerics.scale.small.map_or(1, |small| small.magnitude().max(1));
        let fits = (i32::MAX / (ACTIVATION_MAX * (level + zero) * small)) as usize;
        // At most 256, so that a sum of activations fits `i16`.
        let mut lengths = (QUAD..=fits.min(256)).rev().filter(|length| length.is_multiple_of(QUAD));
        lengths.find(|length| unchanging.is_multiple_of(*length)).unwrap_or(QUAD)
    }

    /// A short name that need not be unique, such as `u4b32_i8`.
    pub fn label(&self) -> String {
        let mode = if self.mode == Mode::F32 { "f32" } else { "i8" };
        format!("u{}b{}_{mode}", self.numerics.code_bits, self.numerics.block)
    }

    /// The key of this kernel's measurements and lock entries, such as `u4b32_i8_5c0e91d7`.
    pub fn fingerprint(&self) -> String {
        let hash = stable_hash(&format!("{GENERATOR_VERSION} {self}"));
        format!("{}_{:08x}", self.label(), (hash ^ hash >> 32) as u32)
    }
}

impl Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::F32 => write!(f, "f32"),
            Self::I8 { group } => write!(f, "i8/{group}"),
        }
    }
}

impl Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} activations={}", self.numerics, self.mode)
    }
}

impl FromStr for Signature {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || format!("`{text}` does not describe a kernel");
        let (numerics, mode) = text.split_once(" activations=").ok_or_else(malformed)?;
        let mode = match mode.strip_prefix("i8/").map(str::parse) {
            Some(Ok(group)) => Mode::I8 { group },
            None if mode == "f32" => Mode::F32,
            _ => return Err(malformed()),
        };
        Self::new(numerics.parse()?, mode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(text: &str) -> usize {
        let signature: Signature = text.parse().unwrap();
        assert_eq!(signature.to_string(), text);
        signature.span()
    }

    #[test]
    fn a_span_ends_where_a_float_changes() {
        assert_eq!(
            span("block=256 bits=4 map=linear:0 scale=f16/256*0..63/32 activations=i8/256"),
            256
        );
        assert_eq!(
            span("block=256 bits=4 map=linear:0 scale=f16/256*0..63/32 activations=i8/64"),
            64
        );
        assert_eq!(
            span("block=32 bits=4 map=linear:0 scale=f16/32 offset=f16/16 activations=i8/128"),
            16
        );
    }

    #[test]
    fn a_span_ends_before_its_sum_could_overflow() {
        assert_eq!(span("block=1024 bits=4 map=linear:0 scale=f16/1024 activations=i8/1024"), 256);
        let widest = "block=256 bits=8 map=linear:0 zero=-128..127/32 scale=f16/256*0..255/32 activations=i8/256";
        assert_eq!(span(widest), 128);
    }
}
