//! Loads and stores of each element type.

use nibblesmith_dsl::gpu::wgsl::Features;

use crate::gpu::Element;

/// How a buffer's values are read and written.
#[derive(Clone, Copy)]
pub enum Access {
    /// As an array of their own type.
    Direct(Element),
    /// As halves of words. Writing one is atomic, since the other may be another thread's.
    Halves(Element),
    /// As quarters of words, also written atomically. The value of a byte is its code.
    Bytes(Element),
}

impl Access {
    pub fn new(element: Element, features: Features) -> Self {
        match element {
            Element::U8 | Element::I8 => Self::Bytes(element),
            Element::F16 if features.f16 => Self::Direct(element),
            Element::F16 | Element::Bf16 => Self::Halves(element),
            _ => Self::Direct(element),
        }
    }

    /// The binding, and `load_NAME`.
    pub fn input(self, name: &str, binding: usize) -> String {
        let (stored, value) = match self {
            Self::Direct(element) => (element.name(), format!("f32({name}_values[at])")),
            Self::Halves(element) => ("u32", half(element, &format!("{name}_values[at / 2u]"))),
            Self::Bytes(element) => ("u32", byte(element, &format!("{name}_values[at / 4u]"))),
        };
        format!(
            "@group(0) @binding({binding}) var<storage, read> {name}_values: array<{stored}>;\n\
             fn load_{name}(at: u32) -> f32 {{ return {value}; }}\n"
        )
    }

    /// The binding, `load_NAME` and `store_NAME`.
    pub fn output(self, name: &str, binding: usize) -> String {
        let (stored, value, store) = match self {
            Self::Direct(Element::F32) => {
                ("f32", format!("{name}[at]"), format!("{name}[at] = value;"))
            }
            Self::Direct(_) => (
                "f16",
                format!("f32({name}[at])"),
                format!("{name}[at] = f16(widen_f16(narrow_f16(value)));"),
            ),
            Self::Halves(element) => (
                "atomic<u32>",
                half(element, &format!("atomicLoad(&{name}[at / 2u])")),
                format!(
                    "atomicAnd(&{name}[at / 2u], 0xffff0000u >> (at % 2u * 16u));\n    \
                     atomicOr(&{name}[at / 2u], narrow_{element}(value) << (at % 2u * 16u));"
                ),
            ),
            Self::Bytes(element) => (
                "atomic<u32>",
                byte(element, &format!("atomicLoad(&{name}[at / 4u])")),
                format!(
                    "atomicAnd(&{name}[at / 4u], ~(0xffu << (at % 4u * 8u)));\n    \
                 atomicOr(&{name}[at / 4u], (bitcast<u32>(i32(value)) & 0xffu) << (at % 4u * 8u));"
                ),
            ),
        };
        format!(
            "@group(0) @binding({binding}) var<storage, read_write> {name}: array<{stored}>;\n\
             fn load_{name}(at: u32) -> f32 {{ return {value}; }}\n\
             fn store_{name}(at: u32, value: f32) {{\n    {store}\n}}\n"
        )
    }

    /// `store_pair`, for two neighbours in `y`.
    pub fn pair(self) -> String {
        let whole_word = match self {
            Self::Direct(_) | Self::Bytes(_) => String::new(),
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

fn byte(element: Element, word: &str) -> String {
    let signed = if element == Element::I8 { format!("bitcast<i32>({word})") } else { word.into() };
    format!("f32(extractBits({signed}, at % 4u * 8u, 8u))")
}
