//! The packer's inverse: from one row of the panels back to records, and so to weights.

use std::mem::take;

use nibblesmith_dsl::cpu::panel::{Coding, LINE, PanelField, PanelLayout, Source};
use nibblesmith_dsl::ir::numerics::{Map, QUAD};
use nibblesmith_dsl::ir::record::{PANEL, Words};

use super::codebooks::look_up;
use super::panels::Panels;
use super::row_tables;
use crate::scheme::states::StateLines;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::plain::cast;
use crate::values::transform::unfold_row;
use crate::{Float, Result};

/// Room for one row, kept from call to call.
#[derive(Default)]
pub(crate) struct Unpacker {
    words: Vec<Words>,
    places: Vec<f32>,
    columns: Vec<f32>,
    /// The rows that a transform is unfolded in.
    unfolded: Vec<f32>,
}

impl Unpacker {
    pub fn row<T: Float>(&mut self, panels: &Panels, row: usize, out: &mut [T]) -> Result<()> {
        let &Panels { n, k, .. } = panels;
        ensure!(row < n, "there is no row {row} in weights with n = {n} rows");
        ensure!(out.len() == k, "the output has {} values, but a row has k = {k}", out.len());
        let is_folded = panels.transform.is_some();
        let weights =
            if is_folded { self.unfolded(panels, row) } else { self.stored(panels, row) }?;
        T::update(out, |at, out| out.copy_from_slice(&weights[at..][..out.len()]));
        Ok(())
    }

    fn unfolded(&mut self, panels: &Panels, row: usize) -> Result<&[f32]> {
        let (transform, k, mut rows) = (&panels.transform, panels.k, take(&mut self.unfolded));
        let levels = transform.output.block.ilog2() as usize;
        memory::resize(&mut rows, (levels + 2) * k, 0.0, "some rows of weights")?;
        self.signed_sum(panels, row, 1, &mut rows)?;
        self.unfolded = rows;
        let (weights, room) = self.unfolded.split_at_mut(k);
        let (norm, factor) = (transform.output.norm(), transform.output.factor(row));
        weights.iter_mut().for_each(|weight| *weight = *weight * norm * factor);
        unfold_row(transform, weights, &mut room[..k]);
        Ok(weights)
    }

    /// Starts `rows` with what `row` holds after the output's butterflies down to `stride`. It keeps
    /// one row for each level of that tree, rather than all rows of a Hadamard block.
    fn signed_sum(
        &mut self,
        panels: &Panels,
        row: usize,
        stride: usize,
        rows: &mut [f32],
    ) -> Result<()> {
        if stride == panels.transform.output.block {
            rows[..panels.k].copy_from_slice(self.stored(panels, row)?);
            return Ok(());
        }
        self.signed_sum(panels, row & !stride, 2 * stride, rows)?;
        let (low, high) = rows.split_at_mut(panels.k);
        self.signed_sum(panels, row | stride, 2 * stride, high)?;
        let sign = if row & stride == 0 { 1.0 } else { -1.0 };
        low.iter_mut().zip(high).for_each(|(low, high)| *low += sign * *high);
        Ok(())
    }

    fn stored(&mut self, panels: &Panels, row: usize) -> Result<&[f32]> {
        let (layout, lane) = (&*panels.layout, row % PANEL);
        if self.words.len() < layout.words {
            self.words.resize(layout.words, [0; PANEL]);
        }
        memory::resize(&mut self.places, panels.places, 0.0, "a row of weights")?;
        if !layout.record.levels.is_empty() {
            let levels = &mut self.words[layout.record.levels.clone()];
            row_tables::restore(&panels.given[panels.given_at(row)], lane, levels);
        }
        let states = StateLines::new(&layout.record);
        let mut packed = &panels.data[row / PANEL * panels.panel_bytes..];
        for group in self.places.chunks_mut(layout.repeat * panels.block) {
            read_fields(layout, packed, lane, &mut self.words);
            packed = &packed[layout.codes_at..];
            for weights in group.chunks_mut(panels.block) {
                if let Map::Plain(_) = layout.record.numerics().map {
                    self.words[layout.record.scale.float.first][0] = 1.0_f32.to_bits();
                } else if let Some(states) = &states {
                    states.read(
                        cast(&packed[..layout.code_bytes()]).as_chunks().0,
                        lane,
                        &mut self.words,
                    );
                } else {
                    read_codes(layout, packed, lane, &mut self.words);
                }
                packed = &packed[layout.code_bytes()..];
                // The decoder of `dequantize`, so that the two cannot differ.
                layout.record.record(&self.words, 0).decode(weights);
            }
        }
        panels.tensor_scales.scale_row(row, &mut self.places);
        let Some(placement) = &panels.placement else { return Ok(&self.places) };
        memory::resize(&mut self.columns, panels.k, 0.0, "a row of weights")?;
        placement.scatter(&self.places, &mut self.columns);
        Ok(&self.columns)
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
        for (quad, slices) in layout.quads.iter().enumerate() {
            let stored = |source| match source {
                Source::Line(line) => u32::from_ne_bytes(lines[line * PANEL + lane]),
                Source::Table { lookup, index, word } => {
                    let lookup = &layout.lookups[lookup];
                    look_up(lookup, words, step * layout.step + index * lookup.dimension, word)
                }
            };
            let codes =
                slices.iter().fold(0, |codes, slice| codes | slice.load(stored(slice.source)));
            words[step * layout.step / QUAD + quad][0] = codes;
        }
    }
}

