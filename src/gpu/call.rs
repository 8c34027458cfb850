//! One call of an operation on a matrix, checked, as both back ends take it.

use std::mem::{Discriminant, discriminant};

use nibblesmith_dsl::gpu::wgsl::Features;
use nibblesmith_dsl::gpu::{Config, Variant};
use nibblesmith_dsl::ir::conv;
use nibblesmith_dsl::ir::signature::Mode;

use super::chooser::Chooser;
use super::epilogue::{Formula, Formulas, Splice, Value};
use super::matrix::DeviceMatrix;
use super::parameters::Named;
use super::table::TableForm;
use super::tensor::Coding;
use super::{Element, Fused, Plan, Tensor, cuda, wgsl};
use crate::Result;
use crate::sys::error::ensure;
use crate::values::affine::{Rounding, Scaling, ZeroPoint};
use crate::values::epilogue::runtime::Extent;
use crate::values::rows::{Geometry, check_previous};

/// What is done with a matrix, and on which sizes. Each back end has a module for each case.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "a call has one, on the stack")]
pub(super) enum Operation {
    Matmul(Geometry),
    Convolution(conv::Geometry),
    /// `m` counts the choices, and each row of `x` serves `each` of them.
    Experts {
        geometry: Geometry,
        each: usize,
    },
}

pub(super) struct Call<'a> {
    pub matrix: &'a DeviceMatrix,
    /// In a gated product, where `matrix` is the gate, the up projection. It lies just as the gate does.
    pub up: Option<&'a DeviceMatrix>,
    pub operation: Operation,
    /// The rows of the output, as an epilogue counts them.
    pub m: usize,
    pub x: Tensor<()>,
    pub y: Tensor<()>,
    pub splice: Splice,
    /// The epilogue's tensors that are present.
    pub tensors: Vec<Tensor<()>>,
    /// The last parameters of a launch. Which there are follows from the types.
    pub scalars: Vec<Named<f32>>,
}

/// All of a call that shows in its source.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct CallKey {
    operation: Discriminant<Operation>,
    /// The element types of `x` and `y`.
    types: [Element; 2],
    splice: Splice,
    features: Features,
    form: TableForm,
    is_gated: bool,
}

