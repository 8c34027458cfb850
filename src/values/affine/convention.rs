//! The choices in the arithmetic on which frameworks differ.

use std::fmt;

use half::{bf16, f16};

/// How a value becomes a code. Start from a preset, and change what differs:
///
/// ```
/// use nibblesmith::affine::{Convention, Precision};
///
/// // PyTorch computes in f64 when its tensor of scales is.
/// let mut convention = Convention::TORCH_GROUPED;
/// convention.arithmetic = Precision::F64;
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Convention {
    /// How the scale is applied.
    pub scaling: Scaling,
    /// When the zero point is added.
    pub zero_point: ZeroPoint,
    /// Where a value halfway between two integers goes.
    pub rounding: Rounding,
    /// The type that values and scales are converted to, and each result is rounded to. It is the
    /// only field that dequantizing depends on.
    pub arithmetic: Precision,
    /// Whether values are rounded to integers on their way to FP8 too, as in PyTorch.
    pub integers_in_fp8: bool,
}

impl Convention {
    /// ONNX's `QuantizeLinear`, as ONNX Runtime computes it. The default.
    pub const ONNX: Self = Self {
        scaling: Scaling::Divide,
        zero_point: ZeroPoint::AfterRounding,
        rounding: Rounding::TiesToEven,
        arithmetic: Precision::F32,
        integers_in_fp8: false,
    };
    /// IREE: as ONNX, so a scale given as `f64` is narrowed to `f32`.
    pub const IREE: Self = Self::ONNX;
    /// PyTorch's operations per tensor and per channel.
    pub const TORCH: Self =
        Self { scaling: Scaling::Reciprocal, integers_in_fp8: true, ..Self::ONNX };
    /// PyTorch's operations per token and per channel group.
    pub const TORCH_GROUPED: Self = Self { zero_point: ZeroPoint::BeforeRounding, ..Self::TORCH };
    /// oneDNN's requantization of results.
    pub const ONEDNN: Self = Self { zero_point: ZeroPoint::BeforeRounding, ..Self::ONNX };
    /// Burn.
    pub const BURN: Self = Self { rounding: Rounding::TiesAway, ..Self::ONEDNN };
}

impl Default for Convention {
    fn default() -> Self {
        Self::ONNX
    }
}

/// How the scale is applied when quantizing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scaling {
    /// `x / scale`.
    Divide,
    /// `x * (1 / scale)`. The reciprocal is an `f32`, unless the arithmetic is in `f64`.
    Reciprocal,
}

/// When the zero point is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ZeroPoint {
    /// `round(v) + zero_point`.
    AfterRounding,
    /// `round(v + zero_point)`.
    BeforeRounding,
}

/// Where a value halfway between two integers goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// To the even one.
    TiesToEven,
    /// Away from zero.
    TiesAway,
}

/// A floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// `f64`.
    F64,
    /// `f32`.
    F32,
    /// [`f16`](struct@f16).
    F16,
    /// [`bf16`].
    Bf16,
}

impl Precision {
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::F64 => 64,
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
        }
    }

    /// The type that is computed in, to give results of this one.
    pub(crate) fn at_least_f32(self) -> Self {
        if self == Self::F64 { self } else { Self::F32 }
    }

    /// The nearest value of this type. The 16-bit types are reached by way of `f32`.
    #[inline]
    pub(crate) fn round(self, value: f64) -> f64 {
        match self {
            Self::F64 => value,
            Self::F32 => (value as f32).into(),
            Self::F16 => f16::from_f32(value as f32).into(),
            Self::Bf16 => bf16::from_f32(value as f32).into(),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
