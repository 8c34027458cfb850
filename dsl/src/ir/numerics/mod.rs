//! The form that every scheme lowers to: `w = scale * (map(code) - zero) + offset`.

pub mod codebook;
pub mod computed;
mod decoding;
mod hash;
mod text;
mod trellis;

use super::matrix::Matrix;
use crate::gcd;
pub use codebook::Codebook;
pub use computed::{Computed, States, Sum};
pub use decoding::{Decoding, Index};
pub use hash::Hash;
pub use trellis::Trellis;

/// The longest block, in weights.
pub const MAX_BLOCK: usize = 4096;

/// Weights whose codes share a 32-bit lane. Blocks and groups are multiples of it.
pub const QUAD: usize = 4;

/// The widest code of [`Map::Rows`].
pub const MAX_ROW_TABLE_BITS: u32 = 4;

/// What a kernel knows of a scheme: its arithmetic, and nothing of where the file keeps its bits.
#[derive(Clone, Debug, PartialEq)]
pub struct Numerics {
    /// Weights in a block.
    pub block: usize,
    /// Width of a code: 1 to 8, or that of a plain float, or 32 for a computed level.
    pub code_bits: u32,
    /// The level of each code.
    pub map: Map,
    /// How packed weights yield their codes.
    pub decoding: Decoding,
    /// Subtracted from the level. A constant zero is part of the map instead.
    pub zero: Option<Small>,
    /// In place of an integer zero. The scale then has no small integer.
    pub float_zero: Option<Float>,
    /// Multiplies the level.
    pub scale: Factor,
    /// Multiplies the scale's float, before anything else does.
    pub gain: Gain,
    /// Added last.
    pub offset: Option<Factor>,
    /// Whether [`Matrix::repeat`] blocks in a row have the same scale, zero and offset, which are
    /// then stored once. So one kernel serves every group length. Each group is the whole block.
    pub repeats: bool,
}

/// A factor that all scales of a matrix have, so that they can stay in a narrow format.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gain {
    /// There is none.
    One,
    /// It is part of the scheme.
    Fixed(f32),
    /// It is [`Matrix::gain`].
    Given,
}

/// From an unsigned code to its level. Integer levels lie in `-255..=255`, at most 255 apart.
#[derive(Clone, Debug, PartialEq)]
pub enum Map {
    /// The level is the code plus this.
    Linear(i32),
    /// One integer for each code.
    Integers(Vec<i32>),
    /// One float for each code.
    Floats(Vec<f32>),
    /// One float for each code, from [`Matrix::levels`].
    Given,
    /// One finite float for each code, in a table for each row. Every record of the row has it.
    Rows,
    /// The code is the weight's own bit pattern. The scale is always 1, and need not be stored.
    Plain(FloatFormat),
    /// The decoding [computes](Computed) the level, and the code is its bits as an `f32`.
    Computed,
}

/// A float, optionally times a small integer that has a group length of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Factor {
    /// The float part.
    pub float: Float,
    /// The integer part, which integer kernels keep out of floating point.
    pub small: Option<Small>,
}

/// A float for each group of weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Float {
    /// Weights that share one value.
    pub group: usize,
    /// How it is stored.
    pub format: FloatFormat,
}

/// An integer for each group of weights, whose range fits `u8` or `i8`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Small {
    /// Weights that share one value.
    pub group: usize,
    /// The least value.
    pub min: i32,
    /// The greatest value.
    pub max: i32,
    /// Every value is the least plus a multiple of this.
    pub step: i32,
}

/// The float formats that packed weights hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatFormat {
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// IEEE single precision.
    F32,
    /// The OCP byte, but without NaN: `0x7f` is 480 and `0xff` is -480.
    E4m3,
    /// An `f32` in a record, which is known to fit one of [`Matrix::formats`].
    Given,
}

impl Numerics {
    /// `scale * map(code)`, and nothing else.
    pub fn new(block: usize, code_bits: u32, map: Map, scale: Factor) -> Self {
        let (decoding, gain, repeats) = (Decoding::Stored, Gain::One, false);
        let (zero, float_zero, offset) = (None, None, None);
        Self { block, code_bits, map, decoding, zero, float_zero, scale, gain, offset, repeats }
    }

