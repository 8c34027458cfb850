//! How codebooks are stored. A look-up is the dearest part of decoding, so there are as few as
//! the size allows: a book that its index would not shorten, such as one of signs, is stored as
//! plain bits, and a book that only adds the same to a whole row of its neighbour joins that one.

use std::ops::Range;

use super::field::{Coding, Field, Fields};
use super::piece::{Piece, Source, place_codes};
use crate::numerics::{Book, Numerics, QUAD};
use crate::record::{Part, RecordLayout};

/// The widest index of joined books. Its table fills half of a first-level cache.
const MAX_INDEX_BITS: u32 = 12;

/// Codebooks that are stored as one index.
#[derive(Clone, Debug)]
pub struct Lookup {
    /// The indices that it is made of in a record, each with its lowest bit in this one.
    pub sources: Vec<(Part, u32)>,
    /// The index's lowest byte, then the rest if there is any. Their words follow the record's.
    pub fields: Vec<Field>,
    /// Weights that share an index.
    pub dimension: usize,
    /// For each word that a row of entries takes, that word of every row.
    pub tables: Vec<Vec<u32>>,
    /// The pieces of each quad of a row. Their lines are those words.
    pub quads: Vec<Vec<Piece>>,
}

/// Neighbouring bits of the codes that are stored in the same way.
pub(super) struct Bits {
    pub in_code: Range<u32>,
    /// The books that are looked up for them; none if they are stored as they are.
    pub books: Range<usize>,
}

/// Cuts the codes of `numerics` up, from the lowest bit.
pub(super) fn divide_codes(numerics: &Numerics) -> Vec<Bits> {
    let books = &numerics.books;
    if books.is_empty() {
        return vec![Bits { in_code: 0..numerics.code_bits, books: 0..0 }];
    }
    let (mut all, mut code_bit) = (Vec::<Bits>::new(), 0);
    for (index, book) in books.iter().enumerate() {
        let stored_bits: u32 = field_widths(book.index_bits).sum();
        let is_plain = book.width * book.dimension as u32 <= stored_bits;
        let end = code_bit + book.width;
        match all.last_mut() {
            Some(last) if is_plain && last.books.is_empty() => last.in_code.end = end,
            Some(last)
                if !is_plain
                    && !last.books.is_empty()
                    && join(&books[last.books.start..=index]) =>
            {
                (last.in_code.end, last.books.end) = (end, index + 1);
            }
            _ => {
                let books = index..index + usize::from(!is_plain);
                all.push(Bits { in_code: code_bit..end, books });
            }
        }
        code_bit = end;
    }
    all
}

/// Whether one index can serve all of `books`, at no more than a bit for 8 weights.
fn join(books: &[Book]) -> bool {
    let dimension = books.iter().map(|book| book.dimension).min().unwrap_or(QUAD);
    let nests = |book: &Book| {
        let is_uniform = |row: &[u8]| row.iter().all(|entry| *entry == row[0]);
        book.dimension == dimension
            || book.dimension.is_multiple_of(dimension)
                && 8 * book.index_bits as usize <= dimension
                && book.entries.chunks(book.dimension).all(is_uniform)
    };
    books.iter().map(|book| book.index_bits).sum::<u32>() <= MAX_INDEX_BITS
        && books.iter().all(nests)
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
        let books = &record.numerics().books[bits.books.clone()];
        let dimension = books.iter().map(|book| book.dimension).min().unwrap_or(QUAD);
        let mut index_bits = 0;
        let mut sources = Vec::new();
        for (book, &part) in books.iter().zip(&record.books[bits.books.clone()]) {
            sources.push((part, index_bits));
            index_bits += book.index_bits;
        }
        let mut field = |width: u32| {
            let part = Part { first: *words, group: dimension };
            *words += fields.block / dimension;
            fields.add(part, width as usize, Coding::Unsigned, 1)
        };
        let fields = field_widths(index_bits).map(&mut field).collect();

        let (lines, mut quads) = place_codes(dimension / QUAD, bits.in_code.len() as u32);
        for piece in quads.iter_mut().flatten() {
            piece.code_bit += bits.in_code.start;
            // A lone quad lies where the code has it, and so needs no shift.
            if dimension == QUAD {
                piece.stored_bit = piece.code_bit;
            }
        }
        let mut tables = vec![vec![0; 1 << index_bits]; lines];
        for (quad, pieces) in quads.iter().enumerate() {
            for piece in pieces {
                for (index, word) in (0..).zip(&mut tables[piece.line()]) {
                    *word |= piece.store(entries(books, index, quad) << bits.in_code.start);
                }
            }
        }
        Self { sources, fields, dimension, tables, quads }
    }

    /// The pieces that it gives to one quad of a step, if it is the layout's `lookup`.
    pub(super) fn pieces(&self, lookup: usize, quad: usize) -> impl Iterator<Item = Piece> {
        let index = quad / self.quads.len();
        self.quads[quad % self.quads.len()].iter().map(move |piece| Piece {
            source: Source::Table { lookup, index, word: piece.line() },
            ..*piece
        })
    }
}

/// One quad of the entries that a joined `index` stands for.
fn entries(books: &[Book], mut index: u32, quad: usize) -> u32 {
    let (mut codes, mut code_bit) = (0, 0);
    for book in books {
        let row = book.row(index & ((1 << book.index_bits) - 1));
        codes |= u32::from_le_bytes(row.as_chunks().0[quad]) << code_bit;
        (index, code_bit) = (index >> book.index_bits, code_bit + book.width);
    }
    codes
}
