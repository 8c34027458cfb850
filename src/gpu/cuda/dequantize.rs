//! Writing all weights of a matrix out.

use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::ir::record::PANEL;

use super::source::{Macros, name};
use super::{THREADS, panels, word};
use crate::Result;
use crate::gpu::kernel::ProgramKey;
use crate::gpu::matrix::DeviceMatrix;
use crate::gpu::parameters::{Table, parameters};
use crate::gpu::table::{UNFOLDING_BYTES, spans};
use crate::gpu::{Backend, Binding, Dispatch, Element, Plan, Resource, Tensor};

parameters! {
    struct Parameters {
        n: u32,
        k: u32,
        y_stride: u32,
        /// The chunks of a row.
        chunks: u32,
        /// The size of a panel. A vector is 16 bytes.
        panel_vectors: u32,
        tensor_scale: f32,
        gain: Option<f32>,
        unfolding: Option<Unfolding>,
    }

    /// With a transform, `dequantize` writes a batch of n rows to scratch, without gaps.
    struct Unfolding {
        first_row: u32,
        /// That of the call's own y.
        y_stride: u32,
    }
}

pub(in crate::gpu) fn dequantize(
    matrix: &DeviceMatrix,
    y: &Tensor<()>,
    stride: usize,
) -> Result<Plan> {
    let (backend, output) = (Backend::Cuda, y.element);
    let chunks = matrix.places.div_ceil(matrix.kernel.layout.chunk);
    let parameters = Parameters {
        n: matrix.n as u32,
        k: matrix.places as u32,
        y_stride: stride as u32,
        chunks: chunks as u32,
        panel_vectors: word((matrix.panel_bytes / VECTOR_BYTES) as u64)?,
        tensor_scale: matrix.tensor_scale,
        gain: matrix.gain,
        unfolding: matrix.form.transforms().then(Unfolding::default),
    };
    let (features, form) = (matrix.target.features, matrix.form);
    let key = ProgramKey::Dequantize { backend, output, features, form };
    let program = matrix.kernel.program(&key, || {
        let (mut macros, mut bodies) = (Macros::default(), vec![Body::Weights, Body::Dequantize]);
        if form.transforms() {
            macros =
                macros.define("OUTPUT", name(Element::F32)).define("FINAL_OUTPUT", name(output));
            bodies.extend([Body::Hadamard, Body::Unfold]);
        } else {
            macros = macros.define("OUTPUT", name(output));
        }
        let bodies = bodies.into_iter().map(|body| body.name(backend));
        macros.matrix(matrix).program(matrix, &format!("_dequantize_{output}"), &parameters, bodies)
    })?;

    let (n, k, y) = (matrix.n, matrix.k, Binding::write(Resource::Output(0), y.bytes()));
    let mut plan = Plan { program, dispatches: Vec::new(), scratch_bytes: 0 };
    if n == 0 || k == 0 {
        return Ok(plan);
    }
    let unit = form.output_block.max(PANEL);
    let batch = if form.transforms() { (UNFOLDING_BYTES / 4 / k / unit).max(1) * unit } else { n };
    for first_row in (0..n).step_by(batch) {
        let rows = batch.min(n - first_row);
        let (mut parameters, mut stored) = (parameters.clone(), y);
        if let Some(unfolding) = &mut parameters.unfolding {
            *unfolding = Unfolding { first_row: first_row as u32, y_stride: stride as u32 };
            (parameters.n, parameters.y_stride) = (rows as u32, k as u32);
            stored = Binding::write(Resource::Scratch, 4 * rows as u64 * k as u64);
            plan.scratch_bytes = plan.scratch_bytes.max(stored.bytes);
        }
        let mut launch = |entry, blocks: u64, before: &[Binding], after: Option<Binding>| {
            plan.dispatches.push(Dispatch {
                entry,
                grid: [word(blocks)?, 1, 1],
                threads: THREADS as u32,
                shared_bytes: 0,
                bindings: before.iter().copied().chain(matrix.table()).chain(after).collect(),
                parameters: parameters.words(backend),
            });
            Result::<()>::Ok(())
        };
        // Four threads for each chunk of a row.
        let threads = rows.next_multiple_of(PANEL) as u64 * chunks as u64 * 4;
        launch("dequantize", threads.div_ceil(THREADS), &[panels(matrix), stored], None)?;
        if form.transforms_output() {
            launch("unfold_columns", spans(k, rows, form.output_block), &[stored], None)?;
        }
        if form.transforms() {
            launch("unfold_rows", spans(rows, k, form.input_block), &[stored], Some(y))?;
        }
    }
    Ok(plan)
}
