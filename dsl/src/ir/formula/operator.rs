//! The operators of formulas, and the rules of their integers.

use crate::ir::numerics::FloatFormat;
use crate::ir::types::power_of_two;

/// Shifts are shorter than this, and `bits` reads this many.
pub const WORD_BITS: usize = 64;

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
    /// The `/` of a shape.
    QuotientRoundedUp,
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

/// One rule for two widths: the derive calculates in `i128`, which holds every field, and the
/// runtime in `i64`, which is quick enough to calculate for each weight.
macro_rules! on_integers {
    ($name:ident, $integer:ty) => {
        /// The result of an operator that takes integers, unless it has none or that overflows.
        #[inline(always)]
        pub fn $name(self, a: $integer, b: $integer) -> Option<$integer> {
            let shift = || (0..WORD_BITS as $integer).contains(&b).then_some(b);
            match self {
                Self::Add => a.checked_add(b),
                Self::Subtract => a.checked_sub(b),
                Self::Multiply => a.checked_mul(b),
                Self::Quotient => a.checked_div(b),
                Self::QuotientRoundedUp => a.checked_div(b)?.checked_add((a % b > 0).into()),
                Self::Remainder => a.checked_rem(b),
                Self::Power => a.checked_pow(b.try_into().ok()?),
                Self::ShiftLeft => Some(a << shift()?).filter(|shifted| shifted >> b == a),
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
    };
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

    on_integers!(on_integers, i64);
    on_integers!(on_wide_integers, i128);

    /// Why `a op b` has no value.
    pub fn complaint(self, a: i128, b: i128) -> String {
        match self {
            Self::Quotient | Self::QuotientRoundedUp | Self::Remainder if b == 0 => {
                format!("this divides {a} by zero")
            }
            Self::Power if b < 0 => format!("the exponent is {b}, but an integer is needed here"),
            Self::ShiftLeft | Self::ShiftRight if !(0..WORD_BITS as i128).contains(&b) => {
                format!("this shifts by {b}; shift by 0 to {}", WORD_BITS - 1)
            }
            _ => format!("this overflows, with operands {a} and {b}"),
        }
    }
}

/// The set bits of `value`. Integers have no width, so a negative one has no such count.
#[inline]
pub fn count_ones(value: i128) -> Result<u32, String> {
    if value < 0 {
        Err(format!("{value} is negative; mask it first"))
    } else {
        Ok(value.count_ones())
    }
}

/// The sum of the four bytes.
#[inline]
pub fn byte_sum(word: u32) -> u32 {
    let pairs = (word & 0x00ff_00ff) + (word >> 8 & 0x00ff_00ff);
    (pairs & 0xffff) + (pairs >> 16)
}

/// The sum of the two halves, each read as an `f16`.
#[inline]
pub fn half_sum(word: u32) -> f32 {
    FloatFormat::F16.value(word & 0xffff) + FloatFormat::F16.value(word >> 16)
}

#[cfg(test)]
mod tests {
    use super::Op::*;

    #[test]
    fn a_result_that_fits_64_bits_is_the_same_at_both_widths() {
        let values = [i64::MIN, -65, -2, -1, 0, 1, 2, 7, 62, 63, 64, i64::MAX];
        let arithmetic = [Add, Subtract, Multiply, Quotient, QuotientRoundedUp, Power];
        for op in arithmetic.into_iter().chain([ShiftLeft, ShiftRight, And, Xor, Less]) {
            for (a, b) in values.into_iter().flat_map(|a| values.map(|b| (a, b))) {
                let wide = op.on_wide_integers(a.into(), b.into());
                let fitting = wide.and_then(|value| i64::try_from(value).ok());
                assert_eq!(op.on_integers(a, b), fitting, "{a} {op:?} {b}");
            }
        }
        assert_eq!(ShiftRight.on_integers(i64::MIN, 63), Some(-1));
        assert_eq!(ShiftLeft.on_integers(1, 63), None);
        assert_eq!(QuotientRoundedUp.on_integers(9, 8), Some(2));
    }
}
