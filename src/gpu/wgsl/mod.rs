//! Plans for WGSL. What exceeds a binding is cut up: weights into shards, and rows into batches.

mod access;
mod conv;
mod matrix;
mod source;
mod stages;

use std::ops::Range;

use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::gpu::wgsl::Config;
use nibblesmith_dsl::ir::record::PANEL;

pub(super) use self::conv::depthwise;
use self::matrix::Matrix;
use self::stages::Stages;
use super::call::Call;
use super::{Binding, Dispatch, Matmul, Plan, Resource, Tensor};
use crate::Result;
use crate::sys::error::ensure;
use crate::values::epilogue::runtime::Extent;
use crate::values::rows::Geometry;

/// More rows than fit this much scratch are multiplied in batches.
const SCRATCH_BYTES: u64 = 64 << 20;

/// WebGPU's default limit on each dimension of a grid.
const MAX_GRID: u64 = 65535;

/// Those of `multiply`, besides the epilogue's: the weights, two parts of scratch, and `y`.
const PRODUCT_BINDINGS: usize = 4;

/// Those of `depthwise`: the weights, `x` and `y`.
const DEPTHWISE_BINDINGS: usize = 3;

pub(super) fn product(matmul: &Matmul, config: Config, call: &Call) -> Result<Plan> {
    check_bindings(matmul, PRODUCT_BINDINGS, call)?;
    let program = source::product(matmul, config.tile, call)?;
    let plan = Plan { program, dispatches: Vec::new(), scratch_bytes: 0 };
    if matmul.n == 0 || call.geometry.m == 0 {
        return Ok(plan);
    }
    let mut stages = Stages::new(matmul, config, call, plan)?;
    match &call.conv {
        Some(geometry) => conv::passes(&mut stages, geometry)?,
        None => batches_of_rows(&mut stages)?,
    }
    Ok(stages.plan)
}

fn batches_of_rows(stages: &mut Stages) -> Result<()> {
    let (matmul, call) = (stages.matmul, stages.call);
    let (Geometry { m, x_stride, y_stride }, n) = (call.geometry, matmul.n);
    let limit = matmul.target.binding_bytes as u64;
    let x = Matrix::new("x", Resource::Input(0), &call.x, [x_stride, 1]);
    let outputs = outputs(call, [y_stride, 1], |extent| match extent {
        Extent::PerRow => [1, 0],
        Extent::PerColumn => [0, 1],
        _ => [n, 1],
    });
    let mut batch = stages.rows_within(SCRATCH_BYTES).min(x.rows_within(limit, matmul.k)?);
    for matrix in &outputs {
        batch = batch.min(matrix.rows_within(limit, stages.widest)?);
    }
    for rows in batches(0..m, stages.whole_tiles(batch, m)) {
        if matmul.k > 0 {
            let (x, x_at) = x.window(&rows, &(0..matmul.k));
            let sizes = [rows.len(), matmul.places, x_at, x_stride, stages.row_spans];
            stages.prepare(rows.len(), x, words(sizes));
        }
        for (index, shard) in matmul.shards().enumerate() {
            let windows = outputs.iter().map(|matrix| matrix.window(&rows, &shard));
            stages.multiply([rows.len(), 1], (index, &shard), windows, Vec::new());
        }
    }
    Ok(())
}

fn check_bindings(matmul: &Matmul, own: usize, call: &Call) -> Result<()> {
    let (tensors, most) = (call.tensors.len(), matmul.target.bindings);
    ensure!(
        own + tensors <= most,
        TooLarge,
        "an epilogue with {tensors} tensors needs {} storage buffers, but the device binds at most \
         {most}",
        own + tensors
    );
    Ok(())
}

pub(super) fn dequantize(matmul: &Matmul, y: &Tensor<()>, stride: usize) -> Result<Plan> {
    let program = source::dequantize(matmul, y.element)?;
    let (mut plan, k) = (Plan { program, dispatches: Vec::new(), scratch_bytes: 0 }, matmul.places);
    if matmul.n == 0 || k == 0 {
        return Ok(plan);
    }
    let y = Matrix::new("y", Resource::Output(0), y, [stride, 1]);
    let batch = y.rows_within(matmul.target.binding_bytes as u64, matmul.k)?;
    for (index, shard) in matmul.shards().enumerate() {
        for rows in batches(shard.clone(), batch) {
            let ((y, y_at), first) = (y.window(&rows, &(0..matmul.k)), rows.start - shard.start);
            let panel_vectors = matmul.panel_bytes / VECTOR_BYTES;
            let mut parameters = words([first, rows.len(), k, panel_vectors, y_at, stride, 0]);
            parameters.extend(matmul.gain.map(f32::to_bits));
            plan.dispatches.push(dispatch(
                "dequantize",
                rows.len().div_ceil(PANEL) as u64 * k.div_ceil(128) as u64,
                128,
                [weights(matmul, index, &shard), y].into_iter().chain(matmul.table()).collect(),
                parameters,
            ));
        }
    }
    Ok(plan)
}

/// At least `workgroups`, folded into two dimensions. `workgroup_number` unfolds them.
pub(crate) fn grid(workgroups: u64) -> [u32; 3] {
    let folds = workgroups.div_ceil(MAX_GRID).max(1);
    [workgroups.div_ceil(folds) as u32, folds as u32, 1]
}

fn dispatch(
    entry: &'static str,
    workgroups: u64,
    threads: usize,
    bindings: Vec<Binding>,
    mut parameters: Vec<u32>,
) -> Dispatch {
    // A struct with vectors in it is padded like this.
    parameters.resize(parameters.len().next_multiple_of(4), 0);
    let (grid, threads) = (grid(workgroups), threads as u32);
    Dispatch { entry, grid, threads, shared_bytes: 0, bindings, parameters }
}

/// `y` and the epilogue's tensors, as matrices with these strides.
fn outputs(
    call: &Call,
    y_strides: [usize; 2],
    strides: impl Fn(Extent) -> [usize; 2],
) -> Vec<Matrix> {
    let operands = call.splice.tensors().zip(&call.tensors).zip(1..);
    let operands = operands.map(|(((_, name, extent, _), tensor), index)| {
        Matrix::new(name, Resource::Input(index), tensor, strides(extent))
    });
    [Matrix::new("y", Resource::Output(0), &call.y, y_strides)]
        .into_iter()
        .chain(operands)
        .collect()
}

fn weights(matmul: &Matmul, index: usize, shard: &Range<usize>) -> Binding {
    let bytes = matmul.header.len() + matmul.bytes_of(shard.len());
    Binding::read(Resource::Weights(index), bytes.max(VECTOR_BYTES) as u64)
}

fn batches(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(size).map(move |first| first..rows.end.min(first.saturating_add(size)))
}

/// Sizes are at most 2^30, and places lie within a binding.
fn words<const N: usize>(sizes: [usize; N]) -> Vec<u32> {
    sizes.map(|size| size as u32).into()
}
