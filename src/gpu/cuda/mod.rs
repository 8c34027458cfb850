//! Plans for CUDA, with a module for each kernel family and for each operation.

mod conv;
mod dequantize;
mod experts;
mod finish;
mod gemv;
mod imma;
mod joint;
mod matmul;
mod mma;
mod product;
mod scaling;
mod source;
mod wgmma;

use nibblesmith_dsl::gpu::cuda::{Config, Tile};

pub(super) use self::conv::depthwise;
pub(super) use self::dequantize::dequantize;
pub(super) use self::joint::{join, variants as joint_variants};
use super::call::{Call, Operation};
use super::matrix::DeviceMatrix;
use super::{Binding, Element, Plan, Resource, Tensor};
use crate::{ErrorKind, Result};

/// The threads of every kernel but `multiply` and `route`.
const THREADS: u64 = 256;

/// `input` is the type that the activations count as.
pub(super) fn product(call: &Call, config: Config, input: Element) -> Result<Plan> {
    let addressing = match &call.operation {
        Operation::Matmul(geometry) => matmul::addressing(call, geometry),
        Operation::Experts { geometry, .. } => experts::addressing(call, geometry),
        Operation::Convolution(geometry) => conv::addressing(call, geometry),
    };
    match config.tile {
        Tile::Gemv(tile) => gemv::plan(call, &addressing, config, tile),
        Tile::Mma(tile) => mma::plan(call, &addressing, config, tile, input),
        Tile::Imma(tile) => imma::plan(call, &addressing, tile),
        Tile::Wgmma(tile) => wgmma::plan(call, &addressing, config, tile, input),
    }
}

fn panels(matrix: &DeviceMatrix) -> Binding {
    Binding::read(Resource::Weights(0), matrix.shard_bytes(0) as u64)
}

/// The panels of the matrix, and in a gated product then those of the up projection.
fn weights(call: &Call) -> impl Iterator<Item = Binding> {
    let (own, up) = (panels(call.matrix), Resource::Weights(call.matrix.shard_count()));
    [own].into_iter().chain(call.up.map(|_| Binding { resource: up, ..own }))
}

/// Whether the product is one launch. Where `x` or the sums are transformed, or routed to experts, a
/// direct tile has `prepare` ahead of it like any other.
fn is_direct(call: &Call, tile: Tile) -> bool {
    tile.is_direct()
        && matches!(call.operation, Operation::Matmul(_))
        && !call.matrix.form.transforms()
}

/// The N that tiles are counted for. The two sides of a gated product share a tile's columns,
/// unless they share the warps that divide its K.
fn counted_columns(call: &Call, tile: Tile) -> usize {
    let divides_k = matches!(tile, Tile::Mma(_)) && tile.is_direct();
    call.matrix.n * if divides_k { 1 } else { call.sides() }
}

fn x(call: &Call) -> Binding {
    Binding::read(Resource::Input(0), call.x.bytes())
}

/// `y`, then the epilogue's tensors.
fn outputs(call: &Call) -> impl Iterator<Item = Binding> {
    let operand =
        |(tensor, index): (&Tensor<()>, _)| Binding::read(Resource::Input(index), tensor.bytes());
    let y = Binding::write(Resource::Output(0), call.y.bytes());
    [y].into_iter().chain(call.tensors.iter().zip(1..).map(operand))
}

/// A size as a parameter or a dimension of a grid.
fn word(size: u64) -> Result<u32> {
    let too_large = || {
        ErrorKind::TooLarge.error(format!(
            "this product needs {size} blocks or vectors, which is beyond CUDA's 2^31 - 1"
        ))
    };
    i32::try_from(size).map(i32::cast_unsigned).map_err(|_| too_large())
}
