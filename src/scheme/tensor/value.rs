//! The fields of a tensor scheme's struct, without their Rust types.

use half::{bf16, f16};
use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::types::Type;

use super::{Floats, e4m3, e5m2, e8m0};
use crate::sys::plain::{Plain, bytes};

/// One field.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// An integer. One beyond `i64` saturates.
    Integer(i64),
    /// An `f32`.
    Float(f32),
    /// The type of a tensor's elements, and its bytes at any alignment.
    Tensor(Type, &'a [u8]),
    /// An optional tensor that is not there.
    Absent,
}

/// The types that a field may have.
pub trait FieldType<'a> {
    /// Its value.
    fn value(&self) -> Value<'a>;

    /// Panics unless `value` is of this type, and aligned for it.
    fn from_value(value: Value<'a>) -> Self;
}

/// The types of a tensor's elements.
pub trait Element: Plain {
    const TYPE: Type;
}

const CHECKED: &str = "a value has the type of its field";

macro_rules! elements {
    ($($type:ty = $value:expr),*) => {$(
        impl Element for $type {
            const TYPE: Type = $value;
        }
    )*};
}

elements!(
    u8 = Type::Unsigned(8),
    u16 = Type::Unsigned(16),
    u32 = Type::Unsigned(32),
    u64 = Type::Unsigned(64),
    i8 = Type::Signed(8),
    i16 = Type::Signed(16),
    i32 = Type::Signed(32),
    i64 = Type::Signed(64),
    f16 = Type::Float(FloatFormat::F16),
    bf16 = Type::Float(FloatFormat::Bf16),
    f32 = Type::Float(FloatFormat::F32),
    e4m3 = e4m3::TYPE,
    e5m2 = e5m2::TYPE,
    e8m0 = e8m0::TYPE
);

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl<'a> FieldType<'a> for $type {
            fn value(&self) -> Value<'a> {
                Value::Integer((*self as i128).min(i64::MAX.into()) as i64)
            }

            fn from_value(value: Value) -> Self {
                let Value::Integer(value) = value else { panic!("{CHECKED}") };
                value as Self
            }
        }
    )*};
}

integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64);

impl<'a> FieldType<'a> for f32 {
    fn value(&self) -> Value<'a> {
        Value::Float(*self)
    }

    fn from_value(value: Value) -> Self {
        let Value::Float(value) = value else { panic!("{CHECKED}") };
        value
    }
}

impl<'a, T: Element> FieldType<'a> for &'a [T] {
    fn value(&self) -> Value<'a> {
        Value::Tensor(T::TYPE, bytes(self))
    }

    fn from_value(value: Value<'a>) -> Self {
        let Value::Tensor(_, bytes) = value else { panic!("{CHECKED}") };
        // SAFETY: any bytes are a `Plain`.
        let ([], elements, []) = (unsafe { bytes.align_to() }) else { panic!("{CHECKED}") };
        elements
    }
}

impl<'a> FieldType<'a> for Floats<'a> {
    fn value(&self) -> Value<'a> {
        match self {
            Self::F16(values) => values.value(),
            Self::Bf16(values) => values.value(),
            Self::F32(values) => values.value(),
        }
    }

    fn from_value(value: Value<'a>) -> Self {
        match value {
            Value::Tensor(Type::Float(FloatFormat::F16), _) => {
                Self::F16(FieldType::from_value(value))
            }
            Value::Tensor(Type::Float(FloatFormat::Bf16), _) => {
                Self::Bf16(FieldType::from_value(value))
            }
            _ => Self::F32(FieldType::from_value(value)),
        }
    }
}

impl<'a, T: FieldType<'a>> FieldType<'a> for Option<T> {
    fn value(&self) -> Value<'a> {
        self.as_ref().map_or(Value::Absent, T::value)
    }

    fn from_value(value: Value<'a>) -> Self {
        (value != Value::Absent).then(|| T::from_value(value))
    }
}

/// The name that safetensors has for a type.
pub(super) fn dtype(ty: Type) -> String {
    let prefix = if matches!(ty, Type::Mini { .. }) { "F8_" } else { "" };
    format!("{prefix}{ty}").to_uppercase()
}

/// The type of a tensor that safetensors names so.
pub(crate) fn from_dtype(name: &str) -> Option<Type> {
    let ty = Type::from_name(name.to_lowercase().trim_start_matches("f8_"))?;
    matches!(ty.width(), 8 | 16 | 32 | 64).then_some(ty)
}
