//! The dispatches that take some rows through a product, and their scratch.

use std::ops::Range;

use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::gpu::wgsl::{Config, STRIDE, span, span_bytes};

use super::matrix::ALIGNMENT;
use super::{dispatch, grid, weights, words};
use crate::Result;
use crate::gpu::call::Call;
use crate::gpu::{Binding, Dispatch, Matmul, Plan, Resource};
use crate::sys::error::ensure;

/// No binding is empty. This holds a span of any kind.
const LEAST_SCRATCH: u64 = 128;

pub struct Stages<'a> {
    pub matmul: &'a Matmul,
    pub call: &'a Call,
    pub plan: Plan,
    /// The rows of the largest shard.
    pub widest: usize,
    pub row_spans: usize,
    config: Config,
    /// The scratch of one row: its prepared activations, and the sums of its slices.
    row_bytes: [u64; 2],
}

impl<'a> Stages<'a> {
    pub fn new(matmul: &'a Matmul, config: Config, call: &'a Call, plan: Plan) -> Result<Self> {
        let (layout, k, limit) = (&matmul.kernel.layout, matmul.k, matmul.target.binding_bytes);
        let widest = matmul.shards().next().map_or(0, |shard| shard.len());
        let (row_spans, slices) =
            (matmul.places.next_multiple_of(STRIDE) / span(layout), config.slices(matmul.places).1);
        let sums_bytes = if slices > 1 { 4 * slices as u64 * widest as u64 } else { 0 };
        let row_bytes = [row_spans as u64 * span_bytes(layout) as u64, sums_bytes];
        let most = row_bytes[0].max(sums_bytes);
        ensure!(
            most <= limit as u64,
            TooLarge,
            "a row of k = {k} needs {most} bytes of scratch, but the device binds at most {limit}"
        );
        Ok(Self { matmul, call, plan, widest, row_spans, config, row_bytes })
    }

    /// The rows, at least one, for which each part of scratch has at most `bytes` and can be bound.
    pub fn rows_within(&self, bytes: u64) -> usize {
        let [prepared, sums] = self.row_bytes;
        (bytes.min(self.matmul.target.binding_bytes as u64) / prepared.max(sums).max(1)).max(1)
            as usize
    }

    /// `batch`, cut to whole tiles if it has any and is not all `m` rows.
    pub fn whole_tiles(&self, batch: usize, m: usize) -> usize {
        let [tile_rows, _] = self.config.tile.shape();
        if tile_rows < batch && batch < m { batch - batch % tile_rows } else { batch }
    }

    fn scratch(&mut self, rows: usize) -> [Binding; 2] {
        let part = |bytes: u64| {
            Binding::write(Resource::Scratch, (rows as u64 * bytes).max(LEAST_SCRATCH))
        };
        let [prepared, sums] = self.row_bytes.map(part);
        let offset = prepared.bytes.next_multiple_of(ALIGNMENT);
        self.plan.scratch_bytes = self.plan.scratch_bytes.max(offset + sums.bytes);
        [prepared, Binding { offset, ..sums }]
    }

    /// `parameters` are those of `Batch`, up to the zero point.
    pub fn prepare(&mut self, rows: usize, x: Binding, mut parameters: Vec<u32>) {
        let zero = self.call.x.coding.map_or(0, |coding| coding.codec.zero_point);
        parameters.push((zero as f32).to_bits());
        let bindings = [x, self.scratch(rows)[0]].into_iter().chain(self.matmul.table()).collect();
        let parts = rows as u64 * self.matmul.places.div_ceil(256) as u64;
        self.plan.dispatches.push(dispatch("prepare", parts, 64, bindings, parameters));
    }

    /// Takes `m` prepared rows of each of `groups` through a shard. `outputs` are the bindings of
    /// `y` and the epilogue's tensors, with their first values. `parameters` has a window, if any.
    pub fn multiply(
        &mut self,
        [m, groups]: [usize; 2],
        (index, shard): (usize, &Range<usize>),
        outputs: impl Iterator<Item = (Binding, usize)>,
        mut parameters: Vec<u32>,
    ) {
        let (matmul, tile, n) = (self.matmul, self.config.tile, shard.len());
        let (k, y_stride) = (matmul.places, self.call.geometry.y_stride);
        let ((slice_k, slices), panel_vectors) =
            (self.config.slices(k), matmul.panel_bytes / VECTOR_BYTES);
        parameters.extend(words([
            m,
            n,
            k,
            matmul.n,
            y_stride,
            self.row_spans,
            panel_vectors,
            slice_k,
            slices,
        ]));
        let mut bindings = vec![weights(matmul, index, shard)];
        bindings.extend(self.scratch(groups * m));
        for (binding, at) in outputs {
            bindings.push(binding);
            parameters.push(at as u32);
        }
        parameters.extend(self.call.scalar_words());
        let tiles = tile.count(m, n) as u64;
        let mut multiply = dispatch("multiply", tiles, tile.threads(), bindings, parameters);
        multiply.grid[2] = (groups * slices) as u32;
        let finish = (slices != 1).then(|| {
            let [x, y, _] = grid((m as u64 * n as u64).div_ceil(128));
            Dispatch {
                entry: "finish",
                grid: [x, y, groups as u32],
                threads: 128,
                ..multiply.clone()
            }
        });
        self.plan.dispatches.extend((slices > 0).then_some(multiply).into_iter().chain(finish));
    }
}
