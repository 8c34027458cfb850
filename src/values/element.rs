//! The types that a product can read and write: floats, and the codes of an `Affine`.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::affine::internal::Codec;
use crate::sys::plain::Plain;

/// A [`Float`](crate::Float), or a [`Code`](crate::affine::Code) that comes with its scale.
pub trait Element: Erase {}

/// Seals [`Element`].
pub trait Erase: Plain {
    /// An empty slice, which tells generic code the type while it is being compiled.
    const EMPTY: Values<'static>;

    fn values(slice: &[Self]) -> Values<'_>;

    /// Converts without a scale, which is all that a float needs.
    fn narrow(from: &[f32], to: &mut [Self]);
}

/// A slice of any [`Element`].
#[derive(Clone, Copy, Debug)]
pub enum Values<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    Bf16(&'a [bf16]),
    U8(&'a [u8]),
    I8(&'a [i8]),
}

impl Values<'_> {
    pub(crate) fn len(self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::F16(values) => values.len(),
            Self::Bf16(values) => values.len(),
            Self::U8(values) => values.len(),
            Self::I8(values) => values.len(),
        }
    }

    /// Fills `out` with the real values from `start` on. Only codes need `codec`.
    #[inline(always)]
    pub(crate) fn widen(self, start: usize, codec: Codec, out: &mut [f32]) {
        let part = start..start + out.len();
        match self {
            Self::F32(values) => out.copy_from_slice(&values[part]),
            Self::F16(values) => values[part].convert_to_f32_slice(out),
            Self::Bf16(values) => {
                convert(&values[part], out, |x| f32::from_bits(u32::from(x.to_bits()) << 16));
            }
            Self::U8(codes) => convert(&codes[part], out, |code| codec.value(code.into())),
            Self::I8(codes) => convert(&codes[part], out, |code| codec.value(code.into())),
        }
    }
}

#[inline(always)]
fn convert<A: Copy, B>(from: &[A], to: &mut [B], each: impl Fn(A) -> B) {
    for (to, from) in to.iter_mut().zip(from) {
        *to = each(*from);
    }
}

/// `bf16::from_f32`, in a third of the vector instructions.
#[inline(always)]
fn to_bf16(x: f32) -> bf16 {
    let bits = x.to_bits();
    let (quiet, rounded) = (bits | 1 << 22, bits.wrapping_add(0x7fff + (bits >> 16 & 1)));
    bf16::from_bits((if x.is_nan() { quiet } else { rounded } >> 16) as u16)
}

macro_rules! elements {
    ($($type:ty: $variant:ident, |$from:ident, $to:ident| $narrow:expr;)*) => {$(
        impl Element for $type {}

        impl Erase for $type {
            const EMPTY: Values<'static> = Values::$variant(&[]);

            #[inline(always)]
            fn values(slice: &[Self]) -> Values<'_> {
                Values::$variant(slice)
            }

            #[inline(always)]
            fn narrow($from: &[f32], $to: &mut [Self]) {
                $narrow
            }
        }
    )*};
}

elements! {
    f32: F32, |from, to| to.copy_from_slice(from);
    f16: F16, |from, to| to.convert_from_f32_slice(from);
    bf16: Bf16, |from, to| convert(from, to, to_bf16);
    u8: U8, |from, to| convert(from, to, |x| x as u8);
    i8: I8, |from, to| convert(from, to, |x| x as i8);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_is_rounded_as_its_own_crate_does() {
        for high in 0..=u32::from(u16::MAX) {
            for x in [0, 1, 0x7fff, 0x8000, 0x8001].map(|low| f32::from_bits(high << 16 | low)) {
                assert_eq!(to_bf16(x).to_bits(), bf16::from_f32(x).to_bits(), "{x}");
            }
        }
    }
}
