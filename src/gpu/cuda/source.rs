//! A source is some bodies, after macros for all that depends on the tile, the matrix or the call.

use std::fmt::Display;
use std::sync::Arc;

use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::gpu::joint::MAX_EXPERTS;

use crate::Result;
use crate::gpu::call::{Call, Language};
use crate::gpu::matrix::DeviceMatrix;
use crate::gpu::parameters::{Member, definitions};
use crate::gpu::plan::Program;
use crate::gpu::{Backend, Element};

const CUDA: Language = Language {
    define: "auto",
    declare: "float",
    load: |index, element, at| format!("load<{}>(tensor{index}, {at})", name(element)),
    column_at: "column_at(n, p)",
    expert_column_at: "element_at(p.routing.expert, n, p)",
    element_at: "element_at(m, n, p)",
    expert: "p",
    old_output: "load<OUTPUT>(y, output_at(m, n, p))",
};

#[derive(Default)]
pub struct Macros(String);

impl Macros {
    pub fn define(mut self, name: &str, value: impl Display) -> Self {
        self.0 += format!("#define {name} {value}").trim_end();
        self.0.push('\n');
        self
    }

    /// Adds what [`Body::Weights`] expects.
    pub fn matrix(mut self, matrix: &DeviceMatrix) -> Self {
        for (name, value) in matrix.kernel.layout.constants() {
            self = self.define(&name, value);
        }
        if let Some(levels) = matrix.kernel.given_levels() {
            self = self.define("GIVEN_LEVELS", levels);
        }
        let form = matrix.form;
        let switches = [
            ("HAS_TABLE", matrix.columns.is_some()),
            ("GATHER", form.gathers),
            ("TRANSFORMS_INPUT", form.transforms_input()),
            ("TRANSFORMS_OUTPUT", form.transforms_output()),
        ];
        let switches = switches.into_iter().filter_map(|(name, is_on)| is_on.then_some((name, 1)));
        let constants = form.constants().into_iter().filter(|_| form.transforms());
        switches.chain(constants).fold(self, |macros, (name, value)| macros.define(name, value))
    }

    /// Adds what [`Body::Epilogue`] expects.
    pub fn call(self, call: &Call) -> Self {
        let zero = if call.x.coding.is_some() { " - p.x_zero" } else { "" };
        let tensors = Vec::from_iter(call.splice.tensors().map(|(index, ..)| index));
        let macros = if call.is_routed() { self.define("MAX_EXPERTS", MAX_EXPERTS) } else { self };
        let mut macros = macros
            .define("INPUT", name(call.x.element))
            .define("GATED", u8::from(call.up.is_some()))
            .define("ROUTED", u8::from(call.is_routed()))
            .define("ACTIVATION", format_args!("load<INPUT>(x, at){zero}"));
        let mut prefix = "";
        if call.matrix.form.transforms_output() {
            macros = macros.output("", Element::F32, &[], &["return sum * p.tensor_scale;".into()]);
            prefix = "FINAL_";
        }
        macros.output(prefix, call.y.element, &tensors, &call.statements(&CUDA))
    }

    /// Adds the type of a kernel's output, and its epilogue, which reads the operands `tensors`.
    fn output(self, prefix: &str, y: Element, tensors: &[usize], statements: &[String]) -> Self {
        let named = |name: &str| format!("{prefix}{name}");
        self.define(&named("OUTPUT"), name(y))
            .list(&named("TENSOR_PARAMETERS"), tensors, |index| {
                format!("const void* tensor{index},")
            })
            .list(&named("TENSOR_ARGUMENTS"), tensors, |index| format!("tensor{index},"))
            .list(&named("EPILOGUE"), statements, |line| format!("\\\n    {line}"))
    }

    fn list<T>(self, name: &str, items: &[T], spell: impl Fn(&T) -> String) -> Self {
        self.define(name, Vec::from_iter(items.iter().map(spell)).join(" "))
    }

    /// The macros, the struct of `parameters`, [`Body::Elements`] and then `bodies`.
    pub fn program(
        self,
        matrix: &DeviceMatrix,
        label: &str,
        parameters: &dyn Member,
        bodies: impl IntoIterator<Item = String>,
    ) -> Result<Arc<Program>> {
        let head = format!("{}\n{}", self.0, definitions(Backend::Cuda, &[parameters]));
        let bodies = [Body::Elements.name(Backend::Cuda)].into_iter().chain(bodies);
        matrix.kernel.join(Backend::Cuda, label, &head, bodies)
    }
}

/// The element type's name in the source.
pub fn name(element: Element) -> String {
    element.name().to_uppercase()
}