    /// Like `==`, but a level that is NaN equals itself.
    pub fn is_same(&self, other: &Self) -> bool {
        let may_have_nan = matches!((&self.map, &other.map), (Map::Floats(a), Map::Floats(b)) if a.len() == b.len());
        self == other || may_have_nan && self.to_string() == other.to_string()
    }

    /// With the levels and the gain of `matrix` filled in, as decoding needs them.
    pub fn bound_to(&self, matrix: &Matrix) -> Self {
        let mut bound = self.clone();
        if self.map == Map::Given {
            bound.map = Map::Floats(matrix.levels.clone());
        }
        if self.gain == Gain::Given {
            bound.gain = Gain::Fixed(matrix.gain);
        }
        bound
    }

    /// The same weights, with codes stored in place of indices or states. Computed levels have none.
    pub fn wide(&self) -> Self {
        let decoding = if self.has_wide_form() { Decoding::Stored } else { self.decoding.clone() };
        Self { decoding, ..self.clone() }
    }

    /// Whether [`wide`](Self::wide) differs from it.
    pub fn has_wide_form(&self) -> bool {
        !self.decoding.is_stored() && self.has_byte_codes()
    }

    /// Whether a code fits a byte. Otherwise it is a float, and takes a word of a record.
    pub fn has_byte_codes(&self) -> bool {
        !matches!(self.map, Map::Plain(_) | Map::Computed)
    }

    /// The scale's float, the float zero and the offset's float, where it has them.
    pub fn floats(&self) -> [Option<Float>; 3] {
        [Some(self.scale.float), self.float_zero, self.offset.map(|offset| offset.float)]
    }

    /// The length of every group that a part of the formula has.
    pub fn groups(&self) -> impl Iterator<Item = usize> {
        let floats = self.floats().into_iter().flatten().map(|float| float.group);
        floats.chain(self.smalls().map(|small| small.group))
    }

    /// The scale, and the offset if there is one.
    pub fn factors(&self) -> impl Iterator<Item = Factor> + use<> {
        [self.scale].into_iter().chain(self.offset)
    }

    fn smalls(&self) -> impl Iterator<Item = Small> + use<> {
        self.factors().filter_map(|factor| factor.small).chain(self.zero)
    }

    /// How many consecutive weights share their scale, their zero and their offset.
    pub fn finest_group(&self) -> usize {
        self.groups().fold(self.block, gcd)
    }

    /// The level of each code, if levels are integers.
    pub fn integer_levels(&self) -> Option<Vec<i32>> {
        match &self.map {
            Map::Linear(lowest) => {
                Some((0..1 << self.code_bits).map(|code| code + lowest).collect())
            }
            Map::Integers(levels) => Some(levels.clone()),
            Map::Floats(_) | Map::Given | Map::Rows | Map::Plain(_) | Map::Computed => None,
        }
    }

    /// The level of `code`. Given levels must have been [bound](Self::bound_to).
    pub fn level(&self, code: u32) -> f32 {
        match &self.map {
            Map::Linear(lowest) => (code as i32 + lowest) as f32,
            Map::Integers(levels) => levels[code as usize] as f32,
            Map::Floats(levels) => levels[code as usize],
            Map::Plain(format) => format.value(code),
            Map::Computed => f32::from_bits(code),
            Map::Given => unreachable!("given levels are bound before they are read"),
            Map::Rows => unreachable!("only a record has the levels of its row"),
        }
    }

