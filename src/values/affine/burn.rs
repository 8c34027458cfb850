//! The bytes of Burn's quantized tensors.

use super::{Affine, Convention};
use crate::Result;
use crate::sys::error::ensure;

/// Burn's packed tensors: `i8` codes four to a `u32`, padded with zeros, then the parameters.
///
/// ```
/// use nibblesmith::affine::Burn;
///
/// let x = [-1.0f32, 0.0, 127.0];
/// let mut packed = vec![0; Burn::Symmetric.packed_len(x.len())];
/// Burn::Symmetric.quantize(&x, Burn::Symmetric.choose(&x)?, &mut packed)?;
/// assert_eq!(packed, [[0xff, 0, 127, 0], 1f32.to_le_bytes()].concat());
///
/// let mut y = [0.0f32; 3];
/// Burn::Symmetric.dequantize(&packed, &mut y)?;
/// assert_eq!(y, x);
/// # Ok::<(), nibblesmith::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Burn {
    /// Codes from -128 to 127, then the zero point as an `i32`, then the scale as an `f32`.
    Affine,
    /// Codes from -127 to 127, then the scale as an `f32`.
    Symmetric,
}

impl Burn {
    /// The bytes of a tensor of `elements` elements.
    pub fn packed_len(self, elements: usize) -> usize {
        elements.div_ceil(4).saturating_mul(4).saturating_add(self.trailer_len())
    }

    pub(crate) fn affine(self, scale: f32, zero_point: i32) -> Affine<i8> {
        let least = if self == Self::Affine { -128 } else { -127 };
        Affine::per_tensor(scale, zero_point).range(least..=127).convention(Convention::BURN)
    }

    pub(crate) fn trailer_len(self) -> usize {
        if self == Self::Affine { 8 } else { 4 }
    }

    pub(crate) fn check_len(self, found: usize, elements: usize) -> Result<()> {
        let needed = self.packed_len(elements);
        ensure!(
            found == needed,
            "there are {found} bytes, but Burn::{self:?} packs {elements} elements into {needed}"
        );
        Ok(())
    }
}
