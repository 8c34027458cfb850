//! A source is the rendered bodies, after all that depends on the call or the device: WGSL has
//! no preprocessor to choose with.

use std::sync::Arc;

use nibblesmith_dsl::gpu::Body;
use nibblesmith_dsl::gpu::wgsl::{Dialect, Features, Tile};

use super::access::Access;
use crate::Result;
use crate::gpu::call::{Call, Language};
use crate::gpu::matrix::DeviceMatrix;
use crate::gpu::plan::Program;
use crate::gpu::table::span;
use crate::gpu::{Backend, Element};

const WGSL: Language = Language {
    define: "let",
    declare: "var",
    load: |index, _, at| format!("load_tensor{index}(p.tensor_at{index} + {at})"),
    column_at: "n",
    expert_column_at: "element_at(expert.number, n)",
    element_at: "element_at(m, n)",
    expert: "expert",
    old_output: "load_y(p.y_at + output_at(m, n))",
};

const PACKED_DOT: &str = "fn dot_bytes(a: u32, b: u32) -> i32 { return dot4I8Packed(a, b); }\n";

const UNPACKED_DOT: &str = "\
fn signed_bytes(word: u32) -> vec4i { return bitcast<vec4i>(vec4u(word) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u); }
fn dot_bytes(a: u32, b: u32) -> i32 { return dot(signed_bytes(a), signed_bytes(b)); }
";

const NO_TABLE: &str = "\
const TABLES = 0u;
fn table_word(at: u32) -> u32 { return 0u; }
";

const TABLE: &str = "\
const TABLES = 1u;
@group(0) @binding(2) var<storage, read> columns: array<u32>;
fn table_word(at: u32) -> u32 { return columns[at]; }
";

const COLUMNS: &str = "\
fn column_of(place: u32) -> u32 { return table_word(place); }
fn is_padding(place: u32) -> bool { return table_word(place) == 0xffffffffu; }
";

/// What stands in for [`Body::Pretransform`].
const PLAIN_INPUT: &str = "\
fn transform_part(m: u32, first: u32, thread: u32) {}
fn input_value(row: vec2u, column: u32) -> f32 { return activation(row.x + column); }
";

/// `finish_transformed` has the table in place of the prepared activations.
const OUTPUT_VECTOR: &str = "\
@group(0) @binding(1) var<storage, read> output_words: array<u32>;
fn output_factor(at: u32) -> f32 { return bitcast<f32>(output_words[at]); }
";

const NO_OUTPUT_VECTOR: &str = "fn output_factor(at: u32) -> f32 { return 1.0; }\n";

const ONE_SIDE: &str = "\
const SIDES = 1u;
fn sum_of(sum: f32, up: f32) -> f32 { return sum; }
fn panel_at(n: u32) -> u32 { return n / 16u * p.panel_vectors; }
fn weight_vector(at: u32) -> vec4u { return weights[at]; }
fn weight_word(at: u32, word: u32) -> u32 { return weights[at][word]; }
";

const TWO_SIDES: &str = "\
// The top bit of a row means the up projection, whose vectors count from UP on.
const SIDES = 2u;
const UP = 0x10000000u;
fn sum_of(sum: f32, up: f32) -> vec2f { return vec2f(sum, up); }
fn panel_at(n: u32) -> u32 { return (n >> 31u) * UP + (n & 0x7fffffffu) / 16u * p.panel_vectors; }

fn weight_vector(at: u32) -> vec4u {
    if at >= UP {
        return up_weights[at - UP];
    }
    return weights[at];
}

fn weight_word(at: u32, word: u32) -> u32 {
    if at >= UP {
        return up_weights[at - UP][word];
    }
    return weights[at][word];
}
";

/// The bindings of the weights, and the functions that read them. A gated product has the binding
/// of its `up` projection. Gains are members of the struct `owner`.
pub fn weights(matrix: &DeviceMatrix, up: Option<usize>, owner: &str) -> String {
    let binding = |number, name| {
        format!("@group(0) @binding({number}) var<storage, read> {name}: array<vec4u>;\n")
    };
    let (text, gain) = match up {
        None => (binding(0, "weights") + ONE_SIDE, format!("{owner}.gain")),
        Some(up) => (
            binding(0, "weights") + &binding(up, "up_weights") + TWO_SIDES,
            format!("select({owner}.gain, {owner}.up_gain, at >= UP)"),
        ),
    };
    let gain = matrix.gain.map(|_| format!("fn gain_at(at: u32) -> f32 {{ return {gain}; }}\n"));
    text + &gain.unwrap_or_default()
}

