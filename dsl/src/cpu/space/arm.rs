//! The tiles of AArch64, where a panel takes four of the 32 registers. They were chosen by counting
//! registers and instructions, not by timing.

use crate::cpu::variant::{Isa, Tile, Variant};
use crate::ir::record::PANEL;
use crate::ir::signature::{Mode, Signature};

/// The rows that a tile may have, and the most vectors of sums.
pub(super) const LIMITS: (&[usize], usize) = (&[1, 2, 3, 4, 6], 24);

/// The defaults before `#[tiling]`, each with the most rows that it serves.
pub(super) fn preferred(signature: &Signature, isa: Isa) -> Vec<(usize, Variant)> {
    let variant = |m, expanded, depth| Variant { tile: Tile { isa, m, n: PANEL, expanded }, depth };
    // An expanded K block takes 16 KiB, which leaves room in the smallest first-level cache.
    let (direct_rows, rows, depth) = match (signature.mode(), isa) {
        (Mode::F32, _) => (4, 4, 256),
        (Mode::Quantized, Isa::Neon) => (4, 4, 512),
        (Mode::Quantized, _) => (4, 4, 1024),
        // These modes have integer sums beside the results.
        (Mode::I16 { .. }, _) => (2, 2, 512),
        (Mode::I8 { .. }, _) => (2, 2, 1024),
    };
    // Looking codes up costs so much that expanding pays at once.
    let few = if signature.numerics().decoding.is_stored() { 2 * direct_rows } else { direct_rows };
    vec![
        (1, variant(1, false, 4096)),
        (2, variant(2, false, 4096)),
        (few, variant(direct_rows, false, 4096)),
        (usize::MAX, variant(rows, true, depth)),
    ]
}
