//! What checks need of a back end.

use anyhow::Result;
use nibblesmith::affine::Storage;
use nibblesmith::gpu::{Fused, Target, Tensor};

use super::affine::Conversion;
use super::engines::Call;
use super::layers::ConvLayer;
use super::matmul::Packed;
use super::{Array, Host};

/// An open device with one queue. Only downloading must wait for it.
///
/// An error that the running kernel may have caused is a [`Failure`](crate::Failure).
pub trait Device: Sized {
    type Buffer;
    type Weights;

    fn target(&self) -> &Target;

    /// The buffer may be longer than `bytes`, and the rest is then poison.
    fn upload(&self, bytes: &[u8]) -> Result<Self::Buffer>;

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<u8>>;

    fn upload_weights(&mut self, packed: &Packed) -> Result<Self::Weights>;

    /// Queues a matmul as a program would. `operands` are those of the epilogue.
    fn multiply(
        &mut self,
        w: &Self::Weights,
        x: &Array<Self::Buffer>,
        epilogue: &impl Fuse,
        operands: &[Array<Self::Buffer>],
        y: &mut Array<Self::Buffer>,
    ) -> Result<()>;

    fn dequantize(&mut self, w: &Self::Weights, y: &mut Array<Self::Buffer>) -> Result<()>;

    /// Uploads the layer's weights, and queues its convolution.
    fn convolve(
        &mut self,
        layer: &ConvLayer,
        x: &Array<Self::Buffer>,
        epilogue: &impl Fuse,
        operands: &[Array<Self::Buffer>],
        y: &mut Array<Self::Buffer>,
    ) -> Result<()>;

    /// Uploads the call's weights, and queues it. Only several products have more than one `y`.
    fn engine_call(
        &mut self,
        call: &Call<Self::Buffer>,
        ys: &mut [Array<Self::Buffer>],
    ) -> Result<()>;

    /// Queues an affine conversion. `parameters` are nothing, scales, or scales and zero points.
    fn convert<Q: Storage>(
        &mut self,
        conversion: &Conversion<Q>,
        x: &Array<Self::Buffer>,
        parameters: &[Array<Self::Buffer>],
        y: &mut Array<Self::Buffer>,
    ) -> Result<()>;

    /// Runs what `work` queues, with no gap for the host between its kernels if the device can.
    fn at_once(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        work(self)
    }

    fn copy(&self, host: &Host) -> Result<Array<Self::Buffer>> {
        Ok(Array { buffer: self.upload(&host.buffer)?, form: host.form })
    }

    /// Downloads an output. It fails if anything was written between its rows or after them.
    fn fetch(&mut self, y: &Array<Self::Buffer>) -> Result<Host> {
        Host { buffer: self.download(&y.buffer)?, form: y.form }.unguarded()
    }

    /// Gives `call` the device's copies of `inputs` and of a guarded `y`, and fetches `y` after it.
    fn with_copies(
        &mut self,
        inputs: &[Host],
        y: Host,
        call: impl FnOnce(&mut Self, &[Array<Self::Buffer>], &mut Array<Self::Buffer>) -> Result<()>,
    ) -> Result<Host> {
        let inputs = inputs.iter().map(|host| self.copy(host)).collect::<Result<Vec<_>>>()?;
        let mut y = self.copy(&y.guarded())?;
        call(self, &inputs, &mut y)?;
        self.fetch(&y)
    }
}

/// An epilogue that is waiting for the device's copies of its operands. `()` is no epilogue.
pub trait Fuse {
    fn fuse<B: Clone>(&self, operands: &[Tensor<B>]) -> Fused<B>;
}

impl Fuse for () {
    fn fuse<B: Clone>(&self, _: &[Tensor<B>]) -> Fused<B> {
        Fused::none()
    }
}
