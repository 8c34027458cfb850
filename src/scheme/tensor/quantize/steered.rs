//! Lets a caller choose the codes once the scales are chosen, for error feedback.

use std::collections::HashMap;

use nibblesmith_dsl::ir::encoding::{Table, Values};
use nibblesmith_dsl::ir::record::PANEL;
use nibblesmith_dsl::ir::tensor::Declaration;

use super::SEARCH;
use super::parameters::Parameters;
use super::sets::{Patterns, Sets};
use crate::Result;
use crate::scheme::quantize::Column;
use crate::scheme::tensor::bound::Bound;
use crate::scheme::tensor::groups::Groups;
use crate::scheme::tensor::value::Value;
use crate::sys::memory;

/// Takes every step of every panel. It gets the codes of all panels, one after another.
pub type Steer<'a> = &'a dyn Fn(&Steps, &mut [u8]) -> Result<()>;

/// How a matrix is rounded, a panel of rows and a [`span`] of columns at a time.
pub struct Steps<'a> {
    /// The bytes of a panel's codes. Those of the last may be fewer.
    pub panel_bytes: usize,
    /// Replaces the weights from a row and a column on with the nearest that the scheme can hold,
    /// and puts their codes among those of the panel.
    pub round: Round<'a>,
}

type Round<'a> = &'a (dyn Fn([usize; 2], &mut [Column], &mut [u8]) -> Result<()> + Sync);

/// The columns that are rounded together: one, or those of a trellis's tile.
pub fn span(declaration: &Declaration, settings: &[Value], shape: [usize; 2]) -> Result<usize> {
    let computed = Bound::new(declaration, settings, shape)?.form.computed.as_ref();
    Ok(computed.and_then(|it| it.trellis()).map_or(1, |trellis| trellis.columns()))
}

/// The levels that the weights of a matrix can have, with their codes.
pub(super) enum Levels {
    Same(Table),
    ByRow(Vec<Table>),
    /// With the choice of each set.
    BySet(Vec<Table>, Vec<u8>),
}

/// What the weights of a matrix can be: `scale * level + offset`.
pub(super) struct Scales {
    cell_of_column: Vec<usize>,
    cells: usize,
    /// The scale and the offset of each cell, row by row.
    lines: Vec<[f32; 2]>,
}

impl Scales {
    pub fn new(
        [n, k]: [usize; 2],
        groups: &Groups,
        sets: &Sets,
        parameters: &Parameters,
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
        Ok(Self { cell_of_column, cells, lines })
    }

    /// The scale and the offset of one weight.
    pub fn line(&self, row: usize, column: usize) -> [f32; 2] {
        self.lines[row * self.cells + self.cell_of_column[column]]
    }

    /// Lets `steer` overwrite `codes`, which has one for each weight.
    pub fn steer(
        &self,
        steer: Steer,
        sets: &Sets,
        levels: &Levels,
        codes: &mut [u8],
    ) -> Result<()> {
        let k = self.cell_of_column.len();
        let round = |[first, column]: [usize; 2], span: &mut [Column], codes: &mut [u8]| {
            for ((row, weight), codes) in (first..).zip(&mut span[0]).zip(codes.chunks_mut(k)) {
                let Table { values, patterns } = match levels {
                    Levels::Same(table) => table,
                    Levels::ByRow(tables) => &tables[row],
                    Levels::BySet(tables, chosen) => {
                        &tables[usize::from(chosen[sets.of(row, self.cell_of_column[column])])]
                    }
                };
                let [scale, offset] = self.line(row, column);
                let exact = (*weight - offset) / scale;
                let above = values.partition_point(|level| *level < exact).min(values.len() - 1);
                let below = above.saturating_sub(1);
                let nearest =
                    if exact - values[below] < values[above] - exact { below } else { above };
                (codes[column], *weight) =
                    (patterns[nearest] as u8, scale * values[nearest] + offset);
            }
            Ok(())
        };
        steer(&Steps { panel_bytes: PANEL * k, round: &round }, codes)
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
