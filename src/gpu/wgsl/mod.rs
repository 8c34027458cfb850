//! Plans for WGSL. What exceeds a binding is cut up: weights into shards, and rows into batches.

mod source;
mod window;

use std::ops::Range;

use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::gpu::wgsl::{Config, STRIDE, span, span_bytes};
use nibblesmith_dsl::panel::PANEL;

use self::window::{ALIGNMENT, Matrix};
use super::matmul::Call;
use super::{Binding, Dispatch, Matmul, Plan, Resource, Tensor};
use crate::Result;
use crate::epilogue::runtime::Extent;
use crate::error::ensure;
use crate::rows::Geometry;

/// More rows than fit this much scratch are multiplied in batches.
const SCRATCH_BYTES: u64 = 64 << 20;

/// WebGPU's default limit on each dimension of a grid.
const MAX_GRID: u64 = 65535;

/// No binding is empty. This holds a span of any kind.
const LEAST_SCRATCH: u64 = 128;

/// Those of `multiply`, besides the epilogue's: the weights, two parts of scratch, and `y`.
const OWN_BINDINGS: usize = 4;

pub(super) fn matmul(matmul: &Matmul, config: Config, call: &Call) -> Result<Plan> {
    let (layout, target, n, k) = (&matmul.kernel.layout, &matmul.target, matmul.n, matmul.places);
    let (Geometry { m, x_stride, y_stride }, limit) = (call.geometry, target.binding_bytes as u64);
    ensure!(
        OWN_BINDINGS + call.tensors.len() <= target.bindings,
        "an epilogue with {} tensors needs {} storage buffers, but the device binds at most {}",
        call.tensors.len(),
        OWN_BINDINGS + call.tensors.len(),
        target.bindings
    );
    let program = source::matmul(matmul, config.tile, call)?;
    let mut plan = Plan { program, dispatches: Vec::new(), scratch_bytes: 0 };
    let Some(widest) = matmul.shards().next().map(|shard| shard.len()).filter(|_| m > 0) else {
        return Ok(plan);
    };

    let x = Matrix::new("x", Resource::Input(0), &call.x, [x_stride, 1]);
    let y = Matrix::new("y", Resource::Output(0), &call.y, [y_stride, 1]);
    let outputs: Vec<Matrix> = [y].into_iter().chain(operands(call, n)).collect();
    let (slice_k, slices) = config.slices(k);
    let row_spans = k.next_multiple_of(STRIDE) / span(layout);
    let prepared_bytes = row_spans as u64 * span_bytes(layout) as u64;
    let sums_bytes = if slices > 1 { 4 * slices as u64 * widest as u64 } else { 0 };
    let row_bytes = prepared_bytes.max(sums_bytes).max(1);
    ensure!(
        row_bytes <= limit,
        "a row of k = {k} needs {row_bytes} bytes of scratch, but the device binds at most {limit}"
    );
    let mut batch = (limit.min(SCRATCH_BYTES) / row_bytes).max(1) as usize;
    batch = batch.min(x.rows_within(limit, matmul.k)?);
    for matrix in &outputs {
        batch = batch.min(matrix.rows_within(limit, widest)?);
    }
    let [tile_rows, _] = config.tile.shape();
    if tile_rows < batch && batch < m {
        batch -= batch % tile_rows;
    }

    for rows in batches(0..m, batch) {
        let scratch = |bytes: u64| {
            Binding::write(Resource::Scratch, (rows.len() as u64 * bytes).max(LEAST_SCRATCH))
        };
        let prepared = scratch(prepared_bytes);
        let offset = prepared.bytes.next_multiple_of(ALIGNMENT);
        let sums = Binding { offset, ..scratch(sums_bytes) };
        plan.scratch_bytes = plan.scratch_bytes.max(sums.offset + sums.bytes);
        if k > 0 {
            let (x, x_at) = x.window(&rows, &(0..matmul.k));
            let parts = rows.len() as u64 * k.div_ceil(256) as u64;
            let parameters = words([rows.len(), k, x_at, x_stride, row_spans]);
            let bindings = [x, prepared].into_iter().chain(matmul.table()).collect();
            plan.dispatches.push(dispatch("prepare", parts, 64, bindings, parameters));
        }
        for (index, shard) in matmul.shards().enumerate() {
            let mut bindings = vec![weights(matmul, index, &shard), prepared, sums];
            let (m, panel_vectors) = (rows.len(), matmul.panel_bytes / VECTOR_BYTES);
            let mut parameters =
                words([m, shard.len(), k, n, y_stride, row_spans, panel_vectors, slice_k, slices]);
            for (binding, at) in outputs.iter().map(|matrix| matrix.window(&rows, &shard)) {
                bindings.push(binding);
                parameters.push(at as u32);
            }
            parameters.extend(call.scalars.iter().chain(&matmul.gain));
            let (tiles, threads) = (config.tile.count(m, shard.len()), config.tile.threads());
            let mut multiply = dispatch("multiply", tiles as u64, threads, bindings, parameters);
            multiply.grid[2] = slices as u32;
            let finish = (slices != 1).then(|| Dispatch {
                entry: "finish",
                grid: grid((m as u64 * shard.len() as u64).div_ceil(128)),
                threads: 128,
                ..multiply.clone()
            });
            plan.dispatches.extend((slices > 0).then_some(multiply).into_iter().chain(finish));
        }
    }
    Ok(plan)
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
            parameters.extend(matmul.gain);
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
    parameters: Vec<u32>,
) -> Dispatch {
    let (grid, threads) = (grid(workgroups), threads as u32);
    Dispatch { entry, grid, threads, shared_bytes: 0, bindings, parameters }
}

/// The epilogue's tensors, as matrices of the output's shape.
fn operands(call: &Call, n: usize) -> impl Iterator<Item = Matrix> {
    let present = call.splice.operands().filter(|operand| operand.3.is_some());
    let strides = present.filter_map(move |(_, name, extent, _)| match extent {
        Extent::Scalar => None,
        Extent::PerRow => Some((name, [1, 0])),
        Extent::PerColumn => Some((name, [0, 1])),
        Extent::PerElement => Some((name, [n, 1])),
    });
    strides.zip(&call.tensors).zip(1..).map(|(((name, strides), tensor), index)| {
        Matrix::new(name, Resource::Input(index), tensor, strides)
    })
}

fn weights(matmul: &Matmul, index: usize, shard: &Range<usize>) -> Binding {
    let bytes = matmul.header.len() + shard.len().div_ceil(PANEL) * matmul.panel_bytes;
    Binding::read(Resource::Weights(index), bytes.max(VECTOR_BYTES) as u64)
}

fn batches(rows: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(size).map(move |first| first..rows.end.min(first.saturating_add(size)))
}

/// Sizes are at most 2^30, and places lie within a binding.
fn words<const N: usize>(sizes: [usize; N]) -> Vec<u32> {
    sizes.map(|size| size as u32).into()
}
