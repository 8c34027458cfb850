//! The formulas of tensor schemes.

use super::Read;
use crate::operator::Op;
use crate::types::Number;

/// A formula, or a part of one.
#[derive(Clone, Debug, PartialEq)]
pub struct Expr {
    /// What it does.
    pub kind: Kind,
    /// What it does that to.
    pub operands: Vec<Expr>,
    /// Whether its value is a float.
    pub is_float: bool,
    /// Where it was written.
    pub origin: Origin,
}

/// The kinds of [`Expr`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A number.
    Literal(Number),
    /// A position or a size.
    Variable(Variable),
    /// This member, which is a scalar.
    Scalar(usize),
    /// Whether this member, which is optional, is there.
    IsSome(usize),
    /// An element of this member. The operands are the indices.
    Element(usize),
    /// The bits of a member along an axis. The operand of that axis counts bits.
    Stream(usize, usize),
    /// This field of `#[unpack]`.
    Unpacked(usize),
    /// What a [`Form`](super::Form) has in place of the four kinds above.
    Read(usize),
    /// An entry of this table. The operands are the indices.
    Table(usize),
    /// `-operand`.
    Negate,
    /// `count_ones(operand)`.
    CountOnes,
    /// An operator.
    Binary(Op),
    /// The `/` of a shape, which rounds up.
    DivideUp,
    /// The operands are the condition and the two branches.
    If,
}

/// What a formula can name besides fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Variable {
    /// `n`
    Row,
    /// `k`
    Column,
    /// `g`
    Group,
    /// `N`
    Rows,
    /// `K`
    Columns,
    /// `G`
    Groups,
}

/// An index into [`Declaration::texts`](super::Declaration::texts), which comparisons ignore.
#[derive(Clone, Copy, Debug)]
pub struct Origin(pub usize);

impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Expr {
    /// From its parts.
    pub fn new(kind: Kind, operands: Vec<Self>, is_float: bool, origin: usize) -> Self {
        Self { kind, operands, is_float, origin: Origin(origin) }
    }

    /// A number in the place of this.
    pub fn literal(&self, value: Number) -> Self {
        let is_float = matches!(value, Number::Float(_));
        Self::new(Kind::Literal(value), Vec::new(), is_float, self.origin.0)
    }

    pub(super) fn integer(&self, value: i64) -> Self {
        self.literal(Number::Integer(value.into()))
    }

    /// Its value, if it is an integer literal.
    pub fn as_integer(&self) -> Option<i64> {
        let Kind::Literal(Number::Integer(value)) = self.kind else { return None };
        value.try_into().ok()
    }

    /// `self op right`.
    pub fn then(self, op: Op, right: Self) -> Self {
        let is_float = self.is_float || right.is_float || op == Op::FloatDivide;
        let origin = self.origin.0;
        Self::new(Kind::Binary(op), vec![self, right], is_float, origin)
    }

    pub(super) fn negated(self) -> Self {
        let (is_float, origin) = (self.is_float, self.origin.0);
        Self::new(Kind::Negate, vec![self], is_float, origin)
    }

    /// Whether `test` holds of a part, or of one of the position of something that it reads.
    pub fn has(&self, reads: &[Read], test: &impl Fn(Kind) -> bool) -> bool {
        let in_position = |read: &Read| read.position().any(|part| part.has(reads, test));
        test(self.kind)
            || self.operands.iter().any(|operand| operand.has(reads, test))
            || matches!(self.kind, Kind::Read(read) if in_position(&reads[read]))
    }

    /// Whether it names `variable`, as [`has`](Self::has) looks for it.
    pub fn uses(&self, reads: &[Read], variable: Variable) -> bool {
        self.has(reads, &|kind| kind == Kind::Variable(variable))
    }

    /// Whether it is the same for every weight of a matrix.
    pub fn is_uniform(&self, reads: &[Read]) -> bool {
        use Variable::{Column, Group, Row};
        !self.has(reads, &|kind| matches!(kind, Kind::Variable(Row | Column | Group)))
    }
}