fn read_value(field: PanelField, packed: &[u8], index: usize, lane: usize) -> u32 {
    let (containers, at) = (&packed[field.at..], index / field.per_container() * PANEL + lane);
    let container = match field.container_bytes() {
        1 => containers[at].into(),
        2 => u16::from_ne_bytes(containers.as_chunks().0[at]).into(),
        _ => u32::from_ne_bytes(containers.as_chunks().0[at]),
    };
    let spare = 32 - field.bits;
    let topmost = container >> (index % field.per_container() * field.bits) << spare;
    match field.coding {
        Coding::Unsigned => topmost >> spare,
        Coding::Signed => (topmost as i32 >> spare) as u32,
        Coding::Steps(small) => (small.min + small.step * (topmost >> spare) as i32) as u32,
        Coding::Narrowed(format) => format.value(topmost >> spare).to_bits(),
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use nibblesmith_dsl::ir::matrix::{Matrix, PADDING};
    use nibblesmith_dsl::ir::numerics::FloatFormat::{Bf16, F16, F32};
    use nibblesmith_dsl::ir::record::RecordLayout;
    use nibblesmith_dsl::ir::signature::Signature;

    use super::*;

    /// Packs random records, and compares every row with what they decode to.
    fn check(text: &str, matrix: &Matrix) {
        let signature: Signature = text.parse().unwrap();
        let layout = RecordLayout::new(&signature.numerics().bound_to(matrix));
        let (block, places) = (layout.numerics().block, matrix.places(layout.numerics()));
        let read = |row: usize, index: usize, lane: usize, words: &mut [Words]| {
            let mut rng = Rng::with_seed((places * row + index / matrix.repeat) as u64);
            let mut own = layout.storage();
            layout.synthesize(&mut own, 0, |max| rng.u32(..=max));
            // Blocks that share their values still differ.
            own[..block / QUAD].rotate_left(index % matrix.repeat);
            words.iter_mut().zip(own).for_each(|(word, own)| word[lane] = own[0]);
        };
        let panels = Panels::pack_matrix(&signature, matrix.clone(), read).unwrap();
        let (mut words, mut placed) = (layout.storage(), vec![0.0; places]);
        let mut unpacker = Unpacker::default();
        for row in 0..matrix.n {
            for (index, weights) in placed.chunks_mut(block).enumerate() {
                read(row, index, 0, &mut words);
                layout.record(&words, 0).decode(weights);
            }
            let mut out = vec![f32::NAN; matrix.k];
            unpacker.row(&panels, row, &mut out).unwrap();
            for (place, weight) in placed.iter().enumerate() {
                let is_right = matrix.column(place).is_none_or(|column| out[column] == *weight);
                assert!(is_right, "row {row}, place {place} of {text}");
            }
        }
    }

    #[test]
    fn every_width_of_code_and_kind_of_field_reads_back() {
        let shapes = [
            (4, "scale=bf16/4*0..15/4"),
            (24, "zero=0..15/4 scale=f32/12*-8..7/8 offset=f16/24*0..15/8"),
            (64, "zero=-5..0:5/4 scale=f16/64*-3..3:6/8"),
            (96, "zero=-128..127/32 scale=f16/96*0..255/16 offset=bf16/96*-32..31/16"),
            (128, "zero=1..16/64 scale=e4m3/128*3..48:3/16 gain=0.3 offset=f32/128*1..31:2/16"),
        ];
        for ((block, shape), bits) in
            shapes.iter().flat_map(|shape| (1..=8).map(move |bits| (shape, bits)))
        {
            let mode = if bits % 2 == 0 { "f32" } else { "i8/384" };
            let text =
                format!("block={block} {shape} bits={bits} map=linear:-1 activations={mode}");
            check(&text, &Matrix::new([18, 2 * block]));
        }
    }

    #[test]
    fn plain_floats_and_codebooks_read_back() {
        check(
            "block=32 bits=16 map=plain:bf16 scale=f32/32 activations=f32",
            &Matrix::new([3, 45]),
        );
        let mut rng = Rng::with_seed(1);
        // As `[dimension, index_bits]`, for two bits each: joined, apart, and stored as they are.
        for shapes in [[[8, 9], [8, 3]], [[4, 2], [32, 10]], [[16, 8], [4, 7]]] {
            let codebooks = shapes.map(|[dimension, index_bits]| {
                let entries: String = (0..dimension << index_bits).map(|_| rng.digit(4)).collect();
                format!("book={dimension}:{index_bits}:2:{entries}")
            });
            let text = format!(
                "block=64 bits=4 map=linear:0 scale=f16/64 {} activations=f32",
                codebooks.join(" ")
            );
            check(&text, &Matrix::new([18, 128]));
        }
    }

    #[test]
    fn what_a_matrix_gives_reads_back() {
        let text = "block=16 bits=3 map=given float_zero=given/16 scale=given/16 gain=given \
                    offset=given/16 repeats activations=f32";
        let runs: Vec<u32> = (30..70).chain([PADDING; 10]).chain(0..30).collect();
        let scattered = runs.iter().rev().copied().collect();
        for (repeat, columns) in [(1, None), (2, Some(runs)), (3, Some(scattered))] {
            let mut formats = [F16, Bf16, F32];
            formats.rotate_left(repeat);
            let levels = vec![0.5, -1.0, 3.0, 0.1, 7.0, -0.2, 2.0, 9.0];
            let plain = Matrix::new([18, 70]);
            check(text, &Matrix { columns, repeat, formats, gain: 0.7, levels, ..plain });
        }
    }
}
