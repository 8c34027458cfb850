//! Where packed weights lie on a GPU. One layout serves every back end, kernel and M.
//!
//! A panel is 16 rows, as one stream of *chunks* of 128 or 256 weights a row:
//!
//! ```text
//! fields   [word][row]       u32    scales, zeros and offsets: one bit string for each row
//! codes    [vector][row][4]  u32    16 bytes of a row are one load
//! ```
//!
//! A *slot* is 16 consecutive weights. Word `t` of the vectors holds quad `t` of every slot, a
//! code in each byte, the slots one after another from the lowest bit of the first vector up.
//! So a thread that loads whole vectors has a row to itself, and one that takes word `t` has just
//! what a matrix instruction wants of it.
//!
//! A row's last chunk stores only the vectors that it needs. Whatever is absent reads as zero.

use super::levels::Levels;
use crate::gcd;
use crate::numerics::{Factor, FloatFormat, Numerics, QUAD, Small};
use crate::panel::PANEL;
use crate::record::{FactorParts, Part, RecordLayout};
use crate::signature::{Mode, Signature};

/// The weights of a row whose quads share a place in the four words of the vectors.
pub const SLOT: usize = 4 * QUAD;

/// The bytes of one row's vector.
pub const VECTOR_BYTES: usize = 16;

/// The longest [`Layout::run`].
pub const MAX_RUN: usize = 2 * SLOT;

/// The layout of one kernel's weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// The numerics and the mode.
    pub signature: Signature,
    /// What the packer reads.
    pub record: RecordLayout,
    /// What the stored codes mean.
    pub levels: Levels,
    /// Weights in a chunk of a row.
    pub chunk: usize,
    /// Weights that share everything but the code, activations' scale included: 4, 8, 16 or 32.
    pub run: usize,
    /// The widest first, so that no value straddles two words.
    pub fields: Vec<Field>,
    /// The words of a row's fields in a chunk.
    pub field_words: usize,
}

/// One part of the formula. A chunk has a value for each group that overlaps it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Field {
    /// `scale_float`, `scale_small`, `zero`, `offset_float` or `offset_small`.
    pub name: &'static str,
    /// What its bits mean.
    pub encoding: Encoding,
    /// Its words in a record, and its group.
    pub part: Part,
    /// Where the chunk's first value starts in the row's bit string.
    pub first_bit: usize,
    /// The bits of a value: a power of two.
    pub width: usize,
    /// The values that a chunk has room for.
    pub count: usize,
}

/// How a [`Field`] holds its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// As bit patterns.
    Float(FloatFormat),
    /// As their distance from this least value.
    Above(i32),
}

/// Some bits of a slot's codes, the same in each byte of a word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    /// The vector that holds them.
    pub vector: usize,
    /// Their lowest bit in its bytes.
    pub stored_bit: usize,
    /// Their lowest bit in the code.
    pub code_bit: usize,
    /// How many.
    pub width: usize,
}

impl Layout {
    /// The layout with the shorter chunk, unless the longer saves memory.
    pub fn new(signature: &Signature) -> Self {
        let [short, long] = [128, 256].map(|chunk| Self::with_chunk(signature, chunk));
        if long.field_words < 2 * short.field_words { long } else { short }
    }

    fn with_chunk(signature: &Signature, chunk: usize) -> Self {
        let numerics = signature.numerics();
        let record = RecordLayout::new(numerics);
        let field = |name, encoding, width, part: Part| {
            let latest_start = part.group - gcd(part.group, chunk);
            let count = (latest_start + chunk).div_ceil(part.group);
            Field { name, encoding, part, first_bit: 0, width, count }
        };
        let small = |name, (small, part): (Small, Part)| {
            let bits = u32::BITS - small.max.abs_diff(small.min).leading_zeros();
            field(name, Encoding::Above(small.min), bits.next_power_of_two() as usize, part)
        };
        let factor = |[float_name, small_name]: [&'static str; 2], factor: Factor, parts| {
            let (format, FactorParts { float, small: part }) = (factor.float.format, parts);
            let float = field(float_name, Encoding::Float(format), 8 * format.bytes(), float);
            [float].into_iter().chain(factor.small.zip(part).map(|pair| small(small_name, pair)))
        };
        let mut fields: Vec<Field> =
            factor(["scale_float", "scale_small"], numerics.scale, record.scale).collect();
        fields.extend(numerics.zero.zip(record.zero).map(|pair| small("zero", pair)));
        if let Some((offset, parts)) = numerics.offset.zip(record.offset) {
            fields.extend(factor(["offset_float", "offset_small"], offset, parts));
        }
        fields.sort_by_key(|field| std::cmp::Reverse(field.width));
        let mut bits = 0;
        for field in &mut fields {
            field.first_bit = bits;
            bits += field.count * field.width;
        }
        let group = if let Mode::I8 { group } = signature.mode() { group } else { MAX_RUN };
        Self {
            signature: signature.clone(),
            levels: Levels::new(numerics),
            run: [numerics.grain(), group].into_iter().fold(MAX_RUN, gcd),
            field_words: bits.div_ceil(32),
            record,
            chunk,
            fields,
        }
    }