/// The parts of `head`, [`Body::Elements`], `bodies`, and the body of `tile`.
pub fn program(
    matrix: &DeviceMatrix,
    label: &str,
    head: &[String],
    bodies: &[Body],
    tile: Option<Tile>,
) -> Result<Arc<Program>> {
    let shared = [Body::Elements].iter().chain(bodies).map(|body| body.name(Backend::Wgsl));
    matrix.kernel.join(Backend::Wgsl, label, &head.join("\n"), shared.chain(tile.map(Tile::body)))
}

/// The function `dot_bytes`, which only kernels on integers call.
pub fn dot_bytes(matrix: &DeviceMatrix, features: Features) -> &'static str {
    match (matrix.kernel.layout.is_integer(), features.packed_dot) {
        (false, _) => "",
        (true, true) => PACKED_DOT,
        (true, false) => UNPACKED_DOT,
    }
}

/// `f16`, if the device has it and a tensor holds it.
pub fn storage_features(call: &Call) -> Features {
    let mut tensors = call.tensors.iter().chain([&call.x, &call.y]);
    let f16 =
        call.matrix.target.features.f16 && tensors.any(|tensor| tensor.element == Element::F16);
    Features { f16, ..Features::default() }
}

/// The constants and the functions that depend on the matrix.
pub fn matrix_constants(matrix: &DeviceMatrix) -> String {
    let sizes = matrix.kernel.layout.constants().into_iter();
    let levels = matrix.kernel.given_levels();
    let (form, table) = (matrix.form, if matrix.columns.is_some() { TABLE } else { NO_TABLE });
    let transform = form.constants().into_iter().filter(|_| form.transforms());
    (sizes.map(|(name, value)| format!("const {name} = {value}u;\n")))
        .chain(transform.map(|(name, value)| format!("const {name} = {value}u;\n")))
        .chain(levels.map(|levels| format!("const GIVEN_LEVELS = array({levels});\n")))
        .chain([format!("const GATHERS = {};\n{table}{COLUMNS}", form.gathers)])
        .collect()
}

/// What a product's transform adds to the head of its source, and to its bodies.
pub fn transform(call: &Call) -> (String, Vec<Body>) {
    let (form, mut bodies) = (call.matrix.form, Vec::new());
    let mut head = format!("const TRANSFORMS_OUTPUT = {};\n", form.transforms_output());
    if form.transforms() {
        head += &format!("const SPAN = {}u;\n", span(form.output_block));
        bodies.push(Body::Hadamard);
    }
    if form.transforms_input() {
        let rounded = match call.x.element {
            Element::F32 => "value".into(),
            narrow => format!("widen_{narrow}(narrow_{narrow}(value))"),
        };
        head += &format!("fn round_as_x(value: f32) -> f32 {{ return {rounded}; }}\n");
        bodies.push(Body::Pretransform);
    } else {
        head += PLAIN_INPUT;
    }
    if form.transforms_output() {
        head += if form.has_v { OUTPUT_VECTOR } else { NO_OUTPUT_VECTOR };
        bodies.push(Body::Posttransform);
    }
    (head, bodies)
}

pub fn directives(features: Features) -> String {
    let lines = [
        (features.f16, "enable f16;\n"),
        (features.subgroups == Some(Dialect::Browser), "enable subgroups;\n"),
        (features.packed_dot, "requires packed_4x8_integer_dot_product;\n"),
    ];
    lines.into_iter().filter_map(|(wanted, line)| wanted.then_some(line)).collect()
}

/// `x`, and the function `activation`. The zero point is a member of `uniform`.
pub fn activations(call: &Call, binding: usize, uniform: &str, features: Features) -> String {
    let x = Access::new(call.x.element, features).input("x", binding);
    let zero = call.x.coding.map_or(String::new(), |_| format!(" - {uniform}.x_zero"));
    format!("{x}fn activation(at: u32) -> f32 {{ return load_x(at){zero}; }}\n")
}

/// `y`, which is the last of the `own` bindings, the epilogue's tensors, the binding of the
/// parameters, and the function `epilogue`.
pub fn outputs(call: &Call, own: usize, features: Features) -> String {
    let mut bindings = Access::new(call.y.element, features).output("y", own - 1) + "\n";
    for (binding, (index, _, _, element)) in (own..).zip(call.splice.tensors()) {
        bindings +=
            &(Access::new(element, features).input(&format!("tensor{index}"), binding) + "\n");
    }
    format!(
        "{bindings}@group(0) @binding({}) var<uniform> p: Parameters;\n\n\
         alias Sum = {};\n\n\
         fn epilogue(sum: Sum, m: u32, n: u32) -> f32 {{\n    {}\n}}\n",
        own + call.tensors.len(),
        if call.up.is_some() { "vec2f" } else { "f32" },
        call.statements(&WGSL).join("\n    ")
    )
}