impl<'a> Call<'a> {
    /// The lengths of `x` and `y` have been checked.
    pub fn new<A, B, C>(
        matrix: &'a DeviceMatrix,
        operation: Operation,
        x: &Tensor<A>,
        epilogue: &Fused<B>,
        y: &Tensor<C>,
    ) -> Result<Self> {
        let [m, n] = match operation {
            Operation::Matmul(geometry) | Operation::Experts { geometry, .. } => {
                [geometry.m, matrix.n]
            }
            Operation::Convolution(geometry) => [geometry.product()[0], geometry.filter.outputs],
        };
        x.check_input("x")?;
        y.check_output("y")?;
        let splice = epilogue.splice([m, n], matrix.stack.map(|stack| stack.count))?;
        check_previous(y.previous.is_some(), epilogue.reads_output())?;
        let mode = matrix.kernel.layout.signature.mode();
        ensure!(
            x.coding.is_none() || mode == Mode::Quantized,
            "x is quantized, which needs a kernel with `activations = quantized`, not `{}`",
            mode.name()
        );

        let mut scalars = Vec::new();
        let mut add = |operand, named: &[(&'static str, f32)]| {
            scalars.extend(named.iter().map(|&(name, value)| Named { name, operand, value }));
        };
        for (index, value) in epilogue.values().iter().enumerate() {
            match value {
                Value::Scalar(scalar) => add(Some(index), &[("scalar", *scalar)]),
                Value::Tensor(Tensor { coding: Some(Coding { codec, .. }), .. }) => {
                    add(Some(index), &[("scale", codec.scale), ("zero", codec.zero_point as f32)]);
                }
                _ => {}
            }
        }
        if let Some(Coding { codec, .. }) = x.coding {
            add(None, &[("x_scale", codec.scale), ("x_zero", codec.zero_point as f32)]);
        }
        if let Some(Coding { codec, convention, range, .. }) = y.coding {
            let (zero, old) = (codec.zero_point as f32, y.previous.unwrap_or(codec));
            let before =
                if convention.zero_point == ZeroPoint::BeforeRounding { zero } else { 0.0 };
            let ties_away = (convention.rounding == Rounding::TiesAway).into();
            let reciprocal =
                if convention.scaling == Scaling::Reciprocal { 1.0 / codec.scale } else { 0.0 };
            let [low, high] = range.map(|end| end as f32);
            let values = [codec.scale, reciprocal, before, zero - before, ties_away, low, high];
            add(None, &Vec::from_iter(REQUANTIZING.into_iter().zip(values)));
            add(None, &[("old_scale", old.scale), ("old_zero", old.zero_point as f32)]);
        }
        add(None, &[("tensor_scale", matrix.tensor_scale)]);
        add(None, matrix.gain.map(|gain| ("gain", gain)).as_slice());

        let tensors = epilogue.tensors().map(Tensor::without_buffer).collect();
        let (x, y) = (x.without_buffer(), y.without_buffer());
        Ok(Self { matrix, up: None, operation, m, x, y, splice, tensors, scalars })
    }

    /// Gives the second of the epilogue's two formulas the sums of `up`.
    pub fn gated(mut self, up: &'a DeviceMatrix) -> Self {
        let factors = [("up_tensor_scale", up.tensor_scale), ("up_gain", up.gain.unwrap_or(1.0))];
        self.scalars.extend(factors.map(|(name, value)| Named { name, operand: None, value }));
        Self { up: Some(up), ..self }
    }

    /// The matrices that each output has a sum of.
    pub fn sides(&self) -> usize {
        1 + usize::from(self.up.is_some())
    }

    /// Whether the device finds out which weights each row meets.
    pub fn is_routed(&self) -> bool {
        matches!(self.operation, Operation::Experts { .. })
    }

    /// Plans the call as products, with the variant that `chooser` picks.
    pub fn product(&self, chooser: &Chooser) -> Result<Plan> {
        let (matrix, input) = (self.matrix, self.x.element);
        let shape = [self.m, self.sides() * matrix.n];
        self.plan(match (matrix.stack, self.up) {
            (Some(stack), _) => chooser.for_experts(matrix, input, shape, stack.count),
            (None, Some(_)) => chooser.for_joint(matrix, input, shape),
            (None, None) => chooser.choose(&matrix.problem(self.m, input)).0,
        })
    }

    pub fn plan(&self, variant: Variant) -> Result<Plan> {
        let problem = self.matrix.problem(self.m, self.x.element);
        ensure!(problem.allows(variant), Unsupported, "{variant} is beyond this device's limits");
        match variant.config {
            Config::Cuda(config) => cuda::product(self, config, variant.input),
            Config::Wgsl(config) => wgsl::product(self, config),
        }
    }

    /// `features` are those that the source uses.
    pub fn key(&self, features: Features) -> CallKey {
        CallKey {
            operation: discriminant(&self.operation),
            types: [self.x.element, self.y.element],
            splice: self.splice.clone(),
            features,
            form: self.matrix.form,
            is_gated: self.up.is_some(),
        }
    }

    /// The end of its program's name, for a kernel that is named `kernel`.
    pub fn label(&self, kernel: impl std::fmt::Display) -> String {
        let experts = if self.is_routed() { "_experts" } else { "" };
        let gated = if self.up.is_some() { "_gated" } else { "" };
        format!("-{}_{kernel}{experts}{gated}_{}", self.x.element, self.y.element)
    }

    /// The statements of the function `epilogue`, over `sum`, `m`, `n` and the parameters `p`.
    pub fn statements(&self, language: &Language) -> Vec<String> {
        let (mut lines, value) = match self.splice.formulas {
            Formulas(only, None) => (self.definitions(language, only, 0), only.expression),
            Formulas(first, Some(second)) => {
                let mut lines = vec![format!("{} product = 1.0f;", language.declare)];
                for (side, formula) in [first, second].into_iter().enumerate() {
                    let mut block = self.definitions(language, formula, side);
                    block.push(format!("product *= {};", formula.expression));
                    lines.push("{".into());
                    lines.extend(block.iter().map(|line| format!("    {line}")));
                    lines.push("}".into());
                }
                (lines, "product")
            }
        };
        lines.push(match self.y.coding {
            Some(_) => format!("return requantize({value}, p.{});", REQUANTIZING.join(", p.")),
            None => format!("return {value};"),
        });
        lines
    }

    /// Defines all that `formula` reads. Its `side` is 0 if it is the first or the only one.
    fn definitions(&self, language: &Language, formula: &Formula, side: usize) -> Vec<String> {
        let Language { define, load, old_output, .. } = language;
        let decoded = |code: String, element, scale: &str, zero: &str| match element {
            Element::U8 | Element::I8 => format!("({code} - p.{zero}) * p.{scale}"),
            _ => code,
        };
        let owner = if self.is_routed() { language.expert } else { "p" };
        let sum = match (self.up, side) {
            (None, _) => format!("sum * {owner}.tensor_scale"),
            (_, 0) => format!("sum.x * {owner}.tensor_scale"),
            _ => format!("sum.y * {owner}.up_tensor_scale"),
        };
        let scale = if self.x.coding.is_some() { " * p.x_scale" } else { "" };
        let mut lines = Vec::new();
        if formula.reads_output() {
            let old = decoded(old_output.to_string(), self.y.element, "old_scale", "old_zero");
            lines.push(format!("{define} old_output = {old};"));
        }
        if formula.expression.contains("acc") {
            lines.push(format!("{define} acc = {sum}{scale};"));
        }
        let operands = self.splice.operands().skip(side * self.splice.formulas.0.operands.len());
        for (own, (index, field, extent, element)) in (0..formula.operands.len()).zip(operands) {
            let value = match (element, extent) {
                (None, _) => "0.0f".into(),
                (Some(_), Extent::Scalar) => format!("p.scalar{index}"),
                (Some(element), _) => {
                    let at = match extent {
                        Extent::PerRow => "m",
                        _ if self.splice.by_expert.contains(&index) => language.expert_column_at,
                        Extent::PerColumn => language.column_at,
                        _ => language.element_at,
                    };
                    let [scale, zero] = ["scale", "zero"].map(|name| format!("{name}{index}"));
                    decoded(load(index, element, at), element, &scale, &zero)
                }
            };
            let field = field.escape_default();
            lines.push(format!("{define} operand{own} = {value}; /* {field} */"));
            if formula.expression.contains(&format!("has_operand{own},")) {
                lines.push(format!("{define} has_operand{own} = {};", element.is_some()));
            }
        }
        lines
    }
}

/// The arguments of `requantize`, after the value. The reciprocal is 0 if the convention divides.
const REQUANTIZING: [&str; 7] =
    ["y_scale", "y_reciprocal", "y_before", "y_after", "y_ties_away", "y_low", "y_high"];

/// What an epilogue spells differently in CUDA and in WGSL.
pub(super) struct Language {
    /// The keyword that starts the definition of a value.
    pub define: &'static str,
    /// The same for a float that changes.
    pub declare: &'static str,
    /// Loads from the tensor of the operand with this index, at a place.
    pub load: fn(usize, Element, &str) -> String,
    /// The output's place in a tensor by column, by expert and column, and by element.
    pub column_at: &'static str,
    pub expert_column_at: &'static str,
    pub element_at: &'static str,
    /// The struct that has the scales of the chosen expert.
    pub expert: &'static str,
    /// Loads what `y` holds before the call.
    pub old_output: &'static str,
}
