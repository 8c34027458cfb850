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
use crate::gpu::{Backend, Binding, Dispatch, Plan, Resource, Tensor};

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
    };
    let (features, gathers) = (matrix.target.features, matrix.columns.is_some());
    let key = ProgramKey::Dequantize { backend, output, features, gathers };
    let program = matrix.kernel.program(&key, || {
        let macros = Macros::default().define("OUTPUT", name(output)).matrix(matrix);
        let bodies = [Body::Weights, Body::Dequantize].map(|body| body.name(backend));
        macros.program(matrix, &format!("_dequantize_{output}"), &parameters, bodies)
    })?;

    // Four threads for each chunk of a row.
    let threads = matrix.n.next_multiple_of(PANEL) as u64 * chunks as u64 * 4;
    let y = Binding::write(Resource::Output(0), y.bytes());
    let dispatch = Dispatch {
        entry: "dequantize",
        grid: [word(threads.div_ceil(THREADS))?, 1, 1],
        threads: THREADS as u32,
        shared_bytes: 0,
        bindings: [panels(matrix), y].into_iter().chain(matrix.table()).collect(),
        parameters: parameters.words(backend),
    };
    let dispatches = if threads == 0 { Vec::new() } else { vec![dispatch] };
    Ok(Plan { program, dispatches, scratch_bytes: 0 })
}
