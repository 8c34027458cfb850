//! The values that an integer calculation can give.

use crate::ir::types::{Number, Type};

/// Each value is `min` plus a multiple of `step`, which for a constant is 0.
#[derive(Clone, Copy)]
pub(super) struct Range {
    pub min: i128,
    pub max: i128,
    pub step: i128,
}

impl Range {
    /// `None` for a float.
    pub fn of(value: Number) -> Option<Self> {
        let Number::Integer(value) = value else { return None };
        Some(Self { min: value, max: value, step: 0 })
    }

    pub fn of_type(ty: Type) -> Option<Self> {
        ty.range().map(|(min, max)| Self { min, max, step: 1 })
    }

    pub fn negated(self) -> Self {
        Self { min: -self.max, max: -self.min, ..self }
    }

    pub fn plus(self, other: Self) -> Self {
        let step = gcd(self.step, other.step);
        Self { min: self.min + other.min, max: self.max + other.max, step }
    }

    pub fn times(self, other: Self) -> Self {
        let ends = [self.min, self.max].map(|end| [end * other.min, end * other.max]);
        let ends = ends.as_flattened().iter().copied();
        // Only the steps' common divisor with the start matters, which keeps the products small.
        let step = gcd(self.step * gcd(other.min, other.step), other.step * self.min);
        Self {
            min: ends.clone().fold(i128::MAX, Ord::min),
            max: ends.fold(i128::MIN, Ord::max),
            step,
        }
    }
}

/// `None`, a float, if either is.
pub(super) fn union(a: Option<Range>, b: Option<Range>) -> Option<Range> {
    a.zip(b).map(|(a, b)| Range {
        min: a.min.min(b.min),
        max: a.max.max(b.max),
        step: a.min.checked_sub(b.min).map_or(1, |distance| gcd(gcd(a.step, b.step), distance)),
    })
}

/// 1 where it is too large for a step, which is then merely less tight.
fn gcd(a: i128, b: i128) -> i128 {
    match (u32::try_from(a.unsigned_abs()), u32::try_from(b.unsigned_abs())) {
        (Ok(a), Ok(b)) => crate::gcd(a as usize, b as usize) as i128,
        _ => 1,
    }
}
