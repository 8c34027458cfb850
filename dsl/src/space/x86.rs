//! The tiles of x86-64.

use crate::numerics::Map;
use crate::signature::{Mode, Signature};
use crate::variant::{Isa, Tile, Variant};

/// The rows that a tile may have, and the most vectors of sums.
pub(super) fn limits(isa: Isa) -> (&'static [usize], usize) {
    if isa.is_avx512() { (&[1, 2, 3, 4, 6, 8, 12], 24) } else { (&[1, 2, 3, 4, 5, 6], 12) }
}

/// The defaults before `#[tiling]`, each with the most rows that it serves.
pub(super) fn preferred(signature: &Signature, isa: Isa) -> Vec<(usize, Variant)> {
    let float = signature.mode() == Mode::F32;
    let direct = |m, n| Variant { tile: Tile { isa, m, n, expanded: false }, depth: 4096 };
    let is_wide = matches!(signature.mode(), Mode::I16 { .. });
    let expanded = |m, n, depth: usize| {
        let depth = if is_wide { depth.min(512) } else { depth };
        // Floats expand to four times the bytes, and should stay near the first-level cache.
        Variant { tile: Tile { isa, m, n, expanded: true }, depth: if float { 256 } else { depth } }
    };
    // Decoding to floats costs so much more than unpacking that expanding pays sooner.
    let few = if float { 8 } else { 24 };
    // So does looking codes up.
    let has_books = !signature.numerics().books.is_empty();
    let few = if has_books { 4 } else { few };
    // One row reads one panel at a time, since a single stream comes from memory fastest.
    let one = (1, direct(1, 16));
    match isa {
        // Winograd's inner product needs the registers of two more rows.
        Isa::Avx2 if signature.mode() == Mode::Quantized => {
            vec![one, (2, direct(2, 16)), (8, direct(4, 16)), (usize::MAX, expanded(4, 16, 768))]
        }
        // Plain floats have nothing to decode, and are expanded only to keep a slab in the cache.
        Isa::Avx2 | Isa::AvxVnni if matches!(signature.numerics().map, Map::Plain(_)) => {
            let several = Variant { depth: 1024, ..direct(4, 16) };
            vec![one, (2, direct(2, 16)), (32, several), (usize::MAX, expanded(6, 16, 256))]
        }
        Isa::Avx2 | Isa::AvxVnni => {
            // `i8` and `i16` have integer sums beside the results. Codebooks are expanded for few
            // rows too, which five would pad much.
            let rows = match signature.mode() {
                Mode::I16 { .. } if isa == Isa::Avx2 => 4,
                Mode::I8 { .. } if has_books => 4,
                Mode::I8 { .. } => 5,
                _ => 6,
            };
            vec![
                one,
                (2, direct(2, 16)),
                (few, direct(4, 16)),
                (usize::MAX, expanded(rows, 16, 1024)),
            ]
        }
        _ => {
            // A row of floats is one chain of dependent multiply-adds for each vector.
            let one = if float { (1, direct(1, 32)) } else { one };
            vec![one, (2, direct(2, 32)), (few, direct(4, 32)), (usize::MAX, expanded(6, 32, 512))]
        }
    }
}
