//! The values of a formula for many weights at once, with every operation and index checked.

use std::ops::Range;

use nibblesmith_dsl::ir::formula::{Kind, Op, Variable, byte_sum, count_ones, half_sum};
use nibblesmith_dsl::ir::tensor::{Expr, Piece};
use nibblesmith_dsl::ir::types::{Number, Type};

use super::bound::Bound;
use super::grid::{Grid, Split, zip};
use super::value::Value;
use crate::Error;
use crate::scheme::moves::vectors;

/// Why there is no value.
pub(super) enum Stop {
    /// It would take memory for each weight, which the evaluator was told not to.
    Mixed,
    Wrong(Error),
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Mixed => Error::new("a formula mixes `n` and `k` where it may not"),
            Stop::Wrong(error) => error,
        }
    }
}

pub(super) type Outcome<T> = Result<T, Stop>;

macro_rules! stop {
    ($($message:tt)+) => { return Err(Stop::Wrong(Error::new(format!($($message)+)))) };
}

/// Evaluates at some rows and columns, of which there is at least one each.
#[derive(Clone)]
pub(super) struct Evaluator<'e> {
    bound: &'e Bound<'e, 'e>,
    rows: Range<usize>,
    columns: &'e [u32],
    may_mix: bool,
    /// A read, and the bits that it has in each column, in place of those that are stored.
    assumed: Option<(usize, &'e [i64])>,
    /// A row for each column, in place of `rows`, which then has the length 1.
    own_rows: Option<&'e [usize]>,
    /// Whether this is within a branch that has failed where it is not taken.
    is_guarded: bool,
}

/// Some consecutive bits of a value, for each weight.
pub(super) struct Located {
    pub member: usize,
    /// Counts bits from the start of the tensor, and is within it.
    pub at: Grid,
    pub width: u32,
    pub to: u32,
}

impl<'e> Evaluator<'e> {
    pub fn new(bound: &'e Bound<'e, 'e>, rows: Range<usize>, columns: &'e [u32]) -> Self {
        Self {
            bound,
            rows,
            columns,
            may_mix: true,
            assumed: None,
            own_rows: None,
            is_guarded: false,
        }
    }

    /// For what is the same for every weight.
    pub fn once(bound: &'e Bound<'e, 'e>) -> Self {
        Self::new(bound, 0..1, &[0])
    }

    /// For all rows. It stops at anything that is not a [`Split`].
    pub fn splitting(bound: &'e Bound<'e, 'e>, columns: &'e [u32]) -> Self {
        Self { may_mix: false, ..Self::new(bound, 0..bound.n, columns) }
    }

    /// The value of `expr` at the first weight, if `read` had each of `patterns` there.
    pub fn tabulate(
        bound: &Bound,
        expr: &Expr,
        read: usize,
        patterns: &[i64],
    ) -> Outcome<Vec<f32>> {
        let columns = vec![0; patterns.len()];
        Evaluator::new(bound, 0..1, &columns).assuming(read, patterns).floats(expr)
    }

    /// For one row, as if `read` had one of `patterns` in each column. A pattern of the code has the
    /// choice of a table above its own bits.
    pub fn assuming(self, read: usize, patterns: &'e [i64]) -> Self {
        Self { assumed: Some((read, patterns)), ..self }
    }

    /// The value at the first weight.
    pub fn integer(&self, expr: &Expr) -> Outcome<i64> {
        Ok(self.all(expr)?[0])
    }

    /// The rows of each column in turn.
    pub fn all(&self, expr: &Expr) -> Outcome<Vec<i64>> {
        self.full(self.integers(expr)?)
    }

