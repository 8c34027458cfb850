//! The arguments of a product or a convolution, checked, as both back ends take them.

use std::fmt::{self, Display};

use nibblesmith_dsl::gpu::Config;
use nibblesmith_dsl::gpu::wgsl::Features;
use nibblesmith_dsl::ir::conv;
use nibblesmith_dsl::ir::signature::Mode;

use super::epilogue::{Splice, Value};
use super::kernel::ProgramKey;
use super::tensor::Coding;
use super::{Element, Fused, Matmul, Tensor};
use crate::Result;
use crate::sys::error::ensure;
use crate::values::affine::{Rounding, ZeroPoint};
use crate::values::epilogue::runtime::Extent;
use crate::values::rows::{Geometry, check_previous};

pub(super) struct Call {
    /// A convolution has no strides here.
    pub geometry: Geometry,
    pub conv: Option<conv::Geometry>,
    pub x: Tensor<()>,
    pub y: Tensor<()>,
    pub splice: Splice,
    /// The epilogue's tensors that are present.
    pub tensors: Vec<Tensor<()>>,
    /// The last parameters of a launch. Which there are follows from the types.
    pub scalars: Vec<Scalar>,
}

/// A float among the parameters. It is written as its name there.
pub(super) struct Scalar {
    name: &'static str,
    operand: Option<usize>,
    value: f32,
}

/// Where the activations of a row come from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Reading {
    InOrder,
    Gathered,
    Patches,
}

impl Call {
    /// The output has `n` columns. The lengths of `x` and `y` have been checked.
    pub fn new<B, C>(
        matmul: &Matmul,
        (geometry, conv, n): (Geometry, Option<conv::Geometry>, usize),
        x: &Tensor<B>,
        epilogue: &Fused<B>,
        y: &Tensor<C>,
    ) -> Result<Self> {
        x.check_input("x")?;
        y.check_output("y")?;
        epilogue.check(geometry.m, n)?;
        let splice = epilogue.splice();
        check_previous(y.previous.is_some(), splice.reads_output())?;
        let mode = matmul.kernel.layout.signature.mode();
        ensure!(
            x.coding.is_none() || mode == Mode::Quantized,
            "x is quantized, which needs a kernel with `activations = quantized`, not `{}`",
            mode.name()
        );

        let mut scalars = Vec::new();
        let mut add = |operand, named: &[(&'static str, f32)]| {
            scalars.extend(named.iter().map(|&(name, value)| Scalar { name, operand, value }));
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
        add(None, matmul.gain.map(|gain| ("gain", gain)).as_slice());

        let tensors = epilogue.tensors().map(Tensor::without_buffer).collect();
        let (x, y) = (x.without_buffer(), y.without_buffer());
        Ok(Self { geometry, conv, x, y, splice, tensors, scalars })
    }

    /// The bits of the scalars.
    pub fn scalar_words(&self) -> impl Iterator<Item = u32> {
        self.scalars.iter().map(|scalar| scalar.value.to_bits())
    }

    pub fn reading(&self, matmul: &Matmul) -> Reading {
        if self.conv.is_some() { Reading::Patches } else { matmul.reading() }
    }

    /// That of its program, with the split of `config` left out. A depthwise one has no `config`.
    pub fn key(&self, matmul: &Matmul, config: Option<Config>, features: Features) -> ProgramKey {
        ProgramKey::Product {
            backend: matmul.target.backend,
            config,
            types: [self.x.element, self.y.element],
            splice: self.splice.clone(),
            features,
            reading: self.reading(matmul),
        }
    }

    /// The function `epilogue`, over `sum`, `m`, `n` and the parameters `p`.
    pub fn statements(&self, language: &Language) -> Vec<String> {
        let Language { define, load, old_output } = language;
        let decoded = |code: String, element, scale: &str, zero: &str| match element {
            Element::U8 | Element::I8 => format!("({code} - p.{zero}) * p.{scale}"),
            _ => code,
        };
        let scale = if self.x.coding.is_some() { " * p.x_scale" } else { "" };
        let mut lines = vec![format!("{define} acc = sum{scale};")];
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
    /// It starts the definition of a value.
    pub define: &'static str,
    /// Loads from the tensor of the operand with this index.
    pub load: fn(usize, Element, Extent) -> String,
    pub old_output: &'static str,
}

impl Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)?;
        self.operand.map_or(Ok(()), |index| write!(f, "{index}"))
    }
}
