#![doc = include_str!("../../docs/affine.md")]

mod burn;
mod choose;
mod codec;
mod convention;
mod driver;
mod encoder;
mod granularity;
mod kernels;
mod quantizer;
mod storage;
mod view;

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeInclusive;

pub use burn::Burn;
pub use choose::Method;
pub use convention::{Convention, Precision, Rounding, Scaling, ZeroPoint};
pub use granularity::Granularity;
use kernels::Direction;
use quantizer::{Quantizer, check_values};
pub use storage::{E4M3, E5M2, I2, I2x4, I4, I4x2, Real, Storage, U2, U2x4, U4, U4x2};
use storage::{bytes, bytes_mut};
pub use view::{Code, View};

use crate::pool::Pool;
use crate::{Context, Result, memory};

/// What products and GPU plans use.
pub(crate) mod internal {
    pub(crate) use super::codec::Codec;
    pub(crate) use super::encoder::Encoder;
    pub(crate) use super::granularity::{Axis, Tiling};
    pub(crate) use super::kernels::Direction;
    pub(crate) use super::quantizer::{Quantizer, check_values};
    pub(crate) use super::storage::{Encoding, Plain, bytes, bytes_mut};
}

/// The map `value = (code - zero_point) * scale` between real tensors and codes stored as `Q`.
///
/// Building one never fails: a call that uses it reports what is wrong. The first call checks and
/// converts the parameters, so keep it if they stay the same.
pub struct Affine<Q> {
    inner: Quantizer,
    storage: PhantomData<fn() -> Q>,
}

impl<Q: Storage> Affine<Q> {
    /// One without parameters yet, over all codes of `Q`, under [`Convention::ONNX`].
    pub fn new(granularity: Granularity) -> Self {
        Self { inner: Quantizer::new(Q::FORMAT, granularity), storage: PhantomData }
    }

    /// One with the same scale and zero point for all elements.
    pub fn per_tensor(scale: impl Into<f64>, zero_point: impl Into<i128>) -> Self {
        let affine = Self::new(Granularity::Tensor).with_scales(&[scale.into()]);
        affine.with_zero_points(&[zero_point.into()])
    }

    /// Sets a scale for each block, row-major in [`Granularity::parameter_shape`].
    #[must_use]
    pub fn with_scales(self, scales: &[impl Into<f64> + Copy]) -> Self {
        let copy = memory::collect(scales.iter().map(|scale| (*scale).into()), "the scales");
        self.change(|inner| {
            inner.refusals[0] = copy.as_ref().err().cloned();
            inner.scales = copy.unwrap_or_default();
        })
    }

    /// Sets a zero point for each block, of any integer type or `bool`. Without them, all are 0.
    #[must_use]
    pub fn with_zero_points(self, zero_points: &[impl Into<i128> + Copy]) -> Self {
        let [least, greatest] = Q::FORMAT.limits.map(i128::from);
        let values = zero_points.iter().map(|zero| (*zero).into());
        self.change(|inner| {
            inner.stray_zero_point =
                values.clone().zip(0..).find(|(zero, _)| !(least..=greatest).contains(zero));
            let copy = memory::collect(values.map(|zero: i128| zero as i64), "the zero points");
            inner.refusals[1] = copy.as_ref().err().cloned();
            inner.zero_points = copy.ok();
        })
    }

    /// Sets the codes that quantizing clamps to: `quant_min..=quant_max`.
    #[must_use]
    pub fn range(self, codes: RangeInclusive<i64>) -> Self {
        self.change(|inner| inner.range = codes.into_inner().into())
    }

    /// Sets the details of the arithmetic.
    #[must_use]
    pub fn convention(self, convention: Convention) -> Self {
        self.change(|inner| inner.convention = convention)
    }

    /// Accepts scales below zero, which some ONNX models have.
    #[must_use]
    pub fn allow_negative_scales(self) -> Self {
        self.change(|inner| inner.allows_negative_scales = true)
    }

    /// Sets the scales and zero points from the values in each block of `x`, passing over NaN.
    ///
    /// # Errors
    /// If the shape does not fit, a scale comes out infinite, or a symmetric method has no code
    /// above 0.
    pub fn choose<X: Real>(self, method: Method, x: &[X], shape: &[usize]) -> Result<Self> {
        let tiling = self.inner.tiling(shape)?;
        check_values(x.len(), &tiling, shape)?;
        let ranges = choose::ranges(Pool::global(), &tiling, X::PRECISION, bytes(x))?;
        let (scales, zero_points) = method.parameters(&ranges, self.inner.range)?;
        let chosen = self.with_scales(&scales).with_zero_points(&zero_points);
        chosen.inner.check_memory().map(|()| chosen)
    }

    /// The scale of each block, as given or chosen.
    pub fn scales(&self) -> &[f64] {
        &self.inner.scales
    }

    /// The zero point of each block, unless none were given or chosen.
    pub fn zero_points(&self) -> Option<&[i64]> {
        self.inner.zero_points.as_deref()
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
    /// Those of [`quantize`](Self::quantize).
    pub fn dequantize<Y: Real>(
        &self,
        q: &[Q::Element],
        shape: &[usize],
        y: &mut [Y],
    ) -> Result<()> {
        Context::new().dequantize_affine(self, q, shape, y)
    }

    pub(crate) fn quantizer(&self) -> &Quantizer {
        &self.inner
    }

    fn change(mut self, change: impl FnOnce(&mut Quantizer)) -> Self {
        change(&mut self.inner);
        self.inner.prepared = Default::default();
        self
    }
}

impl<Q> Clone for Affine<Q> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), storage: PhantomData }
    }
}

impl<Q> fmt::Debug for Affine<Q> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Quantizer { format, granularity, convention, range: [low, high], .. } = &self.inner;
        f.debug_struct(&format!("Affine<{}>", format.name))
            .field("granularity", granularity)
            .field("range", &(low..=high))
            .field("convention", convention)
            .finish_non_exhaustive()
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
        let call = (Direction::Quantize, X::PRECISION);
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
        let call = (Direction::Dequantize, Y::PRECISION);
        affine.inner.run(self.pool(), call, shape, bytes(q), bytes_mut(y))
    }
}
