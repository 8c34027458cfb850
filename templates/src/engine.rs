//! Tera, set up so that templates can be laid out like the code that they produce.

use std::sync::LazyLock;

use serde::Serialize;
use tera::{Context, Tera};

static GPU: LazyLock<Engine> = LazyLock::new(|| Engine::new(crate::gpu::TEMPLATES));

/// Parsed templates. Each back end has its own, so that a derive parses only those that it needs.
pub(crate) struct Engine(Tera);

impl Engine {
    /// From the name and the text of each template.
    pub fn new(templates: &[(&str, &str)]) -> Self {
        let mut tera = Tera::new();
        tera.add_raw_templates(templates.iter().map(|(name, text)| (*name, join_tag_lines(text))))
            .unwrap_or_else(|error| panic!("a template does not parse: {error}"));
        Self(tera)
    }

    /// The result is not indented.
    pub fn render(&self, name: &str, variables: &Context) -> String {
        (self.0.render(name, variables))
            .unwrap_or_else(|error| panic!("the template `{name}` does not render: {error}"))
    }
}

/// The fields of a [`context!`] struct, as the variables of a template.
pub(crate) fn variables(context: &impl Serialize) -> Context {
    Context::from_serialize(context).expect("a context is a map with names for keys")
}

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

/// Renders a GPU template. The result is not indented.
pub(crate) fn render(name: &str, context: &impl Serialize) -> String {
    GPU.render(name, &variables(context))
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
