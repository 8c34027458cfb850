use std::fmt::Display;

use nibblesmith_dsl::gpu::ELEMENTS;

use super::Element;
use crate::Result;
use crate::sys::error::ensure;
use crate::values::affine::internal::{Codec, Direction, Quantizer};
use crate::values::affine::{Affine, Code, Convention};
use crate::values::rows::Strides;

/// Values in a device buffer. `B` is whatever stands for that buffer: plans never look at it.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<B> {
    pub(crate) buffer: B,
    pub(crate) element: Element,
    pub(crate) len: usize,
    pub(crate) strides: Option<Strides>,
    pub(super) coding: Option<Coding>,
    /// What the codes of an output stand for before a call, if that differs.
    pub(super) previous: Option<Codec>,
}

/// What the codes of a tensor stand for, and how results become such codes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Coding {
    pub codec: Codec,
    pub convention: Convention,
    pub range: [i64; 2],
    /// Whether results can become such codes. Reading them asks less of the scale.
    pub encodes: bool,
}

impl<B> Tensor<B> {
    /// The first `len` values of `buffer`, as rows without gaps.
    pub fn new(buffer: B, element: Element, len: usize) -> Self {
        Self { buffer, element, len, strides: None, coding: None, previous: None }
    }

    /// The same values as `rows` rows that start `stride` values apart, for `x` or `y` of a
    /// product. The last needs no gap after it.
    pub fn strided(self, rows: usize, stride: usize) -> Self {
        Self { strides: Some(Strides { rows, stride }), ..self }
    }

    /// The same bytes as codes of `affine`: the `x` of a kernel with `activations = quantized`, an
    /// epilogue's operand, or a `y` that results are quantized into.
    ///
    /// # Errors
    /// If the elements are not `Q`, or `affine` is not per tensor and valid.
    pub fn quantized<Q: Code>(self, affine: &Affine<Q>) -> Result<Self> {
        let quantizer @ &Quantizer { convention, range, .. } = affine.quantizer();
        let encodes = quantizer.check_per_tensor(Direction::Quantize).is_ok();
        let coding = Coding { codec: self.codec(quantizer)?, convention, range, encodes };
        Ok(Self { coding: Some(coding), ..self })
    }

    /// Says that the codes which a [quantized](Self::quantized) `y` holds before the call are those
    /// of `affine`. An epilogue reads them as `y[m][n]`; without this, by the output's own.
    ///
    /// # Errors
    /// As [`quantized`](Self::quantized).
    pub fn previously<Q: Code>(self, affine: &Affine<Q>) -> Result<Self> {
        Ok(Self { previous: Some(self.codec(affine.quantizer())?), ..self })
    }

    /// The buffer that it was made with.
    pub fn buffer(&self) -> &B {
        &self.buffer
    }

    pub(crate) fn bytes(&self) -> u64 {
        (self.len as u64).saturating_mul(self.element.bytes() as u64)
    }

    pub(crate) fn without_buffer(&self) -> Tensor<()> {
        let &Self { element, len, strides, coding, previous, .. } = self;
        Tensor { buffer: (), element, len, strides, coding, previous }
    }

    fn codec(&self, quantizer: &Quantizer) -> Result<Codec> {
        let (codec, element) = (Codec::new(quantizer, "a tensor")?, self.element);
        let codes = if codec.signed { Element::I8 } else { Element::U8 };
        ensure!(element == codes, "the tensor holds {element}, but its `Affine` is for {codes}");
        Ok(codec)
    }

    /// Checks that a product can write the tensor.
    pub(super) fn check_output(&self, name: impl Display) -> Result<()> {
        if let Some(Coding { codec: Codec { scale, .. }, encodes, .. }) = self.coding {
            ensure!(
                encodes,
                "in the `Affine` of {name}: the scale {scale:e} has no reciprocal in f32"
            );
        }
        self.check_element(name)
    }

    fn check_element(&self, name: impl Display) -> Result<()> {
        let element = self.element;
        ensure!(
            self.coding.is_some() || ELEMENTS.contains(&element),
            "{name} holds {element}, but must hold f32, f16 or bf16, or be `quantized`"
        );
        Ok(())
    }

    /// Checks that a product can read the tensor.
    pub(super) fn check_input(&self, name: impl Display) -> Result<()> {
        ensure!(self.previous.is_none(), "{name} has a previous `Affine`; only y may");
        self.check_element(name)
    }

    /// Checks that the tensor has no `Affine`.
    pub(super) fn check_uncoded(&self, name: impl Display) -> Result<()> {
        let is_coded = self.coding.is_some() || self.previous.is_some();
        ensure!(!is_coded, "{name} cannot have an `Affine` here");
        Ok(())
    }

    /// Checks that the tensor has no stride.
    pub(super) fn check_dense(&self, name: impl Display) -> Result<()> {
        ensure!(self.strides.is_none(), "{name} has a stride; only x and y of a product may");
        Ok(())
    }
}