    /// The scheme's numerics.
    pub fn numerics(&self) -> &Numerics {
        self.signature.numerics()
    }

    /// Whether activations are quantized.
    pub fn is_integer(&self) -> bool {
        self.signature.mode() != Mode::F32
    }

    /// The vectors that hold the codes of a chunk's first `weights`.
    pub fn vectors(&self, weights: usize) -> usize {
        (weights.div_ceil(SLOT) * self.numerics().code_bits as usize).div_ceil(8)
    }

    /// Where a chunk's codes start.
    pub fn field_bytes(&self) -> usize {
        self.field_words * PANEL * 4
    }

    /// The size of a whole chunk of a panel.
    pub fn chunk_bytes(&self) -> usize {
        self.field_bytes() + self.vectors(self.chunk) * PANEL * VECTOR_BYTES
    }

    /// The size of a panel with rows of `k` weights. It is a multiple of 64.
    pub fn panel_bytes(&self, k: usize) -> u64 {
        let last = match k % self.chunk {
            0 => 0,
            rest => self.field_bytes() + self.vectors(rest) * PANEL * VECTOR_BYTES,
        };
        (k / self.chunk) as u64 * self.chunk_bytes() as u64 + last as u64
    }

    /// The one or two pieces of a slot's codes, the lowest first.
    pub fn pieces(&self, slot: usize) -> impl Iterator<Item = Piece> + use<> {
        let bits = self.numerics().code_bits as usize;
        let (vector, stored_bit) = (slot * bits / 8, slot * bits % 8);
        let width = bits.min(8 - stored_bit);
        let rest =
            Piece { vector: vector + 1, stored_bit: 0, code_bit: width, width: bits - width };
        [Piece { vector, stored_bit, code_bit: 0, width }, rest]
            .into_iter()
            .filter(|piece| piece.width > 0)
    }

    /// Where a chunk keeps the value of `field` for weight `k` of a row, in the row's bit string.
    pub fn field_bit(&self, field: &Field, k: usize) -> usize {
        let (group, start) = (field.part.group, k - k % self.chunk);
        field.first_bit + (k / group - start / group) * field.width
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn layout(numerics: &str) -> Layout {
        Layout::new(&format!("{numerics} activations=f32").parse().unwrap())
    }

    #[test]
    fn the_codes_of_a_chunk_fill_its_vectors_once() {
        for bits in 1..=8 {
            let layout = layout(&format!("block=32 bits={bits} map=linear:0 scale=f16/32"));
            let mut stored = Vec::new();
            for slot in 0..layout.chunk / SLOT {
                let mut code = Vec::new();
                for Piece { vector, stored_bit, code_bit, width } in layout.pieces(slot) {
                    assert!(stored_bit + width <= 8 && vector < layout.vectors(slot * SLOT + 1));
                    stored.extend((0..width).map(|bit| 8 * vector + stored_bit + bit));
                    code.extend(code_bit..code_bit + width);
                }
                assert_eq!(code, Vec::from_iter(0..bits));
            }
            assert_eq!(stored, Vec::from_iter(0..8 * layout.vectors(layout.chunk)));
        }
    }

    #[test]
    fn every_group_in_a_chunk_has_bits_of_its_own() {
        for block in (12..=1200).step_by(12) {
            let layout = layout(&format!(
                "block={block} bits=4 map=linear:0 zero=3..3/4 scale=f16/{block}*-9..9/12 \
                 offset=f32/12*0..2/{block}"
            ));
            for start in (0..block).map(|chunk| chunk * layout.chunk) {
                let mut taken = BTreeSet::new();
                for field in &layout.fields {
                    let first_in_group =
                        |k: &usize| *k == start || k.is_multiple_of(field.part.group);
                    for k in (start..start + layout.chunk).step_by(QUAD).filter(first_in_group) {
                        let bit = layout.field_bit(field, k);
                        assert!(bit % 32 + field.width <= 32 && bit / 32 < layout.field_words);
                        assert!((bit..bit + field.width).all(|bit| taken.insert(bit)));
                    }
                }
            }
        }
    }
}
