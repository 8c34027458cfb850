//! The types of fields, and the values that their bits stand for.

use std::fmt::{self, Display};

use super::numerics::FloatFormat;

/// The value of a formula.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// Wide enough for every field, signed or not.
    Integer(i128),
    /// All float arithmetic is in `f32`.
    Float(f32),
}

impl Number {
    /// The nearest `f32`.
    pub fn to_f32(self) -> f32 {
        match self {
            Self::Integer(value) => value as f32,
            Self::Float(value) => value,
        }
    }

    /// The value of what is known to be an integer.
    pub fn integer(self) -> i128 {
        match self {
            Self::Integer(value) => value,
            Self::Float(_) => unreachable!("floats are refused where an integer is needed"),
        }
    }
}

/// The type of a stored number: a scheme's field, a tensor's element, an affine code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// An integer of this many bits.
    Unsigned(u32),
    /// The same in two's complement.
    Signed(u32),
    /// `f16`, `bf16` or `f32`.
    Float(FloatFormat),
    /// A float of the OCP microscaling specification.
    Mini {
        /// The bits of its exponent.
        exponent: u32,
        /// The bits of its mantissa.
        mantissa: u32,
    },
}

const FLOATS: [Type; 9] = [
    Type::Float(FloatFormat::F16),
    Type::Float(FloatFormat::Bf16),
    Type::Float(FloatFormat::F32),
    Type::Mini { exponent: 2, mantissa: 1 },
    Type::Mini { exponent: 2, mantissa: 3 },
    Type::Mini { exponent: 3, mantissa: 2 },
    Type::E4M3,
    Type::E5M2,
    Type::E8M0,
];

#[allow(missing_docs, reason = "each is the type of that name")]
impl Type {
    pub const U2: Self = Self::Unsigned(2);
    pub const I2: Self = Self::Signed(2);
    pub const U4: Self = Self::Unsigned(4);
    pub const I4: Self = Self::Signed(4);
    pub const U8: Self = Self::Unsigned(8);
    pub const I8: Self = Self::Signed(8);
    pub const U16: Self = Self::Unsigned(16);
    pub const I16: Self = Self::Signed(16);
    pub const U32: Self = Self::Unsigned(32);
    pub const I32: Self = Self::Signed(32);
    pub const E4M3: Self = Self::Mini { exponent: 4, mantissa: 3 };
    pub const E5M2: Self = Self::Mini { exponent: 5, mantissa: 2 };
    /// The byte that is only an exponent.
    pub const E8M0: Self = Self::Mini { exponent: 8, mantissa: 0 };
}

impl Type {
    /// The type that a declaration spells so.
    pub fn from_name(name: &str) -> Option<Self> {
        let integers = (1..=64).map(Self::Unsigned).chain((2..=64).map(Self::Signed));
        integers.chain(FLOATS).find(|ty| ty.to_string() == name)
    }

    /// Its size in bits.
    #[inline]
    pub fn width(self) -> u32 {
        match self {
            Self::Unsigned(width) | Self::Signed(width) => width,
            Self::Float(format) => 8 * format.bytes() as u32,
            Self::Mini { exponent, mantissa: 0 } => exponent,
            Self::Mini { exponent, mantissa } => 1 + exponent + mantissa,
        }
    }

    /// The least and the greatest value of an integer type.
    pub fn range(self) -> Option<(i128, i128)> {
        match self {
            Self::Unsigned(width) => Some((0, (1 << width) - 1)),
            Self::Signed(width) => Some((-1 << (width - 1), (1 << (width - 1)) - 1)),
            Self::Float(_) | Self::Mini { .. } => None,
        }
    }

    /// Whether it is no integer.
    pub fn is_float(self) -> bool {
        self.range().is_none()
    }

    /// The bits of the value 1.
    pub fn one(self) -> u64 {
        match self {
            Self::Unsigned(_) | Self::Signed(_) => 1,
            Self::Float(FloatFormat::F16) => 0x3c00,
            Self::Float(FloatFormat::Bf16) => 0x3f80,
            Self::Float(FloatFormat::F32 | FloatFormat::Given) => 0x3f80_0000,
            Self::Float(FloatFormat::E4m3) => 0x38,
            Self::Mini { exponent, mantissa } => ((1 << (exponent - 1)) - 1) << mantissa,
        }
    }

    /// The value of the lowest `width` bits of `bits`.
    pub fn value(self, bits: u64) -> Number {
        let unused = 64 - self.width();
        let bits = bits << unused >> unused;
        match self {
            Self::Unsigned(_) => Number::Integer(bits.into()),
            Self::Signed(_) => Number::Integer(((bits << unused) as i64 >> unused).into()),
            Self::Float(format) => Number::Float(format.value(bits as u32)),
            Self::Mini { exponent, mantissa } => {
                Number::Float(minifloat(exponent, mantissa, bits as u32))
            }
        }
    }
}

fn minifloat(exponent_bits: u32, mantissa_bits: u32, bits: u32) -> f32 {
    let mantissa = bits % (1 << mantissa_bits);
    let exponent = (bits >> mantissa_bits) % (1 << exponent_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    let scaled = |digits: u32, exponent: u32| {
        (f64::from(digits) * power_of_two(exponent as i32 - bias - mantissa_bits as i32)) as f32
    };
    let magnitude = match (exponent_bits, exponent, mantissa) {
        (5, 31, 0) => f32::INFINITY,
        (4, 15, 7) | (5, 31, _) | (8, 255, _) => return f32::NAN,
        // `e8m0` has neither a zero nor subnormals.
        (..8, 0, _) => scaled(mantissa, 1),
        _ => scaled(1 << mantissa_bits | mantissa, exponent),
    };
    if bits >> (exponent_bits + mantissa_bits) == 1 { -magnitude } else { magnitude }
}

/// Exact, which `powi` does not promise.
pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

impl Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unsigned(width) => write!(f, "u{width}"),
            Self::Signed(width) => write!(f, "i{width}"),
            Self::Float(format) => f.write_str(format.name()),
            Self::Mini { exponent, mantissa } => write!(f, "e{exponent}m{mantissa}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(name: &str, bits: u64) -> f32 {
        Type::from_name(name).unwrap().value(bits).to_f32()
    }

    #[test]
    fn minifloats_have_the_limits_of_the_ocp_specification() {
        for (name, least, greatest_bits, greatest) in [
            ("e2m1", 0.5, 0x7, 6.0),
            ("e2m3", 0.125, 0x1f, 7.5),
            ("e3m2", 0.0625, 0x1f, 28.0),
            ("e4m3", 1.0 / 512.0, 0x7e, 448.0),
            ("e5m2", 1.0 / 65536.0, 0x7b, 57344.0),
        ] {
            let sign = 1 << (Type::from_name(name).unwrap().width() - 1);
            let values = [0, 1, greatest_bits, sign | greatest_bits].map(|bits| value(name, bits));
            assert_eq!(values, [0.0, least, greatest, -greatest], "{name}");
        }
        assert_eq!([0, 127].map(|bits| value("e8m0", bits)), [f32::MIN_POSITIVE / 2.0, 1.0]);
        assert!(FLOATS.iter().all(|ty| ty.value(ty.one()) == Number::Float(1.0)));
        assert_eq!(value("e5m2", 0xfc), f32::NEG_INFINITY);
        assert!(["e4m3", "e5m2", "e8m0"].iter().all(|name| value(name, 0xff).is_nan()));
    }
}
