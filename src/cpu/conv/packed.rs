//! A packed convolution, and the calls on it.

use std::fmt;

use nibblesmith_dsl::ir::conv::Filter;
use nibblesmith_dsl::ir::signature::Op;

use super::weights::{Convolution, Weights};
use crate::cpu::packed::Selector;
use crate::scheme::records::Records;
use crate::spec::KernelSpec;
use crate::sys::pool::Pool;
use crate::values::affine::internal::{Codec, Quantizer};
use crate::values::affine::{Code, View};
use crate::values::conv::Shape;
use crate::{Context, Element, Epilogue, Float, Result, RowsMut, Variant};

/// The input of a convolution: floats from [`Shape::view`], or codes from
/// [`Affine::view`](crate::affine::Affine::view).
#[derive(Clone, Copy, Debug)]
pub struct Images<'a, T, S> {
    values: &'a [T],
    shape: Shape<S>,
    quantizer: Option<&'a Quantizer>,
}

impl<S> Shape<S> {
    /// Floats of this shape, as the input of a convolution.
    pub fn view<T: Float>(self, values: &[T]) -> Images<'_, T, S> {
        Images { values, shape: self, quantizer: None }
    }
}

impl<'a, Q: Code, S> From<View<'a, Q, Shape<S>>> for Images<'a, Q, S> {
    fn from(View { codes, quantizer, shape }: View<'a, Q, Shape<S>>) -> Self {
        Self { values: codes, shape, quantizer: Some(quantizer) }
    }
}

/// A convolution with its weights in the layout that its kernels read, from [`ConvKernel::pack`](crate::conv::ConvKernel::pack).
///
/// It serves inputs of every size and both layouts, and any number of threads may use it at once.
#[derive(Clone)]
pub struct PackedConv {
    weights: Weights,
    selector: Selector,
}

impl PackedConv {
    #[inline] // For the sake of `Tiles::new`.
    pub(crate) fn new(
        spec: &'static KernelSpec,
        filter: Filter,
        records: &Records,
    ) -> Result<Self> {
        let (isa, signature, matrix) = (spec.cpu()?, spec.signature(), records.matrix.clone());
        let read = |row, block, lane, words: &mut [_]| records.read(row, block, lane, words);
        let shape = [filter.group_outputs(), matrix.k];
        let weights = Weights::pack(signature, isa, filter, matrix, read)?;
        Ok(Self { weights, selector: Selector::new(spec, isa, Op::Conv, shape)? })
    }

    /// Convolves `x` into `y`, which gets the layout of `x`. `y` is a slice of floats, or codes from
    /// [`Affine::view_mut`](crate::affine::Affine::view_mut).
    ///
    /// # Errors
    /// If the shape does not fit the convolution, if a length does not fit the shape, or if `x` is
    /// codes and the kernel's activations are not `quantized`, or the reverse. `y` is then untouched.
    pub fn conv<'a, X: Element, Y: Element, S: AsRef<[usize]>>(
        &self,
        x: impl Into<Images<'a, X, S>>,
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        self.conv_with(x, (), y)
    }

    /// Like [`conv`](Self::conv), passing each sum through `epilogue` on its way to `y`.
    pub fn conv_with<'a, X: Element, Y: Element, S: AsRef<[usize]>>(
        &self,
        x: impl Into<Images<'a, X, S>>,
        epilogue: impl Epilogue,
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        let mut arguments = Some((x.into(), epilogue, y.into()));
        Context::with_local(&mut |context| {
            let (x, epilogue, y) = arguments.take().expect("one context is called");
            context.convolve(None, self, x, &epilogue, y)
        })
    }

    /// The shape of the output for an input of the shape `input`.
    ///
    /// # Errors
    /// If that does not fit the convolution.
    pub fn output_shape<S: AsRef<[usize]> + AsMut<[usize]>>(
        &self,
        input: Shape<S>,
    ) -> Result<Shape<S>> {
        input.after(self.weights.filter)
    }

    /// The memory that the packed weights take.
    pub fn size_in_bytes(&self) -> usize {
        self.weights.bytes()
    }

    /// The variant that [`conv`](Self::conv) runs for an input of this shape. `None` if the layer
    /// has a kernel of its own, with nothing to tune.
    ///
    /// # Errors
    /// If the shape does not fit the convolution.
    pub fn variant(&self, input: Shape<impl AsRef<[usize]>>) -> Result<Option<Variant>> {
        let [m, ..] = input.geometry(self.weights.filter)?.product();
        Ok(self.fixed_method().is_none().then(|| self.selector.select(m, Pool::global().threads())))
    }

    /// The name of the layer's own kernel; `None` if it runs as a matmul.
    #[doc(hidden)]
    pub fn fixed_method(&self) -> Option<&'static str> {
        self.weights.fixed_method()
    }

    fn convolution(
        &self,
        input: &Shape<impl AsRef<[usize]>>,
        threads: usize,
    ) -> Result<Convolution<'_>> {
        let geometry = input.geometry(self.weights.filter)?;
        let variant = self.selector.select(geometry.product()[0], threads);
        let tile = (variant.inner, self.selector.routines(variant));
        // SAFETY: the weights and the selector are those of one kernel, for a set that was detected.
        Ok(unsafe { Convolution::new(&self.weights, geometry, tile) })
    }
}

