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
use crate::gpu::{Backend, Element, Plan, Resource, Tensor};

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
    }
}

pub(in crate::gpu) fn dequantize(
    matrix: &DeviceMatrix,
    y: &Tensor<()>,
    stride: usize,
) -> Result<Plan> {
    let common = Parameters {
        k: matrix.places as u32,
        panel_vectors: (matrix.panel_bytes / VECTOR_BYTES) as u32,
        y_stride: stride as u32,
        tensor_scale: matrix.tensor_scale,
        gain: matrix.gain,
        ..Default::default()
    };
    let program = program(matrix, y.element, &common)?;
    let (mut plan, k) = (Plan { program, dispatches: Vec::new(), scratch_bytes: 0 }, matrix.places);
    if matrix.n == 0 || k == 0 {
        return Ok(plan);
    }
    let y = View::new("y", Resource::Output(0), y, [stride, 1]);
    let batch = y.rows_within(matrix.target.binding_bytes as u64, matrix.k)?;
    for (index, shard) in matrix.shards().enumerate() {
        for rows in batches(shard.clone(), batch) {
            let ((y, y_at), first) = (y.bind(&rows, &(0..matrix.k)), rows.start - shard.start);
            let parameters = Parameters {
                first_row: first as u32,
                rows: rows.len() as u32,
                y_at: y_at as u32,
                ..common
            };
            plan.dispatches.push(dispatch(
                "dequantize",
                rows.len().div_ceil(PANEL) as u64 * k.div_ceil(128) as u64,
                128,
                [weights(matrix, index), y].into_iter().chain(matrix.table()).collect(),
                &parameters,
            ));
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
    let (backend, gathers) = (Backend::Wgsl, matrix.columns.is_some());
    matrix.kernel.program(&ProgramKey::Dequantize { backend, output, features, gathers }, || {
        let access = Access::new(output, features);
        let head = [
            source::directives(features),
            access.output(1) + &access.pair(),
            source::matrix_constants(matrix),
            source::weights(matrix, None, "p"),
            definitions(backend, &[parameters]),
        ];
        let label = format!("_dequantize_{output}");
        source::program(matrix, &label, &head, &[Body::Weights, Body::Dequantize], None)
    })
}
