//! The dispatches that take some rows through a product: `prepare`, a family's `multiply`, and
//! after a split-K `finish`, or for a transform of the output `finish_transformed`.

use std::sync::Arc;

use nibblesmith_dsl::gpu::layout::VECTOR_BYTES;
use nibblesmith_dsl::gpu::wgsl::{
    Config, Features, K_MULTIPLE, Tile, fragment_bytes, fragment_length,
};
use nibblesmith_dsl::gpu::{self, Body};

use super::experts::{self, Routing};
use super::view::ALIGNMENT;
use super::{check_bindings, dispatch, gemv, grid, source, weights};
use crate::Result;
use crate::gpu::call::{Call, Operation};
use crate::gpu::kernel::ProgramKey;
use crate::gpu::parameters::{Named, definitions, parameters};
use crate::gpu::plan::Program;
use crate::gpu::table::spans;
use crate::gpu::window::Window;
use crate::gpu::{Backend, Binding, Dispatch, Plan, Resource};
use crate::sys::error::ensure;

/// The buffers that every `multiply` starts with: the weights, and two parts of scratch. Then come
/// the up projection's weights and the routes or `x`, if it has them, `y`, and the epilogue's tensors.
const FIRST_BINDINGS: usize = 3;

/// No binding is empty. This holds a fragment of any kind.
const LEAST_SCRATCH: u64 = 128;

parameters! {
    /// The parameters of `prepare`.
    struct Batch {
        window: Option<Window>,
        range: Option<ConvRange>,
        routing: Option<Routing>,
        m: u32,
        k: u32,
        /// Where the first value of x lies in its binding.
        x_at: Option<u32>,
        x_stride: Option<u32>,
        /// The length of a prepared row.
        row_fragments: u32,
        x_zero: f32,
    }

    struct Parameters<'a> {
        window: Option<Window>,
        range: Option<ConvRange>,
        routing: Option<Routing>,
        /// The sizes of this batch and shard.
        m: u32,
        n: u32,
        k: u32,
        /// The rows of all shards.
        whole_n: u32,
        /// Where the shard starts among them.
        first_column: Option<u32>,
        y_stride: u32,
        /// Where the first value of x lies in its binding, if `multiply` reads x.
        x_at: Option<u32>,
        x_stride: Option<u32>,
        /// The length of a prepared row.
        row_fragments: u32,
        /// The size of a panel. A vector is 16 bytes.
        panel_vectors: u32,
        /// Split-K: the weights of a row in each slice, and the number of slices.
        slice_k: u32,
        slices: u32,
        /// Where the first value of y, and of each of the epilogue's tensors, lies in its binding.
        y_at: u32,
        tensors_at: &'a [Named<u32>],
        scalars: &'a [Named<f32>],
    }

    /// What one dispatch takes of a convolution. Rows count the output pixels of the bound images.
    struct ConvRange {
        first_row: u32,
        rows: u32,
        first_group: u32,
        /// Where the first value of x lies in its binding.
        x_at: u32,
    }
}

/// The bindings of `y` and of the epilogue's tensors, and where their first values lie in them.
pub(super) struct Outputs {
    pub bindings: Vec<Binding>,
    y_at: u32,
    tensors_at: Vec<Named<u32>>,
}

impl Outputs {
    /// From each binding with the place of its first value, `y` first.
    pub fn new(call: &Call, bound: impl Iterator<Item = (Binding, usize)>) -> Self {
        let (bindings, places): (_, Vec<_>) = bound.unzip();
        let named = |((index, ..), &at): ((usize, _, _, _), &usize)| Named {
            name: "tensor_at",
            operand: Some(index),
            value: at as u32,
        };
        let tensors_at = call.splice.tensors().zip(&places[1..]).map(named).collect();
        Self { bindings, y_at: places[0] as u32, tensors_at }
    }

    /// For a source, which needs only their names.
    pub fn unbound(call: &Call) -> Self {
        let nowhere = (Binding::read(Resource::Scratch, 0), 0);
        Self::new(call, std::iter::repeat_n(nowhere, 1 + call.tensors.len()))
    }

    /// `parameters`, with all that the epilogue reads.
    pub fn complete<'a>(&'a self, call: &'a Call, parameters: Parameters<'a>) -> Parameters<'a> {
        Parameters {
            first_column: call
                .matrix
                .form
                .transforms_output()
                .then(|| parameters.first_column.unwrap_or(0)),
            y_at: self.y_at,
            tensors_at: &self.tensors_at,
            scalars: &call.scalars,
            ..parameters
        }
    }
}

/// What an operation adds to the source of a product.
pub(super) struct Addressing<'a> {
    /// The bodies that find its activations and its outputs.
    pub bodies: &'static [Body],
    /// These two have the optional members that all its dispatches have.
    pub batch: &'a Batch,
    pub parameters: &'a Parameters<'a>,
}

