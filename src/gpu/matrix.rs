//! A packed matrix on a device. It says where the weights lie, and knows no operation on them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use nibblesmith_dsl::gpu::layout::{SEGMENT, VECTOR_BYTES};
use nibblesmith_dsl::gpu::{self, Problem};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::Gain;
use nibblesmith_dsl::ir::record::PANEL;
use nibblesmith_dsl::ir::signature::Mode;

use super::packer;
use super::table::TableForm;
use super::{Backend, Binding, Element, GpuKernel, Resource, Target};
use crate::cpu::panels::check_transform;
use crate::scheme::packing::{PanelRecords, ReadRows};
use crate::sys::error::ensure;
use crate::{Error, Result};

/// Kernels count rows, columns and strides in 32 bits, and round them up to tiles.
const MAX_SIZE: usize = 1 << 30;

/// The shards of one matrix of one kernel, without their bytes.
#[derive(Clone)]
pub(super) struct DeviceMatrix {
    pub kernel: Arc<GpuKernel>,
    pub target: gpu::Target,
    pub n: usize,
    pub k: usize,
    /// What kernels count in place of `k`: whole blocks, padding included.
    pub places: usize,
    /// The last shard, if there is any part that `form` lists.
    pub columns: Option<Arc<[u32]>>,
    pub form: TableForm,
    /// See [`keeps_segments`].
    pub keeps_segments: bool,
    /// The factor of every scale, if the matrix gives it. It is the last parameter of a launch.
    pub gain: Option<f32>,
    /// The factor of every sum, and of every dequantized weight. It is a parameter of a launch.
    pub tensor_scale: f32,
    /// The number of matrices of `n` by `k`. If there are several, one shard has them all, one
    /// after another.
    pub groups: usize,
    /// If there is a matrix of `n` by `k` for each expert, where they lie.
    pub stack: Option<Stack>,
    /// What each shard of panels starts with.
    pub header: Arc<[u8]>,
    pub panel_bytes: usize,
    /// Rows in every shard but the last: whole panels.
    shard_rows: usize,
}

/// The experts of a layer. A shard has the panels of whole experts, and then for each of them its
/// tensor scale and its gain, as `f32`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stack {
    pub count: usize,
    /// Experts in every shard but the last.
    pub shard_experts: usize,
    /// The words in the table of columns from one expert to the next: none if all share them.
    pub expert_columns: usize,
}

impl Stack {
    /// The size of one expert's tensor scale and gain.
    pub const FACTOR_BYTES: usize = 8;

    /// The experts of each shard.
    pub fn shards(self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.count).step_by(self.shard_experts);
        starts.map(move |first| first..self.count.min(first + self.shard_experts))
    }

    fn in_shard(self, index: usize) -> usize {
        self.shard_experts.min(self.count - index * self.shard_experts)
    }
}

impl DeviceMatrix {
    pub fn new(kernel: Arc<GpuKernel>, target: &Target, matrix: &Matrix) -> Result<Self> {
        let (target, &Matrix { n, k, .. }) = (target.checked()?.clone(), matrix);
        check_sizes([("n", n), ("k", k)])?;
        matrix.validate(kernel.layout.numerics()).map_err(Error::new)?;
        check_transform(&kernel.layout.signature, &matrix.transform)?;
        let places = if k == 0 { 0 } else { matrix.places(kernel.layout.numerics()) };
        check_sizes([("k with its padding", places)])?;
        let kernel = kernel.for_matrix(matrix);
        let form = TableForm::of(matrix, places);
        let gain = (kernel.layout.numerics().gain == Gain::Given).then_some(matrix.gain);
        let header =
            if target.backend == Backend::Wgsl { kernel.layout.shard_header() } else { vec![] };

        let panel_bytes = kernel.layout.panel_bytes(places);
        // A shard has whole Hadamard blocks of the output.
        let unit = form.output_block.max(PANEL);
        let least = header.len() as u64 + (unit / PANEL) as u64 * panel_bytes;
        ensure!(
            least <= target.binding_bytes as u64,
            TooLarge,
            "{unit} rows of k = {k} take {least} bytes, but the device binds at most {}",
            target.binding_bytes
        );
        let table_bytes = 4 * form.words(n, places);
        ensure!(
            table_bytes <= target.binding_bytes as u64,
            TooLarge,
            "the columns and vectors of {n} x {k} weights take {table_bytes} bytes, but the device binds at most {}",
            target.binding_bytes
        );
        let columns = form.table(matrix, places)?;
        let panel_bytes = panel_bytes as usize;
        ensure!(
            n.div_ceil(PANEL).checked_mul(panel_bytes).is_some(),
            TooLarge,
            "{n} x {k} weights are too many to address"
        );
        let shard_panels = (target.binding_bytes - header.len()) / panel_bytes.max(1);
        let shard_rows = shard_panels.clamp(1, MAX_SIZE / PANEL) * PANEL / unit * unit;
        let header = header.into();
        Ok(Self {
            kernel,
            target,
            n,
            k,
            places,
            columns,
            form,
            keeps_segments: if form.gathers {
                keeps_segments(places, |at| matrix.column(at))
            } else {
                k.is_multiple_of(SEGMENT)
            },
            gain,
            tensor_scale: matrix.tensor_scale,
            groups: 1,
            stack: None,
            header,
            panel_bytes,
            shard_rows,
        })
    }

