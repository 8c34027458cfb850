use super::Element;
use crate::rows::Strides;

/// Values in a device buffer. `B` is whatever stands for that buffer: plans never look at it.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<B> {
    pub(crate) buffer: B,
    pub(crate) element: Element,
    pub(crate) len: usize,
    pub(crate) strides: Option<Strides>,
}

impl<B> Tensor<B> {
    /// The first `len` values of `buffer`, as rows without gaps.
    pub fn new(buffer: B, element: Element, len: usize) -> Self {
        Self { buffer, element, len, strides: None }
    }

    /// The same values as `rows` rows that start `stride` values apart, for `x` or `y`. The last
    /// needs no gap after it.
    pub fn strided(self, rows: usize, stride: usize) -> Self {
        Self { strides: Some(Strides { rows, stride }), ..self }
    }

    /// The buffer that it was made with.
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    pub(crate) fn bytes(&self) -> u64 {
        (self.len as u64).saturating_mul(self.element.bytes() as u64)
    }

    pub(crate) fn without_buffer(&self) -> Tensor<()> {
        Tensor { buffer: (), element: self.element, len: self.len, strides: self.strides }
    }
}
