//! A convolution: a product for each group, or the depthwise kernel.

use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::ir::conv::Geometry;

use super::product::{Addressing, Groups, Parameters};
use super::source::Macros;
use super::{THREADS, outputs, x};
use crate::Result;
use crate::gpu::call::Call;
use crate::gpu::kernel::ProgramKey;
use crate::gpu::parameters::Table;
use crate::gpu::window::Window;
use crate::gpu::{Backend, Binding, Dispatch, Plan, Resource};

/// The outputs of one launch of `depthwise`, which counts them in 32 bits.
const DEPTHWISE_OUTPUTS: usize = 1 << 30;

pub(super) fn addressing<'a>(call: &'a Call, geometry: &Geometry) -> Addressing<'a> {
    let (groups, window) = (Some(Groups::default()), Some(Window::new(geometry)));
    Addressing {
        bodies: &[Body::Window, Body::Patches],
        scratch_bytes: call.matrix.target.patch_bytes,
        parameters: Parameters { groups, window, scalars: &call.scalars, ..Default::default() },
    }
}

pub(in crate::gpu) fn depthwise(call: &Call, geometry: &Geometry) -> Result<Plan> {
    let (matrix, [n, k]) = (call.matrix, geometry.filter.matrix());
    // The epilogue and the window are a product's, and so read a product's struct.
    let common = Parameters { n: n as u32, k: k as u32, ..addressing(call, geometry).parameters };
    let key = ProgramKey::Depthwise(Backend::Cuda, call.key(matrix.target.features));
    let program = matrix.kernel.program(&key, || {
        let bodies =
            [Body::Epilogue, Body::Window, Body::Depthwise].map(|body| body.name(Backend::Cuda));
        Macros::default().call(call).program(matrix, &call.label("depthwise"), &common, bodies)
    })?;

    let weights = Binding::read(Resource::Weights(0), 4 * n as u64 * k as u64);
    let batch = DEPTHWISE_OUTPUTS / n;
    let dispatch = |first_row: usize| {
        let rows = batch.min(call.m - first_row);
        let parameters =
            Parameters { m: rows as u32, first_row: first_row as u32, ..common.clone() };
        Dispatch {
            entry: "depthwise",
            grid: [(rows as u64 * n as u64).div_ceil(THREADS) as u32, 1, 1],
            threads: THREADS as u32,
            shared_bytes: 0,
            bindings: [weights, x(call)].into_iter().chain(outputs(call)).collect(),
            parameters: parameters.words(Backend::Cuda),
        }
    };
    Ok(Plan {
        program,
        dispatches: (0..call.m).step_by(batch).map(dispatch).collect(),
        scratch_bytes: 0,
    })
}
