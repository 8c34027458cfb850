//! The tensors of one layer, and choosing among the ways to read them.

use std::cell::RefCell;

use nibblesmith_dsl::ir::numerics::FloatFormat;
use nibblesmith_dsl::ir::tensor::Declaration;
use nibblesmith_dsl::ir::types::Type;
use serde_json::Value as Json;

use super::leave_out;
use crate::model::config::Config;
use crate::model::convert::Conversion;
use crate::model::matrix::{Field, Input, Layout, Matrix};
use crate::model::{Model, Tensor};
use crate::scheme::tensor::internal::Value;
use crate::scheme::tensor::shapes;
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// The length of a group that is a whole row or column. It is the same for every layer, so that
/// they share a name in the tuner.
pub(super) const WHOLE: usize = 1 << 24;

/// The tensors of a module that leave its weights as they are: they serve to quantize activations or
/// the cache of keys and values, or belong to a router. So does any whose name ends in `bias`.
const HARMLESS: [&str; 21] = [
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "activation_scale",
    "qscale_act",
    "scale_input",
    "act_scale",
    "weight_act_quant_scale",
    "weight_act_quant_zero_point",
    "weight_act_per_tensor_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "k_zero_point",
    "v_zero_point",
    "tid2eid",
    "wg.weight",
];

/// What ModelOpt and torchao call a vector that multiplies a layer's input, in any format.
const INPUT_VECTORS: [&str; 2] = [".pre_quant_scale", "._weight_act_pre_scale"];

/// The layers that follow an activation function.
const DOWN_PROJECTIONS: [&str; 5] = ["down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2"];

/// A layer: all tensors whose names start with that of its module.
#[derive(Clone)]
pub(super) struct Module<'m> {
    pub model: &'m Model,
    pub config: &'m Config,
    pub name: &'m str,
    /// Its weights, or their codes.
    pub codes: &'m Tensor,
    /// The first dimensions of `codes`, if they count experts.
    stack: &'m [usize],
    /// The tensors whose meaning is accounted for.
    taken: RefCell<Vec<&'m str>>,
}

/// One way to read a layer. Members of the scheme that it does not name are absent.
#[derive(Clone)]
pub(super) struct Reading {
    pub scheme: &'static Declaration,
    pub shape: [usize; 2],
    /// The scheme's integers, and others that only describe the format.
    pub settings: Vec<(&'static str, usize)>,
    pub fields: Vec<(&'static str, Field)>,
}

impl<'m> Module<'m> {
    /// The codes of one matrix have the last `rank` dimensions of `codes`.
    pub fn new(model: &'m Model, name: &'m str, codes: &'m Tensor, rank: usize) -> Self {
        let (config, stack) =
            (&model.config, &codes.shape[..codes.shape.len().saturating_sub(rank)]);
        Self { model, config, name, codes, stack, taken: vec![codes.name.as_str()].into() }
    }

    pub fn codes_suffix(&self) -> &'m str {
        &self.codes.name[self.name.len()..]
    }

    /// Whether the weights were a parameter of their own before any quantizer saw them, as
    /// `experts.gate_up_proj` is, and not the `weight` of a module.
    pub fn is_parameter(&self) -> bool {
        ["", "_blocks", ".blocks"].contains(&self.codes_suffix())
    }

    pub fn is_by_mlx(&self) -> bool {
        self.model.metadata.get("format").is_some_and(|format| format == "mlx")
    }

    pub fn matrix_name(&self) -> String {
        format!("{}{}", self.name, if self.is_parameter() { "" } else { ".weight" })
    }

    pub fn experts(&self) -> Option<usize> {
        (!self.stack.is_empty()).then(|| self.stack.iter().product())
    }

    /// All its tensors. PEFT keeps a layer's weights in `base_layer`, beside their adapters.
    pub fn tensors(&self) -> impl Iterator<Item = &'m Tensor> {
        let owner = self.name.strip_suffix(".base_layer").unwrap_or(self.name);
        let joints: &[&str] = if self.is_parameter() { &[".", "_"] } else { &["."] };
        let below = joints.iter().flat_map(move |joint| {
            Vec::from_iter(self.model.starting_with(&format!("{owner}{joint}")))
        });
        below.chain((self.codes.name == self.name).then_some(self.codes))
    }

