//! Vector codebooks: one index stands for some bits of several consecutive codes.

use super::{Numerics, QUAD};

/// A table whose rows are bits of consecutive codes. A code is the entries of all books, side by
/// side. Signs, whether stored or completed by parity, are a book like the grid that they negate.
#[derive(Clone, Debug, PartialEq)]
pub struct Book {
    /// Weights that share an index: a multiple of 4 that divides the block.
    pub dimension: usize,
    /// Width of an index, 1 to 12.
    pub index_bits: u32,
    /// Width of an entry. The first book has a code's lowest bits, and all together have all.
    pub width: u32,
    /// A row of `dimension` entries for each index.
    pub entries: Vec<u8>,
}

impl Book {
    /// The entries that `index` stands for.
    pub fn row(&self, index: u32) -> &[u8] {
        &self.entries[index as usize * self.dimension..][..self.dimension]
    }

    pub(super) fn validate(numerics: &Numerics) -> Result<(), String> {
        let is_whole = |book: &Self| {
            book.dimension.is_multiple_of(QUAD)
                && numerics.block.is_multiple_of(book.dimension)
                && (1..=12).contains(&book.index_bits)
                && (1..=8).contains(&book.width)
                && book.entries.len() == book.dimension << book.index_bits
                && book.entries.iter().all(|&entry| u32::from(entry) >> book.width == 0)
        };
        let books = &numerics.books;
        let width = || books.iter().map(|book| book.width).sum::<u32>();
        if books.is_empty() || books.iter().all(is_whole) && width() == numerics.code_bits {
            return Ok(());
        }
        Err("codebooks have a row for each index, and make up the code".into())
    }
}
