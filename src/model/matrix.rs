//! What a model's tensors turn out to be.

use std::fmt;
use std::sync::Arc;

use nibblesmith_dsl::ir::tensor::Declaration;
use nibblesmith_dsl::ir::types::Type;

use super::convert::Conversion;
use super::described::Described;
use super::storage::Tensor;
use super::transform::StoredTransform;
use crate::Error;
use crate::scheme::tensor::internal::Value;

/// The weights of a layer or an embedding, or a stack of experts, as the model means them: with
/// the scale of the whole tensor, with its transform, and with a row for each output whichever way the file has it.
#[derive(Clone)]
pub struct Matrix {
    pub(super) name: String,
    pub(super) shape: [usize; 2],
    pub(super) experts: Option<usize>,
    pub(super) layout: Layout,
    /// What multiplies all weights: one number, or one for each expert.
    pub(super) tensor_scales: Vec<f32>,
    pub(super) transform: StoredTransform,
}

#[derive(Clone)]
pub(super) enum Layout {
    /// Rows of blocks, or plain floats, which alone may be stored as `[K, N]`.
    Blocks { tensor: Tensor, is_transposed: bool },
    Tensors {
        scheme: &'static Declaration,
        /// One for each member of the scheme.
        fields: Vec<Field>,
        /// The integers that describe the format, as the tuner's `--scheme` takes them.
        settings: Vec<(&'static str, usize)>,
        /// Its entry in the metadata, if it has one. That has the settings then.
        described: Option<Arc<Described>>,
    },
}

/// Where a field of a tensor scheme gets its value.
#[derive(Clone)]
pub(super) enum Field {
    Value(Value<'static>),
    Tensor(Input),
    /// A function of the one float that a tensor has, or has for each expert.
    Number(Tensor, fn(f32) -> f32),
    /// The group of each column, as `i32`, where groups of this length are in order.
    Groups(usize),
}

/// One expert's part of a tensor, as a scheme is to see it.
#[derive(Clone)]
pub(super) struct Input {
    pub tensor: Tensor,
    pub ty: Type,
    pub shape: Vec<usize>,
    /// What makes the file's bytes into that, in order.
    pub conversions: Vec<Conversion>,
}

impl Matrix {
    pub(super) fn new(
        name: String,
        shape: [usize; 2],
        experts: Option<usize>,
        layout: Layout,
    ) -> Self {
        let (tensor_scales, transform) = (vec![1.0], StoredTransform::default());
        Self { name, shape, experts, layout, tensor_scales, transform }
    }

    /// The name that loads it. It ends in `.weight` whatever a quantizer calls the layer's tensors,
    /// unless the original has no such ending, as with `experts.gate_up_proj`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `[n, k]`: outputs and inputs. For a stack, it is the shape of one expert.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// How many matrices it holds, if it is a stack: of experts, or in a few models of heads.
    pub fn experts(&self) -> Option<usize> {
        self.experts
    }

    /// The name of its scheme in lower case, such as `q4_k`, `bf16` or `gptq`.
    pub fn format(&self) -> String {
        match &self.layout {
            Layout::Blocks { tensor, .. } => {
                self.declared().map_or_else(|| tensor.dtype.clone(), |it| it.name.to_lowercase())
            }
            Layout::Tensors { scheme, .. } => scheme.name.to_lowercase(),
        }
    }

    /// Whether its stored weights have a [transform](super::Model::transform) around them.
    pub fn has_transform(&self) -> bool {
        self.transform.is_some()
    }

    /// Its scheme, unless that is a block scheme.
    pub(crate) fn tensor_scheme(&self) -> Option<&'static Declaration> {
        if let Layout::Tensors { scheme, .. } = self.layout { Some(scheme) } else { None }
    }

    /// Its scheme, if that is a block scheme that its file declares.
    pub(crate) fn declared(&self) -> Option<&Described> {
        let Layout::Blocks { tensor, .. } = &self.layout else { return None };
        tensor.described.as_deref().filter(|scheme| scheme.declared.is_some())
    }

    /// The name of a block scheme's type, and its number in GGUF.
    pub(crate) fn block_type(&self) -> Option<(&str, Option<u32>)> {
        let Layout::Blocks { tensor, .. } = &self.layout else { return None };
        Some((&tensor.dtype, tensor.type_id))
    }

    /// The values of a tensor scheme's fields, with tensors that are empty.
    pub(crate) fn blank_values(&self) -> Vec<Value<'static>> {
        let Layout::Tensors { fields, .. } = &self.layout else { return Vec::new() };
        fields.iter().map(Field::blank).collect()
    }
}

impl Field {
    /// A value of the right kind, for which nothing is read.
    pub fn blank(&self) -> Value<'static> {
        match self {
            Self::Value(value) => *value,
            Self::Tensor(input) => Value::Tensor(input.ty, &[]),
            Self::Number(..) => Value::Float(1.0),
            Self::Groups(_) => Value::Tensor(Type::Signed(32), &[]),
        }
    }
}

/// Each setting of a matrix's tensor scheme, with its value as the tuner's `--scheme` takes it.
pub fn settings(matrix: &Matrix) -> Vec<(String, String)> {
    let Layout::Tensors { scheme, fields, settings, described } = &matrix.layout else {
        return Vec::new();
    };
    if let Some(stored) = described.as_ref().and_then(|it| it.fields.as_ref()) {
        return stored.settings.clone().into_iter().collect();
    }
    let present = scheme
        .members
        .iter()
        .zip(fields)
        .filter(|(member, field)| member.is_optional && field.blank() != Value::Absent);
    let integers = settings.iter().map(|(key, value)| (key.to_string(), value.to_string()));
    integers.chain(present.map(|(member, _)| (member.name.clone(), "some".into()))).collect()
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Matrix");
        fields.field("name", &self.name).field("format", &self.format());
        fields.field("shape", &self.shape).field("experts", &self.experts).finish()
    }
}

/// A tensor of two or more dimensions that is no part of a [`Matrix`].
#[derive(Clone, Debug)]
pub struct Skipped {
    pub(super) name: String,
    pub(super) reason: String,
    pub(super) is_layer: bool,
}

impl Skipped {
    /// The tensor's name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why it is left out, as a clause. Layers that are alike get the same one.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Whether it belongs to a layer whose weights are not known. Otherwise it is some other tensor,
    /// such as a convolution's filter, whose values mean what they say.
    pub fn is_of_unknown_layer(&self) -> bool {
        self.is_layer
    }
}

/// What a name stands for.
#[derive(Clone)]
pub(super) enum Named {
    /// An index into the model's matrices.
    Matrix(usize),
    /// A layer whose weights are not known.
    LeftOut(Error),
}
