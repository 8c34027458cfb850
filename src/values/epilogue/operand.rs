//! An operand whose type is known only at run time.

use super::operands::{LANES, Lanes};
use crate::values::affine::internal::{Codec, Quantizer};
use crate::values::element::Values;
use crate::{Float, Result};

/// A field of an [`Epilogue`](trait@crate::Epilogue) that holds `f32`, `f16`, `bf16` or codes.
///
/// Make one from a slice of floats, or with [`Affine::operand`](crate::affine::Affine::operand).
/// The formula sees real values: `(code - zero_point) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    values: Values<'a>,
    quantizer: Option<&'a Quantizer>,
    codec: Codec,
}

impl<'a, T: Float> From<&'a [T]> for Operand<'a> {
    #[inline(always)]
    fn from(values: &'a [T]) -> Self {
        Self::of(T::values(values), None)
    }
}

impl<'a, T: Float> From<&'a Vec<T>> for Operand<'a> {
    fn from(values: &'a Vec<T>) -> Self {
        values[..].into()
    }
}

impl<'a> Operand<'a> {
    #[inline(always)]
    pub(crate) fn of(values: Values<'a>, quantizer: Option<&'a Quantizer>) -> Self {
        Self { values, quantizer, codec: quantizer.map_or(Codec::UNIT, Codec::unchecked) }
    }

    pub(crate) fn values(self) -> Values<'a> {
        self.values
    }

    /// The number of values, unless their `Affine` is wrong.
    pub(super) fn checked_len(&self, name: &str) -> Result<usize> {
        self.quantizer.map(|quantizer| Codec::new(quantizer, name)).transpose()?;
        Ok(self.values.len())
    }

    /// `len` real values from `start` on.
    #[inline(always)]
    pub(super) fn read(self, start: usize, len: usize) -> Lanes {
        let mut lanes = [0.0; LANES];
        self.values.widen(start, self.codec, &mut lanes[..len]);
        lanes
    }

    /// `len` real values that lie `step` apart, from `start` on.
    #[inline(never)]
    pub(super) fn gather(self, start: usize, step: usize, len: usize) -> Lanes {
        let mut lanes = [0.0; LANES];
        for (index, lane) in lanes[..len].chunks_exact_mut(1).enumerate() {
            self.values.widen(start + index * step, self.codec, lane);
        }
        lanes
    }
}
