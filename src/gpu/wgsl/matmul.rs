//! A matmul, whose activations are the rows of `x`.

use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::gpu::wgsl::Config;

use super::product::{self, Addressing, Batch, Parameters};
use super::view::View;
use super::{batches, outputs};
use crate::Result;
use crate::gpu::call::Call;
use crate::gpu::{Plan, Resource};
use crate::values::epilogue::runtime::Extent;
use crate::values::rows::Geometry;

/// More rows than fit this much scratch are multiplied in batches.
pub(super) const SCRATCH_BYTES: u64 = 64 << 20;

/// `y` and the epilogue's tensors.
pub(super) fn views(call: &Call, y_stride: usize) -> Vec<View> {
    outputs(call, [y_stride, 1], |extent| match extent {
        Extent::PerRow => [1, 0],
        Extent::PerColumn => [0, 1],
        _ => [call.matrix.n, 1],
    })
}

pub(super) fn plan(call: &Call, config: Config, geometry: &Geometry) -> Result<Plan> {
    let (matrix, &Geometry { m, x_stride, y_stride }) = (call.matrix, geometry);
    let batch_at = |x_at: usize| Batch {
        x_at: Some(x_at as u32),
        x_stride: Some(x_stride as u32),
        ..Default::default()
    };
    let reads_x = product::reads_x(call, config.tile);
    let parameters_at = |x_at: usize| Parameters {
        y_stride: y_stride as u32,
        x_at: reads_x.then_some(x_at as u32),
        x_stride: reads_x.then_some(x_stride as u32),
        ..Default::default()
    };
    let addressing =
        Addressing { bodies: &[Body::Rows], batch: &batch_at(0), parameters: &parameters_at(0) };
    product::plan(call, config, &addressing, |launches| {
        let limit = matrix.target.binding_bytes as u64;
        let x = View::new("x", Resource::Input(0), &call.x, [x_stride, 1]);
        let outputs = views(call, y_stride);
        let mut batch = launches.rows_within(SCRATCH_BYTES).min(x.rows_within(limit, matrix.k)?);
        for view in &outputs {
            batch = batch.min(view.rows_within(limit, launches.widest)?);
        }
        for rows in batches(0..m, launches.whole_tiles(batch, m)) {
            let mut parameters = parameters_at(0);
            if matrix.k > 0 {
                let (x, x_at) = x.bind(&rows, &(0..matrix.k));
                match reads_x {
                    true => (launches.x, parameters) = (Some(x), parameters_at(x_at)),
                    false => launches.prepare(rows.len(), x, batch_at(x_at)),
                }
            }
            for (index, shard) in matrix.shards().enumerate() {
                let bound = outputs.iter().map(|view| view.bind(&rows, &shard));
                launches.multiply([rows.len(), 1], (index, shard.len()), bound, &parameters);
            }
        }
        Ok(())
    })
}
