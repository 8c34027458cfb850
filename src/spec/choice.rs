//! Choosing among a kernel's schemes at run time.

use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::tensor::Declaration;
use nibblesmith_dsl::same_name;

use super::KernelSpec;
use crate::model::Matrix;
use crate::model::gguf::{self, Tensor};
use crate::model::internal::Described;
use crate::scheme::records::Records;
use crate::scheme::tensor::{self, Compiled};
use crate::sys::error::ensure;
use crate::{Error, ErrorKind, Result};

/// Says which of a kernel's schemes some weights are in, for [`pack_as`](crate::Kernel::pack_as).
///
/// | from | picks the scheme |
/// |---|---|
/// | `&str`, `&String` | whose struct has that name, ignoring case, `_` and `-`: `"q4_k"` is `Q4K` |
/// | `u32` | that claims this GGUF type id, or else has ggml's name for it |
/// | [`&gguf::Tensor`](Tensor) | of its type id; errors then name the tensor |
/// | [`&model::Matrix`](Matrix) | that loads it |
#[derive(Clone, Copy, Debug)]
pub struct Format<'a> {
    key: Key<'a>,
    tensor: Option<&'a str>,
}

#[derive(Clone, Copy, Debug)]
enum Key<'a> {
    Name(&'a str),
    TypeId(u32),
    /// One of a tensor scheme.
    Tensors(&'a Matrix),
    /// One that a file declares.
    Declared(&'a Described),
}

impl<'a> From<&'a str> for Format<'a> {
    fn from(name: &'a str) -> Self {
        Self { key: Key::Name(name), tensor: None }
    }
}

impl<'a> From<&'a String> for Format<'a> {
    fn from(name: &'a String) -> Self {
        name.as_str().into()
    }
}

impl From<u32> for Format<'_> {
    fn from(type_id: u32) -> Self {
        Self { key: Key::TypeId(type_id), tensor: None }
    }
}

impl<'a> From<&'a Tensor> for Format<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { key: Key::TypeId(tensor.type_id()), tensor: Some(tensor.name()) }
    }
}

impl<'a> From<&'a Matrix> for Format<'a> {
    fn from(matrix: &'a Matrix) -> Self {
        let key = match (matrix.declared(), matrix.block_type()) {
            (Some(scheme), _) => Key::Declared(scheme),
            (_, Some((_, Some(id)))) => Key::TypeId(id),
            (_, Some((name, None))) => Key::Name(name),
            (_, None) => Key::Tensors(matrix),
        };
        Self { key, tensor: None }
    }
}

impl Format<'_> {
    pub(crate) fn find(self, specs: &[KernelSpec]) -> Option<&KernelSpec> {
        let named = |name| specs.iter().find(|spec| same_name(spec.scheme, name));
        match self.key {
            Key::Name(name) => named(name),
            Key::TypeId(id) => {
                let claims =
                    |spec: &&KernelSpec| spec.format.is_some_and(|it| it.gguf_type == Some(id));
                specs.iter().find(claims).or_else(|| named(gguf::type_name(id)?))
            }
            Key::Declared(scheme) => {
                specs.iter().find(|spec| spec.format.is_some_and(|it| scheme.is_read_by(&it)))
            }
            Key::Tensors(matrix) => {
                let cases = tensor::cases(matrix.tensor_scheme()?, &matrix.blank_values()).ok()?;
                cases.into_iter().find_map(|case| for_numerics(specs, &case.numerics).next())
            }
        }
    }

    pub(super) fn require(self, specs: &[KernelSpec]) -> Result<&KernelSpec> {
        self.find(specs).ok_or_else(|| self.missing(specs))
    }

    /// Calls `action` with the one of a kernel's `specs` that this picks.
    pub(crate) fn with<T>(
        self,
        specs: &'static [KernelSpec],
        action: impl FnOnce(&'static KernelSpec) -> Result<T>,
    ) -> Result<T> {
        self.require(specs).and_then(action).map_err(|error| match self.tensor {
            Some(tensor) => error.about(format_args!("tensor {}", gguf::quoted(tensor))),
            None => error,
        })
    }

    fn missing(self, specs: &[KernelSpec]) -> Error {
        let wanted = match self.key {
            Key::Name(name) => format!("named {}", gguf::quoted(name)),
            Key::TypeId(id) => {
                format!("for GGUF type {id} ({})", gguf::type_name(id).unwrap_or("unknown"))
            }
            Key::Tensors(matrix) => format!("for this case of {}", matrix.format()),
            Key::Declared(scheme) => {
                return ErrorKind::Unsupported
                    .error(scheme.refusal(specs.iter().map(|it| it.scheme)));
            }
        };
        let (kernel, choices) = (specs[0].kernel(), choices(specs));
        ErrorKind::Unsupported.error(format!("`{kernel}` has no scheme {wanted}; it has {choices}"))
    }
}

/// Kernels see only numerics, so the spec of one tensor scheme serves any other that has the same.
fn for_numerics<'s>(
    specs: &'s [KernelSpec],
    wanted: &Numerics,
) -> impl Iterator<Item = &'s KernelSpec> {
    let wide = wanted.has_wide_form().then(|| wanted.wide());
    specs.iter().filter(move |spec| {
        [wanted].into_iter().chain(&wide).any(|wanted| spec.signature().numerics().is_same(wanted))
    })
}

/// Calls `open` with the cases of a tensor scheme that a kernel has code for.
pub(super) fn with_cases<T>(
    specs: &[KernelSpec],
    scheme: &Declaration,
    open: impl FnOnce(Compiled) -> Result<T>,
) -> Result<T> {
    let has = |numerics: &Numerics| for_numerics(specs, numerics).next().is_some();
    let is_listed = specs.iter().any(|spec| spec.scheme == scheme.name);
    let lack = |case: &str| match is_listed {
        true => {
            let kernel = specs[0].kernel();
            let message = format!("the `#[only]` of `{kernel}` leaves out the case `{case}`");
            ErrorKind::Unsupported.error(message)
        }
        false => Format::from(&scheme.name).missing(specs),
    };
    open((&has, &lack))
}

/// The spec for records that were opened [with its cases](with_cases).
pub(super) fn for_records(
    specs: &'static [KernelSpec],
    scheme: &Declaration,
    records: &Records,
) -> &'static KernelSpec {
    let able = for_numerics(specs, records.numerics());
    able.min_by_key(|spec| spec.scheme != scheme.name).expect("only what is compiled is chosen")
}

/// The scheme of a kernel that leaves no choice. `instead` is the call that makes one.
pub(crate) fn only<'a>(specs: &'a [KernelSpec], instead: &str) -> Result<&'a KernelSpec> {
    ensure!(
        specs.len() == 1,
        "`{}` has several schemes, so use `{instead}` to choose one of {}",
        specs[0].kernel(),
        choices(specs)
    );
    Ok(&specs[0])
}

fn choices(specs: &[KernelSpec]) -> String {
    let mut names = Vec::from_iter(specs.iter().map(|spec| spec.scheme));
    names.dedup();
    names.join(", ")
}