    pub fn integers(&self, expr: &Expr) -> Outcome<Grid> {
        let (bound, operand) = (self.bound, |index: usize| self.integers(&expr.operands[index]));
        let line = |by_row, values| {
            Grid::Split(Split::from_line(by_row, values).expect("positions are small"))
        };
        let [first_row, first_column] = bound.origin;
        Ok(match expr.kind {
            Kind::Literal(value) => Grid::constant(value.integer() as i64),
            Kind::Variable(Variable::Row) => match self.own_rows {
                Some(rows) => line(false, rows.iter().map(|&n| (first_row + n) as i64).collect()),
                None => line(true, self.rows.clone().map(|n| (first_row + n) as i64).collect()),
            },
            Kind::Variable(Variable::Column) => line(
                false,
                self.columns.iter().map(|&k| (first_column + k as usize) as i64).collect(),
            ),
            Kind::Variable(Variable::Group) => self.integers(&bound.form.group)?,
            Kind::Variable(Variable::Rows) => Grid::constant(bound.whole[0] as i64),
            Kind::Variable(Variable::Columns) => Grid::constant(bound.whole[1] as i64),
            Kind::Variable(Variable::Groups) => Grid::constant(bound.groups as i64),
            Kind::Scalar(member) | Kind::IsSome(member) => {
                Grid::constant(match bound.values[member] {
                    Value::Integer(value) => value,
                    tensor => (tensor != Value::Absent).into(),
                })
            }
            Kind::Read(read) => match (self.bits(read)?, bound.type_of(read)) {
                (bits, Type::Signed(width)) => {
                    self.map(expr, bits, |bits| bits << (64 - width) >> (64 - width))?
                }
                (bits, _) => bits,
            },
            Kind::Table(table) => {
                let entries = &bound.declaration.tables[table].entries;
                self.map(expr, self.entry(table, expr)?, |at| {
                    entries[at as usize].integer() as i64
                })?
            }
            Kind::Negate => self.apply(expr, Grid::constant(0), Op::Subtract, operand(0)?)?,
            Kind::CountOnes => {
                let values = operand(0)?;
                // The top bit of a `u64` is no sign.
                let is_u64 = |read| bound.type_of(read) == Type::Unsigned(64);
                if !matches!(expr.operands[0].kind, Kind::Read(read) if is_u64(read))
                    && let Err(complaint) = count_ones(values.ends().0.into())
                {
                    stop!("in `{}`, {complaint}", bound.declaration.text(expr));
                }
                self.map(expr, values, |value| value.count_ones().into())?
            }
            Kind::ByteSum => self.map(expr, operand(0)?, |word| byte_sum(word as u32).into())?,
            Kind::HalfSum => unreachable!("it is a float"),
            Kind::Binary(op @ (Op::Quotient | Op::QuotientRoundedUp | Op::Remainder)) => {
                self.apply(expr, operand(0)?, op, self.divisor(expr)?)?
            }
            Kind::Binary(op) => self.apply(expr, operand(0)?, op, operand(1)?)?,
            Kind::If => {
                let holds = self.condition(expr)?;
                let branch = |taken: bool| {
                    let branch = &expr.operands[2 - usize::from(taken)];
                    self.where_it_is(taken, &holds, &|within| match within.integers(branch)? {
                        values if within.own_rows.is_some() => Ok(Grid::Full(within.full(values)?)),
                        values => Ok(values),
                    })
                };
                let (least, greatest) = holds.ends();
                if least == greatest {
                    return operand(2 - least as usize);
                }
                let (then, otherwise) = (branch(true)?, branch(false)?);
                let change = self.apply(expr, then, Op::Subtract, otherwise.clone())?;
                self.apply(
                    expr,
                    self.apply(expr, holds, Op::Multiply, change)?,
                    Op::Add,
                    otherwise,
                )?
            }
            Kind::Field(_) | Kind::Stream(..) | Kind::Window(_) | Kind::Unpacked(_) => {
                unreachable!("a form has reads")
            }
            Kind::Variable(Variable::Parameter(_)) => {
                unreachable!("tensor schemes have no closures")
            }
        })
    }

    /// The rows of each column in turn.
    pub fn floats(&self, expr: &Expr) -> Outcome<Vec<f32>> {
        if !expr.is_float {
            return Ok(self.all(expr)?.into_iter().map(|value| value as f32).collect());
        }
        let (bound, operand) = (self.bound, |index: usize| self.floats(&expr.operands[index]));
        let everywhere = |value| vec![value; self.rows.len() * self.columns.len()];
        Ok(match expr.kind {
            Kind::Literal(value) => everywhere(value.to_f32()),
            Kind::Scalar(member) => match bound.values[member] {
                Value::Float(value) => everywhere(value),
                _ => unreachable!("values are checked against their fields"),
            },
            Kind::Read(read) => to_floats(bound.type_of(read), &self.full(self.bits(read)?)?),
            Kind::Table(table) => {
                let entries = &bound.declaration.tables[table].entries;
                let places = self.full(self.entry(table, expr)?)?.into_iter();
                places.map(|at| Number::to_f32(entries[at as usize])).collect()
            }
            Kind::Negate => operand(0)?.into_iter().map(|value| -value).collect(),
            Kind::HalfSum => {
                self.all(&expr.operands[0])?.into_iter().map(|word| half_sum(word as u32)).collect()
            }
            Kind::Binary(op) => {
                let (mut values, others) = (operand(0)?, operand(1)?);
                let pairs = values.iter_mut().zip(others);
                // Products and sums have loops of their own, which become vector code.
                match op {
                    Op::Multiply => pairs.for_each(|(a, b)| *a = Op::Multiply.on_floats(*a, b)),
                    Op::Add => pairs.for_each(|(a, b)| *a = Op::Add.on_floats(*a, b)),
                    _ => pairs.for_each(|(a, b)| *a = op.on_floats(*a, b)),
                }
                values
            }
            Kind::If => {
                let holds = self.condition(expr)?;
                let branch = |taken: bool| {
                    let branch = &expr.operands[2 - usize::from(taken)];
                    self.where_it_is(taken, &holds, &|within| within.floats(branch))
                };
                let (least, greatest) = holds.ends();
                if least == greatest {
                    return operand(2 - least as usize);
                }
                let (then, otherwise) = (branch(true)?, branch(false)?);
                let all = self.full(holds)?.into_iter().zip(then).zip(otherwise);
                all.map(|((holds, then), otherwise)| if holds != 0 { then } else { otherwise })
                    .collect()
            }
            _ => unreachable!("the other kinds are integers"),
        })
    }

