//! A source is the rendered template, after macros for all that depends on the matrix or the call.

use std::fmt::Display;
use std::sync::Arc;

use nibblesmith_dsl::gpu;
use nibblesmith_dsl::gpu::cuda::{Config, Operands, Tile};

use crate::Result;
use crate::gpu::call::{Call, Language};
use crate::gpu::kernel::ProgramKey;
use crate::gpu::plan::Program;
use crate::gpu::{Backend, Element, Matmul};
use crate::values::epilogue::runtime::Extent;

const CUDA: Language = Language {
    define: "auto",
    load: |index, element, extent| {
        let at = match extent {
            Extent::PerRow => "m",
            Extent::PerColumn => "column_at(n, p)",
            _ => "element_at(m, n, p)",
        };
        format!("load<{}>(tensor{index}, {at})", name(element))
    },
    old_output: "load<OUTPUT>(y, output_at(m, n, p))",
};

/// `input` is the type that the activations count as.
pub fn product(matmul: &Matmul, tile: Tile, input: Element, call: &Call) -> Result<Arc<Program>> {
    let (kernel, layout) = (&matmul.kernel, &matmul.kernel.layout);
    let config = gpu::Config::Cuda(Config { tile, split: 1 });
    kernel.program(&call.key(matmul, Some(config), matmul.target.features), || {
        let mut macros = Macros::default();
        macros.define("ROWS", tile.rows);
        macros.define("PANELS", tile.panels);
        macros.define("WARPS", tile.warps);
        macros.define("STAGES", tile.stages);
        macros.define("PREPARED_BYTES", tile.prepared_bytes(layout, input));
        if tile.is_mma() {
            macros.define("SHARED_BYTES", tile.shared_bytes(layout, input));
        }
        if tile.is_mma() && !layout.is_integer() {
            let Operands { element, x_terms, level_terms } = Operands::new(layout, input);
            macros.define("OPERAND", name(element));
            macros.define("X_TERMS", x_terms);
            macros.define("LEVEL_TERMS", level_terms);
        }
        macros.matrix(matmul);
        macros.call(call);
        macros.program(matmul, format_args!("-{}_{tile}_{}", call.x.element, call.y.element))
    })
}

pub fn depthwise(matmul: &Matmul, call: &Call) -> Result<Arc<Program>> {
    matmul.kernel.program(&call.key(matmul, None, matmul.target.features), || {
        let mut macros = Macros::default();
        macros.define("DEPTHWISE", 1);
        macros.call(call);
        macros.program(matmul, format_args!("-{}_depthwise_{}", call.x.element, call.y.element))
    })
}

pub fn dequantize(matmul: &Matmul, output: Element) -> Result<Arc<Program>> {
    let (backend, features, reading) = (Backend::Cuda, matmul.target.features, matmul.reading());
    matmul.kernel.program(&ProgramKey::Dequantize { backend, output, features, reading }, || {
        let mut macros = Macros::default();
        macros.define("DEQUANTIZE", 1);
        macros.define("OUTPUT", name(output));
        macros.define("SCALARS", matmul.gain.map_or("", |_| "float gain;"));
        macros.matrix(matmul);
        macros.program(matmul, format_args!("_dequantize_{output}"))
    })
}

#[derive(Default)]
struct Macros(String);

impl Macros {
    fn define(&mut self, name: &str, value: impl Display) {
        self.0 += format!("#define {name} {value}").trim_end();
        self.0.push('\n');
    }

    fn matrix(&mut self, matmul: &Matmul) {
        for (name, value) in matmul.kernel.layout.constants() {
            self.define(&name, value);
        }
        if let Some(levels) = matmul.kernel.given_levels() {
            self.define("GIVEN_LEVELS", levels);
        }
        if matmul.columns.is_some() {
            self.define("GATHER", 1);
        }
    }

    /// What `epilogue.cuh` expects.
    fn call(&mut self, call: &Call) {
        if call.conv.is_some() {
            self.define("CONV", 1);
        }
        self.define("INPUT", name(call.x.element));
        self.define("OUTPUT", name(call.y.element));
        let zero = if call.x.coding.is_some() { " - p.x_zero" } else { "" };
        self.define("ACTIVATION", format_args!("load<INPUT>(x, at){zero}"));
        let tensors = Vec::from_iter(call.splice.tensors().map(|(index, ..)| index));
        self.list("TENSOR_PARAMETERS", &tensors, |index| format!("const void* tensor{index},"));
        self.list("TENSOR_ARGUMENTS", &tensors, |index| format!("tensor{index},"));
        self.list("SCALARS", &call.scalars, |scalar| format!("float {scalar};"));
        self.list("EPILOGUE", &call.statements(&CUDA), |line| format!("\\\n    {line}"));
    }

    fn list<T>(&mut self, name: &str, items: &[T], spell: impl Fn(&T) -> String) {
        self.define(name, Vec::from_iter(items.iter().map(spell)).join(" "));
    }

    fn program(self, matmul: &Matmul, label: impl Display) -> Result<Arc<Program>> {
        let text = format!("{}\n{}", self.0, matmul.kernel.body("cuda")?);
        Ok(Program::new(&format!("{}_cuda{label}", matmul.kernel.fingerprint), text))
    }
}

fn name(element: Element) -> String {
    element.name().to_uppercase()
}
