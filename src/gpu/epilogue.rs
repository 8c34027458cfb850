//! Epilogues whose operands are device buffers.

use super::{Element, Tensor};
use crate::Result;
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
    formula: &'static Formula,
    values: Vec<Value<B>>,
}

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
    pub formula: &'static Formula,
    /// Each operand's element type, or `None` if it is absent.
    pub elements: Vec<Option<Element>>,
}

/// # Safety
/// The expression only computes, and each value has the kind that its extent asks for.
pub unsafe fn fused<B, const N: usize>(
    formula: &'static Formula,
    values: [Value<B>; N],
) -> Fused<B> {
    Fused { formula, values: values.into() }
}

impl<B> Fused<B> {
    /// Leaves the sums as they are.
    pub fn none() -> Self {
        Self { formula: &Formula { expression: "acc", operands: &[] }, values: Vec::new() }
    }

    /// The tensors that are present. A plan binds them as inputs 1, 2 and so on.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor<B>> {
        self.named_tensors().map(|(_, tensor)| tensor)
    }

    pub(crate) fn named_tensors(&self) -> impl Iterator<Item = (&'static str, &Tensor<B>)> {
        self.formula.operands.iter().zip(&self.values).filter_map(
            |((name, _), value)| match value {
                Value::Tensor(tensor) => Some((*name, tensor)),
                _ => None,
            },
        )
    }

    pub(super) fn values(&self) -> &[Value<B>] {
        &self.values
    }

    pub(crate) fn splice(&self) -> Splice {
        let element = |value: &Value<B>| match value {
            Value::Absent => None,
            Value::Scalar(_) => Some(Element::F32),
            Value::Tensor(tensor) => Some(tensor.element),
        };
        Splice { formula: self.formula, elements: self.values.iter().map(element).collect() }
    }

    /// Checks the tensors against an output of `m` rows and `n` columns.
    pub(crate) fn check(&self, m: usize, n: usize) -> Result<()> {
        for (&(name, extent), value) in self.formula.operands.iter().zip(&self.values) {
            if let Value::Tensor(tensor) = value {
                let quoted = format_args!("`{name}`");
                tensor.check_dense(quoted)?;
                tensor.check_input(quoted)?;
                check_length(name, tensor.len, extent, m, n)?;
            }
        }
        Ok(())
    }
}

impl Splice {
    pub fn reads_output(&self) -> bool {
        self.formula.expression.contains("old_output")
    }

    /// The index, name, extent and element type of each tensor that is present.
    pub fn tensors(&self) -> impl Iterator<Item = (usize, &'static str, Extent, Element)> {
        let tensors = self.operands().filter(|operand| operand.2 != Extent::Scalar);
        tensors.filter_map(|(index, name, extent, element)| Some((index, name, extent, element?)))
    }

    /// Each operand's index, name, extent and, unless it is absent, element type.
    pub fn operands(&self) -> impl Iterator<Item = (usize, &'static str, Extent, Option<Element>)> {
        let pairs = self.formula.operands.iter().zip(&self.elements).enumerate();
        pairs.map(|(index, (&(name, extent), &element))| (index, name, extent, element))
    }
}
