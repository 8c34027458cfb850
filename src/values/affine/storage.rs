//! The types of real values and of codes.

use half::{bf16, f16};
use nibblesmith_dsl::ir::types::Type;

use super::Precision;
use crate::sys::plain::Plain;

/// `f64`, `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait Real: Plain {
    /// Which of them it is.
    const PRECISION: Precision;
}

/// How codes are stored: a Rust integer of up to 32 bits, or one of this module's marker types.
pub trait Storage: Describe {
    /// What a slice of codes is made of.
    type Element: Plain;
}

/// Seals `Storage`.
pub trait Describe: 'static {
    const FORMAT: Format;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub name: &'static str,
    /// The bits of a code in memory. Codes of fewer than 8 bits are packed, the first lowest.
    pub encoding: Type,
    /// The least and the greatest code.
    pub limits: [i64; 2],
}

macro_rules! reals {
    ($($type:ty => $precision:ident),*) => {$(
        impl Real for $type {
            const PRECISION: Precision = Precision::$precision;
        }
    )*};
}

reals!(f64 => F64, f32 => F32, f16 => F16, bf16 => Bf16);

macro_rules! storages {
    ($($(#[doc = $doc:literal])? $type:ident: $encoding:ident in $element:ty, $limits:expr;)*) => {$(
        $(
            #[doc = $doc]
            #[derive(Clone, Copy, Debug)]
            pub enum $type {}
        )?

        impl Storage for $type {
            type Element = $element;
        }

        impl Describe for $type {
            const FORMAT: Format =
                Format { name: stringify!($type), encoding: Type::$encoding, limits: $limits };
        }
    )*};
}

storages! {
    u8: U8 in u8, [0, 255];
    i8: I8 in i8, [-128, 127];
    u16: U16 in u16, [0, 65535];
    i16: I16 in i16, [-32768, 32767];
    u32: U32 in u32, [0, u32::MAX as i64];
    i32: I32 in i32, [i32::MIN as i64, i32::MAX as i64];
    /// Codes from 0 to 3, each in a `u8`.
    U2: U8 in u8, [0, 3];
    /// Codes from -2 to 1, each in an `i8`.
    I2: I8 in i8, [-2, 1];
    /// Codes from 0 to 15, each in a `u8`.
    U4: U8 in u8, [0, 15];
    /// Codes from -8 to 7, each in an `i8`.
    I4: I8 in i8, [-8, 7];
    /// Codes from 0 to 3, four to a `u8`, the first in the lowest bits.
    U2x4: U2 in u8, [0, 3];
    /// Codes from -2 to 1, four to a `u8`, the first in the lowest bits.
    I2x4: I2 in u8, [-2, 1];
    /// Codes from 0 to 15, two to a `u8`, the first in the low nibble.
    U4x2: U4 in u8, [0, 15];
    /// Codes from -8 to 7, two to a `u8`, the first in the low nibble.
    I4x2: I4 in u8, [-8, 7];
    /// The bits of an FP8 that reaches 448 and has no infinity (E4M3FN), in a `u8`.
    E4M3: E4M3 in u8, [-448, 448];
    /// The bits of an FP8 that reaches 57344, in a `u8`.
    E5M2: E5M2 in u8, [-57344, 57344];
}