/// A plan whose dispatches `launch` adds, unless the output is empty.
pub(super) fn plan(
    call: &Call,
    config: Config,
    addressing: &Addressing,
    launch: impl FnOnce(&mut Launches) -> Result<()>,
) -> Result<Plan> {
    check_bindings(call, own_bindings(call))?;
    let program = program(call, config.tile, addressing)?;
    let plan = Plan { program, dispatches: Vec::new(), scratch_bytes: 0 };
    if call.matrix.n == 0 || call.m == 0 {
        return Ok(plan);
    }
    let mut launches = Launches::new(call, config, plan)?;
    launch(&mut launches)?;
    Ok(launches.plan)
}

/// The buffers of `multiply`, besides the epilogue's.
fn own_bindings(call: &Call) -> usize {
    FIRST_BINDINGS + call.sides() + usize::from(call.is_routed())
}

/// Whether `multiply` reads `x` itself, so that there is no `prepare`.
pub(super) fn reads_x(call: &Call, tile: Tile) -> bool {
    let matrix = call.matrix;
    tile.is_fused()
        && matches!(call.operation, Operation::Matmul(_))
        && matrix.k > 0
        && !matrix.form.gathers
        && !matrix.form.transforms()
        && own_bindings(call) + call.tensors.len() < matrix.target.bindings
}

fn program(call: &Call, tile: Tile, addressing: &Addressing) -> Result<Arc<Program>> {
    let (matrix, offered) = (call.matrix, call.matrix.target.features);
    let (subgroups, prelude) = match tile {
        Tile::Gemv(_) => gemv::prelude(offered),
        Tile::Tiled(_) => (None, ""),
    };
    let packed_dot = offered.packed_dot && matrix.kernel.layout.is_integer();
    let features = Features { subgroups, packed_dot, ..source::storage_features(call) };
    let config = gpu::Config::Wgsl(Config { tile, split: 1 });
    let reads_x = reads_x(call, tile);
    let key = if reads_x { ProgramKey::Fused } else { ProgramKey::Product };
    matrix.kernel.program(&key(config, call.key(features)), || {
        let outputs = Outputs::unbound(call);
        let parameters = outputs.complete(call, addressing.parameters.clone());
        let (own, owner) = (
            own_bindings(call) + usize::from(reads_x),
            if call.is_routed() { "expert" } else { "p" },
        );
        let routes = call.is_routed().then(|| experts::prelude(tile, own - 2));
        let (transform, transform_bodies) = source::transform(call);
        let staging = if tile.is_fused() { gemv::staging(reads_x) } else { "" };
        let (x_binding, x_owner) = if reads_x { (own - 2, "p") } else { (0, "batch") };
        let head = [
            source::directives(features),
            [source::dot_bytes(matrix, features), prelude, staging].concat(),
            source::activations(call, x_binding, x_owner, features),
            source::matrix_constants(matrix) + &routes.unwrap_or_default(),
            source::weights(matrix, call.up.map(|_| FIRST_BINDINGS), owner),
            definitions(Backend::Wgsl, &[addressing.batch, &parameters]),
            source::outputs(call, own, features),
            transform,
        ];
        let bodies = [
            &[Body::Weights],
            addressing.bodies,
            &[Body::Epilogue, Body::Product],
            &transform_bodies,
        ]
        .concat();
        source::program(matrix, &call.label(tile), &head, &bodies, Some(tile))
    })
}

/// A plan in the making.
pub(super) struct Launches<'a> {
    call: &'a Call<'a>,
    pub plan: Plan,
    /// The rows of the largest shard.
    pub widest: usize,
    /// For experts, what the next `multiply` finds its tiles in.
    pub routes: Option<Binding>,
    /// For experts, the choices of the batch.
    pub choices: Option<Binding>,
    /// The batch's part of `x`, if `multiply` [reads it](reads_x).
    pub x: Option<Binding>,
    row_fragments: usize,
    config: Config,
    /// The scratch of one row: its prepared activations, and the sums of its slices.
    row_bytes: [u64; 2],
}

impl<'a> Launches<'a> {
    fn new(call: &'a Call, config: Config, plan: Plan) -> Result<Self> {
        let matrix = call.matrix;
        let (layout, k, limit) = (&matrix.kernel.layout, matrix.k, matrix.target.binding_bytes);
        let widest = matrix.shards().next().map_or(0, |shard| shard.len());
        let (row_fragments, slices) = (
            matrix.places.next_multiple_of(K_MULTIPLE) / fragment_length(layout),
            config.slices(matrix.places).1,
        );
        let sum_bytes = 4 * call.sides() as u64;
        let keeps_sums = slices > 1 || matrix.form.transforms_output();
        let sums_bytes =
            if keeps_sums { sum_bytes * slices.max(1) as u64 * widest as u64 } else { 0 };
        let row_bytes = [row_fragments as u64 * fragment_bytes(layout) as u64, sums_bytes];
        let most = row_bytes[0].max(sums_bytes);
        ensure!(
            most <= limit as u64,
            TooLarge,
            "a row of k = {k} needs {most} bytes of scratch, but the device binds at most {limit}"
        );
        Ok(Self {
            call,
            plan,
            widest,
            routes: None,
            choices: None,
            x: None,
            row_fragments,
            config,
            row_bytes,
        })
    }

