//! The layout of packed weights, which the packer writes and the templates read.
//!
//! A panel holds [`PANEL`] rows as one stream of blocks. A block is its group values, then its
//! codes, each with one lane for each row. It is the same for every tile and instruction set.

use crate::numerics::{Factor, QUAD, Small};
use crate::record::{FactorParts, Part, RecordLayout};
use crate::signature::{Mode, Signature};

/// Rows of weights in a panel.
pub const PANEL: usize = 16;

/// Bytes in a line: 32 bits for each row of a panel.
pub const LINE: usize = 4 * PANEL;

/// Where the values of one part of the formula lie in a panel's block.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// Their words in a record.
    pub part: Part,
    /// The offset of the first, in bytes.
    pub at: usize,
    /// The width of one value.
    pub bits: usize,
    /// Whether values are integers in two's complement.
    pub signed: bool,
    /// How many consecutive values of a row a kernel loads at once.
    pub bundle: usize,
}

impl Field {
    /// How many consecutive values of a row share a *cell*, the earliest in its lowest bits. The
    /// cells of a panel's rows lie side by side.
    pub fn per_cell(&self) -> usize {
        self.bundle.max(8 / self.bits)
    }

    /// The size of a cell.
    pub fn cell_bytes(&self) -> usize {
        self.per_cell() * self.bits / 8
    }
}

/// Where a [`Factor`] lies in a panel's block.
#[derive(Clone, Copy, Debug)]
pub struct FactorFields {
    /// Its floats.
    pub float: Field,
    /// Its integers.
    pub small: Option<Field>,
}

/// Some bits of four consecutive codes, in the same place of the four bytes of a lane.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// The line of the step that holds them.
    pub line: usize,
    /// Their lowest bit in the stored byte.
    pub stored_bit: u32,
    /// Their lowest bit in the code.
    pub code_bit: u32,
    /// How many they are.
    pub width: u32,
}

impl Piece {
    /// As many low bits of each byte as it is wide.
    pub fn mask(&self) -> u32 {
        ((1 << self.width) - 1) * 0x0101_0101
    }
}

/// The layout of one block of a panel.
#[derive(Clone, Debug)]
pub struct PanelLayout {
    /// The records that it is packed from.
    pub record: RecordLayout,
    /// The scale.
    pub scale: FactorFields,
    /// The zero.
    pub zero: Option<Field>,
    /// The offset.
    pub offset: Option<FactorFields>,
    /// The offset of the codes, in bytes.
    pub codes_at: usize,
    /// Weights after which the pattern of the codes repeats. It divides the block, and every
    /// group either divides it or is a multiple of it.
    pub step: usize,
    /// The lines of codes in a step.
    pub step_lines: usize,
    /// The pieces of each quad of a step.
    pub quads: Vec<Vec<Piece>>,
    /// The size of the block.
    pub bytes: usize,
}

impl PanelLayout {
    /// The layout for `signature`.
    pub fn new(signature: &Signature) -> Self {
        let numerics = signature.numerics();
        let record = RecordLayout::new(numerics);
        let mut end = 0;
        let mut field = |part: Part, bits: usize, signed: bool, bundle: usize| {
            let at = end;
            end += numerics.block / part.group * bits * PANEL / 8;
            Field { part, at, bits, signed, bundle }
        };
        // Kernels cut out a nibble with a shift and a mask. Other widths would save little more.
        let small_bits = |small: Small| {
            let in_pairs = numerics.block.is_multiple_of(2 * small.group);
            if in_pairs && small.min >= 0 && small.max < 16 { 4 } else { 8 }
        };
        let zero = numerics.zero.zip(record.zero);
        let zero = zero.map(|(zero, part)| field(part, small_bits(zero), zero.is_signed(), 1));
        let mut fields = |factor: Factor, parts: FactorParts, in_pairs: bool| FactorFields {
            float: field(parts.float, 8 * factor.float.format.bytes(), false, 1),
            small: factor.small.zip(parts.small).map(|(small, part)| {
                field(part, small_bits(small), small.is_signed(), if in_pairs { 2 } else { 1 })
            }),
        };
        let scale = fields(numerics.scale, record.scale, false);
        let offset = numerics.offset.zip(record.offset).map(|(factor, parts)| {
            // In pairs, one multiply-add of 16-bit halves applies two of them.
            let in_pairs =
                parts.small.is_some_and(|part| signature.span().is_multiple_of(2 * part.group));
            fields(factor, parts, in_pairs && signature.mode() != Mode::F32)
        });

        let nests = |step: &usize| {
            let mut lengths = numerics.groups().chain([numerics.block, signature.span()]);
            step.is_multiple_of(QUAD)
                && numerics.block.is_multiple_of(*step)
                && lengths.all(|length| length.is_multiple_of(*step) || step.is_multiple_of(length))
        };
        // From 32 weights on, codes of any width can fill whole lines.
        let step = (32..numerics.block).find(nests).unwrap_or(numerics.block);
        let (step_lines, quads) = place_codes(step / QUAD, numerics.code_bits);
        let bytes = end + numerics.block / step * step_lines * LINE;
        Self { record, scale, zero, offset, codes_at: end, step, step_lines, quads, bytes }
    }

    /// Every field.
    pub fn fields(&self) -> impl Iterator<Item = Field> + use<> {
        let factors = [self.scale].into_iter().chain(self.offset);
        self.zero
            .into_iter()
            .chain(factors.flat_map(|factor| [factor.float].into_iter().chain(factor.small)))
    }
}

/// Stores as many quads whole as fit, since a shift and a mask then yield one. The others
/// are cut up to fill the bits left over.
fn place_codes(quads: usize, bits: u32) -> (usize, Vec<Vec<Piece>>) {
    let lines = (quads * bits as usize).div_ceil(8);
    let whole = 8 / bits;
    let slots = (0..lines).flat_map(|line| (0..whole).map(move |slot| (line, slot * bits)));
    let mut placed: Vec<Vec<Piece>> = slots
        .take(quads)
        .map(|(line, stored_bit)| vec![Piece { line, stored_bit, code_bit: 0, width: bits }])
        .collect();
    let (mut line, mut stored_bit) = (0, whole * bits);
    while placed.len() < quads {
        let (mut pieces, mut code_bit) = (Vec::new(), 0);
        while code_bit < bits {
            let width = (bits - code_bit).min(8 - stored_bit);
            pieces.push(Piece { line, stored_bit, code_bit, width });
            (code_bit, stored_bit) = (code_bit + width, stored_bit + width);
            if stored_bit == 8 {
                (line, stored_bit) = (line + 1, whole * bits);
            }
        }
        placed.push(pieces);
    }
    (lines, placed)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_bit_of_every_code_has_a_place_of_its_own() {
        for (count, bits) in (1..=20).flat_map(|count| (1..=8).map(move |bits| (count, bits))) {
            let (lines, quads) = place_codes(count, bits);
            let mut used = HashSet::new();
            assert_eq!(quads.len(), count);
            for pieces in quads {
                let code_bits =
                    pieces.iter().flat_map(|piece| piece.code_bit..piece.code_bit + piece.width);
                assert!(code_bits.eq(0..bits));
                for Piece { line, stored_bit, width, .. } in pieces {
                    assert!(
                        (stored_bit..stored_bit + width)
                            .all(|bit| line < lines && bit < 8 && used.insert((line, bit)))
                    );
                }
            }
        }
    }
}