    /// The bit pattern of a read.
    pub fn bits(&self, read: usize) -> Outcome<Grid> {
        let form = self.bound.form;
        match self.assumed {
            Some((code, patterns))
                if code == form.code && [Some(code), form.choice].contains(&Some(read)) =>
            {
                let count = 1 << form.code_type().width();
                let part =
                    |pattern: &i64| if read == code { pattern % count } else { pattern / count };
                return Ok(Grid::Full(patterns.iter().map(part).collect()));
            }
            Some((assumed, patterns)) if assumed == read => {
                return Ok(Grid::Full(patterns.to_vec()));
            }
            _ => {}
        }
        let (origin, mut sum) = (&self.bound.form.reads[read].pieces[0].bit, None);
        for Located { member, at, width, to } in self.locate(read)? {
            let (bytes, mask) = (self.bound.bytes(member), u64::MAX >> (64 - width));
            let part = match at {
                Grid::Split(at)
                    if self.may_mix && to == 0 && at.rows.len().min(at.columns.len()) > 1 =>
                {
                    Grid::Full(gather(bytes, &at, mask))
                }
                at => {
                    self.map(origin, at, |at| ((load(bytes, at as usize) & mask) << to) as i64)?
                }
            };
            sum = Some(match sum {
                Some(sum) => self.apply(origin, sum, Op::Add, part)?,
                None => part,
            });
        }
        Ok(sum.expect("a read has bits"))
    }

    /// Where the bits of a read lie.
    pub fn locate(&self, read: usize) -> Outcome<Vec<Located>> {
        let pieces = self.bound.form.reads[read].pieces.iter();
        let located = pieces.map(|piece| self.locate_piece(piece)).collect::<Outcome<Vec<_>>>()?;
        Ok(located.into_iter().flatten().collect())
    }

    /// Stops unless the values of `expr` lie in `0..end`. `limit` says what that is.
    pub fn check(
        &self,
        expr: &Expr,
        values: &Grid,
        end: i64,
        limit: impl Fn() -> String,
    ) -> Outcome<()> {
        let (least, greatest) = values.ends();
        if least >= 0 && greatest < end {
            return Ok(());
        }
        let (row, column, value) = values.extreme(least >= 0, self.rows.len());
        let ([first_row, first_column], text) =
            (self.bound.origin, self.bound.declaration.text(expr));
        let (n, k) =
            (first_row + self.row(row, column), first_column + self.columns[column] as usize);
        stop!("`{text}` is {value} at n = {n}, k = {k}, but {}", limit())
    }

    pub fn full(&self, grid: Grid) -> Outcome<Vec<i64>> {
        if self.may_mix {
            Ok(grid.into_full([self.rows.len(), self.columns.len()]))
        } else {
            Err(Stop::Mixed)
        }
    }

    /// The row of the matrix at a row and a column of a grid.
    fn row(&self, row: usize, column: usize) -> usize {
        self.own_rows.map_or(self.rows.start + row, |rows| rows[column])
    }

    /// 1 where the condition of an `if` holds, and 0 elsewhere.
    fn condition(&self, choice: &Expr) -> Outcome<Grid> {
        self.apply(choice, self.integers(&choice.operands[0])?, Op::NotEqual, Grid::constant(0))
    }

