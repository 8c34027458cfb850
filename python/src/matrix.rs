//! A quantized matrix in Python's arrays.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Error, bail, ensure};
use nibblesmith::internal::Records;
use nibblesmith::internal::tensor::{self, Window};
use nibblesmith_dsl::ir::transform::{Side, Transform};
use nibblesmith_schemes::Kind;
use pyo3::prelude::*;

use crate::error::Result;
use crate::scheme::Scheme;
use crate::values::{self, BLOCKS, Bytes, Field, Fields, Given};

// What any matrix may have besides the fields of its scheme. No field's name has a dot.
const SCALE: &str = "matrix.scale";
/// `N`, `K`, the first row and the first column, where the fields are those of a larger matrix.
const WINDOW: &str = "matrix.window";
const ORDER: &str = "matrix.order";
const VECTORS: [&str; 2] = ["matrix.input_vector", "matrix.output_vector"];
const HADAMARDS: [&str; 2] = ["matrix.input_hadamard", "matrix.output_hadamard"];

#[pyclass(frozen)]
pub struct Matrix {
    scheme: Arc<nibblesmith_schemes::Scheme>,
    window: Window,
    fields: BTreeMap<String, Given>,
    scale: f32,
    transform: Transform,
}

#[pymethods]
impl Matrix {
    #[new]
    fn new(scheme: &Scheme, shape: [usize; 2], fields: BTreeMap<String, Given>) -> Result<Self> {
        Ok(Self::checked(scheme, shape, fields)?)
    }

    /// The bytes of `f32` values.
    fn dequantize(&self, py: Python) -> Result<Bytes<f32>> {
        py.detach(|| Ok(Bytes(self.records()?.dequantize()?)))
    }
}

impl Matrix {
    fn checked(
        scheme: &Scheme,
        shape @ [n, k]: [usize; 2],
        mut fields: BTreeMap<String, Given>,
    ) -> anyhow::Result<Self> {
        ensure!(n > 0 && k > 0, "a matrix of {n} x {k} has no weights");
        let window = match numbers::<u32>(&mut fields, WINDOW, "uint32")?.as_deref() {
            None => Window::all(shape),
            Some(&[whole_n, whole_k, row, column]) => {
                let (whole, row, column) =
                    ([whole_n as usize, whole_k as usize], row as usize, column as usize);
                let (rows, columns) =
                    (row..row.saturating_add(n), column..column.saturating_add(k));
                let is_inside = rows.end <= whole[0] && columns.end <= whole[1];
                ensure!(is_inside, "`{WINDOW}` passes the end of its matrix");
                Window { whole, rows, columns }
            }
            Some(_) => bail!("`{WINDOW}` has four numbers"),
        };
        let scale = match fields.remove(SCALE) {
            None => 1.0,
            Some(Given::Float(scale)) if scale.is_finite() => scale,
            Some(_) => bail!("`{SCALE}` is one finite float"),
        };
        let mut side = |at: usize| {
            let block = match fields.remove(HADAMARDS[at]) {
                None => 1,
                Some(Given::Integer(block)) => block.try_into()?,
                Some(_) => bail!("`{}` is one integer", HADAMARDS[at]),
            };
            Ok(Side { vector: numbers(&mut fields, VECTORS[at], "float32")?, block })
        };
        let (input, output) = (side(0)?, side(1)?);
        let transform = Transform { input, output, order: numbers(&mut fields, ORDER, "uint32")? };
        transform.validate(shape).map_err(Error::msg)?;
        Ok(Self { scheme: scheme.inner.clone(), window, fields, scale, transform })
    }

    pub fn records(&self) -> anyhow::Result<Records<'_>> {
        let mut records = match &self.scheme.kind {
            Kind::Blocks(blocks) => match (self.fields.get(BLOCKS), self.fields.len()) {
                (Some(Given::Tensor(_, bytes)), 1) if self.window.shape() == self.window.whole => {
                    blocks.records(bytes.values(), self.window.whole)?
                }
                _ => bail!("{} is a block scheme, whose only tensor is `{BLOCKS}`", blocks.name()),
            },
            Kind::Tensors(tensors) => {
                let values = values::values(&tensors.declaration, &self.fields)?;
                tensor::open_window(&tensors.declaration, &values, &self.window)?
            }
        };
        records.matrix.tensor_scale = self.scale;
        records.matrix.transform = self.transform.clone();
        Ok(records)
    }

    pub fn scheme_name(&self) -> &str {
        &self.scheme.origin.name
    }
}

/// Takes an array out of `fields`.
fn numbers<T: bytemuck::Pod>(
    fields: &mut BTreeMap<String, Given>,
    name: &str,
    wanted: &str,
) -> anyhow::Result<Option<Arc<[T]>>> {
    let Some(field) = fields.remove(name) else { return Ok(None) };
    let Given::Tensor(dtype, bytes) = field else { bail!("`{name}` is an array of {wanted}") };
    let is_alike = dtype.trim_start_matches('u') == wanted.trim_start_matches('u');
    ensure!(is_alike, "`{name}` holds {wanted}, not {dtype}");
    let all = bytes.values().chunks_exact(size_of::<T>());
    Ok(Some(all.map(bytemuck::pod_read_unaligned).collect()))
}

/// Adds the fields that stand for a matrix's scale and transform.
pub fn describe(fields: &mut Fields, scale: f32, transform: &Transform) {
    let mut add =
        |name: &str, field: Option<Field>| fields.extend(field.map(|it| (name.into(), it)));
    let array = |dtype: &str, bytes: &[u8]| Field::Tensor(dtype.into(), Bytes(bytes.into()));
    add(SCALE, (scale != 1.0).then_some(Field::Float(scale)));
    add(ORDER, transform.order.as_deref().map(|it| array("uint32", bytemuck::cast_slice(it))));
    for (at, Side { vector, block }) in
        [&transform.input, &transform.output].into_iter().enumerate()
    {
        add(VECTORS[at], vector.as_deref().map(|it| array("float32", bytemuck::cast_slice(it))));
        add(HADAMARDS[at], (*block != 1).then_some(Field::Integer(*block as i64)));
    }
}
