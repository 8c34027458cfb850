//! A product's launches for each batch of rows: `prepare` unless it is direct, and a family's `multiply`.

use std::sync::Arc;

use nibblesmith_dsl::gpu::cuda::{Config, SharedBook};
use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::gpu::{Arithmetic, Body};

use super::experts::{self, Routing};
use super::source::Macros;
use super::{THREADS, counted_columns, finish, is_direct, outputs, scaling, weights, word, x};
use crate::Result;
use crate::gpu::call::{Call, Operation};
use crate::gpu::kernel::ProgramKey;
use crate::gpu::parameters::{Named, Table, parameters};
use crate::gpu::plan::Program;
use crate::gpu::window::Window;
use crate::gpu::{Backend, Binding, Dispatch, Plan, Resource};

/// CUDA's limit on a grid's z, which counts groups.
pub(super) const MAX_GROUPS: u64 = 65535;

parameters! {
    struct Parameters<'a> {
        /// The rows of this batch.
        m: u32,
        n: u32,
        k: u32,
        /// Where the batch starts among all rows.
        first_row: u32,
        x_stride: u32,
        y_stride: u32,
        /// The row that y starts with. For `multiply` y is scratch, if a transform follows.
        first_y_row: Option<u32>,
        /// The chunks of a row, and those that one block takes.
        chunks: u32,
        slice_chunks: u32,
        /// The size of a panel. A vector is 16 bytes.
        panel_vectors: u32,
        /// Split-K keeps the slices' sums, and `counts` counts of finished slices, at these vectors of scratch.
        sums_at: u32,
        counts_at: u32,
        counts: u32,
        /// Whether each 16 places are padding, or neighbouring codes at a multiple of 16 in x.
        whole_segments: Option<u32>,
        groups: Option<Groups>,
        routing: Option<Routing>,
        window: Option<Window>,
        scalars: &'a [Named<f32>],
    }

    /// The groups of one launch, whose grid has one for each z.
    struct Groups {
        first: u32,
        /// The sizes of each group's weights and scratch.
        weight_vectors: u32,
        scratch_vectors: u32,
    }
}

/// What an operation tells the kernel families.
pub(super) struct Addressing<'a> {
    /// The bodies that find its activations and its outputs.
    pub bodies: &'static [Body],
    /// The scratch that one batch may take, unless a single tile needs more.
    pub scratch_bytes: u64,
    /// The operation's own parameters. The others are zero.
    pub parameters: Parameters<'a>,
}

/// What a family tells of its kernel `multiply`.
pub(super) struct Multiply<'a> {
    pub config: Config,
    /// The size of one row's prepared activations for a chunk.
    pub prepared_row_bytes: usize,
    /// The dynamic shared memory of a block. A family leaves out the codebooks, which follow its own.
    pub shared_bytes: usize,
    /// Gives the constants that only this family's body reads.
    pub macros: &'a dyn Fn() -> Macros,
}

