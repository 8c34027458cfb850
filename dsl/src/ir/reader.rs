//! The steps that turn a block into its record. They travel from the derive to the library as bytes.

use std::slice;

use super::numerics::FloatFormat;
use super::types::Number;
use super::wire::{Wire, structs};

/// The bytes that one [`Move`] loads. A shorter block is padded to this length.
pub const LOAD_BYTES: usize = 4;

/// Writes every word of a record once, but for the codes that codebook indices stand for.
pub struct Reader {
    /// What it reads: a block with the header of its row after it, or a record's plain floats.
    pub bytes: usize,
    /// The length of the record.
    pub words: usize,
    /// These append bytes to the block, from which a batch then gathers the codes.
    pub expansions: Vec<Expansion>,
    /// The words, sorted by how they are calculated.
    pub batches: Vec<Batch>,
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

/// Up to 32 bits from anywhere in the block: the XOR of the moves and `flip`.
pub struct Gather {
    /// Their masks overlap only where the formula has an exclusive or.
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
#[derive(Clone)]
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
    /// A reader of a block that has no digits.
    pub fn new(bytes: usize, words: usize, batches: Vec<Batch>) -> Self {
        Self { bytes, words, expansions: Vec::new(), batches }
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

impl Wire for Number {
    fn put(&self, bytes: &mut Vec<u8>) {
        match *self {
            Self::Integer(value) => (0u8, (value as u32, (value >> 32) as i32)).put(bytes),
            Self::Float(value) => (1u8, value).put(bytes),
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let integer = |(low, high): (u32, i32)| i128::from(high) << 32 | i128::from(low);
        match u8::take(bytes)? {
            0 => Wire::take(bytes).map(integer).map(Self::Integer),
            _ => Wire::take(bytes).map(Self::Float),
        }
    }
}

impl Wire for Calculation {
    fn put(&self, bytes: &mut Vec<u8>) {
        let with_operands = |case: u8, operands: &[Self], bytes: &mut Vec<u8>| {
            case.put(bytes);
            operands.iter().for_each(|operand| operand.put(bytes));
        };
        match self {
            Self::Copy { flip } => (0u8, *flip).put(bytes),
            Self::Constant(value) => (1u8, *value).put(bytes),
            Self::Unsigned { input } => (2u8, *input).put(bytes),
            Self::Signed { input, width } => (3u8, (*input, *width)).put(bytes),
            Self::Float { input, format } => (4u8, (*input, *format)).put(bytes),
            Self::Lookup { inputs, table } => (5u8, (inputs.clone(), table.clone())).put(bytes),
            Self::ToFloat(inner) => with_operands(6, slice::from_ref(inner), bytes),
            Self::Negate(inner) => with_operands(7, slice::from_ref(inner), bytes),
            Self::Select(parts) => with_operands(8, &parts[..], bytes),
            Self::Arithmetic(op, operands) => with_operands(9 + *op as u8, &operands[..], bytes),
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        use Arithmetic::{Add, Divide, Multiply, Subtract};

        Some(match u8::take(bytes)? {
            0 => Self::Copy { flip: Wire::take(bytes)? },
            1 => Self::Constant(Wire::take(bytes)?),
            2 => Self::Unsigned { input: Wire::take(bytes)? },
            3 => Self::Signed { input: Wire::take(bytes)?, width: Wire::take(bytes)? },
            4 => Self::Float { input: Wire::take(bytes)?, format: Wire::take(bytes)? },
            5 => Self::Lookup { inputs: Wire::take(bytes)?, table: Wire::take(bytes)? },
            6 => Self::ToFloat(Self::take(bytes)?.into()),
            7 => Self::Negate(Self::take(bytes)?.into()),
            8 => Self::Select([Self::take(bytes)?, Self::take(bytes)?, Self::take(bytes)?].into()),
            case => {
                let op = *[Add, Subtract, Multiply, Divide].get(usize::from(case) - 9)?;
                Self::Arithmetic(op, [Self::take(bytes)?, Self::take(bytes)?].into())
            }
        })
    }
}

structs! {
    Reader { bytes, words, expansions, batches }
    Expansion { rows, shared, digits }
    Batch { calculation, words }
    Word { index, inputs }
    Gather { moves, flip }
    Move { byte, shift, mask }
}
