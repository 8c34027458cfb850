//! The launch parameters of affine quantization.

use crate::gpu::{Backend, parameters};

pub(super) mod cuda {
    crate::gpu::parameters::parameters! {
        struct Parameters {
            count: u64,
            /// The values themselves, or else what to add to an index to find them in their buffers.
            scale: u64,
            zero: u64,
            /// The least and the greatest code.
            low: i64,
            high: i64,
            /// The innermost axis first.
            axes: Vec<Axis>,
        }

        struct Axis { length: u64, block: u64, stride: u64 }
    }
}

pub(super) mod wgsl {
    crate::gpu::parameters::parameters! {
        struct Parameters {
            /// The elements of this dispatch. The first is at the start of both bindings.
            first: u32,
            count: u32,
            /// The values themselves, or else what to add to an index to find them in their bindings.
            scale: u32,
            zero: u32,
            /// The least and the greatest code.
            low: u32,
            high: u32,
            /// Each axis's length, block and stride, the innermost first.
            axes: Vec<[u32; 4]>,
        }
    }
}

/// The source of the struct `Parameters`, for a tiling of `rank` axes.
pub(super) fn definitions(backend: Backend, rank: usize) -> String {
    let axes = rank.max(1);
    if backend == Backend::Cuda {
        let table = cuda::Parameters { axes: vec![Default::default(); axes], ..Default::default() };
        return parameters::definitions(backend, &[&table]);
    }
    let table = wgsl::Parameters { axes: vec![[0; 4]; axes], ..Default::default() };
    parameters::definitions(backend, &[&table])
}
