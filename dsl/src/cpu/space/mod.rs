//! Which variants a kernel may have on an instruction set, and which it has untuned.

mod arm;
mod wasm;
mod x86;

use super::variant::{Isa, Tile, Variant};
use crate::ir::record::PANEL;
use crate::ir::signature::{Mode, Signature};
use crate::sort_by;

/// The most rows of activations in a tile.
pub const MAX_ROWS: usize = 12;

/// The most panels that a tile reads.
pub const MAX_PANELS: usize = 4;

/// The greatest depth of a variant, which bounds the driver's scratch.
pub const MAX_DEPTH: usize = 16384;

/// The lists of `#[tiling]`. An empty one allows everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tiling {
    /// Rows of activations in a tile.
    pub m: Vec<usize>,
    /// Rows of weights in a tile.
    pub n: Vec<usize>,
    /// Depths: the most of K in one call of a tile.
    pub k: Vec<usize>,
}

/// The variants of one kernel on one instruction set.
#[derive(Clone, Debug)]
pub struct Space {
    tiles: Vec<Tile>,
    /// The legal depths of `#[tiling]`; if empty, any depth.
    depths: Vec<usize>,
    /// The most rows that each default serves, ascending.
    defaults: Vec<(usize, Variant)>,
    block: usize,
}

impl Space {
    /// The legal variants that `tiling` allows, or all of them if it allows none.
    pub fn new(signature: &Signature, isa: Isa, tiling: &Tiling) -> Self {
        let listed = |list: &[usize], value| list.is_empty() || list.contains(&value);
        let mut tiles = legal_tiles(isa);
        let allowed = |tile: &Tile| listed(&tiling.m, tile.m) && listed(&tiling.n, tile.n);
        if tiles.iter().any(allowed) {
            tiles.retain(allowed);
        }
        let block = signature.numerics().block;
        let depths: Vec<usize> =
            tiling.k.iter().copied().filter(|k| (block..=MAX_DEPTH).contains(k)).collect();
        let nearest = |(rows, wanted): (usize, Variant)| {
            let ideal = wanted.tile;
            let distance = |tile: &Tile| {
                (
                    tile.m.abs_diff(ideal.m),
                    tile.expanded != ideal.expanded,
                    tile.n.abs_diff(ideal.n),
                )
            };
            let tile = tiles.iter().copied().min_by_key(distance).unwrap_or(ideal);
            let depth = depths.iter().copied().min_by_key(|depth| depth.abs_diff(wanted.depth));
            (rows, Variant { tile, depth: depth.unwrap_or(wanted.depth.max(block)) })
        };
        let defaults = preferred(signature, isa).into_iter().map(nearest).collect();
        Self { tiles, depths, defaults, block }
    }

    /// Every tile.
    pub fn tiles(&self) -> &[Tile] {
        &self.tiles
    }

    /// The tiles that every build compiles: at most seven.
    pub fn default_tiles(&self) -> Vec<Tile> {
        let mut tiles: Vec<Tile> = self.defaults.iter().map(|(_, variant)| variant.tile).collect();
        sort_by(&mut tiles, Tile::cmp);
        tiles.dedup();
        tiles
    }

    /// The variant for `m` rows of activations where no lock file has one.
    pub fn default_for(&self, m: usize) -> Variant {
        self.defaults[self.regime(m)].1
    }

    /// Whether a variant that won for `tuned` rows may serve `m`. One from a later regime may not,
    /// since it could mostly multiply padding, or expand weights for too few rows.
    pub fn carries_over(&self, tuned: usize, m: usize) -> bool {
        let (from, to) = (self.regime(tuned), self.regime(m));
        from <= to && self.defaults[from].1 == self.defaults[to].1
    }

    fn regime(&self, m: usize) -> usize {
        self.defaults.partition_point(|(rows, _)| *rows < m)
    }

    /// Whether a lock file may choose `variant`.
    pub fn allows(&self, variant: Variant) -> bool {
        self.tiles.contains(&variant.tile)
            && (1..=MAX_DEPTH).contains(&variant.depth)
            && (self.depths.is_empty() || self.depths.contains(&variant.depth))
    }

    /// Every tile at every depth that is worth trying, which includes the defaults.
    pub fn variants(&self) -> Vec<Variant> {
        let mut variants: Vec<Variant> =
            self.defaults.iter().map(|(_, variant)| *variant).collect();
        for &tile in &self.tiles {
            let usual: &[usize] = if tile.expanded { &[256, 512, 1024] } else { &[1024, 4096] };
            let depths = if self.depths.is_empty() { usual } else { &self.depths };
            variants
                .extend(depths.iter().map(|&depth| Variant { tile, depth: depth.max(self.block) }));
        }
        sort_by(&mut variants, Variant::cmp);
        variants.dedup();
        variants
    }

