//! Reads the weights that a name and some ranges select.

use std::ops::Range;
use std::sync::OnceLock;

use nibblesmith_dsl::ir::tensor::Declaration;
use nibblesmith_dsl::ir::transform::Transform;

use super::convert::Conversion;
use super::gguf::quoted;
use super::matrix::{Field, Layout, Matrix};
use super::storage::{Storage, Tensor, blank};
use crate::scheme::blocks::{BlockFormat, Sizes};
use crate::scheme::records::Records;
use crate::scheme::tensor::internal::{Held, Value};
use crate::scheme::tensor::{self, Compiled, Window};
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{Error, Result};

/// What takes a matrix's records, which live no longer than the call.
pub(crate) type Action<'a> = &'a mut dyn FnMut(&mut Records) -> Result<()>;

/// The same window of one matrix, or of some experts.
pub struct Selection<'m> {
    pub(super) storage: Holder<'m>,
    /// One matrix or stack, or a matrix for each expert. All have one shape.
    pub(super) matrices: Vec<Matrix>,
    /// The selected experts of a stack, or of `matrices`. A lone matrix has `0..1`.
    pub(super) experts: Range<usize>,
    pub(super) window: Window,
    /// Whether a stack that is loaded as one matrix gives the rows of all its experts.
    pub(crate) stacks_rows: bool,
}

pub(super) enum Holder<'m> {
    Borrowed(&'m Storage),
    Owned(Storage),
}

