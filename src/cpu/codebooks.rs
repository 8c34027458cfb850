//! Packing and unpacking the indices of weights whose decoding is by codebooks. The layout of any
//! other decoding has no look-ups.

use nibblesmith_dsl::cpu::panel::Lookup;
use nibblesmith_dsl::ir::record::{PANEL, Words};

/// Joins a record's indices into the words of the fields of `lookup`.
pub(super) fn join_indices(lookup: &Lookup, words: &mut [Words]) {
    for at in 0..lookup.fields[0].count {
        let mut joined = [0; PANEL];
        for &(part, bit) in &lookup.sources {
            let indices = words[part.first + at * lookup.dimension / part.group];
            joined.iter_mut().zip(indices).for_each(|(joined, index)| *joined |= index << bit);
        }
        for (byte, field) in lookup.fields.iter().enumerate() {
            words[field.part.first + at] = joined.map(|index| index >> (8 * byte));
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
