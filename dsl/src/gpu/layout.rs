//! Where packed weights lie on a GPU. One layout serves every back end, kernel and M.
//!
//! A panel is 16 rows, as one stream of *chunks* of 128 or 256 weights a row:
//!
//! ```text
//! fields   [word][row]       u32    scales, zeros and offsets: one bit string for each row
//! codes    [vector][row][4]  u32    16 bytes of a row are one load
//! ```
//!
//! A *segment* is 16 consecutive weights. Word `t` of the vectors holds quad `t` of every segment, a
//! code in each byte, the segments one after another from the lowest bit of the first vector up.
//! So a thread that loads whole vectors has a row to itself, as in a GEMV, and one that takes
//! word `t`, as `ldmatrix` deals them out, has just what a matrix instruction wants of it.
//!
//! A plain float has more bits than a byte. Word `t` of a segment's vectors still has quad `t`: a
//! weight in each of four, or weights 0 and 2, then 1 and 3. Indices, such as those into a
//! codebook, are fields, and leave no vectors. So are the states of a computed decoding, which
//! take the last words, block by block, as [`Computed::lines`](crate::ir::numerics::Computed::lines) says.
//!
//! By default, scales multiply the `f32` sums rather than the weights. That keeps levels exact in
//! 16 bits, and makes every scheme the same to the inner loop.
//!
//! A row's last chunk stores only the vectors that it needs. Whatever is absent reads as zero,
//! unless the rows have tables of their own. Those follow, and as codes they meet only padding.

use super::levels::Levels;
use crate::ir::matrix::Matrix;
use crate::ir::numerics::{
    Decoding, Factor, Float, FloatFormat, Index, Map, Numerics, QUAD, Small,
};
use crate::ir::record::{FactorParts, PANEL, Part, RecordLayout};
use crate::ir::signature::{Mode, Signature};
use crate::{gcd, sort_by_key};

/// The weights of a row whose quads share a place in the four words of the vectors.
pub const SEGMENT: usize = 4 * QUAD;

/// The bytes of one row's vector.
pub const VECTOR_BYTES: usize = 16;

/// The longest [`Layout::dot_length`].
pub const MAX_DOT_LENGTH: usize = 2 * SEGMENT;

/// The most words of states that a thread should hold for a chunk.
const MAX_VIEW_WORDS: usize = 64;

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
    /// The weights of one unscaled dot product: 4, 8, 16 or 32. They share everything but the code,
    /// the activations' scale included.
    pub dot_length: usize,
    /// The scales, zero points and offsets. The widest is first, so that no value straddles two words.
    pub fields: Vec<PackedField>,
    /// The indices of the [`decoding`](Self::decoding). They follow the fields, and may straddle
    /// two words.
    pub indices: Vec<PackedField>,
    /// The words of a row's fields in a chunk.
    pub field_words: usize,
    /// How many of them, at the end, hold the states of a computed decoding.
    pub state_words: usize,
}

/// One part of the formula. A chunk has a value for each group that overlaps it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PackedField {
    /// `scale_float`, `scale_small`, `zero`, `offset_float`, `offset_small` or `index`.
    pub name: &'static str,
    /// What the stored bits mean.
    pub encoding: FieldEncoding,
    /// Where a record has the values.
    pub part: Part,
    /// Weights that share a value: those of the part, or of all the blocks that repeat it.
    pub group: usize,
    /// Where the chunk's first value starts in the row's bit string.
    pub first_bit: usize,
    /// The bits of a value: a power of two, unless it is an index.
    pub width: usize,
    /// The values that a chunk has room for.
    pub count: usize,
}

/// How a [`PackedField`] holds its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldEncoding {
    /// As bit patterns.
    Float(FloatFormat),
    /// As a record's `f32` in this format, which holds it exactly.
    Narrowed(FloatFormat),
    /// As the number of steps from the least value.
    Steps {
        /// The value that a stored 0 stands for.
        least: i32,
        /// The difference between neighbouring values.
        step: i32,
    },
}

/// Some bits of a segment's codes, the same in each byte of a word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BitRange {
    /// The vector that holds the bits.
    pub vector: usize,
    /// Their lowest bit in its bytes.
    pub stored_bit: usize,
    /// Their lowest bit in the code.
    pub code_bit: usize,
    /// The number of bits.
    pub width: usize,
}

