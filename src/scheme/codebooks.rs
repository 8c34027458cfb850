//! The codes that a record's codebook indices or states stand for.

use nibblesmith_dsl::ir::numerics::{Decoding, QUAD};
use nibblesmith_dsl::ir::record::RecordLayout;

use super::moves::{Moves, look_up};

/// Fills in some bits of a record's codes from its indices. Look-ups are dear and layouts store
/// most indices as they are, so readers leave the codes out, and a packer asks for the bits it needs.
pub(crate) struct CodeLookups {
    lookups: Vec<Lookup>,
    /// From the entries of all look-ups to the codes.
    codes: Moves,
    /// The words that those entries take.
    pub scratch_words: usize,
    /// In their place, the layout of records whose codes are computed.
    computed: Option<RecordLayout>,
}

/// Some quads of each row of a codebook, as many as fit one word.
struct Lookup {
    table: Vec<u32>,
    /// The first of the record's words that hold the indices, and their number.
    first: usize,
    count: usize,
}

impl CodeLookups {
    /// For the codebooks that have one of the `wanted` bits of a code.
    pub fn new(layout: &RecordLayout, wanted: u32) -> Self {
        let mut all =
            Self { lookups: Vec::new(), codes: Moves::default(), scratch_words: 0, computed: None };
        let codebooks = match &layout.numerics().decoding {
            Decoding::Computed(_) if wanted != 0 => {
                return Self { computed: Some(layout.clone()), ..all };
            }
            Decoding::Stored | Decoding::Computed(_) => return all,
            Decoding::Codebooks(codebooks) => codebooks,
        };
        let (mut quads, mut code_bit) = (vec![Vec::new(); layout.numerics().block / QUAD], 0);
        for (codebook, part) in codebooks.iter().zip(&layout.indices) {
            let (width, row_quads) = (codebook.width, codebook.dimension / QUAD);
            let (mask, per_word) = (((1 << width) - 1) << code_bit, 8 / width as usize);
            let count = quads.len() / row_quads;
            for first_quad in (0..row_quads).step_by(per_word).filter(|_| mask & wanted != 0) {
                let own = first_quad..row_quads.min(first_quad + per_word);
                let entry = |row: &[u8]| {
                    let quads = row.as_chunks().0[own.clone()].iter();
                    quads.rfold(0, |later, quad| later << width | u32::from_le_bytes(*quad))
                };
                let table = codebook.entries.chunks(codebook.dimension).map(entry).collect();
                all.lookups.push(Lookup { table, first: part.first, count });
                for (word, row) in (all.scratch_words..).zip(quads.chunks_mut(row_quads)) {
                    for (from, quad) in (0..).step_by(width as usize).zip(&mut row[own.clone()]) {
                        quad.push((word, from, code_bit, mask * 0x0101_0101));
                    }
                }
                all.scratch_words += count;
            }
            code_bit += width;
        }
        for (quad, moves) in quads.into_iter().enumerate().filter(|(_, moves)| !moves.is_empty()) {
            all.codes.target(quad, 0);
            moves
                .into_iter()
                .for_each(|(word, from, to, mask)| all.codes.add(word, from, to, mask));
        }
        all
    }

    /// Whether there is nothing to fill in.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lookups.is_empty() && self.computed.is_none()
    }

    /// Writes the codes of the records in the first `rows` lanes, and zeros in the other lanes.
    pub fn run<const LANES: usize>(
        &self,
        rows: usize,
        words: &mut [[u32; LANES]],
        scratch: &mut [[u32; LANES]],
    ) {
        if let Some(layout) = &self.computed {
            return (0..rows).for_each(|lane| layout.compute_codes(words, lane));
        }
        let mut done = 0;
        for Lookup { table, first, count } in &self.lookups {
            look_up(table, &words[*first..][..*count], &mut scratch[done..]);
            done += count;
        }
        if rows < LANES {
            scratch[..done].iter_mut().for_each(|entries| entries[rows..].fill(0));
        }
        self.codes.write(scratch, words);
    }
}
