//! Rust SIMD matmul kernels, from the templates in `simd/`.

pub mod conv;
mod digits;
mod kernel;
mod levels;
mod operations;
mod packed;
mod pairs;

use std::collections::{BTreeMap, BTreeSet};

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

/// The code of some tiles. A set uses the module of one with fewer features, if its own would differ
/// only in enabling more.
pub struct Code {
    sources: Vec<(Isa, String)>,
    /// For each set, that whose module it uses.
    homes: BTreeMap<Isa, Isa>,
}

impl Code {
    /// Renders `tiles`, of any sets.
    pub fn new(signature: &Signature, tiles: &[Tile]) -> Self {
        let mut code = Self { sources: Vec::new(), homes: BTreeMap::new() };
        for isa in BTreeSet::from_iter(tiles.iter().map(|tile| tile.isa)) {
            let source = source(signature, isa, tiles);
            let twin = code.sources.iter().find(|(other, its_source)| {
                other.features().iter().all(|feature| isa.features().contains(feature))
                    && substance(its_source).eq(substance(&source))
            });
            code.homes.insert(isa, twin.map_or(isa, |(other, _)| *other));
            if twin.is_none() {
                code.sources.push((isa, source));
            }
        }
        code
    }

    /// Its modules, each named after its instruction set.
    pub fn modules(&self) -> String {
        let module =
            |(isa, source): &(Isa, _)| format!("{}mod {isa} {{\n{source}}}\n", only_on(*isa));
        self.sources.iter().map(module).collect()
    }

    /// The expression that gathers the entry points of one of its tiles into a `Routines`.
    pub fn routines(&self, tile: Tile) -> String {
        let (isa, name) = (self.homes[&tile.isa].name(), kernel::tile_name(tile));
        render("routines", &Routines { isa, name, expanded: tile.expanded })
    }
}

/// The lines that do not merely name the set or its features.
fn substance(source: &str) -> impl Iterator<Item = &str> {
    let lines = source.lines().map(str::trim_start);
    lines.filter(|line| !line.starts_with("//") && !line.starts_with("#[target_feature"))
}

/// A crate that exports a `Routines` for each tile, under the tile's name.
pub fn library(signature: &Signature, tiles: &[Tile]) -> String {
    let code = Code::new(signature, tiles);
    let export = |&tile: &Tile| Export { name: tile.to_string(), routines: code.routines(tile) };
    let exports = tiles.iter().map(export).collect();
    indent(&render("library", &Library { exports, modules: code.modules() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The module that the second tile uses.
    fn home(mode: &str, tiles: [&str; 2]) -> Isa {
        let signature = format!("block=32 bits=8 map=linear:-128 scale=f16/32 activations={mode}");
        let tiles = tiles.map(|tile| tile.parse().unwrap());
        let code = Code::new(&signature.parse().unwrap(), &tiles);
        let home = code.homes[&tiles[1].isa];
        assert_eq!(code.sources.len(), if home == tiles[0].isa { 1 } else { 2 });
        assert!(code.routines(tiles[1]).contains(&format!("multiply: {home}::")));
        home
    }

    #[test]
    fn sets_share_a_module_only_if_their_code_is_the_same() {
        let alike = ["avx2_2x16_direct", "avxvnni_2x16_direct"];
        assert_eq!(home("f32", alike), Isa::Avx2);
        assert_eq!(home("i8/32", alike), Isa::AvxVnni);
        assert_eq!(home("f32", ["avx2_1x16_direct", "avxvnni_2x16_direct"]), Isa::AvxVnni);
    }
}
