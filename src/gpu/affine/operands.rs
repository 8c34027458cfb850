//! The device buffers of affine quantization.

use crate::affine::Precision;
use crate::error::ensure;
use crate::{Error, Result};

/// The type of the numbers in an [`Array`]. A `bool` is a `U8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the Rust type of that name")]
pub enum Number {
    F64,
    F32,
    F16,
    Bf16,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
}

impl Number {
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 8,
            Self::F16 | Self::Bf16 | Self::U16 | Self::I16 => 16,
            Self::F32 | Self::U32 | Self::I32 => 32,
            Self::F64 | Self::U64 | Self::I64 => 64,
        }
    }

    pub(super) fn is_signed(self) -> bool {
        !matches!(self, Self::U8 | Self::U16 | Self::U32 | Self::U64)
    }

    /// `what` names the array in the error.
    pub(super) fn precision(self, what: &str) -> Result<Precision> {
        match self {
            Self::F64 => Ok(Precision::F64),
            Self::F32 => Ok(Precision::F32),
            Self::F16 => Ok(Precision::F16),
            Self::Bf16 => Ok(Precision::Bf16),
            _ => Err(Error::new(format!("the {what} are {self:?}, not floats"))),
        }
    }

    pub(super) fn integer(self, what: &str) -> Result<Self> {
        ensure!(self.precision(what).is_err(), "the {what} are {self:?}, not integers");
        Ok(self)
    }
}

/// Values, scales or zero points in a device buffer, for [affine](crate::affine) quantization. `B`
/// is whatever stands for that buffer: plans never look at it.
#[derive(Clone, Copy, Debug)]
pub struct Array<B> {
    pub(crate) buffer: B,
    pub(crate) number: Number,
    pub(crate) len: usize,
}

impl<B> Array<B> {
    /// The first `len` numbers of `buffer`.
    pub fn new(buffer: B, number: Number, len: usize) -> Self {
        Self { buffer, number, len }
    }

    /// The buffer that it was made with.
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    pub(super) fn without_buffer(&self) -> Array<()> {
        Array::new((), self.number, self.len)
    }
}

/// The scale and the zero point of each block, on the device. Their values cannot be checked.
#[derive(Clone, Copy, Debug)]
pub struct Scales<B> {
    pub(super) scales: Array<B>,
    pub(super) zero_points: Option<Array<B>>,
}

impl<B> Scales<B> {
    /// Scales whose zero points are all 0.
    pub fn new(scales: impl Into<Array<B>>) -> Self {
        Self { scales: scales.into(), zero_points: None }
    }

    /// Adds zero points.
    #[must_use]
    pub fn with_zero_points(self, zero_points: impl Into<Array<B>>) -> Self {
        Self { zero_points: Some(zero_points.into()), ..self }
    }

    /// A plan's inputs after the first, with their names in errors.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, &Array<B>)> {
        let zeros = self.zero_points.iter().map(|zeros| ("the tensor of zero points", zeros));
        [("the tensor of scales", &self.scales)].into_iter().chain(zeros)
    }

    pub(super) fn without_buffers(&self) -> Scales<()> {
        let zero_points = self.zero_points.as_ref().map(Array::without_buffer);
        Scales { scales: self.scales.without_buffer(), zero_points }
    }
}
