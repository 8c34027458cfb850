//! Requantizes the results of a product.

use super::kernels::Job;
use crate::Result;
use crate::values::affine::internal::{Codec, Direction, Quantizer, check};
use crate::values::affine::{Precision, Rounding};
use crate::values::epilogue::runtime::{LANES, Lanes};

/// Adding this rounds to a whole number, with ties to even, and leaves that in the sum's low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// Turns `f32` into the bytes that `Affine::quantize` makes of them, while they are in registers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Encoder {
    pub divides: bool,
    /// The scale if it divides, or else its reciprocal.
    pub factor: f32,
    /// The zero point is added in one of two places, and the other has zero.
    pub before_rounding: f32,
    pub after_rounding: u32,
    /// The range of the values that are rounded.
    low: f32,
    high: f32,
    /// 1 if ties go away from zero. Set in a value's last bit, it moves a tie outward, and no other
    /// value across one.
    pub tie_breaker: u32,
}

impl Encoder {
    /// `quantizer` stores integers of 8 bits.
    pub fn new(quantizer: &Quantizer, name: &str) -> Result<Self> {
        assert_eq!(quantizer.format.encoding.width(), 8);
        check(quantizer, name, Direction::Quantize)?;
        let Codec { scale, zero_point, .. } = Codec::unchecked(quantizer);
        let Job::<f32> { divides, adds_first, rounding, low, high, .. } =
            quantizer.job(Precision::F32);
        let (before, after) = if adds_first { (zero_point, 0) } else { (0, zero_point) };
        Ok(Self {
            divides,
            factor: if divides { scale } else { 1.0 / scale },
            before_rounding: before as f32,
            after_rounding: after as u32,
            low: low - after as f32,
            high: high - after as f32,
            tie_breaker: u32::from(rounding == Some(Rounding::TiesAway)),
        })
    }

    /// Each `if` on a lane is one vector instruction.
    #[inline(always)]
    pub fn encode(&self, mut values: Lanes) -> [u8; LANES] {
        if self.divides {
            values.iter_mut().for_each(|value| *value /= self.factor);
        } else {
            values.iter_mut().for_each(|value| *value *= self.factor);
        }
        let mut codes = [0; LANES];
        for (code, value) in codes.iter_mut().zip(values) {
            let value =
                if value.is_nan() { self.before_rounding } else { value + self.before_rounding };
            let value = if value > self.low { value } else { self.low };
            let value = if value < self.high { value } else { self.high };
            let rounded = f32::from_bits(value.to_bits() | self.tie_breaker) + ROUNDER;
            *code = rounded.to_bits().wrapping_add(self.after_rounding) as u8;
        }
        codes
    }
}
