#![doc = include_str!("../../docs/conv.md")]

mod call;
mod declaration;
mod depthwise;
mod direct;
mod numbers;
mod output;
mod packed;
mod patches;
mod product;
mod tiles;
mod weights;
mod winograd;

pub use declaration::Shape::{Nchw, Nhwc};
pub use declaration::{Conv, Shape};
pub use packed::{ConvKernel, Images, PackedConv};

pub(crate) mod internal {
    pub use super::tiles::Tiles;
    pub use super::weights::{Weights, has_variants, run};
}
