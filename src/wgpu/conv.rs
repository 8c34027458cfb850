//! Convolutions on device buffers.

use std::fmt;

use wgpu::{Buffer, BufferSlice};

use super::context::{argument, copy_shards, inputs};
use super::{Context, Recorder};
use crate::gpu::{Convolution, Fused, Tensor};
use crate::kernel::ConvKernel;
use crate::values::conv::{Conv, Shape};
use crate::{Format, Result};

/// A convolution's weights on a device, from [`Context::pack_conv`]. Any context of that device
/// takes it.
pub struct PackedConv {
    convolution: Convolution,
    shards: Vec<Buffer>,
}

impl Context {
    /// Repacks the weights of `conv` on the host, and queues their copy to the device.
    ///
    /// # Errors
    /// As [`Convolution::with_weights`], and if the device lacks the memory.
    pub fn pack_conv<K: ConvKernel>(
        &self,
        weights: K::Weights<'_>,
        conv: Conv,
    ) -> Result<PackedConv> {
        let (convolution, shards) = Convolution::with_weights::<K>(self.target(), weights, conv)?;
        upload_conv(self, convolution, &shards)
    }

    /// Like [`pack_conv`](Self::pack_conv), for the scheme that `format` picks, as in
    /// [`ConvKernel::pack_as`].
    pub fn pack_conv_as<'a, K: ConvKernel>(
        &self,
        format: impl Into<Format<'a>>,
        bytes: &[u8],
        conv: Conv,
    ) -> Result<PackedConv> {
        let (convolution, shards) =
            Convolution::with_weights_as::<K>(format, self.target(), bytes, conv)?;
        upload_conv(self, convolution, &shards)
    }

    /// Records the convolution of `x`, which has `shape`.
    ///
    /// # Errors
    /// As [`Convolution::plan`], if a buffer cannot be bound, or if the device fails. Nothing is
    /// recorded then.
    pub fn conv(
        &mut self,
        commands: &mut impl Recorder,
        w: &PackedConv,
        x: Tensor<BufferSlice>,
        shape: Shape<impl AsRef<[usize]>>,
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        self.conv_with(commands, w, x, shape, Fused::none(), y)
    }

    /// Like [`conv`](Self::conv), passing each sum through `epilogue` on its way to `y`.
    pub fn conv_with<'a>(
        &mut self,
        commands: &mut impl Recorder,
        w: &PackedConv,
        x: Tensor<BufferSlice<'a>>,
        shape: Shape<impl AsRef<[usize]>>,
        epilogue: Fused<BufferSlice<'a>>,
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        let plan = w.convolution.plan(&x, shape, &epilogue, &y)?;
        self.launch(commands, &plan, &w.shards, &inputs(&x, [&epilogue]), &[argument("y", &y)])
    }
}

impl PackedConv {
    /// The convolution's size and variants.
    pub fn as_convolution(&self) -> &Convolution {
        &self.convolution
    }
}

impl fmt::Debug for PackedConv {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("PackedConv").field(&self.convolution).finish()
    }
}

/// Copies what was packed with `convolution` to the device.
pub fn upload_conv(
    context: &Context,
    convolution: Convolution,
    shards: &[Vec<u8>],
) -> Result<PackedConv> {
    Ok(PackedConv { convolution, shards: copy_shards(context, shards)? })
}
