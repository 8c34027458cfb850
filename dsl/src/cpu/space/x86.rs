//! The tiles of x86-64.

use crate::cpu::variant::{Isa, Tile, Variant};
use crate::ir::numerics::Map;
use crate::ir::signature::{Mode, Signature};

/// The rows that a tile may have, and the most vectors of sums.
pub(super) fn limits(isa: Isa) -> (&'static [usize], usize) {
    if isa.is_avx512() { (&[1, 2, 3, 4, 6, 8, 12], 24) } else { (&[1, 2, 3, 4, 5, 6], 12) }
}

/// The defaults before `#[tiling]`, each with the most rows that it serves.
pub(super) fn preferred(signature: &Signature, isa: Isa) -> Vec<(usize, Variant)> {
    let direct = |m, n| Variant { tile: Tile { isa, m, n, expanded: false }, depth: 4096 };
    let expanded = |m, n, depth| Variant { tile: Tile { isa, m, n, expanded: true }, depth };
    let shallow = |m, n| Variant { depth: 1024, ..direct(m, n) };
    let (mode, all) = (signature.mode(), usize::MAX);
    // Plain floats have nothing to decode, and are expanded only to keep a K block in the cache.
    let is_plain = matches!(signature.numerics().map, Map::Plain(_));
    let decodes_slowly = !signature.numerics().decoding.is_stored();
    // Expanding pays the sooner, the more that decoding costs.
    let few = match mode {
        _ if decodes_slowly => 4,
        Mode::F32 => 8,
        _ => 24,
    };
    if !isa.is_avx512() {
        // One row reads one panel at a time, since a single stream comes from memory fastest.
        let with = |rows, several, most| {
            vec![(1, direct(1, 16)), (2, direct(2, 16)), (rows, several), (all, most)]
        };
        let most = match mode {
            _ if is_plain => return with(32, shallow(4, 16), expanded(6, 16, 256)),
            // Winograd's inner product needs the registers of two more rows.
            Mode::Quantized if isa == Isa::Avx2 => {
                return with(8, direct(4, 16), expanded(4, 16, 768));
            }
            // Floats expand to four times the bytes, and should stay near the first-level cache.
            Mode::F32 => expanded(6, 16, 256),
            // `i8` and `i16` have integer sums beside the results.
            Mode::I16 { .. } => expanded(if isa == Isa::Avx2 { 4 } else { 6 }, 16, 512),
            // Slow decodings are expanded for few rows too, which a tile of five would pad much.
            Mode::I8 { .. } => expanded(if decodes_slowly { 4 } else { 5 }, 16, 1024),
            Mode::Quantized => expanded(6, 16, 1024),
        };
        // Expanding applies such zeros once for all rows, and that pays from the third row on.
        let numerics = signature.numerics();
        if matches!(mode, Mode::I8 { .. }) && numerics.zero.and(numerics.scale.small).is_some() {
            return with(32, expanded(4, 16, 512), most);
        }
        return with(few, direct(4, 16), most);
    }
    let (one, two) = ((1, direct(1, 32)), (2, direct(2, 32)));
    match mode {
        _ if is_plain => {
            vec![one, (4, direct(4, 32)), (32, shallow(8, 32)), (all, expanded(6, 32, 128))]
        }
        Mode::F32 => vec![one, two, (4, direct(4, 32)), (all, expanded(8, 32, 128))],
        _ if isa.has_byte_dot() => {
            vec![(1, direct(1, 16)), two, (few, direct(4, 32)), (all, expanded(6, 32, 512))]
        }
        // Partial sums take registers too. Few rows wait less for memory if K blocks are short.
        _ => {
            let (some, most) = (expanded(4, 32, 256), expanded(4, 32, 512));
            let deepest = if matches!(mode, Mode::I16 { .. }) { some } else { most };
            vec![one, two, (few.min(12), direct(4, 32)), (64, some), (all, deepest)]
        }
    }
}
