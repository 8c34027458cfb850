//! An integer for each of some rows and columns.
//!
//! Where a weight lies is nearly always a sum of a part that follows from its row and one that
//! follows from its column. Kept as that sum, it costs nothing for each weight.

use nibblesmith_dsl::ir::formula::Op;

#[derive(Clone)]
pub(super) enum Grid {
    Split(Split),
    /// The rows of each column in turn.
    Full(Vec<i64>),
}

/// `rows[row] + columns[column]`. A list of one value stands for all.
#[derive(Clone)]
pub(super) struct Split {
    pub rows: Vec<i64>,
    pub columns: Vec<i64>,
}

impl Grid {
    pub fn constant(value: i64) -> Self {
        Self::Split(Split { rows: vec![0], columns: vec![value] })
    }

    pub fn as_split(&self) -> Option<&Split> {
        if let Self::Split(split) = self { Some(split) } else { None }
    }

    pub fn as_constant(&self) -> Option<i64> {
        let Self::Split(Split { rows, columns }) = self else { return None };
        if let ([row], [column]) = (&rows[..], &columns[..]) { Some(row + column) } else { None }
    }

    /// The least and the greatest value.
    pub fn ends(&self) -> (i64, i64) {
        match self {
            Self::Split(split) => split.ends().expect("a split is checked when it is made"),
            Self::Full(values) => ends(values),
        }
    }

    /// The rows of each column in turn.
    pub fn into_full(self, [height, width]: [usize; 2]) -> Vec<i64> {
        let split = match self {
            Self::Split(split) => split,
            Self::Full(values) => return values,
        };
        let (rows, mut values) = (spread(split.rows, height), Vec::with_capacity(height * width));
        for column in spread(split.columns, width) {
            values.extend(rows.iter().map(|row| row + column));
        }
        values
    }

    /// The row, the column and the value of the least entry, or of the greatest.
    pub fn extreme(&self, is_greatest: bool, height: usize) -> (usize, usize, i64) {
        let find = |values: &[i64]| {
            let (least, greatest) = ends(values);
            let wanted = if is_greatest { greatest } else { least };
            (values.iter().position(|&value| value == wanted).unwrap_or(0), wanted)
        };
        match self {
            Self::Split(split) => {
                let ((row, first), (column, second)) = (find(&split.rows), find(&split.columns));
                (row, column, first + second)
            }
            Self::Full(values) => {
                let (at, value) = find(values);
                (at % height, at / height, value)
            }
        }
    }
}

impl Split {
    /// Shifts both parts so that the least of `rows` is 0. `None` if a value overflows.
    pub fn new(rows: Vec<i64>, columns: Vec<i64>) -> Option<Self> {
        let (least, greatest) = ends(&rows);
        let rows = if least == greatest { vec![0] } else { map(&rows, Op::Subtract, least)? };
        let columns = if least == 0 { columns } else { map(&columns, Op::Add, least)? };
        Some(Self { rows, columns }).filter(|split| split.ends().is_some())
    }

    /// Its values, if it is the same in every row (`false`) or in every column (`true`).
    pub fn as_line(&self) -> Option<(bool, Vec<i64>)> {
        match (&self.rows[..], &self.columns[..]) {
            ([row], columns) => Some((false, columns.iter().map(|column| row + column).collect())),
            (rows, [column]) => Some((true, rows.iter().map(|row| row + column).collect())),
            _ => None,
        }
    }

    /// The inverse of [`as_line`](Self::as_line).
    pub fn from_line(by_row: bool, values: Vec<i64>) -> Option<Self> {
        if by_row { Self::new(values, vec![0]) } else { Self::new(vec![0], values) }
    }

