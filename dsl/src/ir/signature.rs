//! Numerics together with an activation mode: everything that decides a kernel's result.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::matrix::Matrix;
use super::numerics::{MAX_BLOCK, Numerics, QUAD};
use crate::{GENERATOR_VERSION, gcd, stable_hash};

/// The largest magnitude of an `i8` activation. Leaving out -128 keeps the range symmetric.
pub const ACTIVATION_MAX: i32 = 127;

/// How activations enter the product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Used as they are, against decoded weights.
    F32,
    /// Quantized to 8 bits on the fly.
    I8 {
        /// Activations that share a scale.
        group: usize,
    },
    /// Quantized to 16 bits on the fly.
    I16 {
        /// Activations that share a scale.
        group: usize,
    },
    /// The caller's bytes, with one scale and zero point.
    Quantized,
}

impl Mode {
    /// Its name, as `activations` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::I8 { .. } => "i8",
            Self::I16 { .. } => "i16",
            Self::Quantized => "quantized",
        }
    }

    /// The activations that share a scale, if they are quantized on the fly.
    pub fn group(self) -> Option<usize> {
        match self {
            Self::I8 { group } | Self::I16 { group } => Some(group),
            Self::F32 | Self::Quantized => None,
        }
    }

    /// The largest magnitude of an activation's integer, after any zero point is subtracted.
    pub fn peak(self) -> Option<i32> {
        match self {
            Self::F32 => None,
            Self::I8 { .. } => Some(ACTIVATION_MAX),
            Self::I16 { .. } => Some(i16::MAX.into()),
            Self::Quantized => Some(u8::MAX.into()),
        }
    }

    /// Whether convolutions have this mode.
    pub fn convolves(self) -> bool {
        self.group().is_none()
    }
}

/// What a kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A matrix product, the default.
    Matmul,
    /// A convolution.
    Conv,
}

impl Op {
    /// Every operation, the default first.
    pub const ALL: [Self; 2] = [Self::Matmul, Self::Conv];

    /// Why the operation cannot take activations in `mode`, if it cannot.
    pub fn refusal(self, mode: Mode) -> Option<&'static str> {
        match self {
            Self::Matmul => None,
            Self::Conv if mode.convolves() => None,
            Self::Conv => Some("a convolution's activations are `f32` or `quantized`"),
        }
    }

    /// Its name, as `op` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Matmul => "matmul",
            Self::Conv => "conv",
        }
    }

    /// The key of such a kernel's measurements and lock entries.
    pub fn fingerprint(self, signature: &Signature) -> String {
        match self {
            Self::Matmul => signature.fingerprint(),
            Self::Conv => crate::ir::conv::fingerprint(signature),
        }
    }
}

/// A valid pair of numerics and mode.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    numerics: Numerics,
    mode: Mode,
}

