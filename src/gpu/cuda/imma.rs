//! The family for quantized activations. It reads their codes from `x` itself, so a product is one
//! launch without scratch.

use nibblesmith_dsl::gpu::cuda::Imma;
use nibblesmith_dsl::gpu::layout::{SEGMENT, VECTOR_BYTES};
use nibblesmith_dsl::gpu::{Body, Family};

use super::product::{Addressing, Groups, MAX_GROUPS, Parameters};
use super::source::Macros;
use super::{finish, outputs, weights, word, x};
use crate::Result;
use crate::gpu::call::{Call, Operation};
use crate::gpu::kernel::ProgramKey;
use crate::gpu::parameters::Table;
use crate::gpu::{Backend, Binding, Dispatch, Plan, Resource};

pub(super) fn plan(call: &Call, addressing: &Addressing, tile: Imma) -> Result<Plan> {
    let (matrix, layout) = (call.matrix, &call.matrix.kernel.layout);
    let vectors = |bytes: usize| word((bytes / VECTOR_BYTES) as u64);
    let common = Parameters {
        n: matrix.n as u32,
        k: matrix.places as u32,
        chunks: matrix.places.div_ceil(layout.chunk) as u32,
        panel_vectors: vectors(matrix.panel_bytes)?,
        whole_segments: Some(has_whole_segments(call).into()),
        ..addressing.parameters.clone()
    };
    let shared_bytes = tile.dynamic_shared_bytes(layout);
    let divides = common.window.as_ref().is_some_and(|window| window.divisor[..3] != [1; 3]);
    let key = ProgramKey::Imma { tile, divides, call: call.key(matrix.target.features) };
    let program = matrix.kernel.program(&key, || {
        let [down, across] = tile.warps().expect("the call allows the tile");
        let macros = Macros::default()
            .define("ROWS", tile.rows)
            .define("COLUMNS", tile.columns)
            .define("WARPS_DOWN", down)
            .define("WARPS_ACROSS", across)
            .define("STAGES", tile.stages)
            .define("BLOCKS", tile.blocks())
            .define("DIVIDES", u8::from(divides))
            .define("SHARED_BYTES", shared_bytes)
            .define("CONVOLVES", u8::from(common.window.is_some()));
        let before = [Body::Weights, Body::Epilogue].iter().chain(addressing.bodies);
        let after = [Body::Hadamard, Body::Posttransform].iter();
        let after = after.filter(|_| matrix.form.transforms_output());
        let name = |body: &Body| body.name(Backend::Cuda);
        let bodies = before.map(name).chain([Imma::BODY.into()]).chain(after.map(name));
        macros.matrix(matrix).call(call).program(matrix, &call.label(tile), &common, bodies)
    })?;

    let mut plan = Plan { program, dispatches: Vec::new(), scratch_bytes: 0 };
    // Only the sums that wait for a transform limit a batch.
    let most = addressing.scratch_bytes.checked_div(finish::row_bytes(call));
    let batch = most.map_or(call.m, |most| most as usize).max(tile.rows);
    for first_row in (0..call.m).step_by(batch).filter(|_| matrix.n > 0) {
        for first_group in (0..matrix.groups).step_by(MAX_GROUPS as usize) {
            let rows = batch.min(call.m - first_row);
            let mut parameters =
                Parameters { m: rows as u32, first_row: first_row as u32, ..common.clone() };
            if let Some(groups) = &mut parameters.groups {
                let weight_vectors = vectors(matrix.bytes_of(matrix.n) / matrix.groups)?;
                *groups = Groups { first: first_group as u32, weight_vectors, scratch_vectors: 0 };
            }
            let groups = MAX_GROUPS.min((matrix.groups - first_group) as u64);
            let inputs = weights(call).chain([x(call)]).chain(matrix.table());
            plan.dispatches.push(Dispatch {
                entry: "multiply",
                grid: [word(tile.count(rows, matrix.n) as u64)?, 1, groups as u32],
                threads: tile.threads() as u32,
                shared_bytes: shared_bytes as u32,
                bindings: inputs.chain(outputs(call)).collect(),
                parameters: parameters.words(Backend::Cuda),
            });
            let no_scratch = Binding::write(Resource::Scratch, 0);
            finish::append(&mut plan, call, &parameters, (rows, no_scratch))?;
        }
    }
    Ok(plan)
}

/// Whether each segment of K is padding, or 16 neighbouring codes at a multiple of 16 in `x`.
fn has_whole_segments(call: &Call) -> bool {
    call.matrix.keeps_segments
        && match &call.operation {
            Operation::Matmul(geometry) | Operation::Experts { geometry, .. } => {
                call.m == 1 || geometry.x_stride.is_multiple_of(SEGMENT)
            }
            Operation::Convolution(geometry) => {
                let has_channels_last = geometry.input_strides().channel == 1;
                has_channels_last && geometry.filter.group_inputs.is_multiple_of(SEGMENT)
            }
        }
}
