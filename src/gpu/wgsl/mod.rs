//! Plans for WGSL, with a module for each kernel family and for each operation. What exceeds a
//! binding is cut up: weights into shards, and rows into batches.

mod access;
mod conv;
mod dequantize;
mod experts;
mod gemv;
mod joint;
mod link;
mod matmul;
mod product;
mod source;
mod view;

use std::ops::Range;

use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::gpu::wgsl::Config;

pub(super) use self::conv::depthwise;
pub(super) use self::dequantize::dequantize;
pub(super) use self::joint::{join, variants as joint_variants};
use self::view::View;
use super::call::{Call, Operation};
use super::matrix::DeviceMatrix;
use super::parameters::Table;
use super::{Backend, Binding, Dispatch, Plan, Resource};
use crate::Result;
use crate::sys::error::ensure;
use crate::values::epilogue::runtime::Extent;

/// WebGPU's default limit on each dimension of a grid.
const MAX_GRID: u64 = 65535;

pub(super) fn product(call: &Call, config: Config) -> Result<Plan> {
    match &call.operation {
        Operation::Matmul(geometry) => matmul::plan(call, config, geometry),
        Operation::Experts { geometry, each } => experts::plan(call, config, geometry, *each),
        Operation::Convolution(geometry) => conv::plan(call, config, geometry),
    }
}

/// Checks that the epilogue's tensors can be bound beside the `own` buffers of a kernel.
fn check_bindings(call: &Call, own: usize) -> Result<()> {
    let (tensors, most) = (call.tensors.len(), call.matrix.target.bindings);
    ensure!(
        own + tensors <= most,
        TooLarge,
        "an epilogue with {tensors} tensors needs {} storage buffers, but the device binds at most \
         {most}",
        own + tensors
    );
    Ok(())
}

/// At least `workgroups`, folded into two dimensions. `workgroup_number` unfolds them.
fn grid(workgroups: u64) -> [u32; 3] {
    let folds = workgroups.div_ceil(MAX_GRID).max(1);
    [workgroups.div_ceil(folds) as u32, folds as u32, 1]
}

fn dispatch(
    entry: &'static str,
    workgroups: u64,
    threads: usize,
    bindings: Vec<Binding>,
    parameters: &impl Table,
) -> Dispatch {
    // A uniform buffer is whole vectors.
    let mut parameters = parameters.words(Backend::Wgsl);
    parameters.resize(parameters.len().next_multiple_of(4), 0);
    let (grid, threads) = (grid(workgroups), threads as u32);
    Dispatch { entry, grid, threads, shared_bytes: 0, bindings, parameters }
}

/// `y` and the epilogue's tensors, as views with these strides.
fn outputs(
    call: &Call,
    y_strides: [usize; 2],
    strides: impl Fn(Extent) -> [usize; 2],
) -> Vec<View> {
    let operands = call.splice.tensors().zip(&call.tensors).zip(1..);
    let operands = operands.map(|(((_, name, extent, _), tensor), index)| {
        View::new(name, Resource::Input(index), tensor, strides(extent))
    });
    [View::new("y", Resource::Output(0), &call.y, y_strides)].into_iter().chain(operands).collect()
}

fn weights(matrix: &DeviceMatrix, index: usize) -> Binding {
    Binding::read(Resource::Weights(index), matrix.shard_bytes(index).max(VECTOR_BYTES) as u64)
}

fn batches(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(size).map(move |first| first..rows.end.min(first.saturating_add(size)))
}
