//! What kernels load from: a model, some rows, columns or experts of one, or a GGUF file.

use std::io::{Read, Seek};
use std::ops::{Deref, Range};

use super::gguf::{Gguf, quoted};
use super::matrix::Matrix;
use super::recognize::{self, Claims};
use super::selection::{Holder, Selection};
use super::storage::{Storage, Tensor};
use super::{Model, gguf_parts};
use crate::scheme::tensor::Window;
use crate::sys::error::ensure;
use crate::{Error, Result};

/// What [`Kernel::load`](crate::Kernel::load) reads from: a [`Model`], a [`Part`] of one, or a
/// [`Gguf`] file.
pub trait Source {
    /// Finds the matrix `name`, which one of a kernel's own schemes may claim.
    #[doc(hidden)]
    fn select(&self, name: &str, claims: &Claims) -> Result<Selection<'_>>;
}

/// The same rows, columns and experts of every matrix of a model, from [`Model::rows`],
/// [`Model::columns`] or [`Model::experts`]. Loading from it reads only what those need.
///
/// A range that passes the end of a matrix is an error when that matrix is loaded.
#[derive(Clone, Debug)]
pub struct Part<'m> {
    pub(super) model: &'m Model,
    rows: Option<Range<usize>>,
    columns: Option<Range<usize>>,
    experts: Option<Range<usize>>,
}

impl<'m> Part<'m> {
    pub(super) fn all(model: &'m Model) -> Self {
        Self { model, rows: None, columns: None, experts: None }
    }

    /// With these outputs of the whole matrix.
    pub fn rows(self, rows: Range<usize>) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// With these inputs of the whole matrix. For a block scheme they must be whole blocks.
    pub fn columns(self, columns: Range<usize>) -> Self {
        Self { columns: Some(columns), ..self }
    }

    /// With these experts of the whole stack.
    pub fn experts(self, experts: Range<usize>) -> Self {
        Self { experts: Some(experts), ..self }
    }

    /// `matrices` are one matrix or stack, or a matrix for each expert.
    pub(super) fn of(&self, name: &str, matrices: Vec<Matrix>) -> Result<Selection<'m>> {
        let (first, name) = (&matrices[0], quoted(name));
        for other in &matrices[1..] {
            ensure!(
                other.shape == first.shape && other.experts.or(first.experts).is_none(),
                "{} and {} are not two matrices of one shape",
                quoted(&first.name),
                quoted(&other.name)
            );
        }
        let within = |range: &Option<Range<usize>>, what, count| {
            let range = range.clone().unwrap_or(0..count);
            ensure!(
                range.start <= range.end && range.end <= count,
                "{name} has {count} {what}, so it has none that are {range:?}"
            );
            Ok(range)
        };
        let whole @ [n, k] = first.shape;
        let (rows, columns) =
            (within(&self.rows, "rows", n)?, within(&self.columns, "columns", k)?);
        let experts = within(&self.experts, "experts", first.experts.unwrap_or(matrices.len()))?;
        ensure!(!experts.is_empty(), "the range {experts:?} has none of the experts of {name}");
        Ok(Selection {
            storage: Holder::Borrowed(&self.model.storage),
            matrices,
            experts,
            window: Window { whole, rows, columns },
            stacks_rows: false,
        })
    }
}

impl Source for Part<'_> {
    fn select(&self, name: &str, claims: &Claims) -> Result<Selection<'_>> {
        self.of(name, self.model.find_all(name, claims)?)
    }
}

impl Source for Model {
    fn select(&self, name: &str, claims: &Claims) -> Result<Selection<'_>> {
        Part::all(self).of(name, self.find_all(name, claims)?)
    }
}

/// `R` need not be shared between threads, so the tensor is read whole, here.
impl<R: Read + Seek> Source for Gguf<R> {
    fn select(&self, name: &str, _: &Claims) -> Result<Selection<'_>> {
        let in_memory = |name: &str| -> Option<Result<(Tensor, Storage)>> {
            let tensor = self.tensor(name)?;
            Some(self.read_tensor(tensor).map(|bytes| {
                let (own, range) = (gguf_parts::tensor(self, tensor), 0..bytes.len() as u64);
                (Tensor { bytes: range, ..own }, Storage::Memory(bytes))
            }))
        };
        let missing = || Error::new(format!("the file has no tensor {}", quoted(name)));
        let (tensor, storage) = in_memory(name).ok_or_else(missing)??;
        let scale = recognize::gguf::scale_name(&tensor).and_then(|name| in_memory(&name));
        let scale = scale.transpose()?;
        let matrix =
            recognize::gguf::matrix(self, &tensor, scale.as_ref().map(|it| (&it.0, &it.1)));
        let matrix =
            matrix.map_err(|error| error.about(format_args!("tensor {}", quoted(name))))?;
        Ok(Selection {
            storage: Holder::Owned(storage),
            experts: 0..matrix.experts.unwrap_or(1),
            window: Window::all(matrix.shape),
            matrices: vec![matrix],
            stacks_rows: true,
        })
    }
}

impl<T: Deref<Target: Source>> Source for T {
    fn select(&self, name: &str, claims: &Claims) -> Result<Selection<'_>> {
        T::Target::select(self, name, claims)
    }
}
