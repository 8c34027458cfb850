//! Affine quantization on the CPU.

mod burn;
mod driver;
mod encoder;
mod kernels;
mod ranges;

use crate::sys::error::ensure;
use crate::sys::plain::{bytes, bytes_mut};
use crate::sys::pool::Pool;
use crate::values::affine::internal::{Direction, Float, Quantizer, check_values};
use crate::values::affine::{
    Affine, Convention, Method, Precision, Real, Scaling, Storage, ZeroPoint,
};
use crate::{Context, Result};
use driver::byte_len;
pub(crate) use encoder::Encoder;
use kernels::{Conversion, Job};

impl<Q: Storage> Affine<Q> {
    /// Sets the scales and zero points from the values in each block of `x`, passing over NaN.
    ///
    /// # Errors
    /// If the shape does not fit, a scale comes out infinite, or a symmetric method has no code
    /// above 0.
    pub fn choose<X: Real>(self, method: Method, x: &[X], shape: &[usize]) -> Result<Self> {
        let tiling = self.inner.tiling(shape)?;
        check_values(x.len(), &tiling, shape)?;
        let ranges = ranges::ranges(Pool::global(), &tiling, X::PRECISION, bytes(x))?;
        let (scales, zero_points) = method.parameters(&ranges, self.inner.range)?;
        let chosen = self.with_scales(&scales).with_zero_points(&zero_points);
        chosen.inner.check_memory().map(|()| chosen)
    }

    /// Writes the codes of the row-major tensor `x` to `q`.
    ///
    /// # Errors
    /// If a length, an axis, the range, a scale or a zero point is wrong. Nothing is written then.
    pub fn quantize<X: Real>(&self, x: &[X], shape: &[usize], q: &mut [Q::Element]) -> Result<()> {
        Context::new().quantize_affine(self, x, shape, q)
    }

    /// Writes the values of the row-major codes `q` to `y`.
    ///
    /// # Errors
    /// As for [`quantize`](Self::quantize).
    pub fn dequantize<Y: Real>(
        &self,
        q: &[Q::Element],
        shape: &[usize],
        y: &mut [Y],
    ) -> Result<()> {
        Context::new().dequantize_affine(self, q, shape, y)
    }
}

impl Context {
    /// Like [`Affine::quantize`], on this context's threads.
    pub fn quantize_affine<Q: Storage, X: Real>(
        &mut self,
        affine: &Affine<Q>,
        x: &[X],
        shape: &[usize],
        q: &mut [Q::Element],
    ) -> Result<()> {
        let call = Conversion::quantize::<X>();
        affine.inner.run(self.pool(), call, shape, bytes(x), bytes_mut(q))
    }

    /// Like [`Affine::dequantize`], on this context's threads.
    pub fn dequantize_affine<Q: Storage, Y: Real>(
        &mut self,
        affine: &Affine<Q>,
        q: &[Q::Element],
        shape: &[usize],
        y: &mut [Y],
    ) -> Result<()> {
        let call = Conversion::dequantize::<Y>();
        affine.inner.run(self.pool(), call, shape, bytes(q), bytes_mut(y))
    }
}

impl Quantizer {
    fn run(
        &self,
        pool: &Pool,
        Conversion { direction, real, single, double }: Conversion,
        shape: &[usize],
        from: &[u8],
        to: &mut [u8],
    ) -> Result<()> {
        let tiling = self.tiling(shape)?;
        let (real_bytes, code_bytes) = match direction {
            Direction::Quantize => (from.len(), to.len()),
            Direction::Dequantize => (to.len(), from.len()),
        };
        check_values(real_bytes / (real.bits() / 8), &tiling, shape)?;
        let (name, bits) = (self.format.name, self.format.encoding.width() as usize);
        let [found, needed] =
            [code_bytes, byte_len(tiling.elements, bits)].map(|bytes| bytes / bits.div_ceil(8));
        ensure!(
            found == needed,
            "the codes have the length {found}, but the shape {shape:?} needs {needed} in {name}"
        );
        self.check_own_counts(&tiling, shape)?;

        if self.convention.arithmetic == Precision::F64 {
            let table = self.table(&self.prepared.double, direction)?;
            driver::run(pool, (direction, double, self.job(real)), (&tiling, table), from, to)
        } else {
            let table = self.table(&self.prepared.single, direction)?;
            driver::run(pool, (direction, single, self.job(real)), (&tiling, table), from, to)
        }
    }

    pub(crate) fn job<T: Float>(&self, real: Precision) -> Job<T> {
        let Convention { scaling, zero_point, rounding, arithmetic, integers_in_fp8 } =
            self.convention;
        let rounds = integers_in_fp8 || !self.format.encoding.is_float();
        let [low, high] = T::within(self.range);
        Job {
            real,
            encoding: self.format.encoding,
            arithmetic,
            divides: scaling == Scaling::Divide,
            adds_first: zero_point == ZeroPoint::BeforeRounding || !rounds,
            rounding: rounds.then_some(rounding),
            limits: self.range,
            low,
            high,
            streams: false,
        }
    }
}
