//! A transform's side for the output: `multiply` leaves its sums in scratch, for `finish_transformed`.

use super::product::Parameters;
use super::{THREADS, outputs, word};
use crate::Result;
use crate::gpu::call::Call;
use crate::gpu::parameters::Table;
use crate::gpu::table::spans;
use crate::gpu::{Backend, Binding, Dispatch, Plan, Resource};

/// The scratch that the sums of one row of `y` take.
pub(super) fn row_bytes(call: &Call) -> u64 {
    if call.matrix.form.transforms_output() { 4 * call.matrix.n as u64 } else { 0 }
}

/// Follows the last dispatch of `plan` with `finish_transformed`, if the matrix needs it. That dispatch is a
/// `multiply` with these `parameters`, which gives `rows` rows and uses `scratch`.
pub(super) fn append(
    plan: &mut Plan,
    call: &Call,
    parameters: &Parameters,
    (rows, scratch): (usize, Binding),
) -> Result<()> {
    let (matrix, form) = (call.matrix, call.matrix.form);
    let Some(multiply) = plan.dispatches.last_mut().filter(|_| form.transforms_output()) else {
        return Ok(());
    };
    let offset = scratch.bytes.next_multiple_of(256);
    let sums = Binding { offset, bytes: rows as u64 * row_bytes(call), ..scratch };
    plan.scratch_bytes = plan.scratch_bytes.max(offset + sums.bytes);
    multiply.bindings.truncate(multiply.bindings.len() - outputs(call).count());
    multiply.bindings.push(sums);
    let (y_stride, first_y_row) = (parameters.n, Some(parameters.first_row));
    multiply.parameters =
        Parameters { y_stride, first_y_row, ..parameters.clone() }.words(Backend::Cuda);

    let choices = call.is_routed().then(|| Binding::read(Resource::Choices, 4 * call.m as u64));
    let inputs = [sums].into_iter().chain(matrix.table()).chain(choices);
    plan.dispatches.push(Dispatch {
        entry: "finish_transformed",
        grid: [word(spans(rows, matrix.n, form.output_block))?, 1, 1],
        threads: THREADS as u32,
        shared_bytes: 0,
        bindings: inputs.chain(outputs(call)).collect(),
        parameters: parameters.words(Backend::Cuda),
    });
    Ok(())
}
