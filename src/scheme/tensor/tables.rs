//! What a record needs where the table of levels is not the same everywhere.

use std::ops::Range;

use nibblesmith_dsl::ir::numerics::{Numerics, QUAD};
use nibblesmith_dsl::ir::record::{RecordLayout, Words};

use super::bound::Bound;
use super::stored::Stored;
use crate::Result;
use crate::sys::memory;

pub(super) struct Tables {
    /// The table that each cell chose, and the bit of a code at which that goes.
    choices: Option<(Stored, u32)>,
    /// The words of a record that hold its codes.
    quads: usize,
    /// The levels of each row, if rows have their own, and where they go in a record.
    levels: Vec<f32>,
    level_words: Range<usize>,
}

impl Tables {
    /// `cells` has a column of each cell.
    pub fn new(bound: &Bound, numerics: &Numerics, cells: &[u32]) -> Result<Self> {
        let (form, level_words) = (bound.form, RecordLayout::new(numerics).levels);
        let mut levels = memory::reserved(bound.n * level_words.len(), "the tables of the rows")?;
        if form.has_row_tables {
            (0..bound.n).try_for_each(|row| bound.levels(row).map(|own| levels.extend(own)))?;
        } else if form.choice.is_some() {
            // This checks constant tables too.
            bound.levels(0)?;
        }
        let choices = form.choice.map(|read| Stored::bits(bound, cells, read)).transpose()?;
        let choices = choices.map(|stored| (stored, form.code_type().width()));
        Ok(Self { choices, quads: numerics.block / QUAD, levels, level_words })
    }

    /// Completes the records in `lanes`, which have the codes of a `cell` of the rows from `first` on.
    #[inline]
    pub fn read(&self, first: usize, cell: usize, lanes: Range<usize>, words: &mut [Words]) {
        if let Some((choices, shift)) = &self.choices {
            let chosen = choices.rows(first, lanes.len(), cell);
            for quad in &mut words[..self.quads] {
                for (codes, choice) in quad[lanes.clone()].iter_mut().zip(chosen) {
                    *codes |= (choice << shift) * 0x0101_0101;
                }
            }
        }
        let count = self.level_words.len();
        for (code, word) in words[self.level_words.clone()].iter_mut().enumerate() {
            for (row, level) in (first..).zip(&mut word[lanes.clone()]) {
                *level = self.levels[row * count + code].to_bits();
            }
        }
    }
}