impl Layout {
    /// The layout that templates are rendered for. Where a matrix has a say, they name one of its
    /// [constants](Self::constants).
    pub fn new(signature: &Signature) -> Self {
        Self::with_levels(signature, &Matrix::new([0, 0]), Levels::new(signature.numerics()))
    }

    /// The layout of `matrix`. It has the same chunk and dot length.
    pub fn of(signature: &Signature, matrix: &Matrix) -> Self {
        Self::with_levels(signature, matrix, Levels::new(&signature.numerics().bound_to(matrix)))
    }

    /// With the shorter chunk, unless the longer saves memory.
    fn with_levels(signature: &Signature, matrix: &Matrix, levels: Levels) -> Self {
        let [short, long] =
            [128, 256].map(|chunk| Self::with_chunk(signature, matrix, levels.clone(), chunk));
        let saves = match signature.numerics() {
            // A GEMV thread keeps a row's view of a chunk in its registers.
            Numerics { decoding: Decoding::Computed(computed), block, .. } => {
                *block > 128 || 256 / block * computed.record_words(*block) <= MAX_VIEW_WORDS
            }
            // The group is not known yet. Beside narrow codes, a long group's field word must be rare.
            Numerics { repeats: true, code_bits, .. } => *code_bits < 4,
            _ => long.field_words < 2 * short.field_words,
        };
        if saves { long } else { short }
    }

    fn with_chunk(signature: &Signature, matrix: &Matrix, levels: Levels, chunk: usize) -> Self {
        let numerics = signature.numerics();
        let record = RecordLayout::new(numerics);
        let field = |name, encoding, width, part: Part| {
            let group = part.group * if numerics.repeats { matrix.repeat } else { 1 };
            let count = (group - gcd(group, chunk) + chunk).div_ceil(group);
            PackedField { name, encoding, part, group, first_bit: 0, width, count }
        };
        let small = |name, (Small { min, max, step, .. }, part): (Small, Part)| {
            let bits = u32::BITS - (max.abs_diff(min) / step as u32).leading_zeros();
            let encoding = FieldEncoding::Steps { least: min, step };
            field(name, encoding, bits.next_power_of_two() as usize, part)
        };
        let float = |name, float: Float, given: FloatFormat, part| match float.format {
            FloatFormat::Given => {
                field(name, FieldEncoding::Narrowed(given), 8 * given.bytes(), part)
            }
            format => field(name, FieldEncoding::Float(format), 8 * format.bytes(), part),
        };
        let factor = |names: [&'static str; 2], factor: Factor, given, parts: FactorParts| {
            let small = factor.small.zip(parts.small).map(|pair| small(names[1], pair));
            [float(names[0], factor.float, given, parts.float)].into_iter().chain(small)
        };
        let ([scale_format, zero_format, offset_format], mut fields) = (matrix.formats, Vec::new());
        if !matches!(numerics.map, Map::Plain(_)) {
            let names = ["scale_float", "scale_small"];
            fields.extend(factor(names, numerics.scale, scale_format, record.scale));
        }
        fields.extend(numerics.zero.zip(record.zero).map(|pair| small("zero", pair)));
        let float_zero = numerics.float_zero.zip(record.float_zero);
        fields.extend(float_zero.map(|(zero, part)| float("zero", zero, zero_format, part)));
        if let Some((offset, parts)) = numerics.offset.zip(record.offset) {
            fields.extend(factor(["offset_float", "offset_small"], offset, offset_format, parts));
        }
        sort_by_key(&mut fields, |field| std::cmp::Reverse(field.width));

        // Padding is stored as index 0, whose levels must be finite. Failing that, codes are stored.
        let is_needless =
            matches!(numerics.decoding.codebooks(), [only] if !only.saves(only.index_bits));
        let keeps = Levels::new(numerics).are_finite() && !is_needless;
        let indices =
            numerics.decoding.indices().into_iter().zip(&record.indices).filter(|_| keeps);
        let index = |(index, part): (Index, &Part)| {
            field("index", FieldEncoding::Steps { least: 0, step: 1 }, index.bits as usize, *part)
        };
        let (mut indices, mut bits) = (Vec::from_iter(indices.map(index)), 0);
        for field in fields.iter_mut().chain(&mut indices) {
            field.first_bit = bits;
            bits += field.count * field.width;
        }
        let group = if let Mode::I8 { group } = signature.mode() { group } else { MAX_DOT_LENGTH };
        let lines = numerics.decoding.computed().map_or(0, |it| it.lines(numerics.block));
        let state_words = chunk / numerics.block * lines;
        Self {
            signature: signature.clone(),
            dot_length: [numerics.finest_group(), group].into_iter().fold(MAX_DOT_LENGTH, gcd),
            field_words: bits.div_ceil(32) + state_words,
            state_words,
            levels,
            record,
            chunk,
            fields,
            indices,
        }
    }

