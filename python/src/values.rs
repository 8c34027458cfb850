//! Arrays and the fields of schemes, on their way from and to Python.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use nibblesmith::internal::tensor::{Declaration, Held, Member, Type, Value};
use nibblesmith_dsl::ir::numerics::FloatFormat;
use pyo3::buffer::{Element, PyBuffer};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

/// The one field of a block scheme's matrix.
pub const BLOCKS: &str = "blocks";

/// A contiguous array of Python's, which it keeps alive.
pub struct Array<T>(PyBuffer<T>);

impl<'py, T: Element> FromPyObject<'_, 'py> for Array<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let buffer = PyBuffer::get(&object)?;
        if !buffer.is_c_contiguous() {
            return Err(pyo3::exceptions::PyValueError::new_err("the array is not contiguous"));
        }
        Ok(Self(buffer))
    }
}

impl<T: Element> Array<T> {
    pub fn values(&self) -> &[T] {
        match self.0.item_count() {
            0 => &[],
            // SAFETY: PyO3 checked the type and the alignment, and `extract` that there are no
            // gaps. As for NumPy's own functions, no other thread may write it during a call.
            count => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), count) },
        }
    }
}

/// Becomes a `bytearray`, which NumPy and PyTorch view without another copy.
pub struct Bytes<T = u8>(pub Vec<T>);

impl<'py, T: bytemuck::Pod> IntoPyObject<'py> for Bytes<T> {
    type Target = PyByteArray;
    type Output = Bound<'py, PyByteArray>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let bytes: &[u8] = bytemuck::cast_slice(&self.0);
        PyByteArray::new_with(py, bytes.len(), |room| {
            room.copy_from_slice(bytes);
            Ok(())
        })
    }
}

/// A field as Python gives it. A tensor has the name of its type in NumPy, and its bytes.
#[derive(FromPyObject)]
pub enum Given {
    Tensor(String, Array<u8>),
    Integer(i64),
    Float(f32),
}

/// A field as Python gets it.
#[derive(IntoPyObject)]
pub enum Field {
    Tensor(String, Bytes),
    Integer(i64),
    Float(f32),
}

pub type Fields = BTreeMap<String, Field>;

impl Field {
    pub fn bytes(bytes: Vec<u8>) -> Self {
        Self::Tensor("uint8".into(), Bytes(bytes))
    }
}

/// A float that NumPy lacks is kept as its bits.
fn numpy_name(ty: Type) -> String {
    let width = ty.width();
    match ty {
        Type::Float(FloatFormat::F16 | FloatFormat::F32) => format!("float{width}"),
        Type::Signed(_) => format!("int{width}"),
        _ => format!("uint{width}"),
    }
}

pub fn fields(declaration: &Declaration, held: &[Held]) -> Fields {
    let field = |(member, held): (&Member, &Held)| {
        let field = match held.value() {
            Value::Tensor(ty, bytes) => Field::Tensor(numpy_name(ty), Bytes(bytes.into())),
            Value::Integer(value) => Field::Integer(value),
            Value::Float(value) => Field::Float(value),
            Value::Absent => return None,
        };
        Some((member.name.clone(), field))
    };
    declaration.members.iter().zip(held).filter_map(field).collect()
}

/// One for each member.
pub fn values<'a>(
    declaration: &Declaration,
    given: &'a BTreeMap<String, Given>,
) -> Result<Vec<Value<'a>>> {
    let (scheme, members) = (&declaration.name, &declaration.members);
    if let Some(name) = given.keys().find(|name| members.iter().all(|it| it.name != **name)) {
        bail!("{scheme} has no field `{name}`");
    }
    let value = |member: &Member| {
        let (name, is_float) = (&member.name, member.ty.is_none_or(Type::is_float));
        Ok(match (given.get(name), member.shape.is_empty()) {
            (None, _) => {
                ensure!(member.is_optional, "{scheme} needs the field `{name}`");
                Value::Absent
            }
            (Some(Given::Integer(value)), true) if is_float => Value::Float(*value as f32),
            (Some(Given::Integer(value)), true) => Value::Integer(*value),
            (Some(Given::Float(value)), true) if is_float => Value::Float(*value),
            (Some(Given::Tensor(dtype, bytes)), false) => {
                let floats = [FloatFormat::F16, FloatFormat::Bf16, FloatFormat::F32];
                let allowed = member.ty.map_or(floats.map(Type::Float).into(), |ty| vec![ty]);
                // Checkpoints have integers of either sign for the same bits.
                let unsigned = |name: &str| name.trim_start_matches('u').to_owned();
                let ty = allowed.iter().find(|ty| unsigned(&numpy_name(**ty)) == unsigned(dtype));
                let wanted =
                    || Vec::from_iter(allowed.iter().copied().map(numpy_name)).join(" or ");
                let wrong = || format!("`{name}` of {scheme} holds {}, not {dtype}", wanted());
                Value::Tensor(*ty.with_context(wrong)?, bytes.values())
            }
            (_, true) if is_float => bail!("`{name}` of {scheme} is one number"),
            (_, true) => bail!("`{name}` of {scheme} is one integer"),
            (_, false) => bail!("`{name}` of {scheme} is an array"),
        })
    };
    members.iter().map(value).collect()
}
