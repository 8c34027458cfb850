//! An [`Affine`](super::Affine) per tensor, checked and reduced to what a product needs of it.

use nibblesmith_dsl::ir::types::Type;

use super::quantizer::{Direction, Quantizer};
use crate::Result;

/// The scale and the zero point of a tensor of byte-sized codes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Codec {
    pub scale: f32,
    pub zero_point: i32,
    pub signed: bool,
}

impl Codec {
    /// Codes of `i8` stand for themselves.
    pub const UNIT: Self = Self { scale: 1.0, zero_point: 0, signed: true };

    /// `name` is that of the tensor, for errors.
    pub fn new(quantizer: &Quantizer, name: &str) -> Result<Self> {
        check(quantizer, name, Direction::Dequantize).map(|()| Self::unchecked(quantizer))
    }

    /// It means nothing unless [`new`](Self::new) succeeds.
    pub fn unchecked(quantizer: &Quantizer) -> Self {
        let zero_point = quantizer.zero_points.iter().flatten().next();
        Self {
            scale: quantizer.scales.first().map_or(1.0, |scale| *scale as f32),
            zero_point: zero_point.map_or(0, |zero| *zero as i32),
            signed: quantizer.format.encoding == Type::I8,
        }
    }

    /// The same, for codes whose top bit was flipped if they were signed.
    pub fn unsigned(self) -> Self {
        let zero_point = self.zero_point + if self.signed { 128 } else { 0 };
        Self { zero_point, signed: false, ..self }
    }

    /// The byte that stands for zero.
    pub fn zero_byte(self) -> u8 {
        self.zero_point as u8
    }

    #[inline(always)]
    pub fn value(self, code: i32) -> f32 {
        (code - self.zero_point) as f32 * self.scale
    }
}

pub(crate) fn check(quantizer: &Quantizer, name: &str, direction: Direction) -> Result<()> {
    let checked = quantizer.check_per_tensor(direction);
    checked.map_err(|error| error.about(format_args!("in the `Affine` of {name}")))
}
