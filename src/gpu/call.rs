//! One call of an operation on a matrix, checked, as both back ends take it.

use std::mem::{Discriminant, discriminant};

use nibblesmith_dsl::gpu::Config;
use nibblesmith_dsl::gpu::wgsl::Features;
use nibblesmith_dsl::ir::conv;
use nibblesmith_dsl::ir::signature::Mode;

use super::chooser::Chooser;
use super::epilogue::{Splice, Value};
use super::matrix::DeviceMatrix;
use super::parameters::Named;
use super::tensor::Coding;
use super::{Element, Fused, Plan, Tensor, cuda, wgsl};
use crate::Result;
use crate::sys::error::ensure;
use crate::values::affine::{Rounding, ZeroPoint};
use crate::values::epilogue::runtime::Extent;
use crate::values::rows::{Geometry, check_previous};

/// What is done with a matrix, and on which sizes. Each back end has a module for each case.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "a call has one, on the stack")]
pub(super) enum Operation {
    Matmul(Geometry),
    Convolution(conv::Geometry),
}

pub(super) struct Call<'a> {
    pub matrix: &'a DeviceMatrix,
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
    gathers: bool,
}

impl<'a> Call<'a> {
    /// The lengths of `x` and `y` have been checked.
    pub fn new<B, C>(
        matrix: &'a DeviceMatrix,
        operation: Operation,
        x: &Tensor<B>,
        epilogue: &Fused<B>,
        y: &Tensor<C>,
    ) -> Result<Self> {
        let [m, n] = match operation {
            Operation::Matmul(geometry) => [geometry.m, matrix.n],
            Operation::Convolution(geometry) => [geometry.product()[0], geometry.filter.outputs],
        };
        x.check_input("x")?;
        y.check_output("y")?;
        epilogue.check(m, n)?;
        let splice = epilogue.splice();
        check_previous(y.previous.is_some(), splice.reads_output())?;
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
            let values =
                [codec.scale, before, zero - before, ties_away, range[0] as f32, range[1] as f32];
            add(None, &Vec::from_iter(REQUANTIZING.into_iter().zip(values)));
            add(None, &[("old_scale", old.scale), ("old_zero", old.zero_point as f32)]);
        }
        add(None, &[("tensor_scale", matrix.tensor_scale)]);
        add(None, matrix.gain.map(|gain| ("gain", gain)).as_slice());

        let tensors = epilogue.tensors().map(Tensor::without_buffer).collect();
        let (x, y) = (x.without_buffer(), y.without_buffer());
        Ok(Self { matrix, operation, m, x, y, splice, tensors, scalars })
    }

    /// Plans the call as products, with the variant that `chooser` picks.
    pub fn product(&self, chooser: &Chooser) -> Result<Plan> {
        let problem = self.matrix.problem(self.m, self.x.element);
        let variant = chooser.choose(&problem).0;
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
            gathers: self.matrix.columns.is_some(),
        }
    }

    /// The end of its program's name, for a kernel that is named `kernel`.
    pub fn label(&self, kernel: impl std::fmt::Display) -> String {
        format!("-{}_{kernel}_{}", self.x.element, self.y.element)
    }

    /// The statements of the function `epilogue`, over `sum`, `m`, `n` and the parameters `p`.
    pub fn statements(&self, language: &Language) -> Vec<String> {
        let Language { define, load, old_output } = language;
        let decoded = |code: String, element, scale: &str, zero: &str| match element {
            Element::U8 | Element::I8 => format!("({code} - p.{zero}) * p.{scale}"),
            _ => code,
        };
        let scale = if self.x.coding.is_some() { " * p.x_scale" } else { "" };
        let mut lines = vec![format!("{define} acc = sum * p.tensor_scale{scale};")];
        if self.splice.reads_output() {
            let old = decoded(old_output.to_string(), self.y.element, "old_scale", "old_zero");
            lines.push(format!("{define} old_output = {old};"));
        }
        let expression = self.splice.formula.expression;
        for (index, field, extent, element) in self.splice.operands() {
            let value = match (element, extent) {
                (None, _) => "0.0f".into(),
                (Some(_), Extent::Scalar) => format!("p.scalar{index}"),
                (Some(element), _) => {
                    let [scale, zero] = ["scale", "zero"].map(|name| format!("{name}{index}"));
                    decoded(load(index, element, extent), element, &scale, &zero)
                }
            };
            let field = field.escape_default();
            lines.push(format!("{define} operand{index} = {value}; /* {field} */"));
            if expression.contains(&format!("has_operand{index},")) {
                lines.push(format!("{define} has_operand{index} = {};", element.is_some()));
            }
        }
        lines.push(match self.y.coding {
            Some(_) => format!("return requantize({expression}, p.{});", REQUANTIZING.join(", p.")),
            None => format!("return {expression};"),
        });
        lines
    }
}

/// The arguments of `requantize`, after the value.
const REQUANTIZING: [&str; 6] =
    ["y_scale", "y_before", "y_after", "y_ties_away", "y_low", "y_high"];

/// What an epilogue spells differently in CUDA and in WGSL.
pub(super) struct Language {
    /// The keyword that starts the definition of a value.
    pub define: &'static str,
    /// Loads from the tensor of the operand with this index.
    pub load: fn(usize, Element, Extent) -> String,
    /// Loads what `y` holds before the call.
    pub old_output: &'static str,
}
