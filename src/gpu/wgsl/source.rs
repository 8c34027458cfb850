//! A source is the rendered bodies, after all that depends on the call or the device: WGSL has
//! no preprocessor to choose with.

use std::sync::Arc;

use nibblesmith_dsl::gpu::wgsl::{
    Config, DEQUANTIZE_BODY, Dialect, Features, PRODUCT_BODY, ROWS_BODY, Tile, WEIGHTS_BODY,
};
use nibblesmith_dsl::gpu::{self, Variant};

use super::OWN_BINDINGS;
use crate::Result;
use crate::epilogue::runtime::Extent;
use crate::gpu::epilogue::Splice;
use crate::gpu::kernel::ProgramKey;
use crate::gpu::matmul::Call;
use crate::gpu::plan::Program;
use crate::gpu::{Backend, Element, Matmul};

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

const PARAMETERS: &str = "\
struct Parameters {
    m: u32, n: u32, k: u32, // of this batch and shard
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

pub fn matmul(matmul: &Matmul, tile: Tile, call: &Call) -> Result<Arc<Program>> {
    let (kernel, input, output) = (&matmul.kernel, call.x.element, call.y.element);
    let offered = matmul.target.features;
    let mut elements = call.tensors.iter().map(|tensor| tensor.element).chain([input, output]);
    let features = Features {
        subgroups: offered.subgroups.filter(|_| matches!(tile, Tile::Matvec(_))),
        packed_dot: offered.packed_dot && kernel.layout.is_integer(),
        f16: offered.f16 && elements.any(|element| element == Element::F16),
    };
    let variant = Variant { input, config: gpu::Config::Wgsl(Config { tile, split: 1 }) };
    let (splice, gather) = (call.splice.clone(), matmul.columns.is_some());
    let key = ProgramKey::Matmul { variant, output, splice, features, gather };
    kernel.program(&key, || {
        let mut parts = vec![directives(features)];
        if kernel.layout.is_integer() {
            parts.push(if features.packed_dot { PACKED_DOT } else { UNPACKED_DOT }.into());
        }
        if matches!(tile, Tile::Matvec(_)) {
            parts.push(if features.subgroups.is_some() { SUBGROUP_SUM } else { LONE_SUM }.into());
        }
        parts.push(Access::new(input, features).input("x", 0));
        parts.push(Access::new(output, features).output(OWN_BINDINGS - 1));
        parts.push(matrix_constants(matmul));
        parts.push(epilogue(&call.splice, gain(matmul), features));
        for name in [WEIGHTS_BODY, ROWS_BODY, PRODUCT_BODY, &tile.body()] {
            parts.push(kernel.body(name)?.into());
        }
        let label = format!("{}_wgsl-{input}_{tile}_{output}", kernel.fingerprint);
        Ok(Program::new(&label, parts.join("\n").trim_start().into()))
    })
}

pub fn dequantize(matmul: &Matmul, output: Element) -> Result<Arc<Program>> {
    let (kernel, f16) = (&matmul.kernel, matmul.target.features.f16 && output == Element::F16);
    let features = Features { f16, ..Features::default() };
    let (backend, gather) = (Backend::Wgsl, matmul.columns.is_some());
    kernel.program(&ProgramKey::Dequantize { backend, output, features, gather }, || {
        let access = Access::new(output, features);
        let parts = [
            directives(features),
            access.output(1) + &access.pair(),
            matrix_constants(matmul),
            format!("{DEQUANTIZE_PARAMETERS}{}}}\n", gain(matmul)),
            kernel.body(WEIGHTS_BODY)?.into(),
            kernel.body(DEQUANTIZE_BODY)?.into(),
        ];
        let label = format!("{}_wgsl_dequantize_{output}", kernel.fingerprint);
        Ok(Program::new(&label, parts.join("\n").trim_start().into()))
    })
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

/// The last member of the parameters.
fn gain(matmul: &Matmul) -> &'static str {
    if matmul.gain.is_some() { "    gain: f32,\n" } else { "" }
}

fn directives(features: Features) -> String {
    let lines = [
        (features.f16, "enable f16;\n"),
        (features.subgroups == Some(Dialect::Browser), "enable subgroups;\n"),
        (features.packed_dot, "requires packed_4x8_integer_dot_product;\n"),
    ];
    lines.into_iter().filter_map(|(wanted, line)| wanted.then_some(line)).collect()
}

