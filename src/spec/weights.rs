//! What a kernel packs, for both kinds of scheme.

use super::{KernelSpec, choice};
use crate::scheme::formats::list::Declare;
use crate::scheme::records::Records;
use crate::scheme::tensor;
use crate::scheme::tensor::internal::Value;
use crate::sys::error::ensure;
use crate::{Format, Result, Scheme, TensorScheme, Transform};

/// A scheme of either kind. A kernel names it, so that a wrong `weights` gets this advice.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a scheme",
    note = "add `#[derive(Scheme)]` to `{Self}`"
)]
pub trait AnyScheme {
    /// A kernel names this constant, which compiles only for a scheme.
    const IS_SCHEME: () = ();

    /// A hash of its name and numerics, which a kernel compares with those that it was given.
    const IDENTITY: u64;

    /// Its declaration, if it is a tensor scheme, by which it claims a model's tensors.
    const CLAIM: Option<Declare> = None;
}

#[diagnostic::do_not_recommend]
impl<S: Scheme> AnyScheme for S {
    const IDENTITY: u64 = <S as Scheme>::IDENTITY;
}

/// What a kernel packs: the bytes of blocks, those bytes after a [`Format`] in a pair, or the struct
/// of a tensor scheme. Any of them may have a [`Transform`] after it in a pair.
pub trait Weights<'a> {
    /// Checks an `[n, k]` matrix, and picks the one of a kernel's `specs` that multiplies by it.
    fn open(
        self,
        specs: &'static [KernelSpec],
        shape: [usize; 2],
    ) -> Result<(&'static KernelSpec, Records<'a>)>;
}

impl<'a> Weights<'a> for &'a [u8] {
    fn open(
        self,
        specs: &'static [KernelSpec],
        shape: [usize; 2],
    ) -> Result<(&'static KernelSpec, Records<'a>)> {
        let spec = choice::only(specs, "pack_as")?;
        Ok((spec, spec.open(self, shape)?))
    }
}

impl<'a> Weights<'a> for &'a Vec<u8> {
    fn open(
        self,
        specs: &'static [KernelSpec],
        shape: [usize; 2],
    ) -> Result<(&'static KernelSpec, Records<'a>)> {
        self.as_slice().open(specs, shape)
    }
}

impl<'a, B: AsRef<[u8]> + ?Sized> Weights<'a> for (Format<'_>, &'a B) {
    fn open(
        self,
        specs: &'static [KernelSpec],
        shape: [usize; 2],
    ) -> Result<(&'static KernelSpec, Records<'a>)> {
        self.0.with(specs, |spec| Ok((spec, spec.open(self.1.as_ref(), shape)?)))
    }
}

impl<'a, W: Weights<'a>> Weights<'a> for (W, &Transform) {
    fn open(
        self,
        specs: &'static [KernelSpec],
        shape: [usize; 2],
    ) -> Result<(&'static KernelSpec, Records<'a>)> {
        let (spec, mut records) = self.0.open(specs, shape)?;
        ensure!(!records.matrix.transform.is_some(), "these weights have a transform already");
        records.matrix.transform = self.1.0.clone();
        Ok((spec, records))
    }
}

impl<'a, S: TensorScheme<'a>> Weights<'a> for S {
    fn open(
        self,
        specs: &'static [KernelSpec],
        shape: [usize; 2],
    ) -> Result<(&'static KernelSpec, Records<'a>)> {
        let values = self.values();
        let tensors = values.iter().filter_map(|value| match *value {
            Value::Tensor(_, bytes) => Some(bytes),
            _ => None,
        });
        let (scheme, window) = (S::declaration(), tensor::Window::all(shape));
        let open =
            |compiled: tensor::Compiled| tensor::open_for(scheme, &values, &window, compiled);
        let records = choice::with_cases(specs, scheme, open)?.in_tensors(tensors);
        Ok((choice::for_records(specs, scheme, &records), records))
    }
}
