//! The binary operators of formulas.

use crate::types::power_of_two;

/// An operator. Comparisons give 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    Add,
    Subtract,
    Multiply,
    FloatDivide,
    FloatPower,
    Quotient,
    Remainder,
    Power,
    ShiftLeft,
    ShiftRight,
    And,
    Or,
    Xor,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Op {
    /// The result of an operator that takes floats.
    #[inline]
    pub fn on_floats(self, a: f32, b: f32) -> f32 {
        match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::FloatDivide => a / b,
            Self::FloatPower if a == 2.0 && b.fract() == 0.0 => {
                power_of_two(b.clamp(-1000.0, 1000.0) as i32) as f32
            }
            Self::FloatPower => f64::from(a).powf(b.into()) as f32,
            _ => unreachable!("the other operators take integers"),
        }
    }

    /// The result of an operator that takes integers, unless it has none or that overflows.
    #[inline(always)]
    pub fn on_integers(self, a: i64, b: i64) -> Option<i64> {
        let shift = || (0..63).contains(&b).then_some(b);
        match self {
            Self::Add => a.checked_add(b),
            Self::Subtract => a.checked_sub(b),
            Self::Multiply => a.checked_mul(b),
            Self::Quotient => a.checked_div(b),
            Self::Remainder => a.checked_rem(b),
            Self::Power => a.checked_pow(b.try_into().ok()?),
            Self::ShiftLeft => a.checked_mul(1 << shift()?),
            Self::ShiftRight => Some(a >> shift()?),
            Self::And => Some(a & b),
            Self::Or => Some(a | b),
            Self::Xor => Some(a ^ b),
            Self::Equal => Some((a == b).into()),
            Self::NotEqual => Some((a != b).into()),
            Self::Less => Some((a < b).into()),
            Self::LessOrEqual => Some((a <= b).into()),
            Self::Greater => Some((a > b).into()),
            Self::GreaterOrEqual => Some((a >= b).into()),
            Self::FloatDivide | Self::FloatPower => unreachable!("these give floats"),
        }
    }
}
