//! The names of bodies: the parts of a source that depend on the kernel alone. A derive renders
//! them, and a plan joins some of them with what depends on the call.

use super::layout::Layout;
use super::{Backend, cuda, wgsl};

/// A body that is no family's own. Every back end has each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// Converts the element types. It is the first of every source.
    Elements,
    /// Reads and decodes the packed weights.
    Weights,
    /// The kernel `dequantize`.
    Dequantize,
    /// The functions that an epilogue may call.
    Epilogue,
    /// Takes the activations of a product from the rows of `x`.
    Rows,
    /// Finds the expert that each row chose, and has the kernel `route`, which sorts the rows.
    Experts,
    /// Finds the inputs and the output of a pixel of a convolution.
    Window,
    /// Takes the activations of a product from patches of images.
    Patches,
    /// The kernel `depthwise`.
    Depthwise,
    /// The kernel `prepare`, and what else the families of a product share.
    Product,
    /// The butterflies that a block of threads shares.
    Hadamard,
    /// Gives `prepare` the activations of a matrix whose transform changes them.
    Pretransform,
    /// The kernel that takes sums through a transform, and then through the epilogue.
    Posttransform,
    /// The kernels that follow `dequantize` if a matrix has a transform.
    Unfold,
}

impl Body {
    /// Every case.
    pub const ALL: [Self; 14] = [
        Self::Elements,
        Self::Weights,
        Self::Dequantize,
        Self::Epilogue,
        Self::Rows,
        Self::Experts,
        Self::Window,
        Self::Patches,
        Self::Depthwise,
        Self::Product,
        Self::Hadamard,
        Self::Pretransform,
        Self::Posttransform,
        Self::Unfold,
    ];

    /// Such as `cuda_weights`.
    pub fn name(self, backend: Backend) -> String {
        format!("{backend}_{self:?}").to_lowercase()
    }
}

impl Backend {
    /// The bodies that everything but a tuned variant needs. A derive renders these, and those of
    /// the lock file's winners.
    #[doc(hidden)]
    pub fn default_bodies(self, layout: &Layout) -> Vec<String> {
        let tiles = match self {
            Self::Cuda => cuda::bodies(layout),
            Self::Wgsl => wgsl::default_bodies(layout),
        };
        Body::ALL.into_iter().map(|body| body.name(self)).chain(tiles).collect()
    }
}
