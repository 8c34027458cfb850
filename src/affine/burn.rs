//! The bytes of Burn's quantized tensors.

use super::granularity::Tiling;
use super::kernels::Direction;
use super::storage::{bytes, bytes_mut};
use super::{Affine, Convention, Granularity, Real, choose};
use crate::Result;
use crate::error::ensure;
use crate::pool::Pool;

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

    /// The scale and the zero point that Burn chooses for `x`. It truncates the zero point, and
    /// takes 0.1 for a scale of 0.
    pub fn choose<X: Real>(self, x: &[X]) -> Result<(f32, i8)> {
        let tiling = Tiling::new(&Granularity::Tensor, &[x.len()])?;
        let [lo, hi] = choose::ranges(Pool::global(), &tiling, X::PRECISION, bytes(x))?[0];
        let scale = match self {
            Self::Affine => (hi - lo) / 255.0,
            Self::Symmetric => 2.0 * hi.max(-lo) / 254.0,
        };
        ensure!(scale.is_finite(), "the values span {lo:?} to {hi:?}, so the scale is {scale}");
        let scale = if scale == 0.0 { 0.1 } else { scale };
        Ok((scale, if self == Self::Affine { (-128.0 - lo / scale) as i8 } else { 0 }))
    }

    /// Writes the codes of `x`, then the given scale and zero point, to `packed`.
    pub fn quantize<X: Real>(
        self,
        x: &[X],
        (scale, zero_point): (f32, i8),
        packed: &mut [u8],
    ) -> Result<()> {
        self.check_len(packed.len(), x.len())?;
        ensure!(
            self == Self::Affine || zero_point == 0,
            "the zero point is {zero_point}, but Burn's symmetric tensors have none"
        );
        let (codes, rest) = packed.split_at_mut(x.len());
        let call = (Direction::Quantize, X::PRECISION);
        let affine = self.affine(scale, zero_point.into());
        affine.inner.run(Pool::global(), call, &[x.len()], bytes(x), codes)?;

        let (padding, trailer) = rest.split_at_mut(rest.len() - self.trailer_len());
        padding.fill(0);
        let both = [i32::from(zero_point).to_le_bytes(), scale.to_le_bytes()];
        trailer.copy_from_slice(&both.as_flattened()[8 - self.trailer_len()..]);
        Ok(())
    }

    /// Decodes `packed`, which holds as many elements as `y`.
    pub fn dequantize<Y: Real>(self, packed: &[u8], y: &mut [Y]) -> Result<()> {
        self.check_len(packed.len(), y.len())?;
        let mut both = [[0; 4]; 2];
        both.as_flattened_mut()[8 - self.trailer_len()..]
            .copy_from_slice(&packed[packed.len() - self.trailer_len()..]);
        let affine = self.affine(f32::from_le_bytes(both[1]), i32::from_le_bytes(both[0]));
        let (call, len) = ((Direction::Dequantize, Y::PRECISION), y.len());
        affine.inner.run(Pool::global(), call, &[len], &packed[..len], bytes_mut(y))
    }

    pub(crate) fn affine(self, scale: f32, zero_point: i32) -> Affine<i8> {
        let least = if self == Self::Affine { -128 } else { -127 };
        Affine::per_tensor(scale, zero_point).range(least..=127).convention(Convention::BURN)
    }

    fn trailer_len(self) -> usize {
        if self == Self::Affine { 8 } else { 4 }
    }

    fn check_len(self, found: usize, elements: usize) -> Result<()> {
        let needed = self.packed_len(elements);
        ensure!(
            found == needed,
            "there are {found} bytes, but Burn::{self:?} packs {elements} elements into {needed}"
        );
        Ok(())
    }
}
