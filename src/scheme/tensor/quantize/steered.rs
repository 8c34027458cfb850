//! Lets a caller choose the codes once the scales are chosen, for error feedback.

use std::collections::HashMap;

use nibblesmith_dsl::ir::encoding::{Table, Values};

use super::SEARCH;
use super::parameters::Parameters;
use super::sets::{Patterns, Sets};
use crate::Result;
use crate::scheme::tensor::groups::Groups;
use crate::sys::memory;

/// Overwrites the code of each weight, row by row.
pub type Steer<'a> = &'a dyn Fn(&Scales, &mut [u8]);

/// What the weights of a matrix can be: `scale * level + offset`.
pub struct Scales<'a> {
    /// The levels, with their codes.
    pub levels: &'a Table,
    cell_of_column: Vec<usize>,
    cells: usize,
    /// The scale and the offset of each cell, row by row.
    lines: Vec<[f32; 2]>,
}

impl<'a> Scales<'a> {
    pub(super) fn new(
        [n, k]: [usize; 2],
        groups: &Groups,
        sets: &Sets,
        parameters: &'a Parameters,
        patterns: &[Patterns],
    ) -> Result<Self> {
        let (cells, mut cell_of_column) = (groups.cells.len(), memory::collect(0..k, SEARCH)?);
        for (cell, columns) in groups.cells.iter().enumerate() {
            columns.iter().for_each(|&column| cell_of_column[column as usize] = cell);
        }
        let decoders =
            parameters.shared.each_ref().map(|it| it.as_ref().map(|it| decoder(&it.values)));
        let line = |item: usize| {
            let chosen = patterns[sets.of(item / cells, item % cells)];
            let [scale, zero, offset] =
                [0, 1, 2].map(|role| decoders[role].as_ref().map_or(0.0, |it| it(chosen[role])));
            [parameters.gain * scale, offset - parameters.gain * scale * zero]
        };
        let lines = memory::collect((0..n * cells).map(line), SEARCH)?;
        Ok(Self { levels: &parameters.levels, cell_of_column, cells, lines })
    }

    /// The scale and the offset of one weight.
    pub fn line(&self, row: usize, column: usize) -> [f32; 2] {
        self.lines[row * self.cells + self.cell_of_column[column]]
    }
}

/// Gives the value that a pattern of `values` stands for.
pub(super) fn decoder(values: &Values) -> impl Fn(u32) -> f32 {
    let listed: HashMap<u32, f32> = match values {
        Values::Table(it) => it.patterns.iter().copied().zip(it.values.iter().copied()).collect(),
        _ => HashMap::new(),
    };
    move |pattern| match values {
        Values::Table(_) => listed[&pattern],
        Values::Float(format) => format.value(pattern),
        Values::Reciprocal(format) => 1.0 / format.value(pattern),
        Values::Integer(..) => pattern as i32 as f32,
    }
}
