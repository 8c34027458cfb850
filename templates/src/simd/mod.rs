//! Rust SIMD matmul kernels, from the templates in `simd/`.
//!
//! A *direct* tile unpacks panels in registers. For many rows, an *expander* unpacks a K block once
//! into scratch, and an *expanded* tile reads that; it knows group lengths and ranges, but no format.
//! All are self-contained `extern "C"` functions, and one pointer brings them what differs between
//! matrices.

mod code;
pub mod conv;
mod digits;
mod folded;
mod items;
mod kernel;
mod levels;
mod operations;
mod packed;
mod pairs;
mod templates;

use nibblesmith_dsl::cpu::variant::{Isa, Tile};
use nibblesmith_dsl::ir::signature::Signature;

use crate::engine::{context, indent, variables};
pub use code::Code;
use items::Module;
pub(crate) use operations::target_feature;
use templates::TEMPLATES;

context! {
    struct Export { name: String, routines: String }
    struct Library { exports: Vec<Export>, modules: String }
}

/// A self-contained module with those of `tiles` that are for `isa`, and what they need.
pub fn source(signature: &Signature, isa: Isa, tiles: &[Tile]) -> String {
    let header = TEMPLATES.render("header", &variables(&kernel::header(signature, isa)));
    let module = Module::new(signature, isa, tiles);
    indent(&(header + &module.source(&module.all())))
}

/// The line that keeps an item to the targets that can have `isa`; empty if all can.
pub fn only_on(isa: Isa) -> String {
    match (isa.architecture(), isa.features()) {
        (None, _) => String::new(),
        // An engine refuses a module that has any instruction which it lacks.
        (Some("wasm32"), [.., feature]) => {
            format!("#[cfg(all(target_arch = \"wasm32\", target_feature = \"{feature}\"))]\n")
        }
        (Some(name), _) => format!("#[cfg(target_arch = \"{name}\")]\n"),
    }
}

/// A crate that exports a `Routines` for each tile, under the tile's name.
pub fn library(signature: &Signature, tiles: &[Tile]) -> String {
    let mut code = Code::default();
    let export = |(tile, routines): (&Tile, _)| Export { name: tile.to_string(), routines };
    let exports = tiles.iter().zip(code.add(signature, tiles)).map(export).collect();
    let library = Library { exports, modules: code.modules().into() };
    indent(&TEMPLATES.render("library", &variables(&library)))
}
