//! One convolution of one kernel on one device.
//!
//! Each group is a product, whose activations are gathered from the images. A depthwise
//! convolution has a kernel of its own.

use std::fmt;
use std::sync::Arc;

use nibblesmith_dsl::gpu::Variant;
use nibblesmith_dsl::ir::conv::{self, Filter, Integers};
use nibblesmith_dsl::ir::matrix::{Matrix, PADDING};
use nibblesmith_dsl::ir::numerics::QUAD;
use nibblesmith_dsl::ir::record::{PANEL, Words};
use nibblesmith_dsl::ir::signature::Mode;

use super::call::{Call, Operation};
use super::chooser::Chooser;
use super::matrix::{DeviceMatrix, check_sizes, keeps_segments};
use super::packer::Read;
use super::window::{self, MAX_TAPS};
use super::{Backend, Element, Fused, GpuKernel, Plan, Target, Tensor, cuda, wgsl};
use crate::kernel::ConvKernel;
use crate::scheme::packing::by_panel;
use crate::scheme::records::Records;
use crate::spec::{KernelSpec, Weights};
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::values::conv::{Conv, Shape};
use crate::{Error, Format, Result};

/// Packs the weights of one [convolution](crate::conv) for a GPU, and plans its calls.
#[derive(Clone)]
pub struct Convolution {
    /// A matrix for each group. Their table has channels and taps in place of columns.
    matrix: DeviceMatrix,
    chooser: Chooser,
    filter: Filter,
}

impl Convolution {
    /// Repacks the weights of `conv` for the kernel `K`. Each shard is to become a buffer on the
    /// device. The layout may change in any release, and is not meant to be stored.
    ///
    /// # Errors
    /// If the kernel lacks the target's back end, if a size exceeds a limit, and as
    /// [`ConvKernel::pack`].
    pub fn with_weights<K: ConvKernel>(
        target: &Target,
        weights: K::Weights<'_>,
        conv: Conv,
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let (spec, records) = weights.open(K::specs(), conv.filter()?.matrix())?;
        Self::of(spec, target, &conv, &records)
    }

    /// Like [`with_weights`](Self::with_weights), for the scheme that `format` picks, as in
    /// [`ConvKernel::pack_as`].
    pub fn with_weights_as<'a, K: ConvKernel>(
        format: impl Into<Format<'a>>,
        target: &Target,
        bytes: &[u8],
        conv: Conv,
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let shape = conv.filter()?.matrix();
        format
            .into()
            .with(K::specs(), |spec| Self::of(spec, target, &conv, &spec.open(bytes, shape)?))
    }

    fn of(
        spec: &KernelSpec,
        target: &Target,
        conv: &Conv,
        records: &Records,
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let read = |row, block, lane, words: &mut [_]| records.read(row, block, lane, words);
        convolution_of(spec.gpu(target.backend())?, target, conv, &records.matrix, &read)
    }

    /// The device memory that the packed weights take.
    pub fn size_in_bytes(&self) -> usize {
        let [n, k] = self.filter.matrix();
        if self.filter.is_depthwise() { 4 * n * k } else { self.matrix.size_in_bytes() }
    }

    /// Plans `y = epilogue(conv(x))`, where `x` has `shape`, and `y` its
    /// [output shape](Conv::output_shape). To an epilogue, `m` counts the output pixels of all
    /// images, `n` is the channel, and a tensor by `[m][n]` lies as `y` does.
    ///
    /// # Errors
    /// If the shape does not fit the convolution or a length, or a size exceeds a limit.
    pub fn plan<B, C>(
        &self,
        x: &Tensor<B>,
        shape: Shape<impl AsRef<[usize]>>,
        epilogue: &Fused<B>,
        y: &Tensor<C>,
    ) -> Result<Plan> {
        let conv = shape.geometry(self.filter)?;
        x.check_dense("x")?;
        y.check_dense("y")?;
        let (sizes, inputs, outputs) = (shape.sizes(), conv.input_len(), conv.output_len());
        ensure!(x.len == inputs, "x has {} values, but its shape {sizes:?} has {inputs}", x.len);
        ensure!(
            y.len == outputs,
            "y has {} values, but the output's shape {:?} has {outputs}",
            y.len,
            Vec::from_iter(conv.output_shape())
        );
        window::check(&conv)?;
        let call = Call::new(&self.matrix, Operation::Convolution(conv), x, epilogue, y)?;
        match self.matrix.target.backend {
            _ if !self.filter.is_depthwise() => call.product(&self.chooser),
            Backend::Cuda => cuda::depthwise(&call, &conv),
            _ => wgsl::depthwise(&call, &conv),
        }
    }

    /// The variant that runs for an `x` of `shape`.
    ///
    /// # Errors
    /// If the shape does not fit the convolution.
    pub fn variant(&self, shape: Shape<impl AsRef<[usize]>>, x: Element) -> Result<super::Variant> {
        let m = shape.geometry(self.filter)?.product()[0];
        if self.filter.is_depthwise() {
            return Ok(super::Variant { inner: None, tuned: false });
        }
        let (variant, tuned) = self.chooser.choose(&self.matrix.problem(m, x));
        Ok(super::Variant { inner: Some(variant), tuned })
    }
}

impl fmt::Debug for Convolution {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Convolution");
        fields.field("group", &self.matrix).field("filter", &self.filter).finish()
    }
}