impl fmt::Debug for PackedConv {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("PackedConv")
            .field("scheme", &self.selector.spec.scheme)
            .field("kernel", &Op::Conv.fingerprint(self.selector.spec.signature()))
            .field("method", &self.fixed_method().unwrap_or("matmul"))
            .field("filter", &self.weights.filter)
            .finish()
    }
}

impl Context {
    /// Like [`PackedConv::conv_with`], on this context's threads. `()` is no epilogue.
    pub fn conv_with<'a, X: Element, Y: Element, S: AsRef<[usize]>>(
        &mut self,
        w: &PackedConv,
        x: impl Into<Images<'a, X, S>>,
        epilogue: impl Epilogue,
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        self.convolve(None, w, x.into(), &epilogue, y.into())
    }

    /// Like [`conv_with`](Self::conv_with), in the caller's scratch, which may have any alignment
    /// and hold anything. Nothing is allocated, except a few bytes when an `Affine` is first used.
    ///
    /// # Errors
    /// Also if `scratch` is shorter than [`conv_scratch_bytes`](Self::conv_scratch_bytes).
    pub fn conv_in<'a, X: Element, Y: Element, S: AsRef<[usize]>>(
        &mut self,
        scratch: &mut [u8],
        w: &PackedConv,
        x: impl Into<Images<'a, X, S>>,
        epilogue: impl Epilogue,
        y: impl Into<RowsMut<'a, Y>>,
    ) -> Result<()> {
        self.convolve(Some(scratch), w, x.into(), &epilogue, y.into())
    }

    /// The bytes of scratch that a convolution of an input of this shape needs on this context's
    /// threads: at most a few MiB for each, however large the input.
    ///
    /// # Errors
    /// If the shape does not fit the convolution.
    pub fn conv_scratch_bytes(
        &self,
        w: &PackedConv,
        input: Shape<impl AsRef<[usize]>>,
    ) -> Result<usize> {
        Ok(w.convolution(&input, self.threads())?.scratch_bytes(self.threads()))
    }

    fn convolve<X: Element, Y: Element>(
        &mut self,
        scratch: Option<&mut [u8]>,
        w: &PackedConv,
        x: Images<X, impl AsRef<[usize]>>,
        epilogue: &impl Epilogue,
        y: RowsMut<Y>,
    ) -> Result<()> {
        let convolution = w.convolution(&x.shape, self.threads())?;
        let codec = x.quantizer.map(|quantizer| Codec::new(quantizer, "x")).transpose()?;
        let work = convolution.work(&mut self.recent);
        let room = match scratch {
            Some(scratch) => (self.pool(), scratch),
            None => self.pool_and_scratch(convolution.scratch_bytes(self.threads()))?,
        };
        convolution.run(room, work, (x.values, codec), epilogue, y)
    }
}
