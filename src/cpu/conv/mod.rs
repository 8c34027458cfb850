//! Convolutions on the CPU.

mod call;
mod codes;
mod depthwise;
mod direct;
mod in_place;
mod job;
mod numbers;
mod output;
mod packed;
mod patches;
mod product;
mod tiles;
mod weights;
mod winograd;

pub use packed::{Images, PackedConv};

pub(crate) mod internal {
    pub use super::tiles::Tiles;
    pub use super::weights::{Weights, has_variants, run};
}
