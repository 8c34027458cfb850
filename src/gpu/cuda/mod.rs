//! Plans for CUDA.

mod source;

use nibblesmith_dsl::gpu::cuda::Config;
use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::ir::conv;
use nibblesmith_dsl::ir::record::PANEL;

use super::call::Call;
use super::matmul::problem;
use super::{Binding, Dispatch, Matmul, Plan, Resource, Tensor, window};
use crate::values::rows::Geometry;
use crate::{ErrorKind, Result};

/// More rows than fit this much scratch are multiplied in batches.
const PREPARED_BYTES: u64 = 64 << 20;

/// The threads of `prepare`, `depthwise` and `dequantize`.
const THREADS: u64 = 256;

/// CUDA's limit on a grid's z, which counts groups.
const MAX_GROUPS: u64 = 65535;

/// The outputs of one launch of `depthwise`, which counts them in 32 bits.
const DEPTHWISE_OUTPUTS: usize = 1 << 30;

pub(super) fn product(matmul: &Matmul, config: Config, call: &Call) -> Result<Plan> {
    let (layout, tile, n, k) = (&matmul.kernel.layout, config.tile, matmul.n, matmul.places);
    let Geometry { m, x_stride, y_stride } = call.geometry;
    let input = problem(matmul, m, call.x.element).input;
    let program = source::product(matmul, tile, input, call)?;
    let mut plan = Plan { program, dispatches: Vec::new(), scratch_bytes: 0 };
    if n == 0 {
        return Ok(plan);
    }
    let chunks = k.div_ceil(layout.chunk);
    let (slice_chunks, slices) = config.slices(chunks);
    let row_bytes =
        chunks as u64 * (tile.prepared_bytes(layout, input) / tile.interleaved_rows()) as u64;
    let tile_bytes = (tile.rows * tile.block_panels() * PANEL * size_of::<f32>()) as u64;
    let sums_bytes =
        if slices > 1 { tile.count(1, n) as u64 * slices as u64 * tile_bytes } else { 0 };
    let budget = if call.conv.is_some() { matmul.target.patch_bytes } else { PREPARED_BYTES };
    let batch_tiles = (budget / (row_bytes * tile.rows as u64 + sums_bytes).max(1 << 10)).max(1);
    let batch_groups = batch_tiles.min(MAX_GROUPS).min(matmul.groups as u64) as usize;
    let batch = batch_tiles as usize / batch_groups * tile.rows;
    let (window, vectors) =
        (call.conv.as_ref().map(window::words), |bytes| bytes / VECTOR_BYTES as u64);

    let starts = (0..m).step_by(batch).flat_map(|first_row| {
        (0..matmul.groups).step_by(batch_groups).map(move |first_group| (first_row, first_group))
    });
    for (first_row, first_group) in starts {
        let (rows, groups) =
            (batch.min(m - first_row), batch_groups.min(matmul.groups - first_group));
        let (padded_rows, tiles) =
            (rows.next_multiple_of(tile.rows) as u64, tile.count(rows, n) as u64);
        // A group's scratch: prepared activations, each slice's sums, and a count of finished
        // slices a tile.
        let sums_at = (padded_rows * row_bytes).next_multiple_of(256);
        let counts_at = sums_at + padded_rows / tile.rows as u64 * sums_bytes;
        let counts = if slices > 1 { tiles } else { 0 };
        let group_bytes = (counts_at + 4 * counts).max(1).next_multiple_of(VECTOR_BYTES as u64);
        let scratch = Binding::write(Resource::Scratch, groups as u64 * group_bytes);
        plan.scratch_bytes = plan.scratch_bytes.max(scratch.bytes);

        let sizes = [rows, n, k, first_row, x_stride, y_stride, chunks, slice_chunks];
        let places = [matmul.panel_bytes as u64, sums_at, counts_at].map(vectors);
        let mut parameters =
            words(sizes.map(|size| size as u64).into_iter().chain(places).chain([counts]))?;
        if let Some(window) = &window {
            let group_weights = n.div_ceil(PANEL) as u64 * matmul.panel_bytes as u64;
            parameters.extend(words([
                first_group as u64,
                vectors(group_weights),
                vectors(group_bytes),
            ])?);
            parameters.extend(window);
        }
        parameters.extend(call.scalar_words());

        let quads = padded_rows * (chunks * layout.chunk / 4) as u64;
        plan.dispatches.push(Dispatch {
            entry: "prepare",
            grid: [word(quads.div_ceil(THREADS).max(1))?, 1, groups as u32],
            threads: THREADS as u32,
            shared_bytes: 0,
            bindings: [x(call), scratch].into_iter().chain(matmul.table()).collect(),
            parameters: parameters.clone(),
        });
        plan.dispatches.push(Dispatch {
            entry: "multiply",
            grid: [word(tiles)?, slices as u32, groups as u32],
            threads: 32 * tile.warps as u32,
            shared_bytes: tile.shared_bytes(layout, input) as u32,
            bindings: [panels(matmul), scratch].into_iter().chain(outputs(call)).collect(),
            parameters,
        });
    }
    Ok(plan)
}

