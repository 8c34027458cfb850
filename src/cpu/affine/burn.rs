//! Quantizes to and from the bytes of Burn's tensors.

use super::kernels::Conversion;
use super::ranges::ranges;
use crate::Result;
use crate::sys::error::ensure;
use crate::sys::plain::{bytes, bytes_mut};
use crate::sys::pool::Pool;
use crate::values::affine::internal::Tiling;
use crate::values::affine::{Burn, Granularity, Real};

impl Burn {
    /// The scale and the zero point that Burn chooses for `x`. It truncates the zero point, and
    /// takes 0.1 for a scale of 0.
    pub fn choose<X: Real>(self, x: &[X]) -> Result<(f32, i8)> {
        let tiling = Tiling::new(&Granularity::Tensor, &[x.len()])?;
        let [lo, hi] = ranges(Pool::global(), &tiling, X::PRECISION, bytes(x))?[0];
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
        let call = Conversion::quantize::<X>();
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
        let (call, len) = (Conversion::dequantize::<Y>(), y.len());
        affine.inner.run(Pool::global(), call, &[len], &packed[..len], bytes_mut(y))
    }
}
