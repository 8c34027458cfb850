//! How codebooks are stored. A look-up is the dearest part of decoding, so there are as few as
//! the size allows: a codebook that its index would shorten by at most a sixth, such as one of signs or
//! of pairs, is stored as plain bits, and a codebook that only adds the same to a whole row of its
//! neighbour joins that one.

use std::ops::Range;

use super::field::{Coding, Fields, PanelField};
use super::slice::{CodeSlice, Source, place_codes};
use crate::ir::numerics::{Codebook, Decoding, Numerics, QUAD, codebook};
use crate::ir::record::{Part, RecordLayout};

/// The widest index of joined codebooks. Its table fills half of a first-level cache.
const MAX_INDEX_BITS: u32 = 12;

/// Codebooks that are stored as one index.
#[derive(Clone, Debug)]
pub struct Lookup {
    /// The indices that it is made of in a record, each with its lowest bit in this one.
    pub sources: Vec<(Part, u32)>,
    /// The index's lowest byte, then the rest if there is any. Their words follow the record's.
    pub fields: Vec<PanelField>,
    /// Weights that share an index.
    pub dimension: usize,
    /// For each word that a row of entries takes, that word of every row.
    pub tables: Vec<Vec<u32>>,
    /// The slices of each quad of a row. Their lines are those words.
    pub quads: Vec<Vec<CodeSlice>>,
}

/// Neighbouring bits of the codes that are stored in the same way.
pub(super) struct Bits {
    pub in_code: Range<u32>,
    /// The codebooks that are looked up for them; none if they are stored as they are.
    pub codebooks: Range<usize>,
}

/// Cuts the codes of `numerics` up, from the lowest bit.
pub(super) fn divide_codes(numerics: &Numerics) -> Vec<Bits> {
    match &numerics.decoding {
        Decoding::Stored => vec![Bits { in_code: 0..numerics.code_bits, codebooks: 0..0 }],
        Decoding::Codebooks(codebooks) => divide_codebooks(codebooks),
        Decoding::Computed(_) => Vec::new(),
    }
}

fn divide_codebooks(codebooks: &[Codebook]) -> Vec<Bits> {
    let (mut all, mut code_bit) = (Vec::<Bits>::new(), 0);
    for (index, codebook) in codebooks.iter().enumerate() {
        let stored_bits: u32 = field_widths(codebook.index_bits).sum();
        let is_plain = !codebook.saves(stored_bits);
        let end = code_bit + codebook.width;
        match all.last_mut() {
            Some(last) if is_plain && last.codebooks.is_empty() => last.in_code.end = end,
            Some(last)
                if !is_plain
                    && !last.codebooks.is_empty()
                    && join(&codebooks[last.codebooks.start..=index]) =>
            {
                (last.in_code.end, last.codebooks.end) = (end, index + 1);
            }
            _ => {
                let codebooks = index..index + usize::from(!is_plain);
                all.push(Bits { in_code: code_bit..end, codebooks });
            }
        }
        code_bit = end;
    }
    all
}

/// Whether one index can serve all of `codebooks`, at no more than a bit for 8 weights.
fn join(codebooks: &[Codebook]) -> bool {
    let dimension = codebooks.iter().map(|codebook| codebook.dimension).min().unwrap_or(QUAD);
    let nests = |codebook: &Codebook| {
        let is_uniform = |row: &[u8]| row.iter().all(|entry| *entry == row[0]);
        codebook.dimension == dimension
            || codebook.dimension.is_multiple_of(dimension)
                && 8 * codebook.index_bits as usize <= dimension
                && codebook.entries.chunks(codebook.dimension).all(is_uniform)
    };
    codebooks.iter().map(|codebook| codebook.index_bits).sum::<u32>() <= MAX_INDEX_BITS
        && codebooks.iter().all(nests)
}

/// The widths of the fields that hold an index.
fn field_widths(index_bits: u32) -> impl Iterator<Item = u32> {
    let parts = [index_bits.min(8), index_bits.saturating_sub(8)];
    parts.into_iter().filter(|bits| *bits > 0).map(u32::next_power_of_two)
}

impl Lookup {
    /// Takes room for its indices in `fields`, and after the first `words` of a record.
    pub(super) fn new(
        record: &RecordLayout,
        bits: &Bits,
        fields: &mut Fields,
        words: &mut usize,
    ) -> Self {
        let codebooks = &record.numerics().decoding.codebooks()[bits.codebooks.clone()];
        let dimension = codebooks.iter().map(|codebook| codebook.dimension).min().unwrap_or(QUAD);
        let mut index_bits = 0;
        let mut sources = Vec::new();
        for (codebook, &part) in codebooks.iter().zip(&record.indices[bits.codebooks.clone()]) {
            sources.push((part, index_bits));
            index_bits += codebook.index_bits;
        }
        let mut field = |width: u32| {
            let part = Part { first: *words, group: dimension };
            *words += fields.block / dimension;
            fields.add(part, width as usize, Coding::Unsigned, 1)
        };
        let fields = field_widths(index_bits).map(&mut field).collect();

        let (lines, mut quads) = place_codes(dimension / QUAD, bits.in_code.len() as u32);
        for slice in quads.iter_mut().flatten() {
            slice.code_bit += bits.in_code.start;
            // A lone quad lies where the code has it, and so needs no shift.
            if dimension == QUAD {
                slice.stored_bit = slice.code_bit;
            }
        }
        let mut tables = vec![vec![0; 1 << index_bits]; lines];
        for (quad, slices) in quads.iter().enumerate() {
            for slice in slices {
                for (index, word) in (0..).zip(&mut tables[slice.line()]) {
                    *word |= slice.store(entries(codebooks, index, quad) << bits.in_code.start);
                }
            }
        }
        Self { sources, fields, dimension, tables, quads }
    }

    /// The slices that it gives to one quad of a step, if it is the layout's `lookup`.
    pub(super) fn slices(&self, lookup: usize, quad: usize) -> impl Iterator<Item = CodeSlice> {
        let index = quad / self.quads.len();
        self.quads[quad % self.quads.len()].iter().map(move |slice| CodeSlice {
            source: Source::Table { lookup, index, word: slice.line() },
            ..*slice
        })
    }
}

/// One quad of the entries that a joined `index` stands for.
fn entries(codebooks: &[Codebook], mut index: u32, quad: usize) -> u32 {
    let indices = codebooks.iter().map(|codebook| {
        let own = index & ((1 << codebook.index_bits) - 1);
        index >>= codebook.index_bits;
        own
    });
    codebook::quad(codebooks, QUAD * quad, indices)
}
