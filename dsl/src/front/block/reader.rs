//! The steps that turn a block into its record. The derive spells them in Rust.

use std::collections::BTreeMap;

use crate::front::formula::scope::Bit;
use crate::ir::numerics::FloatFormat;
pub use crate::ir::types::Number;

/// The bytes that one [`Move`] loads. A shorter block is padded to this length.
pub const LOAD_BYTES: usize = 4;

/// Writes every word of a record once.
pub struct Reader {
    /// What it reads: a block with the header of its row after it, or a record's plain floats.
    pub bytes: usize,
    /// The length of the record, without its codebook indices.
    pub words: usize,
    /// What gives the codes.
    pub codes: CodeReader,
    /// The words, sorted by how they are calculated.
    pub batches: Vec<Batch>,
}

/// How a block yields its codes.
pub enum CodeReader {
    /// A batch gathers their bits.
    Stored,
    /// These append bytes to the block, from which a batch then gathers them.
    Digits(Vec<Expansion>),
    /// They are rows of these tables.
    Codebooks(Vec<CodebookReader>),
}

/// Looks up one codebook. The codes are the OR of the rows of all codebooks.
pub struct CodebookReader {
    /// The index of each run of weights.
    pub indices: Vec<Gather>,
    /// The word of the record that takes the first index, if there is room for them.
    pub first_word: usize,
    /// Weights in a run.
    pub dimension: usize,
    /// For each index, a byte for each weight, with the entry at its place in the code.
    pub rows: Vec<u8>,
}

/// Appends a byte for each weight, with its digit of a field that it shares with others.
pub struct Expansion {
    /// For each value of a shared field, the digit in each place.
    pub rows: Vec<Vec<u8>>,
    /// The shared fields.
    pub shared: Vec<Gather>,
    /// For each weight, which of them it reads, and which place.
    pub digits: Vec<(usize, usize)>,
}

/// Words that differ only in where their inputs lie.
pub struct Batch {
    /// Gives an integer, stored in two's complement, or a float, stored as its bits.
    pub calculation: Calculation,
    /// At least one. Each has the same number of inputs.
    pub words: Vec<Word>,
}

/// One word of the record.
pub struct Word {
    /// Its place in the record.
    pub index: usize,
    /// What the calculation reads.
    pub inputs: Vec<Gather>,
}

/// Up to 32 bits from anywhere in the block: the OR of the moves, XOR `flip`.
pub struct Gather {
    /// Their masks do not overlap.
    pub moves: Vec<Move>,
    /// The bits that are inverted, or always set.
    pub flip: u32,
}

/// Bits that travel the same distance: `load(byte) >> shift & mask`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Move {
    /// Where a little-endian `u32` is loaded.
    pub byte: usize,
    /// To the right, or if negative, to the left.
    pub shift: i32,
    /// The bits that are kept.
    pub mask: u32,
}

/// Arithmetic in `i64` and `f32`, which is known not to overflow or panic on any input.
pub enum Calculation {
    /// The only input as it is. Never part of a larger calculation.
    Copy {
        /// The bits to invert.
        flip: u32,
    },
    /// A number.
    Constant(Number),
    /// An input as an unsigned integer.
    Unsigned {
        /// Which input.
        input: usize,
    },
    /// An input in two's complement.
    Signed {
        /// Which input.
        input: usize,
        /// Its bits.
        width: u32,
    },
    /// An input as a float.
    Float {
        /// Which input.
        input: usize,
        /// Its format.
        format: FloatFormat,
    },
    /// An entry of a table.
    Lookup {
        /// The inputs whose bits make up the index, lowest first, each with its width.
        inputs: Vec<(usize, u32)>,
        /// All integers, or all floats.
        table: Vec<Number>,
    },
    /// An integer as a float.
    ToFloat(Box<Self>),
    /// The opposite.
    Negate(Box<Self>),
    /// An operation on two integers or two floats.
    Arithmetic(Arithmetic, Box<[Self; 2]>),
    /// The second if the first is not zero, otherwise the third.
    Select(Box<[Self; 3]>),
}

/// The operations that are left for run time.
#[derive(Clone, Copy)]
pub enum Arithmetic {
    /// `+`
    Add,
    /// `-`
    Subtract,
    /// `*`
    Multiply,
    /// `/`, on floats only.
    Divide,
}

impl Reader {
    pub(super) fn new(bytes: usize, words: usize, batches: Vec<Batch>) -> Self {
        Self { bytes, words, codes: CodeReader::Stored, batches }
    }
}

impl Calculation {
    /// Whether the result is a float.
    pub fn is_float(&self) -> bool {
        match self {
            Self::Copy { .. } | Self::Unsigned { .. } | Self::Signed { .. } => false,
            Self::Float { .. } | Self::ToFloat(_) => true,
            Self::Constant(value) => matches!(value, Number::Float(_)),
            Self::Lookup { table, .. } => matches!(table[0], Number::Float(_)),
            Self::Negate(inner) => inner.is_float(),
            Self::Arithmetic(_, operands) => operands[0].is_float(),
            Self::Select(parts) => parts[1].is_float(),
        }
    }
}

impl Gather {
    pub(super) fn new(bits: &[Bit], block_bytes: usize) -> Self {
        let (mut by_distance, mut flip) = (BTreeMap::<isize, Vec<Move>>::new(), 0);
        for (place, &bit) in bits.iter().enumerate() {
            let (Bit::Constant(is_flipped) | Bit::Stored { inverted: is_flipped, .. }) = bit;
            flip |= u32::from(is_flipped) << place;
            let Bit::Stored { at, .. } = bit else { continue };
            let moves = by_distance.entry(at as isize - place as isize).or_default();
            match moves.last_mut() {
                Some(last) if at / 8 < last.byte + LOAD_BYTES => last.mask |= 1 << place,
                _ => {
                    let byte = (at / 8).min(block_bytes.saturating_sub(LOAD_BYTES));
                    let shift = (at - 8 * byte) as i32 - place as i32;
                    moves.push(Move { byte, shift, mask: 1 << place });
                }
            }
        }
        Self { moves: by_distance.into_values().flatten().collect(), flip }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn moves(sources: impl Iterator<Item = Option<usize>>, block_bytes: usize) -> Vec<Move> {
        let bit = |at: Option<usize>| {
            at.map_or(Bit::Constant(false), |at| Bit::Stored { at, inverted: false })
        };
        Gather::new(&sources.map(bit).collect::<Vec<_>>(), block_bytes).moves
    }

    #[test]
    fn the_high_nibbles_of_four_bytes_take_one_move() {
        let nibbles = (0..32).map(|place| (place % 8 < 4).then_some(20 + place));
        assert_eq!(moves(nibbles, 18), [Move { byte: 2, shift: 4, mask: 0x0f0f_0f0f }]);
    }

    #[test]
    fn bits_that_span_five_bytes_take_two_loads_within_the_block() {
        assert_eq!(
            moves((4..36).map(Some), 5),
            [
                Move { byte: 0, shift: 4, mask: 0x0fff_ffff },
                Move { byte: 1, shift: -4, mask: 0xf000_0000 }
            ]
        );
    }
}
