//! The layout of packed weights, which the packer writes and the templates read.
//!
//! A panel holds [`PANEL`] rows as one stream of blocks. A block is its fields, then its codes,
//! each with one lane for each row. Blocks that repeat the fields of the one before leave them
//! out. With a row in each lane, a tile needs no horizontal sums. The layout is the same for every
//! tile and instruction set, which leaves one packer.

mod field;
mod lookup;
mod slice;

use crate::ir::matrix::Matrix;
use crate::ir::numerics::{Factor, Map, QUAD};
use crate::ir::record::{FactorParts, PANEL, Part, RecordLayout};
use crate::ir::signature::{Mode, Signature};
use field::Fields;
pub use field::{Coding, FactorFields, PanelField};
pub use lookup::Lookup;
use slice::place_codes;
pub use slice::{CodeSlice, Source};

/// Bytes in a line: 32 bits for each row of a panel.
pub const LINE: usize = 4 * PANEL;

/// The layout of one block of a panel.
#[derive(Clone, Debug)]
pub struct PanelLayout {
    /// The records that it is packed from.
    pub record: RecordLayout,
    /// The length of a record together with the words that the lookups' fields refer to.
    pub words: usize,
    /// The scale. Plain floats are stored as a scale for each weight, and have no codes.
    pub scale: FactorFields,
    /// The zero.
    pub zero: Option<PanelField>,
    /// The float zero.
    pub float_zero: Option<PanelField>,
    /// The offset.
    pub offset: Option<FactorFields>,
    /// The codebook indices.
    pub lookups: Vec<Lookup>,
    /// The size of the fields, which is the offset of the codes.
    pub codes_at: usize,
    /// Weights after which the pattern of the codes repeats. It divides the block, and every
    /// group either divides it or is a multiple of it.
    pub step: usize,
    /// The lines of codes in a step.
    pub step_lines: usize,
    /// The slices of each quad of a step.
    pub quads: Vec<Vec<CodeSlice>>,
    /// The [lines](crate::ir::numerics::Computed::lines) that a computed decoding has in place of codes.
    pub state_lines: usize,
    /// The size of a block with its fields.
    pub bytes: usize,
    /// The blocks that share their fields.
    pub repeat: usize,
}

impl PanelLayout {
    /// The layout for `signature`, with what a matrix gives at its largest.
    pub fn new(signature: &Signature) -> Self {
        Self::of(signature, &Matrix::new([0, 0]))
    }

    /// The layout of a valid `matrix`. Only the floats' widths and the repeat depend on it.
    pub fn of(signature: &Signature, matrix: &Matrix) -> Self {
        let numerics = signature.numerics();
        let record = RecordLayout::new(numerics);
        let [scale_format, zero_format, offset_format] = matrix.formats;
        let mut fields = Fields { block: numerics.block, end: 0 };
        let zero = numerics.zero.zip(record.zero).map(|(zero, part)| fields.small(part, zero, 1));
        let float_zero = numerics.float_zero.zip(record.float_zero);
        let float_zero =
            float_zero.map(|(zero, part)| fields.float(part, zero.format, zero_format));
        let mut factor = |factor: Factor, parts: FactorParts, given, per_load| FactorFields {
            float: fields.float(parts.float, factor.float.format, given),
            small: factor
                .small
                .zip(parts.small)
                .map(|(small, part)| fields.small(part, small, per_load)),
        };
        let (mut scale, mut scale_parts) = (numerics.scale, record.scale);
        let mut code_bits = lookup::divide_codes(numerics);
        if let Map::Plain(format) = numerics.map {
            (scale.float.format, scale_parts.float) = (format, Part { first: 0, group: 1 });
            code_bits.clear();
        }
        let scale = factor(scale, scale_parts, scale_format, 1);
        let offset = numerics.offset.zip(record.offset).map(|(offset, parts)| {
            // In pairs, one multiply-add of 16-bit halves applies two of them.
            let in_pairs = matches!(signature.mode(), Mode::I8 { .. })
                && parts.small.is_some_and(|part| signature.span().is_multiple_of(2 * part.group));
            factor(offset, parts, offset_format, if in_pairs { 2 } else { 1 })
        });
        let (stored, indexed): (Vec<_>, Vec<_>) =
            code_bits.into_iter().partition(|bits| bits.codebooks.is_empty());
        let mut words = record.words;
        let lookups: Vec<Lookup> = indexed
            .iter()
            .map(|bits| Lookup::new(&record, bits, &mut fields, &mut words))
            .collect();

        let step = step_of(signature, &lookups);
        let (mut step_lines, mut quads) = (0, vec![Vec::new(); step / QUAD]);
        for bits in stored {
            let (lines, placed) = place_codes(step / QUAD, bits.in_code.len() as u32);
            for (quad, slices) in quads.iter_mut().zip(placed) {
                quad.extend(
                    slices.into_iter().map(|slice| slice.after(step_lines, bits.in_code.start)),
                );
            }
            step_lines += lines;
        }
        for (index, lookup) in lookups.iter().enumerate() {
            (0..)
                .zip(&mut quads)
                .for_each(|(quad, slices)| slices.extend(lookup.slices(index, quad)));
        }
        let state_lines = numerics.decoding.computed().map_or(0, |it| it.lines(numerics.block));
        Self {
            bytes: fields.end + (numerics.block / step * step_lines + state_lines) * LINE,
            state_lines,
            codes_at: fields.end,
            repeat: if numerics.repeats { matrix.repeat } else { 1 },
            record,
            words,
            scale,
            zero,
            float_zero,
            offset,
            lookups,
            step,
            step_lines,
            quads,
        }
    }

    /// Every field, in the order in which they are stored.
    pub fn fields(&self) -> impl Iterator<Item = PanelField> {
        let factors = [self.scale].into_iter().chain(self.offset);
        let factors = factors.flat_map(|factor| [factor.float].into_iter().chain(factor.small));
        let indices = self.lookups.iter().flat_map(|lookup| lookup.fields.iter().copied());
        self.zero.into_iter().chain(self.float_zero).chain(factors).chain(indices)
    }

    /// The size of a block's codes.
    pub fn code_bytes(&self) -> usize {
        self.bytes - self.codes_at
    }

    /// The size of the first `blocks` blocks of a panel.
    pub fn bytes_of(&self, blocks: usize) -> usize {
        blocks.div_ceil(self.repeat) * self.codes_at + blocks * self.code_bytes()
    }
}

fn step_of(signature: &Signature, lookups: &[Lookup]) -> usize {
    let numerics = signature.numerics();
    let nests = |step: &usize| {
        let mut lengths = numerics.groups().chain([numerics.block, signature.span()]);
        step.is_multiple_of(QUAD)
            && numerics.block.is_multiple_of(*step)
            && lookups.iter().all(|lookup| step.is_multiple_of(lookup.dimension))
            && lengths.all(|length| length.is_multiple_of(*step) || step.is_multiple_of(length))
    };
    // From 32 weights on, codes of any width can fill whole lines.
    (32..numerics.block).find(nests).unwrap_or(numerics.block)
}