    /// The rows, at least one, for which each part of scratch has at most `bytes` and can be bound.
    pub fn rows_within(&self, bytes: u64) -> usize {
        let [prepared, sums] = self.row_bytes;
        (bytes.min(self.call.matrix.target.binding_bytes as u64) / prepared.max(sums).max(1)).max(1)
            as usize
    }

    /// `batch`, cut to whole tiles if it has any and is not all `m` rows.
    pub fn whole_tiles(&self, batch: usize, m: usize) -> usize {
        let [tile_rows, _] = self.config.tile.family().shape();
        if tile_rows < batch && batch < m { batch - batch % tile_rows } else { batch }
    }

    /// The prepared activations of that many rows, and the sums of their slices.
    pub fn scratch(&mut self, rows: usize) -> [Binding; 2] {
        let part = |bytes: u64| {
            Binding::write(Resource::Scratch, (rows as u64 * bytes).max(LEAST_SCRATCH))
        };
        let [prepared, sums] = self.row_bytes.map(part);
        let offset = prepared.bytes.next_multiple_of(ALIGNMENT);
        self.plan.scratch_bytes = self.plan.scratch_bytes.max(offset + sums.bytes);
        [prepared, Binding { offset, ..sums }]
    }

    /// Prepares `rows` rows of `x`. `batch` has the operation's own parameters.
    pub fn prepare(&mut self, rows: usize, x: Binding, batch: Batch) {
        let parameters = &Batch {
            m: rows as u32,
            k: self.call.matrix.places as u32,
            row_fragments: self.row_fragments as u32,
            x_zero: self.call.x.coding.map_or(0, |coding| coding.codec.zero_point) as f32,
            ..batch
        };
        let bindings =
            [x, self.scratch(rows)[0]].into_iter().chain(self.call.matrix.table()).collect();
        let parts = rows as u64 * self.call.matrix.places.div_ceil(256) as u64;
        self.plan.dispatches.push(dispatch("prepare", parts, 64, bindings, parameters));
    }

    /// Takes `m` prepared rows of each of `groups` through a shard of `n` rows. `outputs` are the bindings of
    /// `y` and the epilogue's tensors, with their first values. `own` has the operation's parameters.
    pub fn multiply(
        &mut self,
        [m, groups]: [usize; 2],
        (index, n): (usize, usize),
        outputs: impl Iterator<Item = (Binding, usize)>,
        own: &Parameters,
    ) {
        let (call, config) = (self.call, self.config);
        let (matrix, tile, outputs) =
            (call.matrix, config.tile.family(), Outputs::new(call, outputs));
        let (slice_k, slices) = config.slices(matrix.places);
        // Without weights `finish` writes the outputs, but only `multiply` knows the routes.
        let slices = slices.max(call.is_routed().into());
        // Sizes are at most 2^30, and a panel lies within a binding.
        let sizes = Parameters {
            m: m as u32,
            n: n as u32,
            k: matrix.places as u32,
            whole_n: matrix.n as u32,
            first_column: matrix
                .shards()
                .nth(index)
                .filter(|_| !call.is_routed())
                .map(|it| it.start as u32),
            row_fragments: self.row_fragments as u32,
            panel_vectors: (matrix.panel_bytes / VECTOR_BYTES) as u32,
            slice_k: slice_k as u32,
            slices: slices as u32,
            ..own.clone()
        };
        let parameters = &outputs.complete(call, sizes);
        let (shard, up) = (weights(matrix, index), Resource::Weights(matrix.shard_count() + index));
        let mut bindings = [&[shard][..], &self.scratch(groups * m)].concat();
        bindings.extend(
            call.up
                .map(|_| Binding { resource: up, ..shard })
                .into_iter()
                .chain(self.routes)
                .chain(self.x),
        );
        bindings.extend(&outputs.bindings);
        let down = own.routing.as_ref().map_or(tile.count(m, 1), |routing| routing.tiles as usize);
        let tiles = down as u64 * tile.count(1, call.sides() * n) as u64;
        let mut multiply = dispatch("multiply", tiles, tile.threads(), bindings, parameters);
        multiply.grid[2] = (groups * slices) as u32;
        let finish = (slices != 1 || matrix.form.transforms_output()).then(|| {
            if matrix.form.transforms_output() {
                return self.finish_transformed(&multiply, [m, n]);
            }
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

    /// It has the bindings of `multiply`, but for two that it does not need.
    fn finish_transformed(&self, multiply: &Dispatch, [m, n]: [usize; 2]) -> Dispatch {
        let (matrix, mut bindings) = (self.call.matrix, multiply.bindings.clone());
        bindings[1] = matrix.table().filter(|_| matrix.form.has_v).unwrap_or(bindings[1]);
        bindings[FIRST_BINDINGS] = self.choices.unwrap_or(bindings[FIRST_BINDINGS]);
        let grid = grid(spans(m, n, matrix.form.output_block));
        Dispatch { entry: "finish_transformed", grid, threads: 128, bindings, ..multiply.clone() }
    }
}
