//! The tiles of x86-64.

use crate::cpu::variant::{Isa, Tile, Variant};
use crate::ir::numerics::{Decoding, Map};
use crate::ir::signature::{Mode, Signature};

/// The rows that a tile may have, and the most vectors of sums.
pub(super) fn limits(isa: Isa) -> (&'static [usize], usize) {
    if isa.is_avx512() { (&[1, 2, 3, 4, 6, 8, 12], 24) } else { (&[1, 2, 3, 4, 5, 6], 12) }
}

const ANY: usize = usize::MAX;

/// The defaults before `#[tiling]`, each with the most rows that it serves.
pub(super) fn preferred(signature: &Signature, isa: Isa) -> Vec<(usize, Variant)> {
    if isa.is_avx512() {
        with_32_registers(signature, isa)
    } else {
        with_16_registers(signature, isa)
    }
}

fn with_16_registers(signature: &Signature, isa: Isa) -> Vec<(usize, Variant)> {
    let (direct, expanded) = (|m, n| direct(isa, m, n), |m, n, depth| expanded(isa, m, n, depth));
    // One row reads one panel at a time, since a single stream comes from memory fastest.
    let with = |rows, several, most| {
        vec![(1, direct(1, 16)), (2, direct(2, 16)), (rows, several), (ANY, most)]
    };
    let most = match signature.mode() {
        _ if is_plain(signature) => {
            let mut all = with(32, Variant { depth: 1024, ..direct(4, 16) }, expanded(6, 16, 256));
            // With two vectors of sums, each multiply-add would wait for the one before.
            all[0].1 = direct(1, 32);
            return all;
        }
        // Winograd's inner product needs the registers of two more rows.
        Mode::Quantized if isa == Isa::Avx2 => return with(8, direct(4, 16), expanded(4, 16, 768)),
        Mode::I8 { .. } if isa == Isa::Avx2 => return without_byte_dot(signature),
        // Floats expand to four times the bytes, and should stay near the first-level cache.
        Mode::F32 => expanded(6, 16, 256),
        // `i8` and `i16` have integer sums beside the results.
        Mode::I16 { .. } => expanded(if isa == Isa::Avx2 { 4 } else { 6 }, 16, 512),
        Mode::I8 { .. } => {
            // Slow decodings are expanded for few rows too, which a tile of five would pad much.
            let (few, rows) = if decodes_slowly(signature) { (5, 4) } else { (24, 5) };
            return cheapest((1..=5).map(|m| direct(m, 16)), few, expanded(rows, 16, 1024));
        }
        Mode::Quantized => expanded(6, 16, 1024),
    };
    with(most_direct_rows(signature), direct(4, 16), most)
}

/// The defaults of `i8` on AVX2.
fn without_byte_dot(signature: &Signature) -> Vec<(usize, Variant)> {
    let numerics = signature.numerics();
    let has_zeros = numerics.zero.and(numerics.scale.small).is_some();
    // Expanding unpacks each group's integers once for all rows, which pays the sooner, the more of them there are.
    let few = match numerics.decoding {
        Decoding::Computed(_) => 4,
        Decoding::Codebooks(_) => 5,
        _ if is_light(signature) => 24,
        // One shuffle finds such a level, and a direct tile subtracts its zero in one step.
        _ if has_zeros && numerics.code_bits == 4 && !has_short_levels(signature) => 10,
        _ if has_zeros => 6,
        _ => 12,
    };
    // Six rows in one pass are worth their build time only where there are zeros to unpack.
    let tiles = (1..=if has_zeros { 6 } else { 5 }).map(|m| direct(Isa::Avx2, m, 16));
    // Winograd's inner product, for large levels, needs the registers of a fifth row.
    let (rows, depth) = if is_light(signature) { (5, 1024) } else { (4, 512) };
    cheapest(tiles, few, expanded(Isa::Avx2, rows, 16, depth))
}

