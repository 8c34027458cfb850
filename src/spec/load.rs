//! From a model's matrix to its records, in the scheme of a kernel that reads it.

use std::ops::Range;

use super::{KernelSpec, choice};
use crate::model::{Claims, Selection, Source};
use crate::scheme::records::Records;
use crate::sys::error::ensure;
use crate::{Format, Result};

/// What takes a matrix's records, which live no longer than the call, and the spec for them.
pub(crate) type Pack<'a> = &'a mut dyn FnMut(&'static KernelSpec, &mut Records) -> Result<()>;

/// Some matrices of a model, for a kernel to pack.
pub(crate) struct Load<'m> {
    specs: &'static [KernelSpec],
    pub selection: Selection<'m>,
}

/// The schemes of a kernel that may claim a model's tensors.
pub(crate) fn claims(specs: &[KernelSpec]) -> Claims {
    let blocks = specs.iter().filter_map(|spec| spec.format);
    let mut tensors = Vec::from_iter(specs.iter().filter_map(|spec| Some(spec.claim?())));
    // Each case of a scheme has a spec.
    tensors.dedup_by_key(|scheme| std::ptr::from_ref(*scheme));
    Claims { blocks: blocks.collect(), tensors, parse: None }
}

impl<'m> Load<'m> {
    /// For the experts `name`, or a matrix as the only one.
    pub fn experts(
        specs: &'static [KernelSpec],
        source: &'m dyn Source,
        name: &str,
    ) -> Result<Self> {
        Ok(Self { specs, selection: source.select(name, &claims(specs))? })
    }

    /// For the matrix `name`. Only a GGUF file gives the rows of several experts as one.
    pub fn matrix(
        specs: &'static [KernelSpec],
        source: &'m dyn Source,
        name: &str,
    ) -> Result<Self> {
        let load = Self::experts(specs, source, name)?;
        let count = load.selection.count();
        ensure!(
            count == 1 || load.selection.stacks_rows,
            "{} has {count} experts; use `load_experts`, or choose one with `Model::experts`",
            crate::model::gguf::quoted(name)
        );
        Ok(load)
    }

    /// Gives `pack` each matrix in turn.
    pub fn each(&self, pack: Pack) -> Result<()> {
        (0..self.selection.count()).try_for_each(|index| self.read(index..index + 1, pack))
    }

    /// What `pack` makes of all rows, with the tensor scale of the first matrix. Several matrices
    /// must be one run of rows.
    pub fn all<T>(
        &self,
        pack: impl FnOnce(&'static KernelSpec, &Records) -> Result<T>,
    ) -> Result<T> {
        let (mut pack, mut packed) = (Some(pack), None);
        self.read(0..self.selection.count(), &mut |spec, records| {
            packed = pack.take().map(|pack| pack(spec, records)).transpose()?;
            Ok(())
        })?;
        Ok(packed.expect("reading has called `pack`"))
    }

    pub fn tensor_scales(&self) -> Vec<f32> {
        (0..self.selection.count()).map(|index| self.selection.tensor_scale(index)).collect()
    }

    fn read(&self, indices: Range<usize>, pack: Pack) -> Result<()> {
        let (specs, selection, first) = (self.specs, &self.selection, indices.start);
        let matrix = selection.matrix(first);
        let outcome = match matrix.tensor_scheme() {
            None => Format::from(matrix).require(specs).and_then(|spec| {
                selection.read_blocks(indices, &spec.block_format()?, &mut |it| pack(spec, it))
            }),
            Some(scheme) => choice::with_cases(specs, scheme, |compiled| {
                selection.read_tensors(first, compiled, &mut |records| {
                    pack(choice::for_records(specs, scheme, records), records)
                })
            }),
        };
        outcome.map_err(|error| selection.blame(first, error))
    }
}
