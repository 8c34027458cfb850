//! The device buffers of affine quantization.

use crate::gpu::{Element, Tensor};
use crate::sys::error::ensure;
use crate::values::affine::Precision;
use crate::{Error, Result};

pub(super) fn bits(element: Element) -> usize {
    8 * element.bytes()
}

pub(super) fn is_signed(element: Element) -> bool {
    !matches!(element, Element::U8 | Element::U16 | Element::U32 | Element::U64)
}

/// `what` names the tensor in errors.
impl Tensor<()> {
    pub(super) fn precision(&self, what: &str) -> Result<Precision> {
        self.check_plain(what)?;
        let element = self.element;
        precision(element)
            .ok_or_else(|| Error::new(format!("the {what} are {element:?}, not floats")))
    }

    pub(super) fn integer(&self, what: &str) -> Result<Element> {
        self.check_plain(what)?;
        let element = self.element;
        ensure!(precision(element).is_none(), "the {what} are {element:?}, not integers");
        Ok(element)
    }

    fn check_plain(&self, what: &str) -> Result<()> {
        let name = format_args!("the tensor of {what}");
        self.check_dense(name)?;
        self.check_uncoded(name)
    }
}

fn precision(element: Element) -> Option<Precision> {
    match element {
        Element::F64 => Some(Precision::F64),
        Element::F32 => Some(Precision::F32),
        Element::F16 => Some(Precision::F16),
        Element::Bf16 => Some(Precision::Bf16),
        _ => None,
    }
}

/// The scale and the zero point of each block, on the device. Their values cannot be checked.
#[derive(Clone, Copy, Debug)]
pub struct Scales<B> {
    pub(super) scales: Tensor<B>,
    pub(super) zero_points: Option<Tensor<B>>,
}

impl<B> Scales<B> {
    /// Scales whose zero points are all 0.
    pub fn new(scales: impl Into<Tensor<B>>) -> Self {
        Self { scales: scales.into(), zero_points: None }
    }

    /// Adds zero points.
    #[must_use]
    pub fn with_zero_points(self, zero_points: impl Into<Tensor<B>>) -> Self {
        Self { zero_points: Some(zero_points.into()), ..self }
    }

    /// A plan's inputs after the first, with their names in errors.
    #[cfg(any(feature = "cudarc", feature = "wgpu"))]
    pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, &Tensor<B>)> {
        let zeros = self.zero_points.iter().map(|zeros| ("the tensor of zero points", zeros));
        [("the tensor of scales", &self.scales)].into_iter().chain(zeros)
    }

    pub(super) fn without_buffers(&self) -> Scales<()> {
        let zero_points = self.zero_points.as_ref().map(Tensor::without_buffer);
        Scales { scales: self.scales.without_buffer(), zero_points }
    }
}
