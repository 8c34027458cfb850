//! The formulas of one case: settings filled in, constants folded, and every read a [`Read`].

use super::{Declaration, Expr, Mistake, Origin, Read, pieces, trellis};
use crate::ir::formula::{self, Evaluate, Kind, Table, refuse};
use crate::ir::types::{Number, Type};

pub(super) struct Specializer<'a> {
    pub declaration: &'a Declaration,
    pub settings: &'a [Option<i64>],
    pub reads: Vec<Read>,
}

impl Specializer<'_> {
    pub fn expr(&mut self, expr: &Expr) -> Result<Expr, Mistake> {
        let read = match expr.kind {
            Kind::Field(member) => {
                let ty = self.declaration.members[member].ty;
                Read { ty, pieces: vec![pieces::whole(self, expr)?], origin: expr.origin }
            }
            Kind::Unpacked(field) => self.unpacked(field, expr)?,
            _ => return self.operation(expr),
        };
        let is_same = |known: &Read| known.ty == read.ty && known.pieces == read.pieces;
        let index = self.reads.iter().position(is_same).unwrap_or_else(|| {
            self.reads.push(read);
            self.reads.len() - 1
        });
        Ok(Expr::new(Kind::Read(index), Vec::new(), expr.is_float, expr.origin))
    }

    /// Leaves out a branch that is never taken.
    fn operation(&mut self, expr: &Expr) -> Result<Expr, Mistake> {
        match expr.kind {
            Kind::Scalar(member) | Kind::IsSome(member) => {
                let literal =
                    |value: i64| Expr::literal(Number::Integer(value.into()), &expr.origin);
                return Ok(self.settings[member].map_or(expr.clone(), literal));
            }
            Kind::If => {
                if let Some(branch) = self.branch(expr)? {
                    return self.expr(branch);
                }
            }
            _ => {}
        }
        let operands = expr.operands.iter().map(|part| self.expr(part));
        let operands = operands.collect::<Result<_, _>>()?;
        let expr = Expr { operands, ..*expr };
        match (Constants { declaration: self.declaration, code: None }).value(&expr)? {
            Some(Number::Integer(value)) if i64::try_from(value).is_err() => {
                refuse!(expr, "this is {value}, which is too large for `i64`")
            }
            Some(value) => Ok(Expr::literal(value, &expr.origin)),
            None => Ok(expr),
        }
    }

    /// The branch that an `if` takes, if the settings decide that.
    pub fn branch<'e>(&mut self, choice: &'e Expr) -> Result<Option<&'e Expr>, Mistake> {
        let condition = self.expr(&choice.operands[0])?.as_integer();
        Ok(condition.map(|holds| &choice.operands[if holds != 0 { 1 } else { 2 }]))
    }

    fn unpacked(&mut self, field: usize, mention: &Expr) -> Result<Read, Mistake> {
        let unpacked = &self.declaration.unpacked[field];
        let mut ty = unpacked.ty;
        if let Some(written) = &unpacked.width {
            let Some(width) = self.expr(written)?.as_integer() else {
                refuse!(
                    written,
                    "a width must be known to kernels; list its values with `#[one_of]`"
                );
            };
            ty = match (ty, width) {
                (Type::Unsigned(_), 1..=32) => Type::Unsigned(width as u32),
                (Type::Signed(_), 2..=32) => Type::Signed(width as u32),
                _ => refuse!(
                    written,
                    "a field cannot have {width} bits; use `u1` to `u32`, or `i2` to `i32`"
                ),
            };
        }
        let pieces = match unpacked.formula.kind {
            Kind::Window(_) => vec![trellis::piece(self, &unpacked.formula)?],
            _ => pieces::field(self, &unpacked.formula, ty.width())?,
        };
        Ok(Read { ty: Some(ty), pieces, origin: mention.origin })
    }
}

/// Evaluates what is known before any tensor is.
pub(super) struct Constants<'a> {
    pub declaration: &'a Declaration,
    /// A read, and the value that it is taken to have.
    pub code: Option<(usize, Number)>,
}

impl Constants<'_> {
    /// `None` if `expr` depends on a tensor, on a setting or on the position.
    pub fn value(&self, expr: &Expr) -> Result<Option<Number>, Mistake> {
        self.number(expr).map(Some).or_else(|mistake| mistake.map_or(Ok(None), Err))
    }
}

impl Evaluate<Origin> for Constants<'_> {
    type Error = Option<Mistake>;

    fn tables(&self) -> &[Table] {
        &self.declaration.tables
    }

    fn look_up(&self, name: &Expr) -> Result<Number, Self::Error> {
        self.code.filter(|code| name.kind == Kind::Read(code.0)).map(|code| code.1).ok_or(None)
    }

    fn error(&self, expr: &Expr, message: String) -> Self::Error {
        Some(formula::Mistake(expr.origin, message))
    }
}
