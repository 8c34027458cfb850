#![doc = include_str!("../../../docs/affine.md")]

mod burn;
mod choose;
mod codec;
mod convention;
mod granularity;
mod quantizer;
mod storage;
mod view;

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeInclusive;

use crate::sys::memory;
pub use burn::Burn;
pub use choose::Method;
pub use convention::{Convention, Precision, Rounding, Scaling, ZeroPoint};
pub use granularity::Granularity;
use quantizer::Quantizer;
pub use storage::{E4M3, E5M2, I2, I2x4, I4, I4x2, Real, Storage, U2, U2x4, U4, U4x2};
pub use view::{Code, View};

/// What products and GPU plans use.
pub(crate) mod internal {
    pub(crate) use super::codec::{Codec, check};
    pub(crate) use super::granularity::{Axis, Segment, Tiling};
    pub(crate) use super::quantizer::{Direction, Float, Quantizer, Table, check_values};
}

/// The map `value = (code - zero_point) * scale` between real tensors and codes stored as `Q`.
///
/// Building one never fails: a call that uses it reports what is wrong. The first call checks and
/// converts the parameters, so keep it if they stay the same.
pub struct Affine<Q> {
    pub(crate) inner: Quantizer,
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

    /// The scale of each block, as given or chosen.
    pub fn scales(&self) -> &[f64] {
        &self.inner.scales
    }

    /// The zero point of each block, unless none were given or chosen.
    pub fn zero_points(&self) -> Option<&[i64]> {
        self.inner.zero_points.as_deref()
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