    /// The variants worth timing for `m` rows, the default first. Left out are tiles that would
    /// mostly multiply padding, and those that would unpack the same weights many times over.
    pub fn candidates(&self, m: usize) -> Vec<Variant> {
        let default = self.default_for(m);
        let plausible = |variant: &Variant| {
            let Tile { m: rows, expanded, .. } = variant.tile;
            let passes = m.div_ceil(rows);
            let suited = if expanded { passes > 1 } else { passes <= 8 };
            suited && 2 * passes * rows <= 3 * m && *variant != default
        };
        [default].into_iter().chain(self.variants().into_iter().filter(plausible)).collect()
    }
}

/// The tiles whose running sums fit the registers.
fn legal_tiles(isa: Isa) -> Vec<Tile> {
    let (rows, sums): (&[usize], usize) = match isa.architecture() {
        Some("x86_64") => x86::limits(isa),
        Some("aarch64") => arm::LIMITS,
        Some("wasm32") => wasm::LIMITS,
        _ => (&[1, 2, 4], 4),
    };
    let can_expand = |m: usize| match isa {
        // Its expanded panels are laid out for two rows at a time.
        Isa::I8mm => m.is_multiple_of(2),
        // Two rows of a panel are eight vectors already.
        _ if isa.lanes() == 4 => m >= 2,
        _ => m >= 3,
    };
    let mut tiles = Vec::new();
    for &m in rows {
        for n in [PANEL, 2 * PANEL, MAX_PANELS * PANEL] {
            if m * n / isa.lanes() <= sums {
                tiles.push(Tile { isa, m, n, expanded: false });
                tiles.extend(can_expand(m).then_some(Tile { isa, m, n, expanded: true }));
            }
        }
    }
    tiles
}

/// The defaults before `#[tiling]`, each with the most rows that it serves.
fn preferred(signature: &Signature, isa: Isa) -> Vec<(usize, Variant)> {
    match isa.architecture() {
        Some("x86_64") => x86::preferred(signature, isa),
        Some("aarch64") => arm::preferred(signature, isa),
        Some("wasm32") => wasm::preferred(signature, isa),
        _ => preferred_portably(signature, isa),
    }
}

fn preferred_portably(signature: &Signature, isa: Isa) -> Vec<(usize, Variant)> {
    let variant = |m, expanded, depth| Variant { tile: Tile { isa, m, n: PANEL, expanded }, depth };
    let depth = if signature.mode() == Mode::F32 { 256 } else { 512 };
    vec![(2, variant(1, false, 4096)), (usize::MAX, variant(4, true, depth))]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn space(isa: Isa, m: &[usize], n: &[usize], k: &[usize]) -> Space {
        let signature =
            "block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32".parse().unwrap();
        Space::new(&signature, isa, &Tiling { m: m.into(), n: n.into(), k: k.into() })
    }

    #[test]
    fn the_default_tiles_are_few_and_legal_and_the_default_is_always_a_candidate() {
        for isa in Isa::ALL {
            let space = space(isa, &[], &[], &[]);
            assert!(space.default_tiles().len() <= 7);
            assert!(space.tiles().iter().all(|tile| tile.m <= MAX_ROWS));
            for m in [0, 1, 2, 3, 5, 16, 17, 512] {
                assert_eq!(space.candidates(m)[0], space.default_for(m));
                assert!(space.candidates(m).into_iter().all(|variant| space.allows(variant)));
                assert!(space.default_tiles().contains(&space.default_for(m).tile));
            }
        }
    }

    #[test]
    fn the_defaults_of_x86_64_pad_few_rows() {
        for isa in [Isa::Avx2, Isa::AvxVnni, Isa::Avx512Vnni, Isa::Avx512Vbmi] {
            let space = space(isa, &[], &[], &[]);
            for m in 1..=64_usize {
                let padded = m.next_multiple_of(space.default_for(m).tile.m);
                assert!(4 * padded <= 5 * m, "{isa} pads {m} rows to {padded}");
            }
        }
    }

    #[test]
    fn tiling_narrows_the_search_and_the_defaults() {
        let space = space(Isa::Avx2, &[1, 3], &[32], &[768]);
        for variant in space.variants() {
            assert!(
                [1, 3].contains(&variant.tile.m) && variant.tile.n == 32 && variant.depth == 768
            );
        }
        assert_eq!(space.default_for(512).to_string(), "avx2_3x32_expanded_k768");
        assert!(!space.allows("avx2_3x32_expanded_k512".parse().unwrap()));
    }

    #[test]
    fn a_tiling_that_leaves_nothing_keeps_the_default() {
        assert_eq!(
            space(Isa::Avx2, &[12], &[], &[8]).variants(),
            space(Isa::Avx2, &[], &[], &[]).variants()
        );
    }
}