fn with_32_registers(signature: &Signature, isa: Isa) -> Vec<(usize, Variant)> {
    let (direct, expanded) = (|m, n| direct(isa, m, n), |m, n, depth| expanded(isa, m, n, depth));
    let (one, two, four) = ((1, direct(1, 32)), (2, direct(2, 32)), direct(4, 32));
    let few = most_direct_rows(signature);
    match signature.mode() {
        _ if is_plain(signature) => {
            let eight = Variant { depth: 1024, ..direct(8, 32) };
            vec![one, (4, four), (32, eight), (ANY, expanded(6, 32, 128))]
        }
        Mode::F32 => vec![one, two, (4, four), (ANY, expanded(8, 32, 128))],
        Mode::I8 { .. } if isa.has_byte_dot() => {
            // With look-ups or short groups, six rows are faster on one panel than on two.
            let is_narrow = decodes_slowly(signature) || signature.numerics().finest_group() < 32;
            let six = (6, if is_narrow { 16 } else { 32 });
            let tiles = [(1, 16), (2, 16), (3, 16), (4, 32), six, (8, 16)];
            let few = if decodes_slowly(signature) { 8 } else { 36 };
            cheapest(tiles.into_iter().map(|(m, n)| direct(m, n)), few, expanded(4, 32, 768))
        }
        _ if isa.has_byte_dot() => {
            vec![(1, direct(1, 16)), two, (few, four), (ANY, expanded(6, 32, 512))]
        }
        // Partial sums take registers too. Few rows wait less for memory if K blocks are short.
        mode => {
            let (some, most) = (expanded(4, 32, 256), expanded(4, 32, 512));
            let deepest = if matches!(mode, Mode::I16 { .. }) { some } else { most };
            vec![one, two, (few.min(12), four), (64, some), (ANY, deepest)]
        }
    }
}

/// For each M up to `most_rows`, the first of the direct `tiles` that does the least work, and then
/// `beyond`. Arithmetic is the limit from a few rows on, so a padded row costs as much as a real one.
fn cheapest(
    tiles: impl Iterator<Item = Variant> + Clone,
    most_rows: usize,
    beyond: Variant,
) -> Vec<(usize, Variant)> {
    // Each pass over the weights unpacks them again, which costs this many half rows.
    let unpacking = |tile: Tile| match (tile.isa.is_avx512(), tile.n) {
        (true, 16) => 4,
        (true, _) => 3,
        (false, _) => 1,
    };
    let mut all = Vec::new();
    for m in 1..=most_rows {
        let work =
            |&Variant { tile, .. }: &Variant| m.div_ceil(tile.m) * (2 * tile.m + unpacking(tile));
        let variant = tiles.clone().min_by_key(work).expect("there are tiles");
        all.pop_if(|(_, last)| *last == variant);
        all.push((m, variant));
    }
    all.push((ANY, beyond));
    all
}

fn direct(isa: Isa, m: usize, n: usize) -> Variant {
    Variant { tile: Tile { isa, m, n, expanded: false }, depth: 4096 }
}

fn expanded(isa: Isa, m: usize, n: usize, depth: usize) -> Variant {
    Variant { tile: Tile { isa, m, n, expanded: true }, depth }
}

/// Plain floats have nothing to decode, and are expanded only to keep a K block in the cache.
fn is_plain(signature: &Signature) -> bool {
    matches!(signature.numerics().map, Map::Plain(_))
}

fn decodes_slowly(signature: &Signature) -> bool {
    !signature.numerics().decoding.is_stored()
}

/// Whether its weights are stored, short levels, times a float alone.
fn is_light(signature: &Signature) -> bool {
    let has_sub_scales = signature.numerics().scale.small.is_some();
    has_short_levels(signature) && !has_sub_scales && !decodes_slowly(signature)
}

/// Whether its levels are integers that span 7 bits at most.
fn has_short_levels(signature: &Signature) -> bool {
    let levels = signature.numerics().integer_levels().unwrap_or_default();
    levels.iter().max().zip(levels.iter().min()).is_some_and(|(max, min)| max - min < 128)
}

/// Expanding pays the sooner, the more that decoding costs.
fn most_direct_rows(signature: &Signature) -> usize {
    match signature.mode() {
        _ if decodes_slowly(signature) => 4,
        Mode::F32 => 8,
        _ => 24,
    }
}