    pub fn taken(&self) -> Vec<&'m str> {
        self.taken.borrow().clone()
    }

    pub fn has(&self, suffix: &str) -> bool {
        self.peek(suffix).is_some()
    }

    pub fn peek(&self, suffix: &str) -> Option<&'m Tensor> {
        self.model.tensor(&format!("{}{suffix}", self.name))
    }

    /// A tensor whose meaning the caller accounts for.
    pub fn take(&self, suffix: &str) -> Result<&'m Tensor> {
        let missing =
            || ErrorKind::InvalidFile.error(format!("its layer has no `{}`", shown(suffix)));
        let tensor = self.peek(suffix).ok_or_else(missing)?;
        if tensor.name != self.codes.name {
            self.taken.borrow_mut().push(&tensor.name);
        }
        Ok(tensor)
    }

    /// [Takes](Self::take) a tensor that has a part for each expert.
    pub fn input(&self, suffix: &str) -> Result<Input> {
        let (tensor, name) = (self.take(suffix)?, shown(suffix));
        let Some(shape) = tensor.shape.strip_prefix(self.stack).filter(|it| !it.contains(&0))
        else {
            let (shape, codes) = (&tensor.shape, &self.codes.shape);
            let message = format!("`{name}` has the shape {shape:?}, beside codes of {codes:?}");
            return Err(ErrorKind::InvalidFile.error(message));
        };
        let (mut ty, mut shape) = (tensor.element(), shape.to_vec());
        // safetensors counts each of the two values in a byte.
        if let ("f4", Some(last)) = (tensor.dtype.as_str(), shape.last_mut())
            && last.is_multiple_of(2)
        {
            (ty, *last) = (Some(Type::Unsigned(8)), *last / 2);
        }
        let Some(ty) = ty else {
            leave_out!("this version cannot read a `{name}` of {}", tensor.dtype.escape_debug());
        };
        Ok(Input { tensor: tensor.clone(), ty, shape, conversions: Vec::new() })
    }

    pub fn optional(&self, suffix: &str) -> Result<Option<Input>> {
        self.has(suffix).then(|| self.input(suffix)).transpose()
    }

    /// [Takes](Self::take) a tensor of one float, or of one for each expert.
    pub fn number(&self, suffix: &str, function: fn(f32) -> f32) -> Result<Field> {
        let tensor = self.take(suffix)?;
        let count: usize = tensor.shape.iter().product();
        ensure!(
            tensor.float_format().is_some() && [1, self.experts().unwrap_or(1)].contains(&count),
            InvalidFile,
            "`{}` is {:?} of {}, not one float for each matrix",
            shown(suffix),
            tensor.shape,
            tensor.dtype.escape_debug()
        );
        Ok(Field::Number(tensor.clone(), function))
    }

    /// [Takes](Self::take) a small tensor, and reads it.
    pub fn read(&self, suffix: &str) -> Result<Vec<u8>> {
        self.model.storage.read(self.take(suffix)?)
    }

    /// A reading in a built-in scheme, with the tensors that are present.
    pub fn reading(
        &self,
        scheme: &str,
        shape: [usize; 2],
        settings: &[(&'static str, usize)],
        tensors: &[(&'static str, Option<&Input>)],
    ) -> Reading {
        let field =
            |&(name, input): &(_, Option<&Input>)| Some((name, Field::Tensor(input?.clone())));
        let scheme = self.model.built_in.tensor_scheme(scheme).expect("a built-in scheme");
        let fields = tensors.iter().filter_map(field);
        Reading { scheme, shape, settings: settings.into(), fields: fields.collect() }
    }

    /// The one of `readings` that the shapes of the tensors confirm.
    pub fn choose(&self, readings: Vec<Reading>) -> Result<Matrix> {
        let (mut chosen, mut complaint) = (None::<(Reading, Matrix)>, None);
        for reading in readings {
            match (self.confirm(&reading), &chosen) {
                (Err(error), _) => _ = complaint.get_or_insert(error),
                (Ok(matrix), None) => chosen = Some((reading, matrix)),
                (Ok(_), Some((other, _))) if other.label() == reading.label() => {}
                (Ok(_), Some((other, _))) => leave_out!(
                    "its tensors fit both {} and {}, and the config does not tell which",
                    other.label(),
                    reading.label()
                ),
            }
        }
        let none = || ErrorKind::InvalidFile.error("its tensors fit none of the config's settings");
        chosen.map(|(_, matrix)| matrix).ok_or_else(|| complaint.unwrap_or_else(none))
    }

    fn confirm(&self, reading: &Reading) -> Result<Matrix> {
        let (Reading { scheme, shape, settings, .. }, fields) = (reading, reading.in_order());
        let values = Vec::from_iter(fields.iter().map(Field::blank));
        ensure!(!shape.contains(&0), InvalidFile, "its tensors make a matrix of {shape:?}");
        shapes::check(scheme, &values, &given_shapes(&fields), *shape)
            .map_err(|error| ErrorKind::InvalidFile.error(error.to_string()))?;
        Ok(self.matrix(
            *shape,
            Layout::Tensors { scheme, fields, settings: settings.clone(), described: None },
        ))
    }

    pub fn matrix(&self, shape: [usize; 2], layout: Layout) -> Matrix {
        Matrix::new(self.matrix_name(), shape, self.experts(), layout)
    }

    /// `matrix` with a transform. The input's Hadamard block comes first, and so does the tensor of
    /// its vector. It [takes](Self::take) those tensors.
    pub fn transformed(
        &self,
        mut matrix: Matrix,
        blocks: [usize; 2],
        vectors: [Option<&str>; 2],
    ) -> Result<Matrix> {
        let ([n, k], transform) = (matrix.shape, &mut matrix.transform);
        [transform.fixed.input.block, transform.fixed.output.block] = blocks;
        transform.fixed.validate([n, k]).map_err(|error| ErrorKind::InvalidFile.error(error))?;
        for ((suffix, len), stored) in vectors.into_iter().zip([k, n]).zip(&mut transform.vectors) {
            let Some(suffix) = suffix else { continue };
            let Input { tensor, shape, .. } = self.input(suffix)?;
            ensure!(
                tensor.float_format().is_some()
                    && shape.iter().product::<usize>() == len
                    && shape.contains(&len),
                InvalidFile,
                "`{}` is {shape:?} of {}, not a vector of {len} floats",
                shown(suffix),
                tensor.dtype.escape_debug()
            );
            *stored = Some(tensor);
        }
        Ok(matrix)
    }

    /// Where AWQ cannot fold a down projection's scaling into the layer before it, it has the
    /// activation function divide by a vector.
    fn activation_divisors(&self) -> Option<&'m Tensor> {
        let (parent, _) =
            self.name.rsplit_once('.').filter(|it| DOWN_PROJECTIONS.contains(&it.1))?;
        ["act", "gelu_impl"]
            .iter()
            .find_map(|act| self.model.tensor(&format!("{parent}.{act}.scales")))
    }

    /// `matrix`, unless the layer has a tensor that may change what it means.
    pub fn finish(&self, mut matrix: Matrix) -> Result<Matrix> {
        let is_free =
            |suffix: &&str| self.peek(suffix).is_some_and(|it| !self.taken().contains(&&*it.name));
        if let Some(suffix) =
            INPUT_VECTORS.into_iter().find(is_free).filter(|_| !matrix.has_transform())
        {
            matrix = self.transformed(matrix, [1, 1], [Some(suffix), None])?;
        }
        if let Some(divisors) = self.activation_divisors() {
            self.taken.borrow_mut().push(&divisors.name);
            ensure!(
                divisors.shape == [matrix.shape[1]]
                    && divisors.float_format().is_some()
                    && !matrix.has_transform(),
                InvalidFile,
                "the `scales` of its activation function are not a float for each input"
            );
            (matrix.transform.vectors[0], matrix.transform.divides_input) =
                (Some(divisors.clone()), true);
        }
        let taken = self.taken();
        for Tensor { name, .. } in self.tensors().filter(|it| !taken.contains(&it.name.as_str())) {
            let own = shown(name.strip_prefix(self.name).unwrap_or(name));
            if !own.ends_with("bias") && !HARMLESS.contains(&own.as_str()) {
                leave_out!(
                    "its layer has a tensor `{own}`, whose meaning this version does not know"
                );
            }
        }
        Ok(matrix)
    }
}

impl Reading {
    pub fn with(mut self, name: &'static str, field: Field) -> Self {
        self.fields.push((name, field));
        self
    }

    /// A field for each member of the scheme.
    pub fn in_order(&self) -> Vec<Field> {
        let field = |name: &str| {
            let setting = self.settings.iter().find(|setting| setting.0 == name);
            let integer = setting.map(|it| Value::Integer(it.1.try_into().unwrap_or(i64::MAX)));
            let other = self.fields.iter().find(|field| field.0 == name).map(|it| it.1.clone());
            other.unwrap_or(Field::Value(integer.unwrap_or(Value::Absent)))
        };
        self.scheme.members.iter().map(|member| field(&member.name)).collect()
    }

    fn label(&self) -> String {
        let settings = self.settings.iter().map(|(key, value)| format!("{key} = {value}"));
        format!("{} with {}", self.scheme.name, Vec::from_iter(settings).join(", "))
    }
}

pub(super) fn given_shapes(fields: &[Field]) -> Vec<Option<&[usize]>> {
    let mut shapes = Vec::new();
    for field in fields {
        shapes.push(if let Field::Tensor(input) = field { Some(&input.shape[..]) } else { None });
    }
    shapes
}

impl Input {
    pub fn sides(&self) -> Result<[usize; 2]> {
        let (name, shape) = (self.tensor.name.rsplit('.').next().unwrap_or(""), &self.shape);
        let message = || format!("`{}` has the shape {shape:?}, not two dimensions", shown(name));
        shape[..].try_into().map_err(|_| ErrorKind::InvalidFile.error(message()))
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn converted(mut self, conversion: Conversion, ty: Type, shape: &[usize]) -> Self {
        self.conversions.push(conversion);
        Self { ty, shape: shape.into(), ..self }
    }

    /// The same bytes, as `rows` of them.
    pub fn bytes(self, rows: usize) -> Self {
        let length = self.elements() * (self.ty.width() as usize / 8) / rows;
        Self { ty: Type::Unsigned(8), shape: vec![rows, length], ..self }
    }

    /// With floats of any type as `f32`.
    pub fn widened(self) -> Self {
        let (wide, shape) = (Type::Float(FloatFormat::F32), self.shape.clone());
        let ty = self.ty;
        if ty == wide || !ty.is_float() {
            self
        } else {
            self.converted(Conversion::Widen(ty), wide, &shape)
        }
    }

    pub fn transposed(self) -> Result<Self> {
        let (ty, [rows, columns]) = (self.ty, self.sides()?);
        ensure!(ty.width() <= 32, Unsupported, "this version cannot transpose values of {ty}");
        Ok(self.converted(Conversion::Transpose([rows, columns]), ty, &[columns, rows]))
    }
}

/// A suffix of a module's name, for a message.
fn shown(suffix: &str) -> String {
    suffix.trim_start_matches(['.', '_']).escape_debug().take(100).collect()
}

/// A length that a config gives. -1 stands for a whole row, as does one that holds all `total`.
pub(super) fn stated_length(value: &Json, total: usize) -> Option<usize> {
    let length =
        if value == -1 { total } else { value.as_u64().filter(|it| *it > 0)?.try_into().ok()? };
    Some(if length >= total { WHOLE.max(total) } else { length })
}

/// Without a config: the lengths with which `count` groups may make `total`.
pub(super) fn likely_lengths(total: usize, count: usize) -> Vec<usize> {
    if count == 1 {
        return vec![WHOLE.max(total)];
    }
    let even = total.is_multiple_of(count).then_some(total / count);
    let round = total.div_ceil(count).checked_next_power_of_two();
    even.into_iter().chain(round).filter(|&length| total.div_ceil(length) == count).collect()
}
