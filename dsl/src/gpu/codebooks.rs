//! Codebooks as one table of words, from which a shift and a mask take the entries of a quad.

use crate::ir::numerics::{Codebook, QUAD};

/// Where one codebook lies in the table. Its rows follow one another, quad by quad.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    /// The codebook's first word.
    pub first: usize,
    /// The bits from one quad to the next, in each byte of a word.
    pub pitch: usize,
    /// The lowest bit of its entries in a code.
    pub code_bit: u32,
}

/// The table of `codebooks`, and where each lies in it. Entries make up *stored* codes, in which
/// the bits of `flip` are inverted.
pub fn table(codebooks: &[Codebook], flip: u8) -> (Vec<u32>, Vec<Placement>) {
    let (mut words, mut placements, mut code_bit) = (Vec::new(), Vec::new(), 0);
    for codebook in codebooks {
        let pitch = codebook.width.next_power_of_two() as usize;
        placements.push(Placement { first: words.len(), pitch, code_bit });
        let flip = (u32::from(flip) >> code_bit) % (1 << codebook.width) * 0x0101_0101;
        for quads in codebook.entries.as_chunks::<QUAD>().0.chunks(8 / pitch) {
            let stored = quads.iter().map(|quad| u32::from_le_bytes(*quad) ^ flip);
            words.push(stored.rfold(0, |word, quad| word << pitch | quad));
        }
        code_bit += codebook.width;
    }
    (words, placements)
}
