//! The value of a formula at one position, with every operation and index checked.

use super::{Expr, Kind, Op, byte_sum, count_ones, half_sum};
use crate::ir::types::Number;

/// The constants of one `#[table]`.
#[derive(Clone, Debug)]
pub struct Table {
    /// What formulas call it.
    pub name: String,
    /// Whether its entries are floats.
    pub is_float: bool,
    /// The lengths of its one or two dimensions.
    pub shape: Vec<usize>,
    /// In row-major order.
    pub entries: Vec<Number>,
}

/// Gives the names in a formula their values. The provided methods then evaluate it.
pub trait Evaluate<O> {
    /// Why a formula has no value.
    type Error;

    /// What [`Kind::Table`] refers to.
    fn tables(&self) -> &[Table];

    /// The value of a variable, or of something that is stored.
    fn look_up(&self, name: &Expr<O>) -> Result<Number, Self::Error>;

    /// An error that points at `expr`.
    fn error(&self, expr: &Expr<O>, message: String) -> Self::Error;

    /// The value of `expr`.
    fn number(&self, expr: &Expr<O>) -> Result<Number, Self::Error> {
        let operand = |index: usize| self.number(&expr.operands[index]);
        let on_integers = |op: Op, a, b| {
            let value = op.on_wide_integers(a, b).map(Number::Integer);
            value.ok_or_else(|| self.error(expr, op.complaint(a, b)))
        };
        match expr.kind {
            Kind::Literal(value) => Ok(value),
            Kind::Table(table) => {
                let (table, mut entry) = (&self.tables()[table], 0);
                for (index, &length) in expr.operands.iter().zip(&table.shape) {
                    entry = entry * length + self.index(index, &table.name, length)?;
                }
                Ok(table.entries[entry])
            }
            Kind::Negate => match operand(0)? {
                Number::Float(value) => Ok(Number::Float(-value)),
                Number::Integer(value) => on_integers(Op::Subtract, 0, value),
            },
            Kind::CountOnes => count_ones(operand(0)?.integer())
                .map(|count| Number::Integer(count.into()))
                .map_err(|complaint| self.error(expr, complaint)),
            Kind::ByteSum => Ok(Number::Integer(byte_sum(operand(0)?.integer() as u32).into())),
            Kind::HalfSum => Ok(Number::Float(half_sum(operand(0)?.integer() as u32))),
            Kind::Binary(op) if expr.is_float => {
                Ok(Number::Float(op.on_floats(operand(0)?.to_f32(), operand(1)?.to_f32())))
            }
            Kind::Binary(op) => on_integers(op, operand(0)?.integer(), operand(1)?.integer()),
            Kind::If => self.number(self.branch(expr)?),
            _ => self.look_up(expr),
        }
    }

    /// The value of `expr`, which is no float.
    fn integer(&self, expr: &Expr<O>) -> Result<i128, Self::Error> {
        self.number(expr).map(Number::integer)
    }

    /// The branch that an `if` takes.
    fn branch<'e>(&self, choice: &'e Expr<O>) -> Result<&'e Expr<O>, Self::Error> {
        Ok(&choice.operands[if self.integer(&choice.operands[0])? != 0 { 1 } else { 2 }])
    }

    /// The value of `index`, which must lie within the array `name` of this length.
    fn index(&self, index: &Expr<O>, name: &str, length: usize) -> Result<usize, Self::Error> {
        let value = self.integer(index)?;
        usize::try_from(value).ok().filter(|&value| value < length).ok_or_else(|| {
            let problem = format!("index {value} is out of range: `{name}` has length {length}");
            self.error(index, format!("{problem}; correct the index or the length"))
        })
    }
}