    /// Evaluates a branch, which has to have a value only where `holds` is `taken`. If it lacks
    /// one elsewhere, those positions get the value of the first that takes the branch.
    fn where_it_is<T>(
        &self,
        taken: bool,
        holds: &Grid,
        branch: &dyn Fn(&Evaluator) -> Outcome<T>,
    ) -> Outcome<T> {
        if !self.is_guarded {
            match branch(self) {
                Err(Stop::Wrong(_)) => {}
                outcome => return outcome,
            }
        }
        // A condition on columns alone leaves the rows as they are. Any other needs a column of
        // its own for each position.
        let by_column = holds.as_split().and_then(Split::as_line).filter(|(by_row, _)| !by_row);
        let (height, holds) = match by_column {
            Some((_, holds)) => (1, holds),
            None => (self.rows.len(), self.full(holds.clone())?),
        };
        let is_taken = |at: &usize| holds[*at] == i64::from(taken);
        let first = (0..holds.len()).find(is_taken).expect("some position takes each branch");
        let sources = (0..holds.len()).map(|at| if is_taken(&at) { at } else { first });

        let columns: Vec<u32> = sources.clone().map(|at| self.columns[at / height]).collect();
        let rows: Vec<usize> =
            sources.clone().map(|at| self.row(at % height, at / height)).collect();
        let assumed =
            self.assumed.map(|(read, all)| (read, Vec::from_iter(sources.map(|at| all[at]))));
        let has_own_rows = height > 1 || self.own_rows.is_some();
        branch(&Evaluator {
            rows: if has_own_rows { 0..1 } else { self.rows.clone() },
            columns: &columns,
            assumed: assumed.as_ref().map(|(read, patterns)| (*read, &patterns[..])),
            own_rows: has_own_rows.then_some(&rows),
            is_guarded: true,
            ..*self
        })
    }

    fn locate_piece(&self, piece: &Piece) -> Outcome<Vec<Located>> {
        let &Piece { member, axis, to, ref bit, .. } = piece;
        let (declared, shape) =
            (&self.bound.declaration.members[member], &self.bound.shapes[member]);
        let (name, size) = (&declared.name, i64::from(self.bound.element(member).width()));
        let width = if declared.ty.is_none() { size as u32 } else { piece.width };
        let with = |grid, op, constant| self.apply(bit, grid, op, Grid::constant(constant));
        let stride = |axis: usize| {
            shape[axis + 1..].iter().fold(size, |all, &length| all.saturating_mul(length as i64))
        };

        let mut start = Grid::constant(0);
        for (axis, (index, &length)) in piece.indices.iter().zip(shape).enumerate() {
            if length == 1 && declared.shape[axis].may_be_one {
                continue;
            }
            let values = self.integers(index)?;
            self.check(index, &values, length as i64, || {
                format!("`{name}` has {length} values there")
            })?;
            start = self.apply(index, start, Op::Add, with(values, Op::Multiply, stride(axis))?)?;
        }
        if piece.is_ring {
            return Ok(vec![Located { member, at: start, width, to }]);
        }
        let (bits, room) = (self.integers(bit)?, size * axis.map_or(1, |axis| shape[axis] as i64));
        let limit = || format!("{width} bits are read from there, and `{name}` has {room}");
        self.check(bit, &bits, room - i64::from(width) + 1, limit)?;
        let Some(stride) = axis.map(stride).filter(|&stride| stride != size) else {
            return Ok(vec![Located {
                member,
                at: self.apply(bit, start, Op::Add, bits)?,
                width,
                to,
            }]);
        };

        // A value that straddles two words, which are not neighbours, is read bit by bit.
        let straddles = with(bits.clone(), Op::Remainder, size)?.ends().1 + i64::from(width) > size;
        let (parts, width) = if straddles { (width, 1) } else { (1, width) };
        let part = |skipped: u32| {
            let bits = with(bits.clone(), Op::Add, skipped.into())?;
            let word = with(with(bits.clone(), Op::Quotient, size)?, Op::Multiply, stride)?;
            let within = self.apply(bit, word, Op::Add, with(bits, Op::Remainder, size)?)?;
            Ok(Located {
                member,
                at: self.apply(bit, start.clone(), Op::Add, within)?,
                width,
                to: to + skipped,
            })
        };
        (0..parts).map(part).collect()
    }

    /// The place of an entry of a table.
    fn entry(&self, table: usize, expr: &Expr) -> Outcome<Grid> {
        let mut place = Grid::constant(0);
        for (index, &length) in
            expr.operands.iter().zip(&self.bound.declaration.tables[table].shape)
        {
            let values = self.integers(index)?;
            self.check(index, &values, length as i64, || {
                format!("the table has {length} entries")
            })?;
            let start = self.apply(expr, place, Op::Multiply, Grid::constant(length as i64))?;
            place = self.apply(expr, start, Op::Add, values)?;
        }
        Ok(place)
    }

