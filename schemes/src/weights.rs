//! A matrix in any scheme, with the scheme's layout removed.

use anyhow::Result;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::record::{RecordLayout, Words};
use rayon::prelude::*;

use crate::memory;

pub struct Weights {
    pub numerics: Numerics,
    pub matrix: Matrix,
    layout: RecordLayout,
    /// The records, row by row.
    words: Vec<u32>,
    blocks: usize,
}

impl Weights {
    /// `read(row, block, lane, words)` writes a record. The matrix is not empty.
    pub fn new(
        numerics: &Numerics,
        matrix: Matrix,
        read: &(impl Fn(usize, usize, usize, &mut [Words]) + Sync),
    ) -> Result<Self> {
        let layout = RecordLayout::new(&numerics.bound_to(&matrix));
        let blocks = matrix.places(numerics) / numerics.block;
        let mut words = memory::zeros(matrix.n * blocks * layout.words)?;
        words.par_chunks_mut(blocks * layout.words).enumerate().for_each(|(row, records)| {
            let mut storage = layout.storage();
            for (block, record) in records.chunks_mut(layout.words).enumerate() {
                read(row, block, 0, &mut storage);
                record.iter_mut().zip(&storage).for_each(|(word, lanes)| *word = lanes[0]);
            }
        });
        Ok(Self { numerics: numerics.clone(), matrix, layout, words, blocks })
    }

    /// `words` may be shorter than the record, as that of wide numerics is.
    pub fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        let record = self.words[(row * self.blocks + block) * self.layout.words..].iter();
        words.iter_mut().zip(record).for_each(|(lanes, word)| lanes[lane] = *word);
    }

    /// Row by row.
    pub fn values(&self) -> Result<Vec<f32>> {
        let (n, k, length) = (self.matrix.n, self.matrix.k, self.layout.numerics().block);
        let mut values = memory::zeros(n * k)?;
        values.par_chunks_mut(k).enumerate().for_each(|(row, values)| {
            let (mut storage, mut decoded) = (self.layout.storage(), vec![0.0; length]);
            for block in 0..self.blocks {
                self.read(row, block, 0, &mut storage);
                self.layout.record(&storage, 0).decode(&mut decoded);
                for (place, value) in (block * length..).zip(&decoded) {
                    if let Some(column) = self.matrix.column(place) {
                        values[column] = *value;
                    }
                }
            }
        });
        Ok(values)
    }
}
