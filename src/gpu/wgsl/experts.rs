//! Experts: for each batch of choices, `route` if they are sorted, `prepare`, and a `multiply` for
//! each shard, whose workgroups end at once unless their expert is in it.

use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::gpu::joint::MAX_EXPERTS;
use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::gpu::wgsl::{Config, Tile};

use super::product::{self, Addressing, Batch, Parameters};
use super::view::{ALIGNMENT, View};
use super::{batches, dispatch, matmul};
use crate::Result;
use crate::gpu::call::Call;
use crate::gpu::parameters::parameters;
use crate::gpu::{Binding, Element, Plan, Resource, Tensor};
use crate::values::rows::Geometry;

/// What `route` writes for a choice at most: the choice itself, and three words for a tile.
const ROUTE_BYTES: usize = 16;

parameters! {
    struct Routing {
        /// The choices of a row of x, and those of the batch's first row that earlier batches took.
        each: u32,
        skipped: u32,
        /// Where the batch's first choice lies in its binding.
        choices_at: u32,
        experts: u32,
        /// From one expert to the next in the table of columns.
        expert_columns: u32,
        /// The tiles down the output, which are enough for any routing.
        tiles: u32,
        /// The experts of the shard, and the vector at which it has their factors.
        first_expert: u32,
        shard_experts: u32,
        factors_at: u32,
        /// A struct in a uniform buffer is whole vectors.
        padding0: u32,
        padding1: u32,
        padding2: u32,
    }
}

fn is_sorted(tile: Tile) -> bool {
    tile.family().shape()[0] > 1
}

/// What [`Body::Experts`] expects. `routes` is at this `binding` of `multiply`.
pub(super) fn prelude(tile: Tile, binding: usize) -> String {
    // All bindings of scratch are writable, since WebGPU tracks whole buffers.
    let access = if is_sorted(tile) { "read_write" } else { "read" };
    format!(
        "const MAX_EXPERTS = {MAX_EXPERTS}u;\n\
         const ROUTES_BINDING = {binding}u;\n\
         @group(0) @binding(ROUTES_BINDING) var<storage, {access}> routes: array<u32>;\n"
    )
}

/// Each row of `x` serves `each` choices.
pub(super) fn plan(call: &Call, config: Config, geometry: &Geometry, each: usize) -> Result<Plan> {
    let (matrix, &Geometry { m, x_stride, y_stride }) = (call.matrix, geometry);
    let stack = matrix.stack.expect("experts are stacked");
    let batch_of = |routing: &Routing, x_at: usize| Batch {
        routing: Some(routing.clone()),
        x_at: Some(x_at as u32),
        x_stride: Some(x_stride as u32),
        ..Default::default()
    };
    let own = |routing| Parameters {
        routing: Some(routing),
        y_stride: y_stride as u32,
        ..Default::default()
    };
    let addressing = Addressing {
        bodies: &[Body::Experts],
        batch: &batch_of(&Routing::default(), 0),
        parameters: &own(Routing::default()),
    };
    product::plan(call, Config { split: 1, ..config }, &addressing, |launches| {
        let limit = matrix.target.binding_bytes;
        let x = View::new("x", Resource::Input(0), &call.x, [x_stride, 1]);
        let choices =
            View::new("choices", Resource::Choices, &Tensor::new((), Element::U32, m), [1, 0]);
        // A tensor with a row for each expert is bound whole.
        let width = |(index, ..): (usize, _, _, _)| {
            matrix.n * if call.splice.by_expert.contains(&index) { stack.count } else { 1 }
        };
        let widths = [matrix.n].into_iter().chain(call.splice.tensors().map(width));
        let outputs = Vec::from_iter(matmul::views(call, y_stride).into_iter().zip(widths));

        let mut batch = launches.rows_within(matmul::SCRATCH_BYTES).min(limit / ROUTE_BYTES);
        // So many choices cannot touch more rows of x than can be bound, wherever they start.
        let x_rows = x.rows_within(limit as u64, matrix.k)?;
        batch = batch.min((x_rows - 1).saturating_mul(each).saturating_add(1));
        for (view, width) in outputs.iter().chain(&[(choices, 1)]) {
            batch = batch.min(view.rows_within(limit as u64, *width)?);
        }
        for rows in batches(0..m, batch.max(1)) {
            let ((choices, choices_at), count) = (choices.bind(&rows, &(0..1)), rows.len());
            // Each expert that is chosen may leave all but one row of its last tile empty.
            let [tile_rows, _] = config.tile.family().shape();
            let tiles = (count + stack.count.min(count) * (tile_rows - 1)) / tile_rows;
            let routing = Routing {
                each: each as u32,
                skipped: (rows.start % each) as u32,
                choices_at: choices_at as u32,
                experts: stack.count as u32,
                expert_columns: stack.expert_columns as u32,
                tiles: tiles as u32,
                ..Default::default()
            };
            (launches.routes, launches.choices) = (Some(choices), Some(choices));
            if is_sorted(config.tile) {
                let [_, last] = launches.scratch(count);
                let offset = (last.offset + last.bytes).next_multiple_of(ALIGNMENT);
                let routes = Binding {
                    offset,
                    ..Binding::write(Resource::Scratch, 4 * (count + 3 * tiles) as u64)
                };
                let parameters = Batch { m: count as u32, ..batch_of(&routing, 0) };
                let plan = &mut launches.plan;
                plan.scratch_bytes = plan.scratch_bytes.max(offset + routes.bytes);
                plan.dispatches.push(dispatch("route", 1, 256, vec![choices, routes], &parameters));
                launches.routes = Some(routes);
            }
            if matrix.k > 0 {
                let x_rows = rows.start / each..rows.end.div_ceil(each);
                let prepared = if stack.expert_columns > 0 { count } else { x_rows.len() };
                let (x, x_at) = x.bind(&x_rows, &(0..matrix.k));
                launches.prepare(prepared, x, batch_of(&routing, x_at));
                launches
                    .plan
                    .dispatches
                    .last_mut()
                    .expect("it was just added")
                    .bindings
                    .push(choices);
            }
            for (index, experts) in stack.shards().enumerate() {
                let routing = Routing {
                    first_expert: experts.start as u32,
                    shard_experts: experts.len() as u32,
                    factors_at: (matrix.panels_end(index) / VECTOR_BYTES) as u32,
                    ..routing
                };
                let bound = outputs.iter().map(|(view, width)| view.bind(&rows, &(0..*width)));
                launches.multiply([count, 1], (index, matrix.n), bound, &own(routing));
            }
        }
        Ok(())
    })
}
