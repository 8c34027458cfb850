//! The float types that tensors may have, besides Rust's own and those of `half`.

use half::{bf16, f16};
use nibblesmith_dsl::ir::types::Type;

/// A tensor whose float type is known only when a file is read.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Floats<'a> {
    /// IEEE half precision.
    F16(&'a [f16]),
    /// The upper halves of `f32`s.
    Bf16(&'a [bf16]),
    /// IEEE single precision.
    F32(&'a [f32]),
}

/// No values of [`f16`](struct@f16).
impl Default for Floats<'_> {
    fn default() -> Self {
        Self::F16(&[])
    }
}

macro_rules! from_slices {
    ($($variant:ident: $type:ty),*) => {$(
        impl<'a> From<&'a [$type]> for Floats<'a> {
            fn from(values: &'a [$type]) -> Self {
                Self::$variant(values)
            }
        }

        impl<'a> From<&'a Vec<$type>> for Floats<'a> {
            fn from(values: &'a Vec<$type>) -> Self {
                Self::$variant(values)
            }
        }
    )*};
}

from_slices!(F16: f16, Bf16: bf16, F32: f32);

macro_rules! byte_floats {
    ($($(#[$doc:meta])* $name:ident = $exponent:literal, $mantissa:literal;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        #[allow(non_camel_case_types)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            pub(super) const TYPE: Type = Type::Mini { exponent: $exponent, mantissa: $mantissa };

            /// The float with this bit pattern.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bit pattern.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Its value, exactly.
            pub fn to_f32(self) -> f32 {
                Self::TYPE.value(self.0.into()).to_f32()
            }
        }

        // SAFETY: it is a byte.
        unsafe impl crate::sys::plain::Plain for $name {}
    )*};
}

byte_floats! {
    /// The OCP byte with 4 bits of exponent. It reaches 448, and `0x7f` and `0xff` are NaN.
    e4m3 = 4, 3;
    /// The OCP byte with 5 bits of exponent: the upper half of an [`f16`](struct@f16).
    e5m2 = 5, 2;
    /// The OCP scale `2^(bits - 127)`. `0xff` is NaN.
    e8m0 = 8, 0;
}