impl Selection<'_> {
    /// The number of matrices. Other methods take an `index` below it.
    pub(crate) fn count(&self) -> usize {
        self.experts.len()
    }

    /// `[n, k]` of each.
    pub(crate) fn shape(&self) -> [usize; 2] {
        self.window.shape()
    }

    pub(crate) fn matrix(&self, index: usize) -> &Matrix {
        self.locate(index).0
    }

    pub(crate) fn tensor_scale(&self, index: usize) -> f32 {
        let (Matrix { tensor_scales, .. }, expert) = self.locate(index);
        tensor_scales[expert % tensor_scales.len()]
    }

    pub(super) fn transform(&self, index: usize) -> Result<Transform> {
        let (matrix, expert) = self.locate(index);
        matrix.transform.read(self.storage(), (expert, matrix.experts.unwrap_or(1)), &self.window)
    }

    /// Whether all rows of all matrices have one transform.
    pub(super) fn shares_transform(&self) -> bool {
        let first = &self.matrices[0].transform.fixed;
        self.matrices.iter().all(|it| it.transform.suits_all_rows() && it.transform.fixed == *first)
    }

    /// Whether all hold rows of one block format, so that they can be read as one matrix.
    pub(crate) fn is_one_run_of_rows(&self) -> bool {
        let first = self.matrices[0].block_type();
        self.shares_transform()
            && self.matrices.iter().all(|matrix| {
                matches!(matrix.layout, Layout::Blocks { is_transposed: false, .. })
                    && matrix.block_type() == first
            })
    }

    /// Names the matrix in front of an error.
    pub(crate) fn blame(&self, index: usize, error: Error) -> Error {
        error.about(format_args!("tensor {}", quoted(&self.matrix(index).name)))
    }

    /// A matrix or a stack, and the place in it.
    fn locate(&self, index: usize) -> (&Matrix, usize) {
        let expert = self.experts.start + index;
        match &self.matrices[..] {
            [only] => (only, expert),
            several => (&several[expert], 0),
        }
    }

    fn storage(&self) -> &Storage {
        match &self.storage {
            Holder::Borrowed(storage) => storage,
            Holder::Owned(storage) => storage,
        }
    }

    /// Gives `action` the rows of these matrices, one after another, with the tensor scale of the
    /// first. Several must be [one run of rows](Self::is_one_run_of_rows).
    pub(crate) fn read_blocks(
        &self,
        indices: Range<usize>,
        format: &BlockFormat,
        action: Action,
    ) -> Result<()> {
        let [n, k] = self.shape();
        let rows = memory::try_collect(indices.clone().map(|it| self.rows(it, format)), "experts")?;
        let transform = self.transform(indices.start)?;
        let finish = |mut records: Records| {
            records.matrix.transform = transform;
            records.matrix.tensor_scale = self.tensor_scale(indices.start);
            action(&mut records)
        };
        if let Layout::Blocks { is_transposed: true, .. } = self.matrix(indices.start).layout {
            let mut stored = memory::zeroed(format.bytes([n, k])?, "the weights")?;
            rows[0].read(self.storage(), 0..k, &mut stored)?;
            let bytes = Conversion::Transpose([k, n]).apply(&stored)?;
            drop(stored);
            return finish(format.records(&bytes, [n, k])?);
        }
        let failure = OnceLock::new();
        let fetch = |mut wanted: Range<usize>, mut out: &mut [u8]| {
            while !wanted.is_empty() {
                let (matrix, first) = (&rows[wanted.start / n], wanted.start % n);
                let count = wanted.len().min(n - first);
                let out = out.split_off_mut(..count * matrix.selected_bytes());
                let out = out.expect("the packer has room for whole rows");
                if let Err(error) = matrix.read(self.storage(), first..first + count, out) {
                    out.fill(0);
                    failure.get_or_init(|| error);
                }
                wanted.start += count;
            }
        };
        let outcome = finish(format.stream([indices.len() * n, k], &fetch)?);
        failure.into_inner().map_or(outcome, Err)
    }

    /// Checks a matrix of blocks, and finds the window's bytes.
    fn rows(&self, index: usize, format: &BlockFormat) -> Result<StoredRows> {
        let (matrix, expert) = self.locate(index);
        let Layout::Blocks { tensor, is_transposed } = &matrix.layout else {
            unreachable!("the caller has looked at the format")
        };
        let (Window { whole: [n, k], rows, columns }, name) = (self.window.clone(), format.name);
        let (count, given) = (matrix.experts.unwrap_or(1), tensor.len());
        let needed = format.bytes([count * n, k])?;
        ensure!(
            given.checked_sub(needed).is_some_and(|spare| spare as u64 <= tensor.most_padding),
            InvalidFile,
            "a {} x {k} matrix of {name} takes {needed} bytes, but the file has {given}",
            count * n
        );
        let ([n, k], rows, columns) =
            if *is_transposed { ([k, n], columns, rows) } else { ([n, k], rows, columns) };
        let Sizes { block, block_bytes, header_bytes } = format.sizes;
        ensure!(
            columns.start.is_multiple_of(block) && columns.end.is_multiple_of(block),
            "the columns {columns:?} cut through a block of {name}, which has {block} weights"
        );
        let (row_bytes, at) = (format.bytes([1, k])?, |column| column / block * block_bytes);
        Ok(StoredRows {
            tensor: tensor.clone(),
            start: (expert * n + rows.start) * row_bytes,
            row_bytes,
            header_bytes,
            blocks: header_bytes + at(columns.start)..header_bytes + at(columns.end),
        })
    }

    /// Gives `action` a matrix of a tensor scheme, in one of the `compiled` cases.
    pub(crate) fn read_tensors(
        &self,
        index: usize,
        compiled: Compiled,
        action: Action,
    ) -> Result<()> {
        let (matrix, expert) = self.locate(index);
        let Layout::Tensors { scheme, fields, .. } = &matrix.layout else {
            unreachable!("the caller has looked at the format")
        };
        let (stack, transform) = ((expert, matrix.experts.unwrap_or(1)), self.transform(index)?);
        let mut loaded =
            fields.iter().map(|field| self.start(field, stack)).collect::<Result<Vec<_>>>()?;
        self.fill(scheme, &mut loaded).map_err(|error| error.about(&scheme.name))?;
        let mut records = tensor::open_for(scheme, &values(&loaded), &self.window, compiled)?;
        records.matrix.tensor_scale = self.tensor_scale(index);
        records.matrix.transform = transform;
        action(&mut records)
    }

    /// The fields of a matrix of a tensor scheme. The window is all of it.
    pub(super) fn fields(&self, index: usize) -> Result<Vec<Held<'static>>> {
        let (matrix, expert) = self.locate(index);
        let Layout::Tensors { scheme, fields, .. } = &matrix.layout else { return Ok(Vec::new()) };
        let start = |field| self.start(field, (expert, matrix.experts.unwrap_or(1)));
        let mut loaded = fields.iter().map(start).collect::<Result<Vec<_>>>()?;
        self.fill(scheme, &mut loaded)?;
        values(&loaded).into_iter().map(Held::copied).collect()
    }

    /// Reads a field, unless it is a tensor of which a part may do.
    fn start(&self, field: &Field, (expert, count): (usize, usize)) -> Result<Loaded> {
        let mut loaded = Loaded { value: field.blank(), bytes: Vec::new(), unread: None };
        match field {
            Field::Value(_) => {}
            Field::Number(tensor, function) => {
                let all = self.storage().floats(tensor)?;
                loaded.value = Value::Float(function(all[expert % all.len()]));
            }
            Field::Groups(length) => {
                let group = |column: usize| ((column / length) as i32).to_le_bytes();
                let groups = (0..self.window.whole[1]).map(group);
                loaded.bytes = memory::collect(groups, "the groups")?.into_flattened();
            }
            Field::Tensor(input) if input.conversions.is_empty() => {
                let tensor = input.tensor.part(expert, count);
                (loaded.bytes, loaded.unread) = (blank(&tensor)?, Some(tensor));
            }
            Field::Tensor(input) => {
                let stored = self.storage().read(&input.tensor.part(expert, count))?;
                loaded.bytes =
                    input.conversions.iter().try_fold(stored, |it, step| step.apply(&it))?;
            }
        }
        Ok(loaded)
    }

    /// Reads what the window needs of the tensors that are still unread.
    fn fill(&self, scheme: &Declaration, loaded: &mut [Loaded]) -> Result<()> {
        let (window, storage) = (&self.window, self.storage());
        let read_whole =
            |field: &mut Loaded| field.read(storage, &[Range { start: 0, end: field.bytes.len() }]);
        if window.shape() == window.whole {
            return loaded.iter_mut().try_for_each(read_whole);
        }
        for member in window.listing_groups(scheme, &values(loaded))? {
            read_whole(&mut loaded[member])?;
        }
        let needed = window.needed_bytes(scheme, &values(loaded))?;
        loaded.iter_mut().zip(needed).try_for_each(|(field, ranges)| field.read(storage, &ranges))
    }
}

