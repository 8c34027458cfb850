//! Codebooks as one table of words, from which a shift and a mask take the entries of a quad.

use super::layout::Layout;
use crate::ir::numerics::QUAD;

/// Where one codebook lies in the table. Its rows follow one another, quad by quad.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shelf {
    /// Its first word.
    pub first: usize,
    /// The bits from one quad to the next, in each byte of a word.
    pub pitch: usize,
    /// The lowest bit of its entries in a code.
    pub code_bit: u32,
}

/// The table of `layout`, with a shelf for each of its codebooks. Entries make up *stored* codes.
pub fn table(layout: &Layout) -> (Vec<u32>, Vec<Shelf>) {
    let (mut words, mut shelves, mut code_bit) = (Vec::new(), Vec::new(), 0);
    for codebook in layout.codebooks() {
        let pitch = codebook.width.next_power_of_two() as usize;
        shelves.push(Shelf { first: words.len(), pitch, code_bit });
        let flip =
            (u32::from(layout.levels.flip) >> code_bit) % (1 << codebook.width) * 0x0101_0101;
        for quads in codebook.entries.as_chunks::<QUAD>().0.chunks(8 / pitch) {
            let stored = quads.iter().map(|quad| u32::from_le_bytes(*quad) ^ flip);
            words.push(stored.rfold(0, |word, quad| word << pitch | quad));
        }
        code_bit += codebook.width;
    }
    (words, shelves)
}

/// The table in whole vectors. A WGSL shard starts with it, since a shader has no fast constants of
/// that size.
pub fn header(layout: &Layout) -> Vec<u8> {
    let mut words = table(layout).0;
    words.resize(words.len().next_multiple_of(4), 0);
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}