    /// Checks the limits that the documentation of the fields states.
    pub fn validate(&self) -> Result<(), String> {
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(rule.to_owned()) };
        require((1..=MAX_BLOCK).contains(&self.block), "the block length is out of range")?;
        if let Map::Plain(format) = self.map {
            use FloatFormat::{Bf16, F16, F32};
            let scale = Factor { float: Float { group: self.block, format: F32 }, small: None };
            let plain = Self::new(self.block, 8 * format.bytes() as u32, Map::Plain(format), scale);
            let holds = matches!(format, F16 | Bf16 | F32) && self.block.is_multiple_of(QUAD);
            return require(holds && *self == plain, "plain floats have nothing but a unit scale");
        }
        let widths = if self.map == Map::Computed { 32..=32 } else { 1..=8 };
        require(widths.contains(&self.code_bits), "codes have 1 to 8 bits")?;
        self.decoding.validate(self)?;
        require(
            self.float_zero.is_none() || self.zero.is_none() && self.scale.small.is_none(),
            "a float zero has no integers beside it",
        )?;
        require(
            !self.repeats
                || self.decoding.codebooks().is_empty()
                    && self.groups().all(|len| len == self.block),
            "where blocks share their group values, each group is a whole block, and has no codebook",
        )?;
        let mut formats = self.floats().into_iter().flatten().map(|float| float.format);
        require(
            self.repeats || formats.all(|format| format != FloatFormat::Given),
            "only floats that repeat have a given format",
        )?;
        require(
            self.groups()
                .all(|group| group.is_multiple_of(QUAD) && self.block.is_multiple_of(group)),
            "groups are multiples of 4 that divide the block",
        )?;
        require(self.smalls().all(|small| small.fits_byte()), "small integers fit a byte")?;
        let codes = 1 << self.code_bits.min(8);
        let valid_map = match &self.map {
            Map::Linear(lowest) => (-255..=256 - codes as i32).contains(lowest),
            Map::Integers(levels) => levels.len() == codes && Map::fits_integers(levels),
            Map::Floats(levels) => levels.len() == codes,
            Map::Given | Map::Plain(_) => true,
            Map::Rows => self.code_bits <= MAX_ROW_TABLE_BITS && self.decoding.is_stored(),
            Map::Computed => self.decoding.computed().is_some(),
        };
        require(valid_map, "the map has one level in range for each code")
    }
}

impl Map {
    /// The integer map of `levels` times `multiplier`, if they have one.
    pub fn of_integers(levels: &[f32], multiplier: f64) -> Option<Self> {
        let integer = |&level: &f32| {
            let scaled = f64::from(level) * multiplier;
            (scaled.fract() == 0.0).then_some(scaled as i32)
        };
        let levels = levels.iter().map(integer).collect::<Option<Vec<_>>>()?;
        if !Self::fits_integers(&levels) {
            return None;
        }
        let is_linear = levels.windows(2).all(|pair| pair[1] == pair[0] + 1);
        Some(if is_linear { Self::Linear(levels[0]) } else { Self::Integers(levels) })
    }

    /// Whether `levels` are within the limits of an integer map.
    pub fn fits_integers(levels: &[i32]) -> bool {
        let (Some(&min), Some(&max)) = (levels.iter().min(), levels.iter().max()) else {
            return false;
        };
        min >= -255 && max <= 255 && max - min <= 255
    }
}

impl Small {
    /// Whether the range fits `u8` or `i8`.
    pub fn fits_byte(&self) -> bool {
        let limits = if self.is_signed() { -128..=127 } else { 0..=255 };
        let within = limits.contains(&self.min) && limits.contains(&self.max);
        within && self.min <= self.max && self.step > 0 && (self.max - self.min) % self.step == 0
    }

    /// Whether it is stored as `i8`.
    pub fn is_signed(&self) -> bool {
        self.min < 0
    }

    /// The greatest absolute value.
    pub fn magnitude(&self) -> i32 {
        self.max.max(-self.min)
    }
}

impl FloatFormat {
    /// The Rust type's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::E4m3 => "e4m3",
            Self::Given => "given",
        }
    }

    /// The size of one value; of a given format, the greatest.
    pub fn bytes(self) -> usize {
        match self {
            Self::E4m3 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::Given => 4,
        }
    }

    /// The value of a bit pattern.
    #[inline]
    pub fn value(self, bits: u32) -> f32 {
        match self {
            Self::F32 | Self::Given => f32::from_bits(bits),
            // Its exponent's bias is 8 less than that of `f16`.
            Self::E4m3 => 256.0 * Self::F16.value((bits & 0x80) << 8 | (bits & 0x7f) << 7),
            Self::Bf16 => f32::from_bits(bits << 16),
            Self::F16 => {
                let (sign, rest) = ((bits & 0x8000) << 16, bits & 0x7fff);
                let magnitude = match rest {
                    ..0x400 => (rest as f32 / 16_777_216.0).to_bits(),
                    0x400..0x7c00 => (rest << 13) + (112 << 23),
                    _ => rest << 13 | 0x7f80_0000,
                };
                f32::from_bits(sign | magnitude)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_has_the_value_that_the_half_crate_gives() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) =
                (FloatFormat::F16.value(bits.into()), half::f16::from_bits(bits).to_f32());
            assert!(
                ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(),
                "{bits:#x}"
            );
        }
    }
}
