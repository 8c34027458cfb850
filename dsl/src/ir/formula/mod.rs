//! The formulas of block schemes and of tensor schemes: their tree, their rules and their form.

mod evaluate;
pub mod families;
pub mod form;
mod operator;

use super::types::Number;
pub use evaluate::{Evaluate, Table};
pub use operator::{Op, WORD_BITS, byte_sum, count_ones, half_sum};

/// A formula, or a part of one. `O` says where it was written, which comparisons ignore.
#[derive(Clone, Debug)]
pub struct Expr<O> {
    /// The operation, or the name.
    pub kind: Kind,
    /// The operands of the operation, or the indices of the name.
    pub operands: Vec<Self>,
    /// Whether its value is a float.
    pub is_float: bool,
    /// What an error about it points at.
    pub origin: O,
}

/// The kinds of [`Expr`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A number.
    Literal(Number),
    /// A position or a size.
    Variable(Variable),
    /// An element of this field. The operands are the indices.
    Field(usize),
    /// `bits`, along an axis of a field: the field, then the axis, whose operand counts bits.
    Stream(usize, usize),
    /// `window`, along the last axis of this tensor. The last operand is where it ends.
    Window(usize),
    /// This field of a tensor scheme, which is a number and no tensor.
    Scalar(usize),
    /// Whether this optional tensor is there.
    IsSome(usize),
    /// This entry of a tensor scheme's `#[unpack]`.
    Unpacked(usize),
    /// A stored value, by its place in a list. Specializing leaves it where a field was read.
    Read(usize),
    /// An entry of this table. The operands are the indices.
    Table(usize),
    /// `-operand`.
    Negate,
    /// `count_ones(operand)`.
    CountOnes,
    /// `byte_sum(operand)`.
    ByteSum,
    /// `half_sum(operand)`.
    HalfSum,
    /// An operator.
    Binary(Op),
    /// The operands are the condition and the two branches. Only the branch taken is evaluated.
    If,
}

/// What a formula can name besides fields and tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Variable {
    /// This parameter of a closure. In a block scheme's `value`, the first is `i`.
    Parameter(usize),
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

/// Where a declaration is wrong, and how.
#[derive(Clone, Debug)]
pub struct Mistake<O>(pub O, pub String);

/// Returns a [`Mistake`] that points at an expression.
macro_rules! refuse {
    ($expr:expr, $($message:tt)+) => {
        return Err($crate::ir::formula::Mistake($expr.origin.clone(), format!($($message)+)).into())
    };
}
pub(crate) use refuse;

impl<O> PartialEq for Expr<O> {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, self.is_float, &self.operands) == (other.kind, other.is_float, &other.operands)
    }
}

impl<O: Clone> Expr<O> {
    /// From its parts.
    pub fn new(kind: Kind, operands: Vec<Self>, is_float: bool, origin: O) -> Self {
        Self { kind, operands, is_float, origin }
    }

    /// A number.
    pub fn literal(value: Number, origin: &O) -> Self {
        let is_float = matches!(value, Number::Float(_));
        Self::new(Kind::Literal(value), Vec::new(), is_float, origin.clone())
    }

    /// `left op right`.
    pub fn binary(op: Op, left: Self, right: Self, origin: &O) -> Self {
        let is_float =
            left.is_float || right.is_float || matches!(op, Op::FloatDivide | Op::FloatPower);
        Self::new(Kind::Binary(op), vec![left, right], is_float, origin.clone())
    }

    /// `self op right`. Errors point at `right`.
    pub fn then(self, op: Op, right: Self) -> Self {
        let origin = right.origin.clone();
        Self::binary(op, self, right, &origin)
    }

    /// `-self` if `negate`, and else `self`.
    pub fn negated_if(self, negate: bool) -> Self {
        if !negate {
            return self;
        }
        let (is_float, origin) = (self.is_float, self.origin.clone());
        Self::new(Kind::Negate, vec![self], is_float, origin)
    }

    /// The same value as a float.
    pub fn into_float(self) -> Self {
        if self.is_float {
            return self;
        }
        Self::literal(Number::Float(1.0), &self.origin).then(Op::Multiply, self)
    }

    /// Its value, if it is an integer literal.
    pub fn as_integer(&self) -> Option<i64> {
        let Kind::Literal(Number::Integer(value)) = self.kind else { return None };
        value.try_into().ok()
    }

    /// The parts that `&&` joins.
    pub fn conditions(&self) -> Vec<&Self> {
        match (self.kind, &self.operands[..]) {
            (Kind::If, [left, right, otherwise]) if otherwise.as_integer() == Some(0) => {
                [left.conditions(), right.conditions()].concat()
            }
            _ => vec![self],
        }
    }

    /// The first part, in written order, of which `test` holds.
    pub fn find(&self, test: &impl Fn(&Self) -> bool) -> Option<&Self> {
        if test(self) {
            return Some(self);
        }
        self.operands.iter().find_map(|operand| operand.find(test))
    }

    /// Whether its value depends on the struct's fields.
    pub fn reads_data(&self) -> bool {
        use Kind::{Field, IsSome, Read, Scalar, Stream, Unpacked, Window};
        let is_data = |part: &Self| {
            matches!(
                part.kind,
                Field(_) | Stream(..) | Window(_) | Scalar(_) | IsSome(_) | Unpacked(_) | Read(_)
            )
        };
        self.find(&is_data).is_some()
    }

    /// Whether it is made of numbers and tables alone.
    pub fn is_constant(&self) -> bool {
        !self.reads_data() && self.find(&|part| matches!(part.kind, Kind::Variable(_))).is_none()
    }

    /// Whether it is an operation that [`form`] can rearrange.
    pub fn is_arithmetic(&self) -> bool {
        matches!(
            self.kind,
            Kind::Negate | Kind::Binary(Op::Add | Op::Subtract | Op::Multiply | Op::FloatDivide)
        )
    }
}