    /// Stacks `groups` matrices of this shape in one shard, with `columns` as their table.
    pub fn stacked(self, groups: usize, columns: Arc<[u32]>) -> Self {
        let mut form = self.form;
        form.gathers = true;
        Self { groups, columns: Some(columns), form, shard_rows: MAX_SIZE, ..self }
    }

    /// The shards. `read` counts the rows of all groups.
    pub fn pack(&self, read: ReadRows) -> Result<Vec<Vec<u8>>> {
        // Each group starts a panel.
        let padded = self.n.next_multiple_of(PANEL);
        let read_panel = |first: usize, _, block, records: &mut PanelRecords| {
            let (group, row) = (first / padded, first % padded);
            read(group * self.n + row, PANEL.min(self.n - row), block, records)
        };
        let pack = |rows: Range<usize>| {
            let rows = rows.start..(self.groups - 1) * padded + rows.end;
            packer::pack(
                &self.kernel.layout,
                &self.header,
                rows,
                self.places,
                self.panel_bytes,
                &read_panel,
            )
        };
        let table = self.columns.iter().map(|columns| Ok(packer::table(columns)));
        self.shards().map(pack).chain(table).collect()
    }

    /// The size of all shards.
    pub fn size_in_bytes(&self) -> usize {
        let table = self.columns.as_ref().map_or(0, |columns| 4 * columns.len());
        (0..self.panel_shards()).map(|index| self.shard_bytes(index)).sum::<usize>() + table
    }

    /// The shards of panels, which come before the table.
    fn panel_shards(&self) -> usize {
        let of_experts = |stack: Stack| stack.count.div_ceil(stack.shard_experts);
        self.stack.map_or(self.n.div_ceil(self.shard_rows), of_experts)
    }

    /// All shards.
    pub fn shard_count(&self) -> usize {
        self.panel_shards() + usize::from(self.columns.is_some())
    }

    /// Where the panels of a shard end.
    pub fn panels_end(&self, index: usize) -> usize {
        self.header.len()
            + match self.stack {
                Some(stack) => stack.in_shard(index) * self.bytes_of(self.n),
                None => self.bytes_of(self.shard_rows.min(self.n - index * self.shard_rows)),
            }
    }

    /// The size of a shard of panels.
    pub fn shard_bytes(&self, index: usize) -> usize {
        let factors = self.stack.map_or(0, |stack| stack.in_shard(index) * Stack::FACTOR_BYTES);
        self.panels_end(index) + factors.next_multiple_of(VECTOR_BYTES)
    }

    /// Checks that one call can take both matrices.
    pub fn check_same_backend(&self, other: &Self) -> Result<()> {
        let (own, others) = (self.target.backend, other.target.backend);
        ensure!(own == others, "one matrix is packed for {own}, and another for {others}");
        Ok(())
    }

    /// Whether one program can read both matrices, at the same places and with the same activations.
    pub fn lies_like(&self, other: &Self) -> bool {
        self.kernel.reads(&other.kernel)
            && (self.n, self.places, self.stack) == (other.n, other.places, other.stack)
            && self.target == other.target
            && (&self.columns, self.form) == (&other.columns, other.form)
            && !self.form.transforms_output()
    }

    /// What a variant for `m` rows of `input` is chosen for.
    pub fn problem(&self, m: usize, input: Element) -> Problem<'_> {
        let shape = [m.min(MAX_SIZE), self.n, self.places];
        let is_quantized = self.kernel.layout.signature.mode() == Mode::Quantized;
        let input = match input {
            // Experts have only the families for floats.
            Element::U8 | Element::I8 if is_quantized && self.stack.is_none() => {
                self.target.backend.codes()
            }
            Element::U8 | Element::I8 => Element::F16,
            _ => input,
        };
        Problem { layout: &self.kernel.layout, target: &self.target, input, shape }
    }

    /// The size of the panels of that many rows, of each group.
    pub fn bytes_of(&self, rows: usize) -> usize {
        self.groups * rows.div_ceil(PANEL) * self.panel_bytes
    }

    /// The table of columns, if there is one.
    pub fn table(&self) -> Option<Binding> {
        let shard = Resource::Weights(self.panel_shards());
        self.columns.as_ref().map(|columns| Binding::read(shard, 4 * columns.len() as u64))
    }

    /// The rows of each shard of panels.
    pub fn shards(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.n).step_by(self.shard_rows);
        starts.map(|first| first..self.n.min(first + self.shard_rows))
    }
}

impl fmt::Debug for DeviceMatrix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Matrix");
        fields.field("kernel", &self.kernel.fingerprint).field("backend", &self.target.backend);
        fields.field("shape", &[self.n, self.k]).finish()
    }
}

/// Whether each segment of so many places is all padding, or has the columns of one segment in order.
pub(super) fn keeps_segments(places: usize, column: impl Fn(usize) -> Option<usize>) -> bool {
    let is_kept = |place: usize| {
        let first = column(place - place % SEGMENT);
        column(place) == first.map(|first| first - first % SEGMENT + place % SEGMENT)
    };
    places.is_multiple_of(SEGMENT) && (0..places).all(is_kept)
}

pub(super) fn check_sizes<const N: usize>(sizes: [(&str, usize); N]) -> Result<()> {
    for (name, size) in sizes {
        ensure!(
            size <= MAX_SIZE,
            TooLarge,
            "{name} is {size}, but GPU kernels take at most {MAX_SIZE}"
        );
    }
    Ok(())
}