    /// What a source must define if the numerics [repeat](Numerics::repeats).
    pub fn constants(&self) -> Vec<(String, usize)> {
        if !self.numerics().repeats {
            return Vec::new();
        }
        let mut constants = vec![
            ("FIELD_WORDS".into(), self.field_words),
            ("FIELD_GROUP".into(), self.fields[0].group),
        ];
        for PackedField { name, encoding, first_bit, width, .. } in &self.fields {
            let mut define = |what, value| {
                constants.push((format!("{}_{what}", name.to_uppercase()), value));
            };
            define("BIT", *first_bit);
            define("WIDTH", *width);
            if let FieldEncoding::Narrowed(format) = encoding {
                define("EXPONENT_BITS", if *format == FloatFormat::F16 { 5 } else { 8 });
            }
        }
        constants
    }

    /// The format of weights that are plain floats.
    pub fn plain(&self) -> Option<FloatFormat> {
        if let Map::Plain(format) = self.numerics().map { Some(format) } else { None }
    }

    /// The scheme's numerics.
    pub fn numerics(&self) -> &Numerics {
        self.signature.numerics()
    }

    /// Whether kernels quantize activations to bytes. Every other mode runs on floats.
    pub fn is_integer(&self) -> bool {
        matches!(self.signature.mode(), Mode::I8 { .. })
    }

    /// The vectors that hold the codes of a chunk's first `weights`.
    pub fn vectors(&self, weights: usize) -> usize {
        let bits = if self.decoding().is_stored() { self.numerics().code_bits } else { 0 };
        (weights.div_ceil(SEGMENT) * bits as usize).div_ceil(8)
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
        let tables = if k == 0 { 0 } else { self.row_table_bytes() };
        (k / self.chunk) as u64 * self.chunk_bytes() as u64 + (last + tables) as u64
    }

    /// The size of the tables that end a panel, if each row has one.
    pub fn row_table_bytes(&self) -> usize {
        self.record.levels.len() * PANEL * 4
    }

    /// The one or two ranges of a segment's codes, the lowest first, if they have at most 8 bits.
    pub fn bit_ranges(&self, segment: usize) -> impl Iterator<Item = BitRange> + use<> {
        let bits = self.numerics().code_bits as usize;
        let (vector, stored_bit) = (segment * bits / 8, segment * bits % 8);
        let width = bits.min(8 - stored_bit);
        let rest =
            BitRange { vector: vector + 1, stored_bit: 0, code_bit: width, width: bits - width };
        [BitRange { vector, stored_bit, code_bit: 0, width }, rest]
            .into_iter()
            .filter(|range| range.width > 0)
    }

    /// Where a chunk keeps the value of `field` for weight `k` of a row, in the row's bit string.
    pub fn field_bit(&self, field: &PackedField, k: usize) -> usize {
        let (group, start) = (field.group, k - k % self.chunk);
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
            for segment in 0..layout.chunk / SEGMENT {
                let mut code = Vec::new();
                for BitRange { vector, stored_bit, code_bit, width } in layout.bit_ranges(segment) {
                    assert!(
                        stored_bit + width <= 8 && vector < layout.vectors(segment * SEGMENT + 1)
                    );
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
                    let first_in_group = |k: &usize| *k == start || k.is_multiple_of(field.group);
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