pub(super) fn depthwise(matmul: &Matmul, conv: &conv::Geometry, call: &Call) -> Result<Plan> {
    let (m, [n, k]) = (call.geometry.m, conv.filter.matrix());
    let weights = Binding::read(Resource::Weights(0), 4 * n as u64 * k as u64);
    let batch = DEPTHWISE_OUTPUTS / n;
    let dispatch = |first_row: usize| {
        let rows = batch.min(m - first_row);
        // It has no use for what a product has between these and the window.
        let mut parameters = vec![rows as u32, n as u32, k as u32, first_row as u32];
        parameters
            .extend([0; 11].into_iter().chain(window::words(conv)).chain(call.scalar_words()));
        Dispatch {
            entry: "depthwise",
            grid: [(rows as u64 * n as u64).div_ceil(THREADS) as u32, 1, 1],
            threads: THREADS as u32,
            shared_bytes: 0,
            bindings: [weights, x(call)].into_iter().chain(outputs(call)).collect(),
            parameters,
        }
    };
    let dispatches = (0..m).step_by(batch).map(dispatch).collect();
    Ok(Plan { program: source::depthwise(matmul, call)?, dispatches, scratch_bytes: 0 })
}

pub(super) fn dequantize(matmul: &Matmul, y: &Tensor<()>, stride: usize) -> Result<Plan> {
    let (n, k) = (matmul.n, matmul.places);
    let chunks = k.div_ceil(matmul.kernel.layout.chunk);
    // Four threads for each chunk of a row.
    let threads = n.next_multiple_of(PANEL) as u64 * chunks as u64 * 4;
    let sizes = [n, k, stride, chunks, matmul.panel_bytes / VECTOR_BYTES];
    let mut parameters = words(sizes.map(|size| size as u64))?;
    parameters.extend(matmul.gain.map(f32::to_bits));
    let output = Binding::write(Resource::Output(0), y.bytes());
    let dispatch = Dispatch {
        entry: "dequantize",
        grid: [word(threads.div_ceil(THREADS))?, 1, 1],
        threads: THREADS as u32,
        shared_bytes: 0,
        bindings: [panels(matmul), output].into_iter().chain(matmul.table()).collect(),
        parameters,
    };
    let dispatches = if threads == 0 { Vec::new() } else { vec![dispatch] };
    Ok(Plan { program: source::dequantize(matmul, y.element)?, dispatches, scratch_bytes: 0 })
}

fn panels(matmul: &Matmul) -> Binding {
    Binding::read(Resource::Weights(0), matmul.bytes_of(matmul.n) as u64)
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

fn words(sizes: impl IntoIterator<Item = u64>) -> Result<Vec<u32>> {
    sizes.into_iter().map(word).collect()
}

fn word(size: u64) -> Result<u32> {
    let too_large = || {
        ErrorKind::TooLarge.error(format!(
            "this product needs {size} blocks or vectors, which is beyond CUDA's 2^31 - 1"
        ))
    };
    i32::try_from(size).map(i32::cast_unsigned).map_err(|_| too_large())
}
