//! A matmul, whose activations are the rows of `x`.

use nibblesmith_dsl::gpu::Body;

use super::product::{Addressing, Parameters};
use crate::gpu::call::Call;
use crate::values::rows::Geometry;

/// More rows than fit this much scratch are multiplied in batches.
pub(super) const SCRATCH_BYTES: u64 = 64 << 20;

pub(super) fn addressing<'a>(call: &'a Call, geometry: &Geometry) -> Addressing<'a> {
    let [x_stride, y_stride] = [geometry.x_stride, geometry.y_stride].map(|stride| stride as u32);
    let first_y_row = call.matrix.form.transforms_output().then_some(0);
    Addressing {
        bodies: &[Body::Rows],
        scratch_bytes: SCRATCH_BYTES,
        parameters: Parameters {
            x_stride,
            y_stride,
            first_y_row,
            scalars: &call.scalars,
            ..Default::default()
        },
    }
}
