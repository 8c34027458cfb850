//! The packer's inverse: from one row of the panels back to records, and so to weights.

use nibblesmith_dsl::numerics::{Map, QUAD};
use nibblesmith_dsl::panel::{Coding, Field, LINE, PANEL, PanelLayout, Source};
use nibblesmith_dsl::record::Words;

use crate::error::ensure;
use crate::panels::Panels;
use crate::{Float, Result};

/// Room for one row, kept from call to call.
#[derive(Default)]
pub(crate) struct Unpacker {
    words: Vec<Words>,
    places: Vec<f32>,
    columns: Vec<f32>,
}

impl Unpacker {
    pub fn row<T: Float>(&mut self, panels: &Panels, row: usize, out: &mut [T]) -> Result<()> {
        let &Panels { n, k, .. } = panels;
        ensure!(row < n, "there is no row {row} in weights with n = {n} rows");
        ensure!(out.len() == k, "the output has {} values, but a row has k = {k}", out.len());
        let weights = self.weights(panels, row);
        T::update(out, |at, out| out.copy_from_slice(&weights[at..][..out.len()]));
        Ok(())
    }

    fn weights(&mut self, panels: &Panels, row: usize) -> &[f32] {
        let (layout, lane) = (&*panels.layout, row % PANEL);
        if self.words.len() < layout.words {
            self.words.resize(layout.words, [0; PANEL]);
        }
        self.places.resize(panels.places, 0.0);
        let mut packed = &panels.data[row / PANEL * panels.panel_bytes..];
        for group in self.places.chunks_mut(layout.repeat * panels.block) {
            read_fields(layout, packed, lane, &mut self.words);
            packed = &packed[layout.codes_at..];
            for weights in group.chunks_mut(panels.block) {
                if let Map::Plain(_) = layout.record.numerics().map {
                    self.words[layout.record.scale.float.first][0] = 1.0_f32.to_bits();
                } else {
                    read_codes(layout, packed, lane, &mut self.words);
                }
                packed = &packed[layout.code_bytes()..];
                // The decoder of `dequantize`, so that the two cannot differ.
                layout.record.record(&self.words, 0).decode(weights);
            }
        }
        let Some(placement) = &panels.placement else { return &self.places };
        self.columns.resize(panels.k, 0.0);
        placement.scatter(&self.places, &mut self.columns);
        &self.columns
    }
}

fn read_fields(layout: &PanelLayout, packed: &[u8], lane: usize, words: &mut [Words]) {
    for field in layout.fields() {
        for (index, word) in words[field.part.first..][..field.count].iter_mut().enumerate() {
            word[0] = read_value(field, packed, index, lane);
        }
    }
}

/// `words` has the fields already.
fn read_codes(layout: &PanelLayout, packed: &[u8], lane: usize, words: &mut [Words]) {
    for step in 0..layout.record.numerics().block / layout.step {
        let lines = packed[step * layout.step_lines * LINE..].as_chunks().0;
        for (quad, pieces) in layout.quads.iter().enumerate() {
            let stored = |source| match source {
                Source::Line(line) => u32::from_ne_bytes(lines[line * PANEL + lane]),
                Source::Table { lookup, index, word } => {
                    let lookup = &layout.lookups[lookup];
                    let at = step * layout.step / lookup.dimension + index;
                    let bytes = lookup.fields.iter().map(|field| words[field.part.first + at][0]);
                    let index = bytes.rfold(0, |high, byte| high << 8 | byte) as usize;
                    // As in the kernels, bits that no index has are ignored.
                    lookup.tables[word][index & (lookup.tables[word].len() - 1)]
                }
            };
            let codes =
                pieces.iter().fold(0, |codes, piece| codes | piece.load(stored(piece.source)));
            words[step * layout.step / QUAD + quad][0] = codes;
        }
    }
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
    match field.coding {
        Coding::Unsigned => topmost >> spare,
        Coding::Signed => (topmost as i32 >> spare) as u32,
        Coding::Steps(small) => small.min as u32 + small.step as u32 * (topmost >> spare),
        Coding::Narrowed(format) => format.value(topmost >> spare).to_bits(),
    }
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
