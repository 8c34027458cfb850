//! A scheme as its quantizer sees it: what can be chosen, and where the bits of each choice go.
//!
//! It is data rather than generated code, so that one quantizer serves every scheme.

mod bytes;
mod group;

use super::numerics::{Codebook, Computed, FloatFormat};

/// The plain floats in a record, and so the blocks that their reader takes at a time.
pub const PLAIN_RECORD: usize = 32;

/// `w = scale * (level - zero) + offset`, in terms of the choices that a block stores.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoding {
    /// Weights in a block.
    pub block: usize,
    /// Bytes in a block, with the header of its row after it.
    pub block_bytes: usize,
    /// How many of them are the header's.
    pub header_bytes: usize,
    /// The words of a block in which every pattern is 0. The bytes of digits follow the block's.
    pub blank: Vec<u32>,
    /// The levels that may be written, with their codes.
    pub levels: Table,
    /// For each four weights, where their codes go from the four bytes of a word. With a computed
    /// codebook: where each index goes, and the signs that follow it in the word.
    pub codes: Vec<Vec<Move>>,
    /// What becomes of the codes.
    pub writer: CodeWriter,
    /// The sets of values that slots choose from.
    pub values: Vec<Values>,
    /// Every factor of the scale, the zero and the offset. No two share a bit.
    pub parameters: Vec<Parameter>,
    /// The scale.
    pub scale: Term,
    /// The parameter that is the zero.
    pub zero: Option<usize>,
    /// The terms of the offset.
    pub offset: Vec<Term>,
}

/// How a block gets its codes.
#[derive(Clone, Debug, PartialEq)]
pub enum CodeWriter {
    /// They go into its bits.
    Stored,
    /// They go into its bits through exclusive ors, and must have these parities.
    WithParities(Vec<Parity>),
    /// They go into bytes after it, and from there into fields that several weights share.
    Digits(Vec<Digits>),
    /// Indices into these codebooks are written in their place. The floats are each code's level.
    Codebooks(Vec<CodebookWriter>, Vec<f32>),
    /// So are indices that are hashed.
    Computed(IndexWriter, Vec<f32>),
}

/// A codebook that is computed from its indices.
#[derive(Clone, Debug, PartialEq)]
pub struct IndexWriter {
    /// From an index to its codes.
    pub computed: Computed,
    /// The bits that neighbouring indices have in common.
    pub shared_bits: u32,
    /// How many indices do.
    pub sharing: usize,
}

/// Bits of several codes that the block has one bit too few for.
#[derive(Clone, Debug, PartialEq)]
pub struct Parity {
    /// Each weight, and the bits of its code that count.
    pub masks: Vec<(usize, u32)>,
    /// What their number of ones leaves when it is divided by 2.
    pub remainder: u32,
}

/// Finite values in rising order, each with the bit pattern that stands for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    /// The values.
    pub values: Vec<f32>,
    /// Their patterns.
    pub patterns: Vec<u32>,
}

/// What a slot can hold.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    /// The listed values.
    Table(Table),
    /// Any finite float of this format.
    Float(FloatFormat),
    /// One divided by such a float.
    Reciprocal(FloatFormat),
    /// The integers from the first to the second, in two's complement.
    Integer(i32, i32),
}

/// A factor with a value for each group.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// Weights in a group.
    pub group: usize,
    /// Its stored values. Usually each group has its own.
    pub slots: Vec<Slot>,
}

/// One stored value of a parameter.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    /// The groups that read it.
    pub groups: Vec<usize>,
    /// Which of the encoding's sets of values it chooses from.
    pub values: usize,
    /// Where its pattern goes.
    pub moves: Vec<Move>,
}

/// A constant times parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct Term {
    /// The constant.
    pub constant: f32,
    /// The parameters, each at most once.
    pub parameters: Vec<usize>,
}

/// Bits of a pattern that travel together: `block[word] ^= pattern << left >> right & mask`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    /// The little-endian `u32` of the block that they go to.
    pub word: usize,
    /// Their distance to the left.
    pub left: u32,
    /// Their distance to the right.
    pub right: u32,
    /// Their places in that word.
    pub mask: u32,
}

/// A codebook, and where its indices lie.
#[derive(Clone, Debug, PartialEq)]
pub struct CodebookWriter {
    /// Its rows.
    pub codebook: Codebook,
    /// For each run of weights, where its index goes.
    pub indices: Vec<Vec<Move>>,
}

/// The digits that one table gives.
#[derive(Clone, Debug, PartialEq)]
pub struct Digits {
    /// The pattern for each combination of digits, read as a number.
    pub patterns: Vec<u32>,
    /// The fields that hold them.
    pub shared: Vec<Shared>,
}

/// A field that holds several digits.
#[derive(Clone, Debug, PartialEq)]
pub struct Shared {
    /// The byte that has each digit, and what its place counts for.
    pub digits: Vec<(usize, u32)>,
    /// Where its pattern goes.
    pub moves: Vec<Move>,
}

impl Table {
    /// Leaves out what is not finite, and keeps the first pattern of each value.
    pub fn new(entries: impl IntoIterator<Item = (f32, u32)>) -> Self {
        let mut entries: Vec<_> = entries.into_iter().filter(|entry| entry.0.is_finite()).collect();
        // Adding 0.0 makes the two zeros one.
        entries.sort_by(|a, b| (a.0 + 0.0).total_cmp(&(b.0 + 0.0)));
        entries.dedup_by_key(|entry| entry.0);
        let (values, patterns) = entries.into_iter().unzip();
        Self { values, patterns }
    }
}
