//! Experts: `prepare` and `multiply` for each batch of choices, after `route` if those are sorted.

use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::gpu::cuda::MMA_ROWS;
use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;

use super::product::{Addressing, Multiply, Parameters};
use super::{THREADS, counted_columns, finish, matmul, outputs, weights, word, x};
use crate::Result;
use crate::gpu::call::Call;
use crate::gpu::parameters::{Table, parameters};
use crate::gpu::{Backend, Binding, Dispatch, Plan, Resource};
use crate::values::rows::Geometry;

/// The most places that one thread of `prepare` writes to. A row with more choices is prepared for each.
const MAX_COPIES: usize = 64;

parameters! {
    /// The m of a batch counts the rows of `prepare`, and its first row is its first choice.
    struct Routing {
        /// The choices of this batch, of a row of x, and of a row of `prepare`.
        choices: u32,
        each: u32,
        copies: u32,
        experts: u32,
        /// From one expert to the next, in the weights and in the table of columns.
        expert_vectors: u32,
        expert_columns: u32,
        /// The tiles down the output, which are enough for any routing.
        tiles: u32,
        /// At these vectors of scratch, `route` leaves each tile's route, each choice's place and each place's choice.
        routes_at: u32,
        places_at: u32,
        choices_at: u32,
        /// A block puts its own expert here.
        expert: u32,
    }
}

pub(super) fn addressing<'a>(call: &'a Call, geometry: &Geometry) -> Addressing<'a> {
    let mut addressing = matmul::addressing(call, geometry);
    addressing.parameters.routing = Some(Routing::default());
    Addressing { bodies: &[Body::Rows, Body::Experts], ..addressing }
}

/// Adds the dispatches to `plan`. Each row of `x` serves `each` choices.
pub(super) fn launches(
    call: &Call,
    each: usize,
    addressing: &Addressing,
    multiply: &Multiply,
    mut plan: Plan,
) -> Result<Plan> {
    let (matrix, tile) = (call.matrix, multiply.config.tile.family());
    let (layout, stack) = (&matrix.kernel.layout, matrix.stack.expect("experts are stacked"));
    let ([tile_rows, _], chunks) = (tile.shape(), matrix.places.div_ceil(layout.chunk));
    let (is_sorted, row_bytes) =
        (tile_rows > 1, chunks as u64 * multiply.prepared_row_bytes as u64);
    let copies = if stack.expert_columns > 0 || each > MAX_COPIES { 1 } else { each };
    let choice_bytes = (row_bytes + finish::row_bytes(call)).max(1 << 10);
    let batch = ((addressing.scratch_bytes / choice_bytes) as usize / copies).max(1) * copies;
    let vectors = |bytes: u64| word(bytes.div_ceil(VECTOR_BYTES as u64));
    let choices_binding = Binding::read(Resource::Choices, 4 * call.m as u64);

    for first in (0..call.m).step_by(batch) {
        let choices = batch.min(call.m - first);
        // Each expert that is chosen may leave all but one row of its last tile empty.
        let padded = |unit: usize| choices + stack.count.min(choices) * (unit - 1);
        let (rows, tiles) = (choices / copies, padded(tile_rows) / tile_rows);
        let places = if is_sorted { padded(MMA_ROWS) } else { rows } as u64;
        let mut end = 0;
        let [_, routes_at, places_at, choices_at] =
            [places * row_bytes, 16 * tiles as u64, 4 * choices as u64, 4 * places].map(|bytes| {
                let start = end;
                end += bytes.next_multiple_of(VECTOR_BYTES as u64);
                start
            });
        let scratch = Binding::write(Resource::Scratch, end);
        plan.scratch_bytes = plan.scratch_bytes.max(end);

        let routing = Routing {
            choices: choices as u32,
            each: each as u32,
            copies: copies as u32,
            experts: stack.count as u32,
            expert_vectors: vectors(matrix.bytes_of(matrix.n) as u64)?,
            expert_columns: word(stack.expert_columns as u64)?,
            tiles: tiles as u32,
            routes_at: vectors(routes_at)?,
            places_at: vectors(places_at)?,
            choices_at: vectors(choices_at)?,
            expert: 0,
        };
        let parameters = Parameters {
            m: rows as u32,
            n: matrix.n as u32,
            k: matrix.places as u32,
            first_row: first as u32,
            chunks: chunks as u32,
            slice_chunks: chunks as u32,
            panel_vectors: vectors(matrix.panel_bytes as u64)?,
            routing: Some(routing),
            ..addressing.parameters.clone()
        };
        let dispatch = |entry, blocks: u64, threads: u64, bindings: Vec<Binding>| -> Result<_> {
            let (grid, threads) = ([word(blocks.max(1))?, 1, 1], threads as u32);
            Ok(Dispatch {
                entry,
                grid,
                threads,
                shared_bytes: 0,
                bindings,
                parameters: parameters.words(Backend::Cuda),
            })
        };

        if is_sorted {
            plan.dispatches.push(dispatch("route", 1, 1024, vec![choices_binding, scratch])?);
        }
        let quads = rows as u64 * (chunks * layout.chunk / 4) as u64;
        let bindings =
            [x(call), scratch].into_iter().chain(matrix.table()).chain([choices_binding]);
        plan.dispatches.push(dispatch(
            "prepare",
            quads.div_ceil(THREADS),
            THREADS,
            bindings.collect(),
        )?);
        let blocks =
            tiles as u64 * tile.count(1, counted_columns(call, multiply.config.tile)) as u64;
        let bindings = weights(call).chain([choices_binding, scratch]).chain(outputs(call));
        plan.dispatches.push(Dispatch {
            shared_bytes: multiply.shared_bytes as u32,
            ..dispatch("multiply", blocks, tile.threads() as u64, bindings.collect())?
        });
        finish::append(&mut plan, call, &parameters, (choices, scratch))?;
    }
    Ok(plan)
}
