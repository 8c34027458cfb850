//! Tera, set up so that templates can be laid out like the code that they produce.

use std::sync::LazyLock;

use serde::Serialize;
use tera::{Context, Tera};

macro_rules! templates {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../simd/", $name, ".rs.tera")))),*]
    };
}

static ENGINE: LazyLock<Tera> = LazyLock::new(|| {
    let templates = templates![
        "conv",
        "library",
        "routines",
        "module",
        "packed",
        "digits",
        "stream",
        "tile",
        "prefetch",
        "i8/prepare",
        "i8/expand",
        "i8/block",
        "i8/run",
        "i8/products",
        "i8/arm/codes",
        "i8/arm/by_lane",
        "i8/arm/in_chains",
        "i8/arm/row_pairs",
        "transpose_rows",
        "i8/fold",
        "group_scale",
        "i16/prepare",
        "i16/expand",
        "i16/block",
        "i16/fold",
        "quantized/prepare",
        "quantized/expand",
        "quantized/cancel",
        "quantized/block",
        "quantized/by_lane",
        "quantized/unbias",
        "quantized/multiply",
        "f32/prepare",
        "f32/decode",
        "f32/expand",
        "f32/block",
        "f32/multiply",
    ];
    let mut tera = Tera::new();
    let all = templates.into_iter().chain(crate::gpu::TEMPLATES.iter().copied());
    tera.add_raw_templates(all.map(|(name, text)| (name, join_tag_lines(text))))
        .unwrap_or_else(|error| panic!("a template does not parse: {error}"));
    tera
});

/// Declares a struct that templates can read. It saves users' builds serde's derive.
macro_rules! context {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$meta])*
        pub(crate) struct $name { $($(#[$doc])* pub $field: $type),* }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                use serde::ser::SerializeMap;
                let mut map = serializer.serialize_map(None)?;
                $(map.serialize_entry(stringify!($field), &self.$field)?;)*
                map.end()
            }
        }
    )*};
}
pub(crate) use context;

/// Renders a template. The result is not indented.
pub(crate) fn render(name: &str, context: &impl Serialize) -> String {
    Context::from_serialize(context)
        .and_then(|context| ENGINE.render(name, &context))
        .unwrap_or_else(|error| panic!("the template `{name}` does not render: {error}"))
}

/// A line that holds only a tag, a comment or an attribute that may be empty leaves no line.
pub(crate) fn join_tag_lines(template: &str) -> String {
    let mut joined = String::new();
    for line in template.lines().map(str::trim) {
        let only_tag = line.starts_with("{%") && line.find("%}") == Some(line.len() - 2);
        joined += line;
        if !(only_tag || line.starts_with("{#") || line.ends_with("_feature }}")) {
            joined.push('\n');
        }
    }
    joined
}

/// Indents code by its brackets, since a template does not know how deep it is included.
pub(crate) fn indent(source: &str) -> String {
    let (mut indented, mut depth) = (String::new(), 0);
    for line in source.trim().lines().map(str::trim) {
        let code = line.split("//").next().unwrap_or(line).trim_end();
        depth -= usize::from(code.starts_with(['}', ']', ')']));
        if !line.is_empty() {
            indented += &"    ".repeat(depth);
        }
        indented += line;
        indented.push('\n');
        depth += usize::from(code.ends_with(['{', '[', '(']));
    }
    indented
}
