//! What the user says of a convolution.

use nibblesmith_dsl::ir::conv::{Declaration, Filter, Geometry};

use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{Error, Result};

/// The geometry of a convolution in one, two or three dimensions. The words mean what they do in
/// PyTorch, and each list has an entry for each spatial axis.
///
/// Building one never fails: the call that uses it reports what is wrong.
///
/// ```
/// use nibblesmith::conv::{Conv, Nhwc};
///
/// let conv = Conv::new([64, 3, 7, 7]).stride([2, 2]).padding([3, 3]);
/// assert_eq!(conv.output_shape(Nhwc([1, 224, 224, 3]))?, Nhwc([1, 112, 112, 64]));
/// # Ok::<(), nibblesmith::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Conv(Declaration);

impl Conv {
    /// One whose weights have the shape `[output channels, input channels / groups, kernel…]`.
    pub fn new(weights: impl AsRef<[usize]>) -> Self {
        Self(Declaration { shape: weights.as_ref().into(), ..Declaration::default() })
    }

    /// One whose weights have the shape `[output channels, kernel…, input channels / groups]`.
    /// Its activations may still have either layout.
    pub fn channels_last(weights: impl AsRef<[usize]>) -> Self {
        Self(Declaration { channels_last: true, ..Self::new(weights).0 })
    }

    /// Sets the stride, which is otherwise 1.
    #[must_use]
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        Self(Declaration { stride: Some(stride.as_ref().into()), ..self.0 })
    }

    /// Puts real zeros on both sides of the input. A transposed convolution cuts that many
    /// outputs off instead.
    #[must_use]
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        self.uneven_padding(&padding, &padding)
    }

    /// Like [`padding`](Self::padding), for the start and the end of each axis.
    #[must_use]
    pub fn uneven_padding(self, before: impl AsRef<[usize]>, after: impl AsRef<[usize]>) -> Self {
        let padding = [before.as_ref(), after.as_ref()].map(|side| Some(side.into()));
        Self(Declaration { padding, ..self.0 })
    }

    /// Sets the distance between the kernel's taps, which is otherwise 1.
    #[must_use]
    pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
        Self(Declaration { dilation: Some(dilation.as_ref().into()), ..self.0 })
    }

    /// Divides the input and output channels into groups that are convolved apart. With one for
    /// each input channel, the convolution is depthwise.
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self(Declaration { groups: Some(groups), ..self.0 })
    }

    /// Makes it transposed.
    ///
    /// Its weights still have the output channels first, since a scheme's scales belong to rows.
    /// PyTorch and ONNX store the input channels first: see [`outputs_first`](Self::outputs_first).
    #[must_use]
    pub fn transposed(self) -> Self {
        Self(Declaration { transposed: true, ..self.0 })
    }

    /// Lengthens a transposed convolution's output at the end of each axis.
    #[must_use]
    pub fn output_padding(self, padding: impl AsRef<[usize]>) -> Self {
        Self(Declaration { output_padding: Some(padding.as_ref().into()), ..self.0 })
    }

    /// The shape of the output, which has the layout of the input.
    ///
    /// # Errors
    /// If this convolution is invalid, or does not fit the input.
    pub fn output_shape<S: AsRef<[usize]> + AsMut<[usize]>>(
        &self,
        input: Shape<S>,
    ) -> Result<Shape<S>> {
        input.after(self.filter()?)
    }

    /// Reorders weights of `[input channels, output channels / groups, kernel…]`, as PyTorch and
    /// ONNX store those of a transposed convolution, into the shape that this one was given.
    ///
    /// # Errors
    /// If this convolution is invalid, or has another number of weights.
    pub fn outputs_first<T: Copy>(&self, weights: &[T]) -> Result<Vec<T>> {
        let filter = self.filter()?;
        let ([n, k], taps, shape) = (filter.matrix(), filter.taps(), &self.0.shape);
        let (len, needed) = (weights.len(), n * k);
        ensure!(len == needed, "there are {len} weights, but the shape {shape:?} has {needed}");
        let (inputs, outputs) = (filter.group_inputs, filter.group_outputs());
        let weight = |at: usize| {
            let (row, column) = (at / k, at % k);
            let (channel, tap) = if filter.channels_last {
                (column % inputs, column / inputs)
            } else {
                (column / taps, column % taps)
            };
            weights[((row / outputs * inputs + channel) * outputs + row % outputs) * taps + tap]
        };
        memory::collect((0..len).map(weight), "the reordered weights")
    }

    pub(crate) fn filter(&self) -> Result<Filter> {
        Filter::new(&self.0).map_err(Error::new)
    }
}

/// The sizes of a row-major tensor of activations, and where its channels are. `S` is an array or
/// a vector of 3, 4 or 5 sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shape<S> {
    /// Channels first: `[batch, channels, spatial…]`.
    Nchw(S),
    /// Channels last, which is faster: `[batch, spatial…, channels]`.
    Nhwc(S),
}

impl<S: AsRef<[usize]>> Shape<S> {
    /// The sizes.
    pub fn sizes(&self) -> &[usize] {
        let (Self::Nchw(sizes) | Self::Nhwc(sizes)) = self;
        sizes.as_ref()
    }

    /// Their product, or `usize::MAX` if that is less.
    pub fn elements(&self) -> usize {
        self.sizes().iter().fold(1, |all, size| all.saturating_mul(*size))
    }

    pub(crate) fn geometry(&self, filter: Filter) -> Result<Geometry> {
        Geometry::new(filter, self.sizes(), matches!(self, Self::Nhwc(_))).map_err(Error::new)
    }

    /// The shape of the output for this input.
    pub(crate) fn after(mut self, filter: Filter) -> Result<Self>
    where
        S: AsMut<[usize]>,
    {
        let geometry = self.geometry(filter)?;
        let (Self::Nchw(sizes) | Self::Nhwc(sizes)) = &mut self;
        sizes.as_mut().iter_mut().zip(geometry.output_shape()).for_each(|(old, new)| *old = new);
        Ok(self)
    }
}
