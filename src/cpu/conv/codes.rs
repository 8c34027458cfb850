//! Outputs that the tiles of byte products requantize themselves, straight from their registers.
//!
//! That serves the epilogues of most layers: a bias and a clamp. Requantizing keeps the order of
//! values, so clamping the codes gives what clamping the values would, on four vectors at once.

use std::marker::PhantomData;

use super::job::Requantize;
use crate::cpu::affine::Encoder;
use crate::sys::pool::Disjoint;
use crate::sys::vectors::Vectors;
use crate::values::element::Values;
use crate::values::epilogue::runtime::{Clamped, LANES};

/// Safely within `i32`, whatever was rounded on the way.
const GREATEST_VALUE: f32 = (1 << 30) as f32;

/// An output with its channels last.
pub(super) struct Codes<'a> {
    pub y: Disjoint<'a, u8>,
    pub channels: usize,
    pub requantize: Requantize,
    bias: PhantomData<&'a [f32]>,
}

// SAFETY: the one pointer is to the bias, which is borrowed and only read.
unsafe impl Sync for Codes<'_> {}

impl<'a> Codes<'a> {
    /// For sums whose real values are at most `greatest` in magnitude. `None` if a value could be NaN
    /// or huge, if a negative scale reverses their order, or if the tiles lack this bias or rounding.
    pub fn new(
        (y, channels, is_signed): (Disjoint<'a, u8>, usize, bool),
        Clamped { bias, limits: [low, high] }: Clamped<'a>,
        encoder: &Encoder,
        greatest: f32,
        vectors: Vectors,
    ) -> Option<Self> {
        let bias = match bias.map(|bias| bias.values()) {
            None => None,
            Some(Values::F32(bias)) => Some(&bias[..channels]),
            Some(_) => return None,
        };
        let mut greatest_bias = 0.0;
        vectors.run(
            #[inline(always)]
            || greatest_bias = magnitude(bias.unwrap_or_default()),
        );
        let Encoder { divides, factor, before_rounding, after_rounding, tie_breaker, .. } =
            *encoder;
        let real = greatest + greatest_bias;
        let is_bounded = if divides { real / factor } else { real * factor } < GREATEST_VALUE;
        if !is_bounded || factor < 0.0 || low.is_nan() || high.is_nan() || tie_breaker != 0 {
            return None;
        }
        let (mut limits, flip) = ([low; LANES], if is_signed { 0x80 } else { 0 });
        limits[1] = high;
        let [low, high, ..] = encoder.encode(limits);
        let requantize = Requantize {
            bias: bias.map_or(std::ptr::null(), <[f32]>::as_ptr),
            divides,
            factor,
            before_rounding,
            after_rounding: after_rounding as i16 + i16::from(flip),
            is_limited: [low, high, flip] != [0, u8::MAX, 0],
            limits: [low ^ flip, high ^ flip, flip].map(|byte| i32::from_ne_bytes([byte; 4])),
        };
        Some(Self { y, channels, requantize, bias: PhantomData })
    }
}

/// The greatest magnitude; NaN if any is.
#[inline(always)]
pub(super) fn magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}
