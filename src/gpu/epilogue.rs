//! Epilogues whose operands are device buffers.

use super::{Element, Tensor};
use crate::Result;
use crate::sys::error::ensure;
use crate::values::epilogue::runtime::{Extent, check_length};

/// An [epilogue](crate::Epilogue) and its operands, for a GPU kernel.
///
/// `#[derive(Epilogue)]` gives the struct a function `on_gpu` that makes one. It takes the fields
/// in order, with a [`Tensor`] of floats or of [codes](Tensor::quantized) in place of each slice.
///
/// ```
/// use nibblesmith::Epilogue;
/// use nibblesmith::gpu::{Element, Fused, Tensor};
///
/// #[derive(Epilogue)]
/// #[epilogue(silu(acc * scale + bias[n]) + skip[m][n])]
/// struct Gate<'a> { scale: f32, bias: &'a [f32], skip: Option<&'a [f32]> }
///
/// let gate: Fused<()> = Gate::on_gpu(0.5, Tensor::new((), Element::F16, 64), None);
/// ```
#[derive(Clone, Debug)]
pub struct Fused<B> {
    formulas: Formulas,
    values: Vec<Value<B>>,
}

/// One formula, or two whose values are multiplied. The operands of the second follow those of the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Formulas(pub &'static Formula, pub Option<&'static Formula>);

/// An epilogue's formula, as its derive writes it down.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Formula {
    /// An expression that is both CUDA and WGSL, over `acc`, `old_output`, `operand0`, `has_operand0` and so on, and the
    /// functions `from_bits`, `or_else`, `op_relu` and so on.
    pub expression: &'static str,
    /// The name and the indices of each field.
    pub operands: &'static [(&'static str, Extent)],
}

/// An argument of `on_gpu`.
#[derive(Clone, Debug)]
pub enum Value<B> {
    /// An optional operand that is `None`.
    Absent,
    /// A scalar, which travels among the parameters.
    Scalar(f32),
    /// A tensor, which is bound as an input.
    Tensor(Tensor<B>),
}

/// All of an epilogue that shows in the source.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Splice {
    pub formulas: Formulas,
    /// Each operand's element type, or `None` if it is absent.
    pub elements: Vec<Option<Element>>,
    /// The operands by column that have a row for each expert.
    pub by_expert: Vec<usize>,
}

/// # Safety
/// The expression only computes, and each value has the kind that its extent asks for.
pub unsafe fn fused<B, const N: usize>(
    formula: &'static Formula,
    values: [Value<B>; N],
) -> Fused<B> {
    Fused { formulas: Formulas(formula, None), values: values.into() }
}

impl<B> Fused<B> {
    /// Leaves the sums as they are.
    pub fn none() -> Self {
        Self::without_operands(&Formula { expression: "acc", operands: &[] })
    }

    /// Gives what `y` holds already.
    pub(super) fn old_output() -> Self {
        Self::without_operands(&Formula { expression: "old_output", operands: &[] })
    }

    fn without_operands(formula: &'static Formula) -> Self {
        Self { formulas: Formulas(formula, None), values: Vec::new() }
    }

    /// The product of this formula and `other`. Neither is a product already.
    pub(super) fn times(&self, other: &Self) -> Fused<()> {
        let values = self.values.iter().chain(&other.values).map(|value| match value {
            Value::Absent => Value::Absent,
            Value::Scalar(scalar) => Value::Scalar(*scalar),
            Value::Tensor(tensor) => Value::Tensor(tensor.without_buffer()),
        });
        let formulas = Formulas(self.formulas.0, Some(other.formulas.0));
        Fused { formulas, values: values.collect() }
    }

    pub(super) fn reads_output(&self) -> bool {
        self.formulas.iter().any(Formula::reads_output)
    }

    /// The tensors that are present. A plan binds them as inputs 1, 2 and so on.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor<B>> {
        self.named_tensors().map(|(_, tensor)| tensor)
    }

    pub(crate) fn named_tensors(&self) -> impl Iterator<Item = (&'static str, &Tensor<B>)> {
        self.formulas.operands().zip(&self.values).filter_map(|((name, _), value)| match value {
            Value::Tensor(tensor) => Some((*name, tensor)),
            _ => None,
        })
    }

    pub(super) fn values(&self) -> &[Value<B>] {
        &self.values
    }

    /// Checks the tensors against an output of `m` rows and `n` columns, which may be that of so
    /// many `experts`.
    pub(super) fn splice(&self, [m, n]: [usize; 2], experts: Option<usize>) -> Result<Splice> {
        let mut by_expert = Vec::new();
        for (index, (&(name, extent), value)) in
            self.formulas.operands().zip(&self.values).enumerate()
        {
            let Value::Tensor(tensor @ Tensor { len, .. }) = value else { continue };
            let quoted = format_args!("`{name}`");
            tensor.check_dense(quoted)?;
            tensor.check_input(quoted)?;
            match experts {
                Some(count) if extent == Extent::PerColumn && *len != n => {
                    ensure!(
                        count.checked_mul(n) == Some(*len),
                        "`{name}` has {len} values, but needs n = {n}, or that many for each of {count} experts"
                    );
                    by_expert.push(index);
                }
                _ => check_length(name, *len, extent, m, n)?,
            }
        }
        let element = |value: &Value<B>| match value {
            Value::Absent => None,
            Value::Scalar(_) => Some(Element::F32),
            Value::Tensor(tensor) => Some(tensor.element),
        };
        let elements = self.values.iter().map(element).collect();
        Ok(Splice { formulas: self.formulas, elements, by_expert })
    }
}

impl Formula {
    pub(super) fn reads_output(&self) -> bool {
        self.expression.contains("old_output")
    }
}

impl Formulas {
    pub fn iter(self) -> impl Iterator<Item = &'static Formula> {
        [self.0].into_iter().chain(self.1)
    }

    fn operands(self) -> impl Iterator<Item = &'static (&'static str, Extent)> {
        self.iter().flat_map(|formula| formula.operands)
    }
}

impl Splice {
    /// The index, name, extent and element type of each tensor that is present.
    pub fn tensors(&self) -> impl Iterator<Item = (usize, &'static str, Extent, Element)> {
        let tensors = self.operands().filter(|operand| operand.2 != Extent::Scalar);
        tensors.filter_map(|(index, name, extent, element)| Some((index, name, extent, element?)))
    }

    /// Each operand's index, name, extent and, unless it is absent, element type.
    pub fn operands(&self) -> impl Iterator<Item = (usize, &'static str, Extent, Option<Element>)> {
        let pairs = self.formulas.operands().zip(&self.elements).enumerate();
        pairs.map(|(index, (&(name, extent), &element))| (index, name, extent, element))
    }
}