/// The tensors, the parameters and the function `epilogue`.
fn epilogue(splice: &Splice, gain: &str, features: Features) -> String {
    let [mut tensors, mut places, mut scalars, mut body] = [const { String::new() }; 4];
    let mut binding = OWN_BINDINGS;
    if splice.reads_output() {
        body += "    let old_output = load_y(p.y_at + m * p.y_stride + n);\n";
    }
    for (index, field, extent, element) in splice.operands() {
        let at = match extent {
            Extent::Scalar => None,
            Extent::PerRow => Some("m"),
            Extent::PerColumn => Some("n"),
            Extent::PerElement => Some("m * p.whole_n + n"),
        };
        let value = match (element, at) {
            (None, _) => "0.0".into(),
            (Some(_), None) => {
                scalars += &format!("    scalar{index}: f32,\n");
                format!("p.scalar{index}")
            }
            (Some(element), Some(at)) => {
                let name = format!("tensor{index}");
                tensors += &(Access::new(element, features).input(&name, binding) + "\n");
                places += &format!("    {name}_at: u32,\n");
                binding += 1;
                format!("load_{name}(p.{name}_at + {at})")
            }
        };
        body += &format!("    let operand{index} = {value}; // {}\n", field.escape_default());
        if splice.formula.expression.contains(&format!("has_operand{index},")) {
            body += &format!("    let has_operand{index} = {};\n", element.is_some());
        }
    }
    format!(
        "{tensors}{PARAMETERS}{places}{scalars}{gain}}}\n\n\
         @group(0) @binding({binding}) var<uniform> p: Parameters;\n\n\
         fn epilogue(acc: f32, m: u32, n: u32) -> f32 {{\n{body}    return {};\n}}\n",
        splice.formula.expression
    )
}

/// How a buffer's values are read and written.
#[derive(Clone, Copy)]
enum Access {
    /// As an array of their own type.
    Direct(Element),
    /// As halves of words. Writing one is atomic, since the other may be another thread's.
    Halves(Element),
}

impl Access {
    fn new(element: Element, features: Features) -> Self {
        let direct = element == Element::F32 || element == Element::F16 && features.f16;
        if direct { Self::Direct(element) } else { Self::Halves(element) }
    }

    /// The binding, and `load_NAME`.
    fn input(self, name: &str, binding: usize) -> String {
        let (stored, value) = match self {
            Self::Direct(element) => (element.name(), format!("f32({name}_values[at])")),
            Self::Halves(element) => ("u32", half(element, &format!("{name}_values[at / 2u]"))),
        };
        format!(
            "@group(0) @binding({binding}) var<storage, read> {name}_values: array<{stored}>;\n\
             fn load_{name}(at: u32) -> f32 {{ return {value}; }}\n"
        )
    }

    /// The binding, `load_y` and `store_y`.
    fn output(self, binding: usize) -> String {
        let (stored, value, store) = match self {
            Self::Direct(Element::F32) => ("f32", "y[at]".into(), "y[at] = value;".into()),
            Self::Direct(_) => {
                ("f16", "f32(y[at])".into(), "y[at] = f16(widen_f16(narrow_f16(value)));".into())
            }
            Self::Halves(element) => (
                "atomic<u32>",
                half(element, "atomicLoad(&y[at / 2u])"),
                format!(
                    "atomicAnd(&y[at / 2u], 0xffff0000u >> (at % 2u * 16u));\n    \
                     atomicOr(&y[at / 2u], narrow_{element}(value) << (at % 2u * 16u));"
                ),
            ),
        };
        format!(
            "@group(0) @binding({binding}) var<storage, read_write> y: array<{stored}>;\n\
             fn load_y(at: u32) -> f32 {{ return {value}; }}\n\
             fn store_y(at: u32, value: f32) {{\n    {store}\n}}\n"
        )
    }

    /// `store_pair`, for two neighbours in `y`.
    fn pair(self) -> String {
        let whole_word = match self {
            Self::Direct(_) => String::new(),
            Self::Halves(element) => format!(
                "    if at % 2u == 0u {{\n        \
                 atomicStore(&y[at / 2u], narrow_{element}(values.x) | (narrow_{element}(values.y) << 16u));\n        \
                 return;\n    }}\n"
            ),
        };
        format!(
            "fn store_pair(at: u32, values: vec2f) {{\n{whole_word}    \
             store_y(at, values.x);\n    store_y(at + 1u, values.y);\n}}\n"
        )
    }
}

fn half(element: Element, word: &str) -> String {
    format!("widen_{element}(({word} >> (at % 2u * 16u)) & 0xffffu)")
}
