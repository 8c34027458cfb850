//! The ways to get weights onto a device that are the same for both launchers.

/// The contents of a launcher's module `packing`, for its type of buffer.
macro_rules! packing_methods {
    ($buffer:ty) => {
        use std::fmt;

        use $crate::gpu::internal::Stacker;
        use $crate::gpu::{Experts, Matmul};
        use $crate::model::Source;
        use $crate::spec::Weights;
        use $crate::{Format, Kernel, Result, TensorScheme, Transform};

        use super::context::upload;
        use super::{Context, Packed};

        /// The experts of a layer on a device, from [`Context::pack_experts`]. Any context of that device
        /// takes them.
        pub struct PackedExperts {
            pub(super) experts: Experts,
            pub(super) shards: Vec<$buffer>,
        }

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

            /// Repacks a tensor of the shape `[experts, n, k]` one expert at a time, and copies each to the device.
            ///
            /// # Errors
            /// As [`Experts::with_weights_as`], and if the device lacks the memory.
            pub fn pack_experts<'a, K: Kernel>(
                &self,
                format: impl Into<Format<'a>>,
                bytes: &[u8],
                shape: [usize; 3],
            ) -> Result<PackedExperts> {
                Stacker::of_blocks::<K>(self, format.into(), bytes, shape)
            }

            /// Like [`pack_experts`](Self::pack_experts), from the `[n, k]` weights of each expert. It also
            /// takes a [tensor scheme](TensorScheme).
            ///
            /// # Errors
            /// As [`Experts::with_weights`], and if the device lacks the memory.
            pub fn pack_experts_from<'a, K: Kernel>(
                &self,
                experts: impl IntoIterator<Item: Weights<'a>>,
                shape: [usize; 2],
            ) -> Result<PackedExperts> {
                Stacker::of_each::<K>(self, experts.into_iter(), shape)
            }
        }

        impl PackedExperts {
            /// The stack's shape, size and variants.
            pub fn as_experts(&self) -> &Experts {
                &self.experts
            }
        }

        impl fmt::Debug for PackedExperts {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.debug_tuple("PackedExperts").field(&self.experts).finish()
            }
        }
    };
}
pub(crate) use packing_methods;