pub(super) fn prepare_and_multiply(
    call: &Call,
    addressing: &Addressing,
    multiply: &Multiply,
) -> Result<Plan> {
    let (matrix, m, config) = (call.matrix, call.m, multiply.config);
    let (layout, tile, n) = (&matrix.kernel.layout, config.tile.family(), matrix.n);
    let books = config.tile.shared_books(&matrix.problem(m, call.x.element));
    let multiply = &Multiply {
        shared_bytes: multiply.shared_bytes + books.iter().map(SharedBook::bytes).sum::<usize>(),
        macros: &|| scaling::shared_books((multiply.macros)(), layout, &books),
        ..*multiply
    };
    let program = program(call, addressing, multiply)?;
    let mut plan = Plan { program, dispatches: Vec::new(), scratch_bytes: 0 };
    if n == 0 {
        return Ok(plan);
    }
    if let Operation::Experts { each, .. } = call.operation {
        return experts::launches(call, each, addressing, multiply, plan);
    }
    let (weight_rows, is_direct) =
        (counted_columns(call, config.tile), is_direct(call, config.tile));
    let ([tile_rows, tile_columns], chunks) = (tile.shape(), matrix.places.div_ceil(layout.chunk));
    let (slice_chunks, slices) = config.slices(chunks);
    let row_bytes = if is_direct { 0 } else { chunks as u64 * multiply.prepared_row_bytes as u64 };
    let tile_bytes = (tile_rows * tile_columns * size_of::<f32>()) as u64;
    let sums_bytes =
        if slices > 1 { tile.count(1, weight_rows) as u64 * slices as u64 * tile_bytes } else { 0 };
    let batch_tiles = (addressing.scratch_bytes
        / ((row_bytes + finish::row_bytes(call)) * tile_rows as u64 + sums_bytes).max(1 << 10))
    .max(1);
    let batch_groups = batch_tiles.min(MAX_GROUPS).min(matrix.groups as u64) as usize;
    let batch = batch_tiles as usize / batch_groups * tile_rows;
    let vectors = |bytes| word(bytes / VECTOR_BYTES as u64);

    let starts = (0..m).step_by(batch).flat_map(|first_row| {
        (0..matrix.groups).step_by(batch_groups).map(move |first_group| (first_row, first_group))
    });
    for (first_row, first_group) in starts {
        let (rows, groups) =
            (batch.min(m - first_row), batch_groups.min(matrix.groups - first_group));
        let (padded_rows, tiles) =
            (rows.next_multiple_of(tile_rows) as u64, tile.count(rows, weight_rows) as u64);
        // A group's scratch: prepared activations, each slice's sums, and for each tile a
        // count of finished slices.
        let sums_at = (padded_rows * row_bytes).next_multiple_of(256);
        let counts_at = sums_at + padded_rows / tile_rows as u64 * sums_bytes;
        let counts = if slices > 1 { tiles } else { 0 };
        let group_bytes = (counts_at + 4 * counts).max(1).next_multiple_of(VECTOR_BYTES as u64);
        let scratch = Binding::write(Resource::Scratch, groups as u64 * group_bytes);

        let mut parameters = Parameters {
            m: rows as u32,
            n: n as u32,
            k: matrix.places as u32,
            first_row: first_row as u32,
            chunks: chunks as u32,
            slice_chunks: slice_chunks as u32,
            panel_vectors: vectors(matrix.panel_bytes as u64)?,
            sums_at: vectors(sums_at)?,
            counts_at: vectors(counts_at)?,
            counts: word(counts)?,
            ..addressing.parameters.clone()
        };
        if let Some(groups) = &mut parameters.groups {
            *groups = Groups {
                first: first_group as u32,
                weight_vectors: vectors((matrix.bytes_of(n) / matrix.groups) as u64)?,
                scratch_vectors: vectors(group_bytes)?,
            };
        }
        let words = parameters.words(Backend::Cuda);

        let quads = padded_rows * (chunks * layout.chunk / 4) as u64;
        let activations = if is_direct {
            [x(call)].into_iter().chain(matrix.table()).collect()
        } else {
            plan.scratch_bytes = plan.scratch_bytes.max(scratch.bytes);
            plan.dispatches.push(Dispatch {
                entry: "prepare",
                grid: [word(quads.div_ceil(THREADS).max(1))?, 1, groups as u32],
                threads: THREADS as u32,
                shared_bytes: 0,
                bindings: [x(call), scratch].into_iter().chain(matrix.table()).collect(),
                parameters: words.clone(),
            });
            vec![scratch]
        };
        plan.dispatches.push(Dispatch {
            entry: "multiply",
            grid: [word(tiles)?, slices as u32, groups as u32],
            threads: tile.threads() as u32,
            shared_bytes: multiply.shared_bytes as u32,
            bindings: weights(call).chain(activations).chain(outputs(call)).collect(),
            parameters: words,
        });
        finish::append(&mut plan, call, &parameters, (rows, scratch))?;
    }
    Ok(plan)
}

fn program(call: &Call, addressing: &Addressing, multiply: &Multiply) -> Result<Arc<Program>> {
    let (matrix, tile) = (call.matrix, multiply.config.tile);
    let (shared_bytes, call_key) = (multiply.shared_bytes, call.key(matrix.target.features));
    matrix.kernel.program(&ProgramKey::Cuda { tile, shared_bytes, call: call_key }, || {
        let macros = (multiply.macros)()
            .define("ROWS", tile.family().shape()[0])
            .define("PREPARED_ROW_BYTES", multiply.prepared_row_bytes)
            .define("TAKES_FLOATS", u8::from(tile.family().arithmetic() != Arithmetic::Mode))
            .define("DIRECT", u8::from(is_direct(call, tile)))
            .matrix(matrix)
            .call(call);
        let before = [Body::Weights, Body::Epilogue].iter().chain(addressing.bodies);
        let before = before.chain(matrix.form.transforms_input().then_some(&Body::Pretransform));
        let after = match matrix.form.transforms_output() {
            true => &[Body::Product, Body::Hadamard, Body::Posttransform][..],
            false => &[Body::Product],
        };
        let name = |body: &Body| body.name(Backend::Cuda);
        let bodies = before.map(name).chain([tile.body().into()]).chain(after.iter().map(name));
        macros.program(matrix, &call.label(tile), &addressing.parameters, bodies)
    })
}
