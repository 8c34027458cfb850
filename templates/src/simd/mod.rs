//! Rust SIMD matmul kernels, from the templates in `simd/`.

pub mod conv;
mod digits;
mod kernel;
mod levels;
mod operations;
mod packed;
mod pairs;

use nibblesmith_dsl::signature::Signature;
use nibblesmith_dsl::variant::{Isa, Tile};

use crate::engine::{context, indent, render};
pub(crate) use operations::target_feature;

context! {
    struct Routines { isa: &'static str, name: String, expanded: bool }
    struct Export { name: String, routines: String }
    struct Library { exports: Vec<Export>, modules: String }
}

/// A self-contained module with those of `tiles` that are for `isa`, and what they need.
pub fn source(signature: &Signature, isa: Isa, tiles: &[Tile]) -> String {
    let kernels = render("module", &kernel::describe(signature, isa, tiles));
    let operations = operations::used_by(&kernels, isa);
    indent(&format!("{kernels}// The operations of {isa}.\n\n{operations}"))
}

/// A module for each instruction set among `tiles`, named after it.
pub fn modules(signature: &Signature, tiles: &[Tile]) -> String {
    let used = Isa::ALL.into_iter().filter(|isa| tiles.iter().any(|tile| tile.isa == *isa));
    let module = |isa: Isa| {
        let only_on = isa.architecture().map(|name| format!("#[cfg(target_arch = \"{name}\")]\n"));
        format!(
            "{}mod {isa} {{\n{}}}\n",
            only_on.unwrap_or_default(),
            source(signature, isa, tiles)
        )
    };
    used.map(module).collect()
}

/// The expression that gathers a tile's entry points from [`modules`] into a `Routines`.
pub fn routines(tile: Tile) -> String {
    render(
        "routines",
        &Routines { isa: tile.isa.name(), name: kernel::tile_name(tile), expanded: tile.expanded },
    )
}

/// A crate that exports a `Routines` for each tile, under the tile's name.
pub fn library(signature: &Signature, tiles: &[Tile]) -> String {
    let exports = tiles
        .iter()
        .map(|&tile| Export { name: tile.to_string(), routines: routines(tile) })
        .collect();
    indent(&render("library", &Library { exports, modules: modules(signature, tiles) }))
}
