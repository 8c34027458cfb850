//! Codes together with their [`Affine`], as the inputs, outputs and operands of kernels.

use super::quantizer::Quantizer;
use super::{Affine, Storage};
use crate::values::rows::{Coding, Rows, RowsMut};
use crate::{Element, Operand};

/// `u8` or `i8`: the codes that kernels read and write.
pub trait Code: Storage<Element = Self> + Element {}

impl Code for u8 {}
impl Code for i8 {}

/// Quantized activations with the shape `L`, from [`Affine::view`].
#[derive(Clone, Copy, Debug)]
pub struct View<'a, Q, L> {
    pub(crate) codes: &'a [Q],
    pub(crate) quantizer: &'a Quantizer,
    pub(crate) shape: L,
}

/// Kernels take an `Affine` that is per tensor and computes in `f32`. A call reports any other.
impl<Q: Code> Affine<Q> {
    /// `codes` as the input of a kernel with `activations = quantized`. For a matmul, `shape` is an
    /// array that ends in `k`.
    pub fn view<'a, L>(&'a self, codes: &'a [Q], shape: L) -> View<'a, Q, L> {
        View { codes, quantizer: &self.inner, shape }
    }

    /// `codes` as the output of any kernel. They get what [`quantize`](Self::quantize) would make
    /// of its `f32` results.
    pub fn view_mut<'a>(&'a self, codes: &'a mut [Q]) -> RowsMut<'a, Q> {
        let coding = Coding { new: &self.inner, old: None };
        RowsMut { data: codes, strides: None, coding: Some(coding) }
    }

    /// `codes` as an operand of an [`Epilogue`](trait@crate::Epilogue).
    pub fn operand<'a>(&'a self, codes: &'a [Q]) -> Operand<'a> {
        Operand::of(Q::values(codes), Some(&self.inner))
    }
}

impl<'a, Q: Code> RowsMut<'a, Q> {
    /// Says that the codes which the output holds before the call are those of `affine`. An
    /// epilogue reads them as `y[m][n]`; without this, by the output's own scale and zero point.
    #[must_use]
    pub fn previously(mut self, affine: &'a Affine<Q>) -> Self {
        self.coding = self.coding.map(|coding| Coding { old: Some(&affine.inner), ..coding });
        self
    }
}

impl<'a, Q: Code, const RANK: usize> From<View<'a, Q, [usize; RANK]>> for Rows<'a, Q> {
    fn from(View { codes, quantizer, shape }: View<'a, Q, [usize; RANK]>) -> Self {
        let (width, outer) = shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().fold(1, |rows: usize, len| rows.saturating_mul(*len));
        Self { data: codes, strides: None, coding: Some((quantizer, [rows, *width])) }
    }
}