impl Signature {
    /// Pairs numerics with a mode, or says why the scheme cannot have that mode.
    pub fn new(numerics: Numerics, mode: Mode) -> Result<Self, String> {
        numerics.validate()?;
        let levels = numerics.integer_levels();
        if mode != Mode::F32 && levels.is_none() {
            return Err(format!(
                "`{}` activations need levels that are integers of at most 8 bits, and this \
                 scheme's are not; use `f32`",
                mode.name()
            ));
        }
        if mode == Mode::Quantized {
            let Numerics { zero, float_zero, offset, scale, .. } = numerics;
            let has_more =
                zero.or(scale.small).is_some() || float_zero.is_some() || offset.is_some();
            if has_more || levels.into_iter().flatten().any(|level| i8::try_from(level).is_err()) {
                return Err(
                    "`quantized` activations need weights that are one scale for each row \
                            times a level from -128 to 127, as those of `Int8` are; use `i8`"
                        .into(),
                );
            }
        }
        if let Some(group) = mode.group() {
            let block = numerics.block;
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

    /// This signature, with numerics that are [bound](Numerics::bound_to) to `matrix`.
    pub fn bound_to(&self, matrix: &Matrix) -> Self {
        Self { numerics: self.numerics.bound_to(matrix), mode: self.mode }
    }

    /// The activation mode.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// The length of a *span*: consecutive weights whose products are summed in integers before a
    /// fold into `f32`. No float changes in it, and its sum fits `i32`. With 16-bit activations
    /// there is no room for small integers in the sum, so they count as floats.
    pub fn span(&self) -> usize {
        let numerics = &self.numerics;
        let Some(group) = self.mode.group() else { return numerics.block };
        let (unchanging, small) = if let Mode::I16 { .. } = self.mode {
            (gcd(group, numerics.finest_group()), 1)
        } else {
            let floats = numerics.floats().into_iter().flatten();
            let small = numerics.scale.small.map_or(1, |small| small.magnitude().max(1));
            (floats.map(|float| float.group).fold(group, gcd), small)
        };
        let fits = self.longest_sum() / small as usize;
        // At most 256, so that a sum of activations fits `i16`, or an `f32` exactly if they are wide.
        let mut lengths = (QUAD..=fits.min(256)).rev().filter(|length| length.is_multiple_of(QUAD));
        lengths.find(|length| unchanging.is_multiple_of(*length)).unwrap_or(QUAD)
    }

    /// How many products of an activation and a level less its zero always fit `i32` together.
    fn longest_sum(&self) -> usize {
        let levels = self.numerics.integer_levels().into_iter().flatten();
        let level = levels.map(i32::abs).fold(1, i32::max);
        let zero = self.numerics.zero.map_or(0, |zero| zero.magnitude());
        (i32::MAX / (self.mode.peak().unwrap_or(1) * (level + zero))) as usize
    }

    /// Refuses rows of `k` weights if their sum, which `quantized` never splits, could overflow.
    pub fn check_places(&self, k: usize) -> Result<(), String> {
        let most = self.longest_sum() / self.numerics.block * self.numerics.block;
        if self.mode == Mode::Quantized && k > most {
            return Err(format!(
                "a sum of {k} products could overflow 32 bits; with `quantized` activations a row \
                 has at most {most} weights"
            ));
        }
        Ok(())
    }

    /// A short name that need not be unique, such as `u4b32_i8`, or `t4b32_f32` for a trellis.
    pub fn label(&self) -> String {
        let Numerics { code_bits, block, decoding, .. } = &self.numerics;
        match decoding.computed().and_then(|computed| computed.trellis()) {
            Some(trellis) => format!("t{}b{block}_{}", trellis.width(), self.mode.name()),
            None => format!("u{code_bits}b{block}_{}", self.mode.name()),
        }
    }

    /// The key of this kernel's measurements and lock entries, such as `u4b32_i8_5c0e91d7`.
    pub fn fingerprint(&self) -> String {
        let hash = stable_hash(&format!("{GENERATOR_VERSION} {self}"));
        format!("{}_{:08x}", self.label(), (hash ^ hash >> 32) as u32)
    }
}

impl Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.name())?;
        self.group().map_or(Ok(()), |group| write!(f, "/{group}"))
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
        let mode = match mode.split_once('/').map(|(name, group)| (name, group.parse())) {
            Some(("i8", Ok(group))) => Mode::I8 { group },
            Some(("i16", Ok(group))) => Mode::I16 { group },
            None if mode == "f32" => Mode::F32,
            None if mode == "quantized" => Mode::Quantized,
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

    #[test]
    fn a_span_of_16_bit_activations_ends_at_small_integers_and_before_an_overflow() {
        let wide = |numerics: &str| span(&format!("block=256 {numerics} activations=i16/256"));
        assert_eq!(wide("bits=4 map=linear:0 scale=f16/256*0..63/32"), 32);
        assert_eq!(wide("bits=8 map=linear:0 scale=f16/256"), 256);
        assert_eq!(wide("bits=8 map=linear:0 zero=-128..127/256 scale=f16/256"), 128);
    }

    #[test]
    fn quantized_activations_take_only_symmetric_bytes() {
        let parse = |rest| format!("block=32 bits=8 {rest} activations=quantized").parse();
        let signature: Signature = parse("map=linear:-128 scale=f32/32").unwrap();
        assert!(signature.check_places(65792).is_ok() && signature.check_places(65824).is_err());
        for rest in [
            "map=linear:0 scale=f32/32",
            "map=linear:-128 zero=0..3/32 scale=f32/32",
            "map=linear:-128 scale=f32/32*0..3/32",
            "map=linear:-128 scale=f32/32 offset=f32/32",
        ] {
            assert!(parse(rest).is_err_and(|error| error.contains("one scale")), "{rest}");
        }
    }
}
