//! The fields of a tensor scheme, where some may have had to be owned.

use std::fmt;
use std::marker::PhantomData;

use nibblesmith_dsl::ir::tensor::{Declaration, Member};

use super::TensorScheme;
use super::bound::{Bound, check_type, wrong_type};
use super::groups::Groups;
use super::value::{Value, dtype, from_dtype};
use crate::Result;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::plain::{bytes, bytes_mut};

/// The tensors of the scheme `S`, from [`TensorScheme::load`] or [`TensorScheme::quantize`].
#[derive(Clone)]
pub struct Tensors<'a, S> {
    held: Vec<Held<'a>>,
    scheme: PhantomData<fn() -> S>,
}

/// One field. A tensor is aligned for its type.
#[derive(Clone)]
pub struct Held<'a> {
    /// A tensor whose bytes are owned has an empty slice here.
    value: Value<'a>,
    /// The bytes, and how many of them count.
    owned: Option<(Vec<u64>, usize)>,
}

impl<S: TensorScheme<'static>> Tensors<'_, S> {
    /// The scheme's struct, which borrows from this.
    pub fn lend(&self) -> S::Lent<'_> {
        TensorScheme::from_values(&self.held.iter().map(Held::value).collect::<Vec<_>>())
    }

    /// Each tensor's name, its type as safetensors spells it, and its bytes.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, String, &[u8])> {
        let members = S::declaration().members.iter().zip(&self.held);
        members.filter_map(|(member, held)| match held.value() {
            Value::Tensor(ty, bytes) => Some((member.name.as_str(), dtype(ty), bytes)),
            _ => None,
        })
    }
}

impl<'a, S> Tensors<'a, S> {
    pub(super) fn new(held: Vec<Held<'a>>) -> Self {
        Self { held, scheme: PhantomData }
    }
}

impl<S: TensorScheme<'static>> fmt::Debug for Tensors<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct(&S::declaration().name);
        for (name, dtype, bytes) in self.iter() {
            fields.field(name, &format_args!("{} bytes of {dtype}", bytes.len()));
        }
        fields.finish_non_exhaustive()
    }
}

impl<'a> Held<'a> {
    /// Its value.
    pub fn value(&self) -> Value<'_> {
        match (self.value, &self.owned) {
            (Value::Tensor(ty, _), Some((words, len))) => Value::Tensor(ty, &bytes(words)[..*len]),
            _ => self.value,
        }
    }

    /// `values`, with zeros for each tensor that is empty. The matrix is not.
    pub fn blank(
        declaration: &Declaration,
        values: &[Value],
        shape: [usize; 2],
    ) -> Result<Vec<Held<'static>>> {
        let held = |((member, &value), bytes): ((&Member, &Value), usize)| {
            let Value::Tensor(ty, []) = value else { return Held::copied(value) };
            ensure!(bytes <= 1 << 30, "`{}` would take {bytes} bytes", member.name);
            Held::copied(Value::Tensor(ty, &memory::zeroed(bytes, "a tensor")?))
        };
        let lengths = lengths(declaration, values, shape)?;
        let values = Bound::new(declaration, values, shape)?.values;
        declaration.members.iter().zip(&values).zip(lengths).map(held).collect()
    }

    fn borrowed(value: Value<'a>) -> Result<Self> {
        match value {
            Value::Tensor(ty, bytes)
                if !bytes.as_ptr().addr().is_multiple_of(ty.width() as usize / 8) =>
            {
                Held::copied(value)
            }
            _ => Ok(Self { value, owned: None }),
        }
    }

    pub(crate) fn copied(value: Value) -> Result<Held<'static>> {
        let (value, owned) = match value {
            Value::Tensor(ty, bytes) => {
                let mut words = memory::zeroed(bytes.len().div_ceil(size_of::<u64>()), "a tensor")?;
                bytes_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
                (Value::Tensor(ty, &[]), Some((words, bytes.len())))
            }
            Value::Integer(value) => (Value::Integer(value), None),
            Value::Float(value) => (Value::Float(value), None),
            Value::Absent => (Value::Absent, None),
        };
        Ok(Held { value, owned })
    }
}

/// The bytes of each of `values` that is a tensor, once those that are empty have been made.
pub fn lengths(
    declaration: &Declaration,
    values: &[Value],
    shape: [usize; 2],
) -> Result<Vec<usize>> {
    let mut bound = Bound::new(declaration, values, shape)?;
    for member in bound.tensors(false) {
        if !bound.bytes(member).is_empty() {
            bound.check_length(member, "")?;
        }
    }
    bound.groups = Groups::count(&bound, true)?;
    let length = |(member, value): (usize, &Value)| {
        let Value::Tensor(ty, []) = value else { return Ok(bound.bytes(member).len()) };
        let shape = bound.allowed_shapes(member)?.swap_remove(0);
        Ok(shape.into_iter().fold(ty.width() as usize / 8, usize::saturating_mul))
    };
    bound.values.iter().enumerate().map(length).collect()
}

/// As [`TensorScheme::load`], with one of `values` for each member.
pub(super) fn load<'a, T: AsRef<str>>(
    declaration: &Declaration,
    values: &[Value<'a>],
    mut find: impl FnMut(&str) -> Option<(T, &'a [u8])>,
) -> Result<Vec<Held<'a>>> {
    let scheme = &declaration.name;
    let mut held = Vec::new();
    for (member, &value) in declaration.members.iter().zip(values) {
        let (name, is_wanted) =
            (&member.name, matches!(value, Value::Absent | Value::Tensor(_, [])));
        held.push(Held::borrowed(match is_wanted.then(|| find(name)) {
            None => value,
            Some(None) => {
                ensure!(member.is_optional, "{scheme}: the tensor `{name}` is missing");
                Value::Absent
            }
            Some(Some((dtype, bytes))) => {
                let ty =
                    from_dtype(dtype.as_ref()).ok_or_else(|| wrong_type(member, dtype.as_ref()));
                let ty = ty.and_then(|ty| check_type(member, ty, bytes));
                Value::Tensor(ty.map_err(|error| error.about(scheme))?, bytes)
            }
        })?);
    }
    Ok(held)
}
