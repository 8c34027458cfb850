//! Metadata values.

use super::decoder::Decoder;
use crate::sys::error::ensure;
use crate::{Error, ErrorKind, Result};

const MAX_NESTING: usize = 8;

/// A metadata value.
///
/// Writers disagree about the widths of numbers, so prefer [`Gguf::get`](super::Gguf::get) to
/// matching on one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants are named after what they hold")]
pub enum Value {
    U8(u8),
    I8(i8),
    U16(u16),
    I16(i16),
    U32(u32),
    I32(i32),
    U64(u64),
    I64(i64),
    F32(f32),
    F64(f64),
    Bool(bool),
    /// Bytes that are not UTF-8 become U+FFFD.
    String(String),
    Array(Array),
}

/// A list of metadata values of one type.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants are named after what they hold")]
pub enum Array {
    U8(Vec<u8>),
    I8(Vec<i8>),
    U16(Vec<u16>),
    I16(Vec<i16>),
    U32(Vec<u32>),
    I32(Vec<i32>),
    U64(Vec<u64>),
    I64(Vec<i64>),
    F32(Vec<f32>),
    F64(Vec<f64>),
    Bool(Vec<bool>),
    /// Bytes that are not UTF-8 become U+FFFD.
    String(Vec<String>),
    Array(Vec<Array>),
}

impl Value {
    /// Says that it is not `wanted`.
    fn is_not(&self, wanted: &str) -> Error {
        let found = match self {
            Self::String(_) => "a string".into(),
            Self::Array(_) => "a list".into(),
            number => format!("{number:?}"),
        };
        Error::new(format!("expected {wanted}, found {found}"))
    }

    fn integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(value) => value.into(),
            Self::U16(value) => value.into(),
            Self::U32(value) => value.into(),
            Self::U64(value) => value.into(),
            Self::I8(value) => value.into(),
            Self::I16(value) => value.into(),
            Self::I32(value) => value.into(),
            Self::I64(value) => value.into(),
            _ => return None,
        })
    }

    pub(super) fn read(decoder: &mut Decoder) -> Result<Self> {
        Ok(match decoder.u32()? {
            0 => Self::U8(u8::from_le_bytes(decoder.bytes()?)),
            1 => Self::I8(i8::from_le_bytes(decoder.bytes()?)),
            2 => Self::U16(u16::from_le_bytes(decoder.bytes()?)),
            3 => Self::I16(i16::from_le_bytes(decoder.bytes()?)),
            4 => Self::U32(u32::from_le_bytes(decoder.bytes()?)),
            5 => Self::I32(i32::from_le_bytes(decoder.bytes()?)),
            6 => Self::F32(f32::from_le_bytes(decoder.bytes()?)),
            7 => Self::Bool(boolean(decoder)?),
            8 => Self::String(decoder.text()?),
            9 => Self::Array(Array::read(decoder, 1)?),
            10 => Self::U64(u64::from_le_bytes(decoder.bytes()?)),
            11 => Self::I64(i64::from_le_bytes(decoder.bytes()?)),
            12 => Self::F64(f64::from_le_bytes(decoder.bytes()?)),
            other => return Err(unknown_type(other)),
        })
    }
}

macro_rules! conversions {
    ($($ty:ty, $wanted:literal: $($pattern:pat => $result:expr),+;)*) => {$(
        impl<'a> TryFrom<&'a Value> for $ty {
            type Error = Error;

            fn try_from(value: &'a Value) -> Result<Self> {
                #[allow(unreachable_patterns)]
                let converted = match value {
                    $($pattern => $result,)+
                    _ => None,
                };
                converted.ok_or_else(|| value.is_not($wanted))
            }
        }
    )*};
}

conversions! {
    usize, "a usize": any => any.integer().and_then(|integer| integer.try_into().ok());
    u32, "a u32": any => any.integer().and_then(|integer| integer.try_into().ok());
    u64, "a u64": any => any.integer().and_then(|integer| integer.try_into().ok());
    i64, "an i64": any => any.integer().and_then(|integer| integer.try_into().ok());
    f32, "a float": Value::F32(x) => Some(*x), Value::F64(x) => Some(*x as f32);
    f64, "a float": Value::F32(x) => Some(f64::from(*x)), Value::F64(x) => Some(*x);
    bool, "a bool": Value::Bool(flag) => Some(*flag);
    &'a str, "a string": Value::String(text) => Some(&text[..]);
    &'a [String], "a list of strings": Value::Array(Array::String(list)) => Some(&list[..]);
    &'a [f32], "a list of f32": Value::Array(Array::F32(list)) => Some(&list[..]);
    &'a [i32], "a list of i32": Value::Array(Array::I32(list)) => Some(&list[..]);
}

impl Array {
    fn read(decoder: &mut Decoder, depth: usize) -> Result<Self> {
        ensure!(depth <= MAX_NESTING, InvalidFile, "arrays nest more than {MAX_NESTING} deep");
        let element_type = decoder.u32()?;
        let count = decoder.u64()?;
        Ok(match element_type {
            0 => Self::U8(numbers(decoder, count, u8::from_le_bytes)?),
            1 => Self::I8(numbers(decoder, count, i8::from_le_bytes)?),
            2 => Self::U16(numbers(decoder, count, u16::from_le_bytes)?),
            3 => Self::I16(numbers(decoder, count, i16::from_le_bytes)?),
            4 => Self::U32(numbers(decoder, count, u32::from_le_bytes)?),
            5 => Self::I32(numbers(decoder, count, i32::from_le_bytes)?),
            6 => Self::F32(numbers(decoder, count, f32::from_le_bytes)?),
            7 => Self::Bool(decoder.list(count, 1, boolean)?),
            8 => Self::String(decoder.list(count, 8, Decoder::text)?),
            9 => Self::Array(decoder.list(count, 12, |decoder| Self::read(decoder, depth + 1))?),
            10 => Self::U64(numbers(decoder, count, u64::from_le_bytes)?),
            11 => Self::I64(numbers(decoder, count, i64::from_le_bytes)?),
            12 => Self::F64(numbers(decoder, count, f64::from_le_bytes)?),
            other => return Err(unknown_type(other)),
        })
    }
}

fn numbers<T, const N: usize>(
    decoder: &mut Decoder,
    count: u64,
    from_bytes: impl Fn([u8; N]) -> T,
) -> Result<Vec<T>> {
    decoder.list(count, N as u64, |decoder| decoder.bytes().map(&from_bytes))
}

fn boolean(decoder: &mut Decoder) -> Result<bool> {
    let [byte] = decoder.bytes()?;
    ensure!(
        byte <= 1,
        InvalidFile,
        "the bool at byte {} is {byte}, not 0 or 1",
        decoder.position() - 1
    );
    Ok(byte == 1)
}

fn unknown_type(id: u32) -> Error {
    ErrorKind::InvalidFile.error(format!("its value type is {id}, but GGUF's are 0 to 12"))
}
