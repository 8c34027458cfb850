//! Choosing among a kernel's schemes at run time.

use nibblesmith_dsl::same_name;

use super::KernelSpec;
use crate::model::gguf::{self, Tensor};
use crate::sys::error::ensure;
use crate::{Error, ErrorKind, Result};

/// Says which of a kernel's schemes some weights are in, for [`pack_as`](crate::Kernel::pack_as).
///
/// | from | picks the scheme |
/// |---|---|
/// | `&str`, `&String` | whose struct has that name, ignoring case, `_` and `-`: `"q4_k"` is `Q4K` |
/// | `u32` | that has ggml's name for this GGUF type id |
/// | [`&gguf::Tensor`](Tensor) | of its type id; errors then name the tensor |
#[derive(Clone, Copy, Debug)]
pub struct Format<'a> {
    key: Key<'a>,
    tensor: Option<&'a str>,
}

#[derive(Clone, Copy, Debug)]
enum Key<'a> {
    Name(&'a str),
    TypeId(u32),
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

impl Format<'_> {
    pub(crate) fn find(self, specs: &[KernelSpec]) -> Option<&KernelSpec> {
        let name = match self.key {
            Key::Name(name) => name,
            Key::TypeId(id) => gguf::type_name(id)?,
        };
        specs.iter().find(|spec| same_name(spec.scheme, name))
    }

    /// Calls `action` with the one of a kernel's `specs` that this picks.
    pub(crate) fn with<T>(
        self,
        specs: &'static [KernelSpec],
        action: impl FnOnce(&'static KernelSpec) -> Result<T>,
    ) -> Result<T> {
        let result = self.find(specs).ok_or_else(|| self.missing(specs)).and_then(action);
        result.map_err(|error| match self.tensor {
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
        };
        let (kernel, choices) = (specs[0].kernel(), choices(specs));
        ErrorKind::Unsupported.error(format!("`{kernel}` has no scheme {wanted}; it has {choices}"))
    }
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
    specs.iter().map(|spec| spec.scheme).collect::<Vec<_>>().join(", ")
}
