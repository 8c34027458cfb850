//! Writing all weights of a matrix out.

use std::sync::Arc;

use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::gpu::wgsl::Features;
use nibblesmith_dsl::ir::record::PANEL;

use super::access::Access;
use super::view::View;
use super::{batches, dispatch, source, weights};
use crate::Result;
use crate::gpu::kernel::ProgramKey;
use crate::gpu::matrix::DeviceMatrix;
use crate::gpu::parameters::{definitions, parameters};
use crate::gpu::plan::Program;
use crate::gpu::table::{UNFOLDING_BYTES, span, spans};
use crate::gpu::{Backend, Binding, Element, Plan, Resource, Tensor};
use crate::sys::error::ensure;

parameters! {
    struct Parameters {
        /// The rows of the shard that this dispatch takes.
        first_row: u32,
        rows: u32,
        k: u32,
        /// The size of a panel. A vector is 16 bytes.
        panel_vectors: u32,
        /// Where the first value of y lies in its binding.
        y_at: u32,
        y_stride: u32,
        /// Zero, which the compiler cannot know.
        nothing: u32,
        tensor_scale: f32,
        gain: Option<f32>,
        /// With a transform y is scratch, without gaps. Its first row is this one of the matrix.
        matrix_row: Option<u32>,
        /// Where the first value of the call's own y lies in its binding, and its stride.
        unfolded_at: Option<u32>,
        unfolded_stride: Option<u32>,
    }
}

pub(in crate::gpu) fn dequantize(
    matrix: &DeviceMatrix,
    y: &Tensor<()>,
    stride: usize,
) -> Result<Plan> {
    let form = matrix.form;
    let unfolding = |value: usize| form.transforms().then_some(value as u32);
    let common = Parameters {
        k: matrix.places as u32,
        panel_vectors: (matrix.panel_bytes / VECTOR_BYTES) as u32,
        y_stride: unfolding(matrix.k).unwrap_or(stride as u32),
        tensor_scale: matrix.tensor_scale,
        gain: matrix.gain,
        matrix_row: unfolding(0),
        unfolded_at: unfolding(0),
        unfolded_stride: unfolding(stride),
        ..Default::default()
    };
    let program = program(matrix, y.element, &common)?;
    let (mut plan, k) = (Plan { program, dispatches: Vec::new(), scratch_bytes: 0 }, matrix.places);
    if matrix.n == 0 || k == 0 {
        return Ok(plan);
    }
    let y = View::new("y", Resource::Output(0), y, [stride, 1]);
    let limit = matrix.target.binding_bytes;
    let mut batch = y.rows_within(limit as u64, matrix.k)?;
    if form.transforms() {
        let block = form.output_block;
        batch = batch.min(limit / 4 / matrix.k).min(block.max(UNFOLDING_BYTES / 4 / matrix.k))
            / block
            * block;
        ensure!(
            batch > 0,
            TooLarge,
            "the transform mixes {block} rows of k = {}, which are more than the {limit} bytes that the device binds",
            matrix.k
        );
    }
    for (index, shard) in matrix.shards().enumerate() {
        for rows in batches(shard.clone(), batch) {
            let ((y, y_at), first) = (y.bind(&rows, &(0..matrix.k)), rows.start - shard.start);
            let parameters = Parameters {
                first_row: first as u32,
                rows: rows.len() as u32,
                y_at: unfolding(0).unwrap_or(y_at as u32),
                matrix_row: unfolding(rows.start),
                unfolded_at: unfolding(y_at),
                ..common
            };
            let mut stored = y;
            if form.transforms() {
                stored = Binding::write(Resource::Scratch, 4 * (rows.len() * matrix.k) as u64);
                plan.scratch_bytes = plan.scratch_bytes.max(stored.bytes);
            }
            let mut launch = |entry, workgroups, bindings: [Binding; 2]| {
                let bindings = bindings.into_iter().chain(matrix.table()).collect();
                plan.dispatches.push(dispatch(entry, workgroups, 128, bindings, &parameters));
            };
            let workgroups = rows.len().div_ceil(PANEL) as u64 * k.div_ceil(128) as u64;
            launch("dequantize", workgroups, [weights(matrix, index), stored]);
            if form.transforms_output() {
                launch(
                    "unfold_columns",
                    spans(matrix.k, rows.len(), form.output_block),
                    [stored, y],
                );
            }
            if form.transforms() {
                launch("unfold_rows", spans(rows.len(), matrix.k, form.input_block), [stored, y]);
            }
        }
    }
    Ok(plan)
}

fn program(
    matrix: &DeviceMatrix,
    output: Element,
    parameters: &Parameters,
) -> Result<Arc<Program>> {
    let f16 = matrix.target.features.f16 && output == Element::F16;
    let features = Features { f16, ..Features::default() };
    let (backend, form) = (Backend::Wgsl, matrix.form);
    matrix.kernel.program(&ProgramKey::Dequantize { backend, output, features, form }, || {
        let (mut access, mut unfolded) = (Access::new(output, features), String::new());
        let mut bodies = vec![Body::Weights, Body::Dequantize];
        if form.transforms() {
            let longest = span(form.input_block.max(form.output_block));
            unfolded = access.output("unfolded", 1) + &format!("const SPAN = {longest}u;\n");
            access = Access::new(Element::F32, features);
            bodies.extend([Body::Hadamard, Body::Unfold]);
        }
        let head = [
            source::directives(features),
            access.output("y", 1) + &access.pair() + &unfolded,
            source::matrix_constants(matrix),
            source::weights(matrix, None, "p"),
            definitions(backend, &[parameters]),
        ];
        let label = format!("_dequantize_{output}");
        source::program(matrix, &label, &head, &bodies, None)
    })
}
