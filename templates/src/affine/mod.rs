//! Affine quantize and dequantize, from the templates in `affine/`.

mod gpu;
mod simd;

use std::sync::LazyLock;

pub use gpu::{CUDA, WGSL};
use serde::Serialize;
pub use simd::{modules, source};
use tera::{Context, Tera};

use crate::engine::join_tag_lines;

macro_rules! templates {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../../affine/", $name, ".tera")))),*]
    };
}

/// These templates have an engine of their own, so that users' derives need not parse them.
fn render(name: &str, context: &impl Serialize) -> String {
    static ENGINE: LazyLock<Tera> = LazyLock::new(|| {
        let templates =
            templates!["module.rs", "quantize.rs", "dequantize.rs", "parameters.rs", "memory.rs"];
        let mut tera = Tera::new();
        tera.add_raw_templates(templates.map(|(name, text)| (name, join_tag_lines(text))))
            .unwrap_or_else(|error| panic!("a template does not parse: {error}"));
        tera
    });
    Context::from_serialize(context)
        .and_then(|context| ENGINE.render(name, &context))
        .unwrap_or_else(|error| panic!("the template `{name}` does not render: {error}"))
}