    fn divisor(&self, division: &Expr) -> Outcome<Grid> {
        let (divisor, declaration) =
            (self.integers(&division.operands[1])?, self.bound.declaration);
        if divisor.as_constant() == Some(0) {
            let (name, whole) =
                (declaration.text(&division.operands[1]), declaration.text(division));
            stop!("`{name}` is 0, but `{whole}` divides by it");
        }
        Ok(divisor)
    }

    fn apply(&self, expr: &Expr, a: Grid, op: Op, b: Grid) -> Outcome<Grid> {
        match (op, a.as_constant(), b.as_constant()) {
            (Op::Add | Op::Subtract, _, Some(0)) | (Op::Multiply, _, Some(1)) => return Ok(a),
            (Op::Add, Some(0), _) => return Ok(b),
            _ => {}
        }
        if let (Grid::Split(a), Grid::Split(b)) = (&a, &b)
            && let Some(split) = a.apply(op, b)
        {
            return Ok(Grid::Split(split));
        }
        let list = |grid: Grid| match grid.as_constant() {
            Some(value) if self.may_mix => Ok(vec![value]),
            _ => self.full(grid),
        };
        let (a, b) = (self.full(a)?, list(b)?);
        match zip(&a, op, &b) {
            Some(values) => Ok(Grid::Full(values)),
            None => stop!("`{}` overflows, or divides by zero", self.bound.declaration.text(expr)),
        }
    }

    #[inline(always)]
    fn map(&self, expr: &Expr, grid: Grid, change: impl Fn(i64) -> i64) -> Outcome<Grid> {
        let changed = |values: Vec<i64>| values.into_iter().map(&change).collect();
        if let Grid::Split(split) = &grid
            && let Some((by_row, values)) = split.as_line()
        {
            return match Split::from_line(by_row, changed(values)) {
                Some(split) => Ok(Grid::Split(split)),
                None => stop!("`{}` overflows", self.bound.declaration.text(expr)),
            };
        }
        Ok(Grid::Full(changed(self.full(grid)?)))
    }
}

/// The bits in `mask` from each place of `at` on: the usual read, whose places need not be written down.
fn gather(bytes: &[u8], Split { rows, columns }: &Split, mask: u64) -> Vec<i64> {
    let row_bytes = Vec::from_iter(rows.iter().map(|&row| row as usize / 8));
    let rows_start_bytes = rows.iter().all(|row| row % 8 == 0);
    let reach = row_bytes.iter().fold(0, |last, &row| row.max(last)) + size_of::<u64>();
    let mut values = Vec::with_capacity(rows.len() * columns.len());
    for &column in columns {
        match bytes[column as usize / 8..].get(..reach) {
            // Floats and bytes need no shift, and away from the tensor's end no care.
            Some(bytes) if rows_start_bytes && column % 8 == 0 => {
                let word = |row: usize| bytes[row..row + 8].try_into().expect("eight bytes");
                values.extend(
                    row_bytes.iter().map(|&row| (u64::from_le_bytes(word(row)) & mask) as i64),
                );
            }
            _ => values.extend(
                rows.iter().map(|row| (load(bytes, (row + column) as usize) & mask) as i64),
            ),
        }
    }
    values
}

/// The values of bit patterns of a float type.
fn to_floats(ty: Type, patterns: &[i64]) -> Vec<f32> {
    let mut values = vec![0.0; patterns.len()];
    let pairs = values.iter_mut().zip(patterns);
    match ty {
        Type::Float(format) => vectors().run(
            #[inline(always)]
            move || {
                for (value, &bits) in pairs {
                    *value = format.value(bits as u32);
                }
            },
        ),
        _ if patterns.len() <= 256 => {
            pairs.for_each(|(value, &bits)| *value = ty.value(bits as u64).to_f32())
        }
        _ => {
            let table: [f32; 256] = std::array::from_fn(|bits| ty.value(bits as u64).to_f32());
            pairs.for_each(|(value, &bits)| *value = table[usize::from(bits as u8)]);
        }
    }
    values
}

/// At least 57 bits from bit `at` on. Those past the end are 0.
#[inline(always)]
pub(super) fn load(bytes: &[u8], at: usize) -> u64 {
    #[cold]
    fn near_the_end(rest: &[u8]) -> u64 {
        rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
    }
    let word = match bytes.get(at / 8..at / 8 + 8) {
        Some(word) => u64::from_le_bytes(word.try_into().expect("eight bytes")),
        None => near_the_end(&bytes[at / 8..]),
    };
    word >> (at % 8)
}
