//! The value of an expression, with every operation checked.

use std::fmt::Display;

use super::expr::{Expr, Formula, Kind, Op};
use super::scope::{Element, Scope};
use super::types::Number;

/// Shifts are shorter than this, and `bits` reads this many.
pub(super) const WORD_BITS: usize = 64;

/// Something that depends on a block's bytes.
pub(super) enum Datum {
    Element(Element),
    Stream { field: usize, at: usize },
    Input(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Evaluator<'a> {
    pub scope: &'a Scope,
    names: &'a [String],
    variables: &'a [usize],
    data: &'a dyn Fn(Datum) -> Number,
}

impl<'a> Evaluator<'a> {
    /// An evaluator for constants.
    pub fn new(scope: &'a Scope) -> Self {
        let data = &|_| unreachable!("only expressions that read no field are evaluated");
        Self { scope, names: &[], variables: &[], data }
    }

    /// Gives the variables of `formula` values.
    pub fn at(self, formula: &'a Formula, variables: &'a [usize]) -> Self {
        Self { names: &formula.variables, variables, ..self }
    }

    pub fn with_data(self, data: &'a dyn Fn(Datum) -> Number) -> Self {
        Self { data, ..self }
    }

    pub fn integer(&self, expr: &Expr) -> syn::Result<i128> {
        self.number(expr).map(Number::integer)
    }

    pub fn number(&self, expr: &Expr) -> syn::Result<Number> {
        let operands = &expr.operands;
        Ok(match expr.kind {
            Kind::Literal(value) => value,
            Kind::Variable(variable) => Number::Integer(self.variables[variable] as i128),
            Kind::Field(field) => (self.data)(Datum::Element(self.element(field, expr)?)),
            Kind::Stream(field) => {
                (self.data)(Datum::Stream { field, at: self.stream_start(field, expr)? })
            }
            Kind::Input(input) => (self.data)(Datum::Input(input)),
            Kind::Table(table) => {
                let table = &self.scope.tables[table];
                let mut entry = 0;
                for (index, &length) in operands.iter().zip(&table.shape) {
                    entry = entry * length + self.index(index, &table.name, length)?;
                }
                table.entries[entry]
            }
            Kind::Negate => match self.number(&operands[0])? {
                Number::Float(value) => Number::Float(-value),
                Number::Integer(value) => self.integer_operation(expr, Op::Subtract, 0, value)?,
            },
            Kind::CountOnes => match self.integer(&operands[0])? {
                value @ ..0 => {
                    return Err(self.error(expr, format!("{value} is negative; mask it first")));
                }
                value => Number::Integer(value.count_ones().into()),
            },
            Kind::Binary(op) => {
                let (left, right) = (self.number(&operands[0])?, self.number(&operands[1])?);
                if expr.is_float {
                    Number::Float(op.on_floats(left.to_f32(), right.to_f32()))
                } else {
                    self.integer_operation(expr, op, left.integer(), right.integer())?
                }
            }
            Kind::If => self.number(self.branch(expr)?)?,
        })
    }

    /// The branch that an `if` takes.
    pub fn branch<'e>(&self, choice: &'e Expr) -> syn::Result<&'e Expr> {
        Ok(&choice.operands[if self.integer(&choice.operands[0])? != 0 { 1 } else { 2 }])
    }

    /// The element that a mention of `field` reads.
    pub fn element(&self, field: usize, mention: &Expr) -> syn::Result<Element> {
        let declared = &self.scope.fields[field];
        let index = match mention.operands.first() {
            Some(index) => self.index(index, &declared.name, declared.elements())?,
            None => 0,
        };
        Ok(Element { field, index })
    }

    /// The bit of `field` at which a call of `bits` starts.
    pub fn stream_start(&self, field: usize, call: &Expr) -> syn::Result<usize> {
        let (field, at) = (&self.scope.fields[field], self.integer(&call.operands[0])?);
        let bits = field.total_bits();
        usize::try_from(at).ok().filter(|&at| at < bits).ok_or_else(|| {
            let problem = format!("bit {at} is out of range: `{}` holds {bits} bits", field.name);
            self.error(&call.operands[0], format!("{problem}; correct the position or the length"))
        })
    }

    pub fn shift(&self, expr: &Expr, amount: i128) -> syn::Result<usize> {
        usize::try_from(amount).ok().filter(|&amount| amount < WORD_BITS).ok_or_else(|| {
            let most = WORD_BITS - 1;
            self.error(expr, format!("this shifts by {amount}; shift by 0 to {most}"))
        })
    }

    /// An error on `expr` that gives the values of the variables.
    pub fn error(&self, expr: &Expr, message: impl Display) -> syn::Error {
        let values = self.names.iter().zip(self.variables);
        let values: Vec<_> = values.map(|(name, value)| format!("{name} = {value}")).collect();
        let place =
            if values.is_empty() { String::new() } else { format!("at {}, ", values.join(", ")) };
        syn::Error::new_spanned(&expr.origin, format!("{place}{message}"))
    }

    pub fn index(&self, index: &Expr, name: &str, length: usize) -> syn::Result<usize> {
        let value = self.integer(index)?;
        usize::try_from(value).ok().filter(|&value| value < length).ok_or_else(|| {
            let problem = format!("index {value} is out of range: `{name}` has length {length}");
            self.error(index, format!("{problem}; correct the index or the length"))
        })
    }

    fn integer_operation(&self, expr: &Expr, op: Op, a: i128, b: i128) -> syn::Result<Number> {
        let result = match op {
            Op::Add => a.checked_add(b),
            Op::Subtract => a.checked_sub(b),
            Op::Multiply => a.checked_mul(b),
            Op::Quotient | Op::Remainder if b == 0 => {
                return Err(self.error(expr, format!("this divides {a} by zero")));
            }
            Op::Quotient => a.checked_div(b),
            Op::Remainder => a.checked_rem(b),
            Op::Power if b < 0 => {
                let message = format!("the exponent is {b}, but an integer is needed here");
                return Err(self.error(expr, message));
            }
            Op::Power => u32::try_from(b).ok().and_then(|exponent| a.checked_pow(exponent)),
            Op::ShiftLeft => a.checked_mul(1 << self.shift(expr, b)?),
            Op::ShiftRight => Some(a >> self.shift(expr, b)?),
            Op::And => Some(a & b),
            Op::Or => Some(a | b),
            Op::Xor => Some(a ^ b),
            Op::Equal => Some((a == b).into()),
            Op::NotEqual => Some((a != b).into()),
            Op::Less => Some((a < b).into()),
            Op::LessOrEqual => Some((a <= b).into()),
            Op::Greater => Some((a > b).into()),
            Op::GreaterOrEqual => Some((a >= b).into()),
            Op::FloatDivide | Op::FloatPower => unreachable!("these give floats"),
        };
        let overflow = || self.error(expr, format!("this overflows, with operands {a} and {b}"));
        result.map(Number::Integer).ok_or_else(overflow)
    }
}
