//! What is to be tuned: kernels, sizes and variants, and the flags that choose them.

pub mod convolution;
pub mod kernel;
pub mod selection;
pub mod shape;
pub mod shard;
pub mod size;
pub mod variant;
