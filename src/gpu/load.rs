//! Packs the matrices of a model for a GPU.

use super::stacker::{Stacker, Store};
use super::{Experts, Matmul, Target};
use crate::model::Source;
use crate::spec::Weights;
use crate::spec::load::Load;
use crate::sys::error::ensure;
use crate::{Kernel, Result, TensorScheme, Transform};

impl Matmul {
    /// Reads a matrix as [`Kernel::load`] does, and packs it into shards.
    ///
    /// # Errors
    /// As `Kernel::load` and [`with_weights`](Self::with_weights).
    pub fn load<K: Kernel>(
        target: &Target,
        source: &impl Source,
        name: &str,
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let load = Load::matrix(K::specs(), source, name)?;
        ensure!(
            load.tensor_scales().array_windows().all(|[a, b]| a == b),
            Unsupported,
            "the experts of {name:?} have scales of their own; use `load_experts`"
        );
        load.all(|spec, records| Self::with_records(spec, target, records))
    }

    /// Like [`with_weights`](Self::with_weights), for any tensor scheme of a list.
    pub fn with_tensors<'a, K: Kernel>(
        target: &Target,
        weights: impl TensorScheme<'a>,
        shape: [usize; 2],
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let (spec, records) = weights.open(K::specs(), shape)?;
        Self::with_records(spec, target, &records)
    }

    /// Like [`with_weights`](Self::with_weights), for what [`Kernel::pack_transformed`] takes.
    pub fn with_transformed<'a, K: Kernel>(
        target: &Target,
        weights: impl Weights<'a>,
        transform: &Transform,
        shape: [usize; 2],
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let (spec, records) = (weights, transform).open(K::specs(), shape)?;
        Self::with_records(spec, target, &records)
    }
}

impl Experts {
    /// Reads experts as [`Kernel::load_experts`] does, and packs them into shards.
    ///
    /// # Errors
    /// As `Kernel::load_experts` and [`with_weights`](Self::with_weights).
    pub fn load<K: Kernel>(
        target: &Target,
        source: &impl Source,
        name: &str,
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        Stacker::of_model::<K>(target, source, name)
    }
}

impl<'a, S: Store> Stacker<'a, S> {
    pub(crate) fn of_model<K: Kernel>(
        store: &'a S,
        source: &dyn Source,
        name: &str,
    ) -> Result<S::Packed> {
        let load = Load::experts(K::specs(), source, name)?;
        Self::of_all(store, load.selection.count(), &mut |pack| load.each(pack))
    }
}
