//! The packer's inverse: from one row of the panels back to records, and so to weights.

use nibblesmith_dsl::numerics::QUAD;
use nibblesmith_dsl::panel::{Field, LINE, PANEL, PanelLayout, Piece};
use nibblesmith_dsl::record::Words;

use crate::error::ensure;
use crate::panels::Panels;
use crate::{Float, Result};

/// Room for one block, kept from call to call.
#[derive(Default)]
pub(crate) struct Unpacker {
    words: Vec<Words>,
    weights: Vec<f32>,
}

impl Unpacker {
    pub fn row<T: Float>(&mut self, panels: &Panels, row: usize, out: &mut [T]) -> Result<()> {
        let &Panels { n, k, block, block_bytes, .. } = panels;
        ensure!(row < n, "there is no row {row} in weights with n = {n} rows");
        ensure!(out.len() == k, "the output has {} values, but a row has k = {k}", out.len());
        let panel = &panels.data[row / PANEL * (k / block) * block_bytes..];
        for (packed, out) in panel.chunks(block_bytes).zip(out.chunks_mut(block)) {
            let weights = self.block(&panels.layout, packed, row % PANEL);
            T::update(out, |at, out| out.copy_from_slice(&weights[at..][..out.len()]));
        }
        Ok(())
    }

    fn block(&mut self, layout: &PanelLayout, packed: &[u8], lane: usize) -> &[f32] {
        let block = layout.record.numerics().block;
        if self.words.len() < layout.record.words {
            self.words.resize(layout.record.words, [0; PANEL]);
        }
        self.weights.resize(block, 0.0);
        for field in layout.fields() {
            let words = &mut self.words[field.part.first..][..block / field.part.group];
            for (index, word) in words.iter_mut().enumerate() {
                word[0] = read_value(field, packed, index, lane);
            }
        }
        let steps = packed[layout.codes_at..].chunks(layout.step_lines * LINE);
        for (lines, words) in steps.zip(self.words.chunks_mut(layout.step / QUAD)) {
            for (pieces, word) in layout.quads.iter().zip(words) {
                word[0] =
                    pieces.iter().fold(0, |quad, piece| quad | read_piece(piece, lines, lane));
            }
        }
        // The decoder of `dequantize`, so that the two cannot differ.
        layout.record.record(&self.words, 0).decode(&mut self.weights);
        &self.weights
    }
}

fn read_piece(piece: &Piece, lines: &[u8], lane: usize) -> u32 {
    let stored = u32::from_ne_bytes(lines.as_chunks().0[piece.line * PANEL + lane]);
    (stored >> piece.stored_bit & piece.mask()) << piece.code_bit
}

fn read_value(field: Field, packed: &[u8], index: usize, lane: usize) -> u32 {
    let (cells, at) = (&packed[field.at..], index / field.per_cell() * PANEL + lane);
    let cell = match field.cell_bytes() {
        1 => cells[at].into(),
        2 => u16::from_ne_bytes(cells.as_chunks().0[at]).into(),
        _ => u32::from_ne_bytes(cells.as_chunks().0[at]),
    };
    let spare = 32 - field.bits;
    let topmost = cell >> (index % field.per_cell() * field.bits) << spare;
    if field.signed { (topmost as i32 >> spare) as u32 } else { topmost >> spare }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use nibblesmith_dsl::record::RecordLayout;
    use nibblesmith_dsl::signature::Signature;

    use super::*;

    #[test]
    fn every_width_of_code_and_kind_of_field_reads_back() {
        let shapes = [
            "block=4 scale=bf16/4*0..15/4",
            "block=24 zero=0..15/4 scale=f32/12*-8..7/8 offset=f16/24*0..15/8",
            "block=96 zero=-128..127/32 scale=f16/96*0..255/16 offset=bf16/96*-32..31/16",
            "block=128 zero=1..16/64 scale=f16/128*3..12/16 offset=f32/128*0..15/16",
        ];
        let mut unpacker = Unpacker::default();
        for (shape, bits) in shapes.iter().flat_map(|shape| (1..=8).map(move |bits| (shape, bits)))
        {
            let mode = if bits % 2 == 0 { "f32" } else { "i8/384" };
            let text = format!("{shape} bits={bits} map=linear:-1 activations={mode}");
            let signature: Signature = text.parse().unwrap();
            let (layout, block) =
                (RecordLayout::new(signature.numerics()), signature.numerics().block);
            let read = |row: usize, index: usize, lane, words: &mut [Words]| {
                let mut rng = Rng::with_seed((2 * row + index) as u64);
                layout.synthesize(words, lane, |max| rng.u32(..=max));
            };
            let panels = Panels::pack(&signature, [18, 2 * block], read).unwrap();
            let (mut words, mut expected) = (layout.storage(), vec![0.0; 2 * block]);
            for row in 0..18 {
                for (index, weights) in expected.chunks_mut(block).enumerate() {
                    read(row, index, 0, &mut words);
                    layout.record(&words, 0).decode(weights);
                }
                let mut out = vec![f32::NAN; 2 * block];
                unpacker.row(&panels, row, &mut out).unwrap();
                assert_eq!(out, expected, "row {row} of {text}");
            }
        }
    }
}
