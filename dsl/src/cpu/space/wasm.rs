//! The tiles of WebAssembly. An engine on x86-64 has 16 registers, of which a panel takes four.

use crate::cpu::variant::{Isa, Tile, Variant};
use crate::ir::record::PANEL;
use crate::ir::signature::{Mode, Signature};

/// The rows that a tile may have, and the most vectors of sums.
pub(super) const LIMITS: (&[usize], usize) = (&[1, 2, 3, 4], 16);

/// The defaults before `#[tiling]`, each with the most rows that it serves.
pub(super) fn preferred(signature: &Signature, isa: Isa) -> Vec<(usize, Variant)> {
    let variant = |m, expanded, depth| Variant { tile: Tile { isa, m, n: PANEL, expanded }, depth };
    let depth = if signature.mode() == Mode::F32 { 256 } else { 512 };
    vec![
        (1, variant(1, false, 4096)),
        (4, variant(2, false, 4096)),
        (usize::MAX, variant(2, true, depth)),
    ]
}
