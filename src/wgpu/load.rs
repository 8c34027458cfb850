//! Loads the matrices of a model onto the device.

use super::context::upload;
use super::{Context, Packed, PackedExperts};
use crate::gpu::Matmul;
use crate::gpu::internal::Stacker;
use crate::model::Source;
use crate::spec::Weights;
use crate::{Kernel, Result, TensorScheme, Transform};

impl Context {
    /// Reads a matrix as [`Kernel::load`] does, repacks it on the host, and copies it to the device.
    ///
    /// # Errors
    /// As [`Matmul::load`], and if the device lacks the memory.
    pub fn load<K: Kernel>(&self, source: &impl Source, name: &str) -> Result<Packed> {
        let (matmul, shards) = Matmul::load::<K>(self.target(), source, name)?;
        upload(self, matmul, &shards)
    }

    /// Like [`load`](Self::load), for the experts that [`Kernel::load_experts`] finds. The host
    /// holds one at a time.
    pub fn load_experts<K: Kernel>(
        &self,
        source: &impl Source,
        name: &str,
    ) -> Result<PackedExperts> {
        Stacker::of_model::<K>(self, source, name)
    }

    /// Like [`pack`](Self::pack), for what [`Kernel::pack_transformed`] takes.
    pub fn pack_transformed<'a, K: Kernel>(
        &self,
        weights: impl Weights<'a>,
        transform: &Transform,
        shape: [usize; 2],
    ) -> Result<Packed> {
        let (matmul, shards) =
            Matmul::with_transformed::<K>(self.target(), weights, transform, shape)?;
        upload(self, matmul, &shards)
    }

    /// Like [`pack`](Self::pack), for any tensor scheme of a list.
    pub fn pack_tensors<'a, K: Kernel>(
        &self,
        weights: impl TensorScheme<'a>,
        shape: [usize; 2],
    ) -> Result<Packed> {
        let (matmul, shards) = Matmul::with_tensors::<K>(self.target(), weights, shape)?;
        upload(self, matmul, &shards)
    }
}
