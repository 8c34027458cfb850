//! Formulas whose names and types are resolved.

use std::rc::Rc;

use proc_macro2::TokenStream;
use quote::ToTokens;

use super::types::Number;
pub(super) use crate::operator::Op;

/// An expression and the names of its variables.
pub(super) struct Formula {
    pub variables: Vec<String>,
    pub body: Expr,
}

#[derive(Clone, PartialEq)]
pub(super) struct Expr {
    pub kind: Kind,
    pub operands: Vec<Expr>,
    pub is_float: bool,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Literal(Number),
    Variable(usize),
    /// The operand is the index, if the field is an array.
    Field(usize),
    /// `bits(field, operand)`.
    Stream(usize),
    /// The operands are the indices.
    Table(usize),
    /// What specializing leaves in the place of a field.
    Input(usize),
    Negate,
    CountOnes,
    Binary(Op),
    /// The operands are the condition and the two branches.
    If,
}

/// The tokens that errors point at. They take no part in comparisons.
#[derive(Clone)]
pub(super) struct Origin(Rc<TokenStream>);

impl Origin {
    pub fn new(tokens: &impl ToTokens) -> Self {
        Self(Rc::new(tokens.to_token_stream()))
    }
}

impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl ToTokens for Origin {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        self.0.to_tokens(tokens);
    }
}

impl Expr {
    pub fn literal(value: Number, origin: &Origin) -> Self {
        let is_float = matches!(value, Number::Float(_));
        Self { kind: Kind::Literal(value), operands: Vec::new(), is_float, origin: origin.clone() }
    }

    pub fn binary(op: Op, left: Self, right: Self, origin: &Origin) -> Self {
        let is_float =
            left.is_float || right.is_float || matches!(op, Op::FloatDivide | Op::FloatPower);
        let (kind, origin) = (Kind::Binary(op), origin.clone());
        Self { kind, operands: vec![left, right], is_float, origin }
    }

    pub fn negated_if(self, negate: bool) -> Self {
        if !negate {
            return self;
        }
        let (is_float, origin) = (self.is_float, self.origin.clone());
        Self { kind: Kind::Negate, operands: vec![self], is_float, origin }
    }

    /// Applies `op` with `right` as the second operand. Errors point at `right`.
    pub fn then(self, op: Op, right: Self) -> Self {
        let origin = right.origin.clone();
        Self::binary(op, self, right, &origin)
    }

    pub fn into_float(self) -> Self {
        if self.is_float {
            return self;
        }
        Self::literal(Number::Float(1.0), &self.origin).then(Op::Multiply, self)
    }

    /// The parts that `&&` joins.
    pub fn conditions(&self) -> Vec<&Self> {
        match (self.kind, &self.operands[..]) {
            (Kind::If, [left, right, otherwise])
                if otherwise.kind == Kind::Literal(Number::Integer(0)) =>
            {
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

    /// Whether the value depends on a block's bytes.
    pub fn reads_data(&self) -> bool {
        self.find(&|part| matches!(part.kind, Kind::Field(_) | Kind::Stream(_) | Kind::Input(_)))
            .is_some()
    }

    pub fn is_constant(&self) -> bool {
        !self.reads_data() && self.find(&|part| matches!(part.kind, Kind::Variable(_))).is_none()
    }
}