/// The window of one matrix of blocks, in the file's order of axes.
struct StoredRows {
    tensor: Tensor,
    /// Where the window's first row starts in the tensor.
    start: usize,
    row_bytes: usize,
    header_bytes: usize,
    /// The window's blocks within a row.
    blocks: Range<usize>,
}

impl StoredRows {
    fn selected_bytes(&self) -> usize {
        self.header_bytes + self.blocks.len()
    }

    /// Writes each row's header and selected blocks. `rows` counts from the window's first.
    fn read(&self, storage: &Storage, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let start = |row: usize| self.start + row * self.row_bytes;
        if self.selected_bytes() == self.row_bytes {
            return storage.read_spans(&self.tensor, &mut [(start(rows.start), out)].into_iter());
        }
        let spans =
            rows.zip(out.chunks_mut(self.selected_bytes().max(1))).flat_map(|(row, out)| {
                let (header, blocks) = out.split_at_mut(self.header_bytes);
                [(start(row), header), (start(row) + self.blocks.start, blocks)]
            });
        storage.read_spans(&self.tensor, &mut spans.filter(|(_, out)| !out.is_empty()))
    }
}

/// A field of a tensor scheme in memory.
struct Loaded {
    /// A tensor is empty here.
    value: Value<'static>,
    bytes: Vec<u8>,
    /// The tensor, while `bytes` are only room for it.
    unread: Option<Tensor>,
}

impl Loaded {
    fn read(&mut self, storage: &Storage, ranges: &[Range<usize>]) -> Result<()> {
        let Some(tensor) = self.unread.take() else { return Ok(()) };
        storage.read_into(&tensor, ranges, &mut self.bytes)
    }
}

fn values(fields: &[Loaded]) -> Vec<Value<'_>> {
    let mut values = Vec::with_capacity(fields.len());
    for field in fields {
        values.push(match field.value {
            Value::Tensor(ty, _) => Value::Tensor(ty, &field.bytes),
            scalar => scalar,
        });
    }
    values
}
