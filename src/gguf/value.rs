//! Metadata values.

use super::decoder::Decoder;
use crate::error::ensure;
use crate::{Error, Result};

const MAX_NESTING: usize = 8;

/// A metadata value.
///
/// Writers disagree about the widths of numbers, so prefer [`as_u64`](Self::as_u64) and
/// [`as_f64`](Self::as_f64) to matching on one.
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
///
/// ```no_run
/// use nibblesmith::gguf::{Array, Gguf, Value};
///
/// let model = Gguf::open("model.gguf")?;
/// if let Some(Value::Array(Array::String(tokens))) = model.value("tokenizer.ggml.tokens") {
///     println!("{} tokens", tokens.len());
/// }
/// # Ok::<(), nibblesmith::Error>(())
/// ```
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
    /// The value of an integer of any type, unless it is negative.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::U8(value) => Some(value.into()),
            Self::U16(value) => Some(value.into()),
            Self::U32(value) => Some(value.into()),
            Self::U64(value) => Some(value),
            Self::I8(value) => value.try_into().ok(),
            Self::I16(value) => value.try_into().ok(),
            Self::I32(value) => value.try_into().ok(),
            Self::I64(value) => value.try_into().ok(),
            _ => None,
        }
    }

    /// The value of a float of either width.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::F32(value) => Some(value.into()),
            Self::F64(value) => Some(value),
            _ => None,
        }
    }

    /// The text of a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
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

impl Array {
    fn read(decoder: &mut Decoder, depth: usize) -> Result<Self> {
        ensure!(depth <= MAX_NESTING, "arrays nest more than {MAX_NESTING} deep");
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
    ensure!(byte <= 1, "the bool at byte {} is {byte}, not 0 or 1", decoder.position() - 1);
    Ok(byte == 1)
}

fn unknown_type(id: u32) -> Error {
    Error::new(format!("its value type is {id}, but GGUF's are 0 to 12"))
}