    /// `self op other`, if that has a value everywhere and is a split too.
    pub fn apply(&self, op: Op, other: &Self) -> Option<Self> {
        if matches!(op, Op::Add | Op::Subtract) {
            let rows = zip(&self.rows, op, &other.rows)?;
            return Self::new(rows, zip(&self.columns, op, &other.columns)?);
        }
        match (self.as_line(), other.as_line()) {
            (Some((a_by_row, a)), Some((b_by_row, b)))
                if a_by_row == b_by_row || a.len() == 1 || b.len() == 1 =>
            {
                Self::from_line(a_by_row || b_by_row, zip(&a, op, &b)?)
            }
            (_, Some((_, constant))) if constant.len() == 1 => self.with_constant(op, constant[0]),
            (Some((_, constant)), _) if constant.len() == 1 && op == Op::Multiply => {
                other.with_constant(op, constant[0])
            }
            _ => None,
        }
    }

    fn with_constant(&self, op: Op, constant: i64) -> Option<Self> {
        let (rows, columns) = (&self.rows, &self.columns);
        // Adding a multiple of it to the operand carries nothing into what the operator looks at.
        let period = match op {
            Op::Multiply | Op::ShiftLeft => {
                return Self::new(map(rows, op, constant)?, map(columns, op, constant)?);
            }
            Op::Quotient | Op::Remainder => constant,
            Op::ShiftRight => Op::ShiftLeft.on_integers(1, constant)?,
            Op::And | Op::Xor => (u64::try_from(constant).ok()? + 1).next_power_of_two() as i64,
            _ => return None,
        };
        let is_aligned = period > 0 && rows.iter().all(|row| row % period == 0);
        if !is_aligned || ends(columns).0 < 0 {
            return None;
        }
        let rows = if op == Op::Xor { rows.clone() } else { map(rows, op, constant)? };
        Self::new(rows, map(columns, op, constant)?)
    }

    fn ends(&self) -> Option<(i64, i64)> {
        let (rows, columns) = (ends(&self.rows), ends(&self.columns));
        rows.0.checked_add(columns.0).zip(rows.1.checked_add(columns.1))
    }
}

/// A list of one value, as `length` of them.
pub(super) fn spread(values: Vec<i64>, length: usize) -> Vec<i64> {
    if values.len() == length { values } else { vec![values[0]; length] }
}

/// `a op b` for two lists, of which either may be one value that stands for all. `None` if one
/// of the results has no value.
pub(super) fn zip(a: &[i64], op: Op, b: &[i64]) -> Option<Vec<i64>> {
    // The operators of addresses and zero points have loops of their own, which do not ask which it is.
    match op {
        Op::Add => zip_with(a, b, |a, b| Op::Add.on_integers(a, b)),
        Op::Subtract => zip_with(a, b, |a, b| Op::Subtract.on_integers(a, b)),
        Op::Multiply => zip_with(a, b, |a, b| Op::Multiply.on_integers(a, b)),
        Op::Quotient => zip_with(a, b, |a, b| Op::Quotient.on_integers(a, b)),
        Op::Remainder => zip_with(a, b, |a, b| Op::Remainder.on_integers(a, b)),
        Op::And => zip_with(a, b, |a, b| Op::And.on_integers(a, b)),
        _ => zip_with(a, b, |a, b| op.on_integers(a, b)),
    }
}

fn zip_with(a: &[i64], b: &[i64], combine: impl Fn(i64, i64) -> Option<i64>) -> Option<Vec<i64>> {
    let mut values = if a.len() == 1 { vec![a[0]; b.len()] } else { a.to_vec() };
    match *b {
        [b] => values.iter_mut().try_for_each(|a| combine(*a, b).map(|value| *a = value)),
        _ => {
            values.iter_mut().zip(b).try_for_each(|(a, &b)| combine(*a, b).map(|value| *a = value))
        }
    }?;
    Some(values)
}

fn map(values: &[i64], op: Op, constant: i64) -> Option<Vec<i64>> {
    zip(values, op, &[constant])
}

fn ends(values: &[i64]) -> (i64, i64) {
    values
        .iter()
        .fold((i64::MAX, i64::MIN), |(least, most), &value| (least.min(value), most.max(value)))
}