/// A convolution and its shards, from the records of a matrix with a row for each output channel.
pub fn convolution_of(
    kernel: Arc<GpuKernel>,
    target: &Target,
    conv: &Conv,
    matrix: &Matrix,
    read: Read,
) -> Result<(Convolution, Vec<Vec<u8>>)> {
    let filter = conv.filter()?;
    let (shape @ [outputs, k], n) = (filter.matrix(), filter.group_outputs());
    let given = [matrix.n, matrix.k];
    ensure!(given == shape, "the convolution has {shape:?} weights, not {given:?}");
    ensure!(!matrix.transform.is_some(), Unsupported, "a convolution cannot have a transform");
    check_sizes([("the number of output channels", outputs)])?;
    ensure!(
        k <= MAX_TAPS,
        TooLarge,
        "an output has {k} weights, but GPU kernels take at most {MAX_TAPS}"
    );

    let group = DeviceMatrix::new(kernel, target, &Matrix { n, ..matrix.clone() })?;
    let signature = &group.kernel.layout.signature;
    if signature.mode() == Mode::Quantized {
        // As for a matmul, the GPU takes only the weights that the CPU does.
        Integers::new(signature.numerics(), matrix, read).map_err(Error::new)?;
    }
    let chooser = Chooser::new(&group, &conv::fingerprint(signature))?.convolving();
    // Rows with one scale can lie in any order, and that of channels-last patches is read fastest.
    let is_reordered = signature.mode() == Mode::Quantized
        && signature.numerics().decoding.is_stored()
        && !filter.is_depthwise();
    let by_tap = |column: usize| match filter.channels_last {
        true => column,
        false => column % filter.taps() * filter.group_inputs + column / filter.taps(),
    };
    let place_by_tap = |place| matrix.column(place).map(by_tap);
    let taps = window::table(&Filter { channels_last: true, ..filter });
    let held =
        |place| if is_reordered { (place < k).then_some(place) } else { place_by_tap(place) };
    let columns =
        (0..group.places).map(|place| held(place).map_or(PADDING, |at| taps[at])).collect();
    let mut packed = group.stacked(filter.groups, columns);
    packed.keeps_segments = keeps_segments(packed.places, held);

    let panels = (filter.groups * n.div_ceil(PANEL)) as u128 * packed.panel_bytes as u128;
    let bytes = match filter.is_depthwise() {
        true => 4 * outputs as u128 * k as u128,
        false => (packed.header.len() as u128 + panels).max(4 * packed.places as u128),
    };
    let limit = packed.target.binding_bytes;
    ensure!(
        bytes <= limit as u128,
        TooLarge,
        "the weights of this convolution take {bytes} bytes, but the device binds at most {limit}"
    );
    let shards = match filter.is_depthwise() {
        true => vec![decoded(&packed.kernel, matrix, read)],
        false if is_reordered => packed.pack(&by_panel(reordered(&packed, read, place_by_tap)?))?,
        false => packed.pack(&by_panel(read))?,
    };
    Ok((Convolution { matrix: packed, chooser, filter }, shards))
}

/// Like `read`, but the code in each place has moved to the place that `destination` gives.
fn reordered<'a>(
    matrix: &DeviceMatrix,
    read: Read<'a>,
    destination: impl Fn(usize) -> Option<usize>,
) -> Result<impl Fn(usize, usize, usize, &mut [Words]) + Sync + 'a> {
    let (layout, places) = (&matrix.kernel.layout.record, matrix.places);
    let (length, mut words) = (layout.numerics().block, layout.storage());
    let destinations = Vec::from_iter((0..places).map(destination));
    let count = (matrix.groups * matrix.n).saturating_mul(places);
    let mut codes = memory::collect(std::iter::repeat_n(0_u8, count), "reordering weights")?;
    for (row, codes) in codes.chunks_mut(places).enumerate() {
        for (block, destinations) in destinations.chunks(length).enumerate() {
            read(row, block, 0, &mut words);
            let own = words.iter().flat_map(|word| word[0].to_le_bytes());
            for (to, code) in destinations.iter().zip(own) {
                to.iter().for_each(|&to| codes[to] = code);
            }
        }
    }
    Ok(move |row: usize, block: usize, lane: usize, words: &mut [Words]| {
        read(row, block, lane, words);
        let quads = codes[row * places + block * length..][..length].as_chunks::<QUAD>().0;
        words.iter_mut().zip(quads).for_each(|(word, quad)| word[lane] = u32::from_le_bytes(*quad));
    })
}

/// The weights of a depthwise convolution, as `f32[tap][channel]`. A row is too short to be smaller in any other form.
fn decoded(kernel: &GpuKernel, matrix: &Matrix, read: Read) -> Vec<u8> {
    // The epilogue applies the tensor's scale.
    let unscaled = Matrix { tensor_scale: 1.0, ..matrix.clone() };
    let weights = conv::decode(kernel.layout.numerics(), &unscaled, read);
    let by_tap = (0..matrix.k).flat_map(|tap| weights.iter().skip(tap).step_by(matrix.k));
    by_tap.flat_map(|weight| weight.to_le_bytes()).collect()
}

/// The same convolution, always with `variant`. Planning fails if that is not legal.
pub fn forced_convolution(convolution: &Convolution, variant: Variant) -> Convolution {
    Convolution { chooser: Chooser::Forced(variant), ..convolution.clone() }
}

/// The checked sizes of `conv` on an input of `shape`.
pub fn geometry(conv: &Conv, shape: &Shape<impl AsRef<[usize]>>) -> Result<conv::Geometry> {
    shape.geometry(conv.filter()?)
}
