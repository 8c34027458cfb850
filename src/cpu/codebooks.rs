//! Packing and unpacking the indices of weights whose decoding is by codebooks. The layout of any
//! other decoding has no look-ups.

use nibblesmith_dsl::cpu::panel::{Lookup, PanelField};
use nibblesmith_dsl::ir::record::Words;

use crate::scheme::moves::Moves;

/// Adds one `value` of `field`, which holds part of the index of one of `lookups`, to the last target
/// of `moves`, from bit `to` on. That index is a record's indices joined.
pub(super) fn add_index(
    lookups: &[Lookup],
    field: &PanelField,
    value: usize,
    to: u32,
    moves: &mut Moves,
) {
    for lookup in lookups {
        let Some(byte) = lookup.fields.iter().position(|own| own.part == field.part) else {
            continue;
        };
        let (lowest, mut end) = (8 * byte as u32, lookup.tables[0].len().ilog2());
        for &(part, start) in lookup.sources.iter().rev() {
            let bits = start.max(lowest)..end.min(lowest + field.bits as u32);
            if !bits.is_empty() {
                let word = part.first + value * lookup.dimension / part.group;
                moves.add_bits(
                    word,
                    bits.start - start,
                    to + bits.start - lowest,
                    bits.len() as u32,
                );
            }
            end = start;
        }
    }
}

/// One word of the row of entries for the weights from `first` on, from the indices in lane 0.
pub(super) fn look_up(lookup: &Lookup, words: &[Words], first: usize, word: usize) -> u32 {
    let bytes =
        lookup.fields.iter().map(|field| words[field.part.first + first / lookup.dimension][0]);
    let index = bytes.rfold(0, |high, byte| high << 8 | byte) as usize;
    // As in the kernels, bits that no index has are ignored.
    lookup.tables[word][index & (lookup.tables[word].len() - 1)]
}
