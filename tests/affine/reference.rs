//! The documented arithmetic, one element at a time.

use nibblesmith::affine::*;
use nibblesmith::{bf16, f16};

/// What the tests know of a storage.
#[derive(Clone, Copy)]
pub struct Kind {
    /// The bits that a code takes in memory.
    pub bits: usize,
    pub limits: [i64; 2],
    /// `None` unless the codes are FP8.
    pub mantissa_bits: Option<i32>,
}

pub fn round_to(precision: Precision, value: f64) -> f64 {
    match precision {
        Precision::F64 => value,
        Precision::F32 => (value as f32).into(),
        Precision::F16 => f16::from_f32(value as f32).into(),
        Precision::Bf16 => bf16::from_f32(value as f32).into(),
        other => unimplemented!("{other}"),
    }
}

fn at_least_f32(precision: Precision) -> Precision {
    if precision == Precision::F64 { precision } else { Precision::F32 }
}

/// The index of an element's parameters.
pub fn parameter(shape: &[usize], block: &[usize], mut element: usize) -> usize {
    let (mut index, mut stride) = (0, 1);
    for (len, block) in shape.iter().zip(block).rev() {
        index += element % len / block * stride;
        (element, stride) = (element / len, stride * len.div_ceil(*block));
    }
    index
}

impl Kind {
    /// The bits of the code.
    pub fn quantize(
        self,
        c: Convention,
        [low, high]: [i64; 2],
        x: f64,
        scale: f64,
        zero: i64,
    ) -> u32 {
        let narrow = |value| round_to(c.arithmetic, value);
        let wide = |value| round_to(at_least_f32(c.arithmetic), value);
        let round =
            |v: f64| if c.rounding == Rounding::TiesAway { v.round() } else { v.round_ties_even() };
        let (x, scale, zero) = (narrow(x), narrow(scale), wide(zero as f64));
        let v =
            narrow(if c.scaling == Scaling::Divide { x / scale } else { x * wide(1.0 / scale) });
        let shifted = if zero == 0.0 { v } else { narrow(v + zero) };
        let v = match c.zero_point {
            _ if self.mantissa_bits.is_some() && !c.integers_in_fp8 => shifted,
            ZeroPoint::BeforeRounding => round(shifted),
            ZeroPoint::AfterRounding => wide(round(v) + zero),
            other => unimplemented!("{other:?}"),
        };
        if self.mantissa_bits.is_none() {
            let code = (if v.is_nan() { zero } else { v } as i64).clamp(low, high);
            return code as u32 & u32::MAX >> (32 - self.bits);
        }
        if v.is_nan() {
            return 0x7f;
        }
        let v = round_to(
            Precision::F32,
            if v > low as f64 && v < high as f64 {
                v
            } else {
                v.clamp(low as f64, high as f64) + 0.0
            },
        );
        let codes: [u32; 127] = std::array::from_fn(|code| code as u32);
        let above = codes.partition_point(|code| self.decode(*code) < v.abs()) as u32;
        let below = above.saturating_sub(1);
        let middle = (self.decode(below) + self.decode(above)) / 2.0;
        let up = v.abs() > middle || v.abs() == middle && above.is_multiple_of(2);
        (if up { above } else { below }) | u32::from(v.is_sign_negative()) << 7
    }

    pub fn dequantize(self, arithmetic: Precision, code: u32, scale: f64, zero: i64) -> f64 {
        let narrow = |value| round_to(arithmetic, value);
        let wide = |value| round_to(at_least_f32(arithmetic), value);
        narrow(narrow(wide(self.decode(code)) - wide(zero as f64)) * narrow(scale))
    }

    fn decode(self, code: u32) -> f64 {
        let Some(mantissa_bits) = self.mantissa_bits else {
            let negative = self.limits[0] < 0 && code >> (self.bits - 1) == 1;
            return (i64::from(code) - (i64::from(negative) << self.bits)) as f64;
        };
        let magnitude = code as i32 & 127;
        let (exponent, bias) = (magnitude >> mantissa_bits, (1 << (6 - mantissa_bits)) - 1);
        let digits = magnitude - ((exponent.max(1) - 1) << mantissa_bits);
        let magnitude = match (mantissa_bits, magnitude) {
            (3, 127) | (2, 125..) => f64::NAN,
            (2, 124) => f64::INFINITY,
            _ => f64::from(digits) * 2f64.powi(exponent.max(1) - bias - mantissa_bits),
        };
        if code < 128 { magnitude } else { -magnitude }
    }
}
