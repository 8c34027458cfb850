//! A source is the rendered bodies, after all that depends on the call or the device: WGSL has
//! no preprocessor to choose with.

use std::sync::Arc;

use nibblesmith_dsl::gpu;
use nibblesmith_dsl::gpu::wgsl::{
    Config, DEPTHWISE_BODY, DEQUANTIZE_BODY, Dialect, Features, PATCHES_BODY, PRODUCT_BODY,
    ROWS_BODY, Tile, WEIGHTS_BODY, WINDOW_BODY,
};

use super::access::Access;
use super::{DEPTHWISE_BINDINGS, PRODUCT_BINDINGS};
use crate::Result;
use crate::gpu::call::{Call, Language};
use crate::gpu::kernel::ProgramKey;
use crate::gpu::plan::Program;
use crate::gpu::{Backend, Element, Matmul};
use crate::values::epilogue::runtime::Extent;

const WGSL: Language = Language {
    define: "let",
    load: |index, _, extent| {
        let at = match extent {
            Extent::PerRow => "m",
            Extent::PerColumn => "n",
            _ => "element_at(m, n)",
        };
        format!("load_tensor{index}(p.tensor{index}_at + {at})")
    },
    old_output: "load_y(p.y_at + output_at(m, n))",
};

const PACKED_DOT: &str = "fn dot_bytes(a: u32, b: u32) -> i32 { return dot4I8Packed(a, b); }\n";

const UNPACKED_DOT: &str = "\
fn signed_bytes(word: u32) -> vec4i { return bitcast<vec4i>(vec4u(word) << vec4u(24u, 16u, 8u, 0u)) >> vec4u(24u); }
fn dot_bytes(a: u32, b: u32) -> i32 { return dot(signed_bytes(a), signed_bytes(b)); }
";

const SUBGROUP_SUM: &str = "\
const LANES = 4u;
fn add_lanes(value: f32) -> f32 {
    let pair = value + subgroupShuffleXor(value, 1u);
    return pair + subgroupShuffleXor(pair, 2u);
}
";

const LONE_SUM: &str = "const LANES = 1u;\nfn add_lanes(value: f32) -> f32 { return value; }\n";

const PARAMETERS: &str = "    m: u32, n: u32, k: u32, // of this batch and shard
    whole_n: u32,
    y_stride: u32,
    row_spans: u32,
    panel_vectors: u32,
    slice_k: u32, slices: u32,
    y_at: u32, // like each tensor's: the first value's place in the binding
";

const DEQUANTIZE_PARAMETERS: &str = "\
struct Parameters {
    first_row: u32, // of the shard
    rows: u32,
    k: u32,
    panel_vectors: u32,
    y_at: u32,
    y_stride: u32,
    nothing: u32, // zero, which the compiler cannot know
";

const COLUMNS_IN_ORDER: &str = "\
const TABLES = 0u;
fn column_of(place: u32) -> u32 { return place; }
fn is_padding(place: u32) -> bool { return false; }
";

const COLUMNS_IN_A_TABLE: &str = "\
const TABLES = 1u;
@group(0) @binding(2) var<storage, read> columns: array<u32>;
fn column_of(place: u32) -> u32 { return columns[place]; }
fn is_padding(place: u32) -> bool { return columns[place] == 0xffffffffu; }
";

pub fn product(matmul: &Matmul, tile: Tile, call: &Call) -> Result<Arc<Program>> {
    let (kernel, offered) = (&matmul.kernel, matmul.target.features);
    let features = Features {
        subgroups: offered.subgroups.filter(|_| matches!(tile, Tile::Matvec(_))),
        packed_dot: offered.packed_dot && kernel.layout.is_integer(),
        ..storage_features(matmul, call)
    };
    let config = gpu::Config::Wgsl(Config { tile, split: 1 });
    kernel.program(&call.key(matmul, Some(config), features), || {
        let mut parts = vec![directives(features)];
        if kernel.layout.is_integer() {
            parts.push(if features.packed_dot { PACKED_DOT } else { UNPACKED_DOT }.into());
        }
        if matches!(tile, Tile::Matvec(_)) {
            parts.push(if features.subgroups.is_some() { SUBGROUP_SUM } else { LONE_SUM }.into());
        }
        parts.push(activations(call, 0, "batch", features));
        parts.push(matrix_constants(matmul));
        parts.push(outputs(call, PRODUCT_BINDINGS, features));
        let side: &[_] =
            if call.conv.is_some() { &[WINDOW_BODY, PATCHES_BODY] } else { &[ROWS_BODY] };
        let label = format!("-{}_{tile}_{}", call.x.element, call.y.element);
        program(
            matmul,
            &label,
            parts,
            &[&[WEIGHTS_BODY], side, &[PRODUCT_BODY, &tile.body()]].concat(),
        )
    })
}

