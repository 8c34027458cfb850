//! Vector codebooks: one index stands for some bits of several consecutive codes.

use std::fmt::{self, Display};

use super::decoding::Index;
use super::{Numerics, QUAD};

/// A table whose rows are bits of consecutive codes. A code is the entries of all codebooks, side by
/// side. Signs, whether stored or completed by parity, are a codebook like the grid that they negate.
#[derive(Clone, Debug, PartialEq)]
pub struct Codebook {
    /// Weights that share an index: a multiple of 4 that divides the block.
    pub dimension: usize,
    /// Width of an index, 1 to 12.
    pub index_bits: u32,
    /// Width of an entry. The first codebook has a code's lowest bits, and all together have all.
    pub width: u32,
    /// A row of `dimension` entries for each index.
    pub entries: Vec<u8>,
}

impl Codebook {
    /// The entries that `index` stands for.
    pub fn row(&self, index: u32) -> &[u8] {
        &self.entries[index as usize * self.dimension..][..self.dimension]
    }

    /// Whether an index of `stored_bits` is shorter than its row by more than a sixth. If not, packed
    /// weights hold the entries, since a look-up is the dearest part of decoding.
    pub fn saves(&self, stored_bits: u32) -> bool {
        5 * self.width * self.dimension as u32 > 6 * stored_bits
    }

    pub(super) fn index(&self) -> Index {
        Index { weights: self.dimension, bits: self.index_bits }
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(4, ':');
        let dimension = parts.next()?.parse().ok()?;
        let (index_bits, width): (u32, u32) =
            (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        let entry = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        let entries = parts.next()?.as_bytes().chunks(if width > 4 { 2 } else { 1 }).map(entry);
        Some(Self { dimension, index_bits, width, entries: entries.collect::<Option<_>>()? })
    }
}

/// `dimension:index_bits:width:entries`, with one hexadecimal digit for an entry, or two if it
/// has over four bits.
impl Display for Codebook {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}:{}:", self.dimension, self.index_bits, self.width)?;
        let digits = self.width.div_ceil(4) as usize;
        self.entries.iter().try_for_each(|entry| write!(f, "{entry:0digits$x}"))
    }
}

/// The codes of the four weights from `first` on, given an index into each of `codebooks`.
pub fn quad(codebooks: &[Codebook], first: usize, indices: impl Iterator<Item = u32>) -> u32 {
    let (mut codes, mut code_bit) = (0, 0);
    for (codebook, index) in codebooks.iter().zip(indices) {
        let quads = codebook.row(index).as_chunks().0;
        codes |= u32::from_le_bytes(quads[first % codebook.dimension / QUAD]) << code_bit;
        code_bit += codebook.width;
    }
    codes
}

pub(super) fn validate(codebooks: &[Codebook], numerics: &Numerics) -> Result<(), String> {
    let is_whole = |codebook: &Codebook| {
        let Codebook { dimension, index_bits, width, entries } = codebook;
        dimension.is_multiple_of(QUAD)
            && numerics.block.is_multiple_of(*dimension)
            && (1..=12).contains(index_bits)
            && (1..=8).contains(width)
            && entries.len() == dimension << index_bits
            && entries.iter().all(|&entry| u32::from(entry) >> width == 0)
    };
    let width = || codebooks.iter().map(|codebook| codebook.width).sum::<u32>();
    if codebooks.iter().all(is_whole) && width() == numerics.code_bits {
        return Ok(());
    }
    Err("codebooks have a row for each index, and make up the code".into())
}
