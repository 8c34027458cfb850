//! What checks and timings need of a back end.

use anyhow::Result;
use nibblesmith::gpu::{Matmul, Plan, Target};

use super::array::{Array, Form};
use super::epilogues::Finish;
use super::operations::Launcher;

/// An open device with one queue. Only `download` and the timings wait for it.
///
/// An error that the running kernel may have caused is a [`Failure`](crate::target::candidate::Failure).
pub trait Device {
    type Buffer;
    type Weights;
    /// What lets [`time`](Self::time) repeat work without the host.
    type Recording;

    fn target(&self) -> &Target;

    fn launcher(&mut self) -> Launcher<'_>;

    fn upload(&mut self, bytes: &[u8]) -> Result<Self::Buffer>;

    fn download(&mut self, buffer: &Self::Buffer) -> Result<Vec<u8>>;

    fn upload_weights(&mut self, matmul: &Matmul, shards: &[Vec<u8>]) -> Result<Self::Weights>;

    /// Queues a product as a program would.
    fn multiply(
        &mut self,
        w: &Self::Weights,
        x: &Array<Self::Buffer>,
        finish: Option<&Finish<Self::Buffer>>,
        y: &mut Array<Self::Buffer>,
    ) -> Result<()>;

    fn dequantize(&mut self, w: &Self::Weights, y: &mut Array<Self::Buffer>) -> Result<()>;

    /// Queues a product with the variant of `plan`.
    ///
    /// # Safety
    /// The plan has no epilogue, and is for the kernel and the shape of `w`.
    unsafe fn run(
        &mut self,
        plan: &Plan,
        w: &Self::Weights,
        x: &Array<Self::Buffer>,
        y: &mut Array<Self::Buffer>,
    ) -> Result<()>;

    /// Runs what `work` queues once, with no gap for the host between its kernels.
    fn at_once(&mut self, work: impl FnMut(&mut Self) -> Result<()>) -> Result<()>;

    /// The device's microseconds for `repeats` times what `work` queues, which has run before.
    /// A `recording` is only ever used for the same work.
    fn time(
        &mut self,
        recording: &mut Option<Self::Recording>,
        repeats: Repeats,
        work: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<f64>;

    /// The same for copying a whole buffer.
    fn time_copy(
        &mut self,
        from: &Self::Buffer,
        to: &mut Self::Buffer,
        repeats: Repeats,
    ) -> Result<f64>;

    fn array(&mut self, form: Form, values: &[f32]) -> Result<Array<Self::Buffer>> {
        Ok(Array { buffer: self.upload(&form.encode(values))?, form })
    }

    fn poisoned(&mut self, form: Form) -> Result<Array<Self::Buffer>> {
        Ok(Array { buffer: self.upload(&form.poison())?, form })
    }
}

#[derive(Clone, Copy)]
pub struct Repeats {
    /// These keep the device busy while the host queues the others.
    pub untimed: usize,
    pub timed: usize,
}
