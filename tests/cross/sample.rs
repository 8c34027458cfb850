//! A seeded sample of numerics, modes and tiles, as the source of a crate.

use std::fmt::Write;

use fastrand::Rng;
use nibblesmith_dsl::cpu::space::{Space, Tiling};
use nibblesmith_dsl::cpu::variant::{Isa, Tile};
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::signature::{Mode, Signature};
use nibblesmith_templates::Code;

use crate::formats;
use nibblesmith_check::signatures;

pub struct Sample(Vec<(Signature, Vec<Tile>)>);

impl Sample {
    pub const EMPTY: Self = Self(Vec::new());

    /// Each signature gets two tiles of each of `sets`. `NIBBLESMITH_TEST_SEEDS` changes the choice.
    pub fn of(sets: &[Isa]) -> Self {
        let seeds = nibblesmith_check::seeds(0..10);
        let rng = &mut Rng::with_seed(seeds.start);
        let mut all =
            [signatures::edges(), signatures::edges_of_pairs(), signatures::small_floats()]
                .concat();
        all.extend(seeds.map(|seed| signatures::random(seed, &mut Rng::with_seed(seed))));
        all.extend((0..7).map(|seed| signatures::random_computed(seed, rng)));
        for format in formats::FORMATS {
            let (numerics, group): (Numerics, _) = (format.numerics.parse().unwrap(), format.block);
            if all.iter().all(|signature| *signature.numerics() != numerics) {
                let modes =
                    [Mode::I8 { group }, Mode::I8 { group }, Mode::I16 { group }, Mode::F32];
                let drawn = Signature::new(numerics.clone(), rng.choice(modes).unwrap());
                all.push(drawn.or_else(|_| Signature::new(numerics, Mode::F32)).unwrap());
            }
        }
        let with_tiles = |signature: Signature| {
            let tiles = sets.iter().flat_map(|isa| tiles(&signature, *isa, rng)).collect();
            (signature, tiles)
        };
        Self(all.into_iter().map(with_tiles).collect())
    }

    /// How many tiles a machine runs whose fastest set is `isa`.
    pub fn tiles_up_to(&self, isa: Isa) -> usize {
        self.0.iter().flat_map(|(_, tiles)| tiles).filter(|tile| tile.isa <= isa).count()
    }

    pub fn source(&self) -> String {
        let (mut code, mut kernels) = (Code::default(), String::new());
        for (signature, tiles) in &self.0 {
            let entry = |(tile, routines)| format!("(\"{tile}\", {routines}),");
            let entries: String = tiles.iter().zip(code.add(signature, tiles)).map(entry).collect();
            writeln!(kernels, "(\"{signature}\", &[{entries}]),").unwrap();
        }
        format!(
            "use nibblesmith::internal::Routines;\n\
             pub static KERNELS: &[(&str, &[(&str, Routines)])] = &[\n{kernels}];\n{}",
            code.modules()
        )
    }
}

/// A direct and an expanded tile, of the smaller ones, which compile faster.
fn tiles(signature: &Signature, isa: Isa, rng: &mut Rng) -> [Tile; 2] {
    let space = Space::new(signature, isa, &Tiling::default());
    [(false, 32), (true, 64)].map(|(expanded, most)| {
        let fits = |tile: &&Tile| tile.expanded == expanded && tile.m * tile.n <= most;
        **rng.choice(&Vec::from_iter(space.tiles().iter().filter(fits))).unwrap()
    })
}
