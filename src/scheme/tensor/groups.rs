//! Which columns share their scale, and how they are laid out in whole blocks.

use std::ops::Range;

use nibblesmith_dsl::gcd;
use nibblesmith_dsl::ir::formula::{Kind, Op, Variable};
use nibblesmith_dsl::ir::matrix::{MAX_REPEAT, PADDING};
use nibblesmith_dsl::ir::record::PANEL;

use super::bound::Bound;
use super::evaluate::{Evaluator, Outcome, Stop};
use super::grid::{Grid, Split, spread};
use crate::Result;
use crate::sys::memory;

/// About the most memory that the lists of a matrix's rows, columns or places take for each.
pub(super) const LIST_BYTES: usize = 96;

/// About the most memory that evaluating a formula takes for each value.
pub(super) const EVALUATING_BYTES: usize = 4 * size_of::<i64>();

/// The *cells* of a matrix: sets of columns that lie in one group, whatever the row. They are the
/// groups themselves, unless those cross rows.
pub(super) struct Groups {
    /// None is empty.
    pub cells: Vec<Vec<u32>>,
}

/// The places of a row.
pub(super) struct Placing {
    /// The column in each, or [`PADDING`].
    pub columns: Vec<u32>,
    /// The cell of each block.
    pub cells: Vec<usize>,
    pub repeat: usize,
}

impl Groups {
    /// Also checks that `g` is less than `G`.
    pub fn new(bound: &Bound) -> Result<Self> {
        let groups = Self::find(bound)?;
        let (formula, count) = (&bound.form.group, bound.groups);
        groups.visit(bound, |evaluator, g| {
            evaluator.check(formula, g, count as i64, || format!("G is {count}"))
        })?;
        Ok(groups)
    }

    /// `G`. Unless `is_plausible`, the tensors are too short for the matrix, and a guess will do.
    pub fn count(bound: &Bound, is_plausible: bool) -> Result<usize> {
        let (&Bound { n, k, form, .. }, mut last) = (bound, -1);
        if is_plausible && n > 0 && k > 0 {
            Self::find(bound)?.visit(bound, |_, g| {
                last = last.max(g.ends().1);
                Ok(())
            })?;
        } else if k > 0 && (n > 0 || !form.group.uses(&form.reads, Variable::Row)) {
            let column = [k as u32 - 1];
            last = Evaluator::new(bound, n.max(1) - 1..n.max(1), &column).integer(&form.group)?;
        }
        Ok(last.saturating_add(1).try_into().unwrap_or(0))
    }

    /// A column of each cell.
    pub fn representatives(&self) -> Vec<u32> {
        self.cells.iter().map(|cell| cell[0]).collect()
    }

    /// The places in a row with blocks of this length, and how many blocks can share their values.
    pub fn measure(&self, block: usize) -> (usize, usize) {
        let blocks = |cell: &Vec<u32>| cell.len().div_ceil(block);
        let others = &self.cells[..self.cells.len().saturating_sub(1)];
        let common = others.iter().map(blocks).fold(0, gcd);
        let repeat = (1..=MAX_REPEAT).rev().find(|&repeat| common.is_multiple_of(repeat));
        (block * self.cells.iter().map(blocks).sum::<usize>(), repeat.unwrap_or(1))
    }

    pub fn place(&self, block: usize) -> Placing {
        let (mut columns, mut cells) = (Vec::new(), Vec::new());
        for (index, cell) in self.cells.iter().enumerate() {
            columns.extend(cell);
            columns.resize(columns.len().next_multiple_of(block), PADDING);
            cells.resize(columns.len() / block, index);
        }
        Placing { columns, cells, repeat: self.measure(block).1 }
    }

    fn find(bound: &Bound) -> Result<Self> {
        if bound.n == 0 || bound.k == 0 {
            return Ok(Self { cells: Vec::new() });
        }
        memory::require(bound.n + bound.k, LIST_BYTES, "the lists of rows and columns")?;
        let mut columns: Vec<u32> = (0..bound.k as u32).collect();
        let keys = match keys(bound, &Evaluator::splitting(bound, &columns)) {
            Ok(keys) => spread(keys, bound.k),
            Err(Stop::Mixed) => (0..bound.k as i64).collect(),
            Err(wrong) => return Err(wrong.into()),
        };
        columns.sort_by_key(|&column| keys[column as usize]);
        let cells = columns.chunk_by(|&a, &b| keys[a as usize] == keys[b as usize]);
        Ok(Self { cells: cells.map(Vec::from).collect() })
    }

    /// Calls `look` with the value of `g` in every cell of every row, some rows at a time.
    fn visit(
        &self,
        bound: &Bound,
        mut look: impl FnMut(&Evaluator, &Grid) -> Outcome<()>,
    ) -> Result<()> {
        let (columns, formula) = (self.representatives(), &bound.form.group);
        if columns.is_empty() {
            return Ok(());
        }
        let whole = Evaluator::splitting(bound, &columns);
        if let Ok(g) = whole.integers(formula) {
            return Ok(look(&whole, &g)?);
        }
        memory::require(PANEL.min(bound.n) * columns.len(), EVALUATING_BYTES, "the groups")?;
        for rows in (0..bound.n.div_ceil(PANEL)).map(|panel| panel_rows(bound, panel)) {
            let part = Evaluator::new(bound, rows, &columns);
            look(&part, &part.integers(formula)?)?;
        }
        Ok(())
    }
}

pub(super) fn panel_rows(bound: &Bound, panel: usize) -> Range<usize> {
    panel * PANEL..bound.n.min((panel + 1) * PANEL)
}

/// A number for each column, such that columns with the same one share a group in every row.
fn keys(bound: &Bound, evaluator: &Evaluator) -> Outcome<Vec<i64>> {
    let formula = &bound.form.group;
    let split = |expr| match evaluator.integers(expr)? {
        Grid::Split(split) => Ok(split),
        Grid::Full(_) => Err(Stop::Mixed),
    };
    match (split(formula), formula.kind) {
        // Groups that cross rows end only at multiples of what the rows' starts have in common.
        (Err(Stop::Mixed), Kind::Binary(Op::Quotient)) => {
            let Split { rows, columns } = split(&formula.operands[0])?;
            let length = evaluator.integers(&formula.operands[1])?.as_constant();
            let length = length.filter(|&length| length > 0 && columns.iter().all(|&at| at >= 0));
            let cell = rows
                .into_iter()
                .map(|row| row as usize)
                .fold(length.ok_or(Stop::Mixed)? as usize, gcd);
            Ok(columns.into_iter().map(|column| column / cell as i64).collect())
        }
        (split, _) => Ok(split?.columns),
    }
}
