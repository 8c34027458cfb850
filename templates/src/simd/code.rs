//! The modules of several kernels and instruction sets, in which each routine stands once.
//!
//! Many formats prepare activations alike and expand to the same layout, and many routines gain
//! nothing from a set's last features. Sharing them shortens a user's build.

use std::collections::{BTreeMap, BTreeSet};

use nibblesmith_dsl::cpu::variant::{Isa, Tile};
use nibblesmith_dsl::ir::signature::Signature;

use super::items::{Module, Selection};
use super::kernel::tile_name;
use super::only_on;
use super::operations::preparing_set;
use super::templates::TEMPLATES;
use crate::engine::{context, variables};

context! {
    /// The module of each routine.
    struct Routines { prepare: String, expand: Option<String>, multiply: String, name: String }
}

/// Generated code, and where each tile's routines are in it.
#[derive(Default)]
pub struct Code {
    modules: String,
    kernels: usize,
    /// By the substance of a routine: each set that it was compiled for, and its module there.
    homes: BTreeMap<String, Vec<(Isa, String)>>,
}

impl Code {
    /// Adds one kernel's `tiles`, of any sets of one architecture. For each, it returns the expression
    /// that gathers its entry points into a `Routines`.
    pub fn add(&mut self, signature: &Signature, tiles: &[Tile]) -> Vec<String> {
        let mut routines = BTreeMap::new();
        for isa in BTreeSet::from_iter(tiles.iter().map(|tile| tile.isa)) {
            let module = Module::new(signature, isa, tiles);
            let (module_name, mut kept) = (format!("{isa}_{}", self.kernels), Selection::new());
            let mut home = |isa: Isa, routine: &Selection| {
                let homes = self.homes.entry(module.substance(routine)).or_default();
                if let Some((_, home)) = homes.iter().find(|(other, _)| can_serve(*other, isa)) {
                    return home.clone();
                }
                homes.push((isa, module_name.clone()));
                kept.extend(routine);
                module_name.clone()
            };
            let prepare = home(preparing_set(isa), &module.prepare);
            let expand = (!module.expand.is_empty()).then(|| home(isa, &module.expand));
            for (&tile, routine) in &module.tiles {
                let (name, expand) = (tile_name(tile), expand.clone().filter(|_| tile.expanded));
                let (prepare, multiply) = (prepare.clone(), home(isa, routine));
                let homes = variables(&Routines { prepare, expand, multiply, name });
                routines.insert(tile, TEMPLATES.render("routines", &homes));
            }
            if !kept.is_empty() {
                // What is left of a module may have more methods and imports than it needs.
                let is_whole = kept == module.all();
                let lints = if is_whole { "" } else { "#[allow(dead_code, unused_imports)]\n" };
                let (only_on, text) = (only_on(isa), module.source(&kept));
                self.modules += &format!("{only_on}{lints}mod {module_name} {{\n{text}}}\n");
            }
        }
        self.kernels += 1;
        tiles.iter().map(|tile| routines[tile].clone()).collect()
    }

    /// The modules that the expressions of [`add`](Self::add) name. They are not indented.
    pub fn modules(&self) -> &str {
        &self.modules
    }
}

/// Portable code serves no other set, for which the compiler would vectorize the same text better.
fn can_serve(home: Isa, isa: Isa) -> bool {
    let is_subset = home.features().iter().all(|feature| isa.features().contains(feature));
    home == isa || home != Isa::Portable && is_subset
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The modules of the last tile's routines: prepare, any expander, and the tile itself.
    fn homes(kernels: [(&str, &str, &str); 2]) -> Vec<String> {
        let mut code = Code::default();
        let [_, last] = kernels.map(|(numerics, mode, tile)| {
            let signature = format!("block=32 {numerics} scale=f16/32 activations={mode}");
            code.add(&signature.parse().unwrap(), &[tile.parse().unwrap()]).remove(0)
        });
        let paths =
            last.split([' ', '(']).filter(|word| word.contains("::") && !word.contains("BYTES"));
        let modules = paths.filter_map(|path| path.split("::").next()).filter(|it| !it.is_empty());
        let modules = Vec::from_iter(modules.map(String::from));
        assert!(modules.iter().all(|module| code.modules().contains(&format!("mod {module} "))));
        modules
    }

    #[test]
    fn a_routine_is_shared_only_if_it_is_the_same_and_the_set_can_run_it() {
        let (q4, q5) = ("bits=4 map=linear:-8", "bits=5 map=linear:-16");
        let (avx2, vnni) = ("avx2_2x16_direct", "avxvnni_2x16_direct");
        assert_eq!(homes([(q4, "f32", avx2), (q4, "f32", vnni)]), ["avx2_0"; 2]);
        assert_eq!(homes([(q4, "f32", vnni), (q4, "f32", avx2)]), ["avxvnni_0", "avx2_1"]);
        assert_eq!(homes([(q4, "i8/32", avx2), (q4, "i8/32", vnni)]), ["avxvnni_1"; 2]);
        assert_eq!(homes([(q4, "f32", "portable_2x16_direct"), (q4, "f32", avx2)]), ["avx2_1"; 2]);
        let expanded = "avx2_4x16_expanded";
        assert_eq!(
            homes([(q4, "f32", expanded), (q5, "f32", expanded)]),
            ["avx2_0", "avx2_1", "avx2_0"]
        );
    }
}