pub fn depthwise(matmul: &Matmul, call: &Call) -> Result<Arc<Program>> {
    let features = storage_features(matmul, call);
    matmul.kernel.program(&call.key(matmul, None, features), || {
        let parts = vec![
            directives(features),
            activations(call, 1, "p", features),
            outputs(call, DEPTHWISE_BINDINGS, features),
        ];
        let label = format!("-{}_depthwise_{}", call.x.element, call.y.element);
        program(matmul, &label, parts, &[WINDOW_BODY, DEPTHWISE_BODY])
    })
}

pub fn dequantize(matmul: &Matmul, output: Element) -> Result<Arc<Program>> {
    let f16 = matmul.target.features.f16 && output == Element::F16;
    let features = Features { f16, ..Features::default() };
    let (backend, reading) = (Backend::Wgsl, matmul.reading());
    matmul.kernel.program(&ProgramKey::Dequantize { backend, output, features, reading }, || {
        let (access, gain) =
            (Access::new(output, features), matmul.gain.map_or("", |_| "    gain: f32,\n"));
        let parts = vec![
            directives(features),
            access.output(1) + &access.pair(),
            matrix_constants(matmul),
            format!("{DEQUANTIZE_PARAMETERS}{gain}}}\n"),
        ];
        program(matmul, &format!("_dequantize_{output}"), parts, &[WEIGHTS_BODY, DEQUANTIZE_BODY])
    })
}

fn program(
    matmul: &Matmul,
    label: &str,
    mut parts: Vec<String>,
    bodies: &[&str],
) -> Result<Arc<Program>> {
    for name in bodies {
        parts.push(matmul.kernel.body(name)?.into());
    }
    let label = format!("{}_wgsl{label}", matmul.kernel.fingerprint);
    Ok(Program::new(&label, parts.join("\n").trim_start().into()))
}

/// `f16`, if the device has it and a tensor holds it.
fn storage_features(matmul: &Matmul, call: &Call) -> Features {
    let mut tensors = call.tensors.iter().chain([&call.x, &call.y]);
    let f16 = matmul.target.features.f16 && tensors.any(|tensor| tensor.element == Element::F16);
    Features { f16, ..Features::default() }
}

/// What the matrix decides.
fn matrix_constants(matmul: &Matmul) -> String {
    let sizes = matmul.kernel.layout.constants().into_iter();
    let levels = matmul.kernel.given_levels();
    let columns = if matmul.columns.is_some() { COLUMNS_IN_A_TABLE } else { COLUMNS_IN_ORDER };
    (sizes.map(|(name, value)| format!("const {name} = {value}u;\n")))
        .chain(levels.map(|levels| format!("const GIVEN_LEVELS = array({levels});\n")))
        .chain([columns.into()])
        .collect()
}

fn directives(features: Features) -> String {
    let lines = [
        (features.f16, "enable f16;\n"),
        (features.subgroups == Some(Dialect::Browser), "enable subgroups;\n"),
        (features.packed_dot, "requires packed_4x8_integer_dot_product;\n"),
    ];
    lines.into_iter().filter_map(|(wanted, line)| wanted.then_some(line)).collect()
}

/// `x`, and the function `activation`. The zero point is a member of `uniform`.
fn activations(call: &Call, binding: usize, uniform: &str, features: Features) -> String {
    let x = Access::new(call.x.element, features).input("x", binding);
    let zero = call.x.coding.map_or(String::new(), |_| format!(" - {uniform}.x_zero"));
    format!("{x}fn activation(at: u32) -> f32 {{ return load_x(at){zero}; }}\n")
}

/// `y`, which is the last of the `own` bindings, the epilogue's tensors, the parameters and the
/// function `epilogue`.
fn outputs(call: &Call, own: usize, features: Features) -> String {
    let mut bindings = Access::new(call.y.element, features).output(own - 1) + "\n";
    let window = if call.conv.is_some() { "    window: Window,\n" } else { "" };
    let mut members = format!("{window}{PARAMETERS}");
    for (binding, (index, _, _, element)) in (own..).zip(call.splice.tensors()) {
        bindings +=
            &(Access::new(element, features).input(&format!("tensor{index}"), binding) + "\n");
        members += &format!("    tensor{index}_at: u32,\n");
    }
    members.extend(call.scalars.iter().map(|scalar| format!("    {scalar}: f32,\n")));
    format!(
        "{bindings}struct Parameters {{\n{members}}}\n\n\
         @group(0) @binding({}) var<uniform> p: Parameters;\n\n\
         fn epilogue(sum: f32, m: u32, n: u32) -> f32 {{\n    {}\n}}\n",
        own + call.tensors.len(),
        call.statements(&WGSL).join("\n    ")
    )
}
