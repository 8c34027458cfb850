//! The formulas of one case: settings filled in, constants folded, and every read a [`Read`].

use super::{Declaration, Expr, Kind, Mistake, Read, pieces, refuse};
use crate::types::{Number, Type};

pub(super) struct Specializer<'a> {
    pub declaration: &'a Declaration,
    pub settings: &'a [Option<i64>],
    pub reads: Vec<Read>,
}

impl Specializer<'_> {
    pub fn expr(&mut self, expr: &Expr) -> Result<Expr, Mistake> {
        let read = match expr.kind {
            Kind::Element(member) => {
                let ty = self.declaration.members[member].ty;
                Read { ty, pieces: vec![pieces::whole(self, expr)?], origin: expr.origin }
            }
            Kind::Unpacked(field) => self.unpacked(field, expr)?,
            _ => return self.operation(expr),
        };
        let index = self.reads.iter().position(|known| *known == read).unwrap_or_else(|| {
            self.reads.push(read);
            self.reads.len() - 1
        });
        Ok(Expr::new(Kind::Read(index), Vec::new(), expr.is_float, expr.origin.0))
    }

    /// Leaves out a branch that is never taken.
    fn operation(&mut self, expr: &Expr) -> Result<Expr, Mistake> {
        match expr.kind {
            Kind::Scalar(member) | Kind::IsSome(member) => {
                return Ok(self.settings[member].map_or(expr.clone(), |value| expr.integer(value)));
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
        fold(self.declaration, Expr { operands, ..*expr })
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
        let pieces = pieces::field(self, &unpacked.formula, ty.width())?;
        Ok(Read { ty: Some(ty), pieces, origin: mention.origin })
    }
}

/// A literal, if the operands are literals.
pub(super) fn fold(declaration: &Declaration, expr: Expr) -> Result<Expr, Mistake> {
    let literal =
        |part: &Expr| if let Kind::Literal(value) = part.kind { Some(value) } else { None };
    let Some(values) = expr.operands.iter().map(literal).collect::<Option<Vec<_>>>() else {
        return Ok(expr);
    };
    let value = match (expr.kind, &values[..]) {
        (Kind::Negate, [Number::Float(value)]) => Number::Float(-value),
        (Kind::Negate, [value]) => Number::Integer(-value.integer()),
        (Kind::CountOnes, [value]) => Number::Integer((value.integer() as u64).count_ones().into()),
        (Kind::If, &[holds, then, otherwise]) => {
            if holds.integer() != 0 {
                then
            } else {
                otherwise
            }
        }
        (Kind::Binary(op), [a, b]) if expr.is_float => {
            Number::Float(op.on_floats(a.to_f32(), b.to_f32()))
        }
        (Kind::Binary(op), [a, b]) => {
            let (a, b) = (a.integer() as i64, b.integer() as i64);
            let Some(value) = op.on_integers(a, b) else {
                refuse!(expr, "this has no value with the operands {a} and {b}");
            };
            Number::Integer(value.into())
        }
        (Kind::Table(table), indices) => {
            let (table, mut entry) = (&declaration.tables[table], 0);
            for (index, &length) in indices.iter().map(|index| index.integer()).zip(&table.shape) {
                if !(0..length as i128).contains(&index) {
                    refuse!(expr, "index {index} is out of range: the table has length {length}");
                }
                entry = entry * length + index as usize;
            }
            table.entries[entry]
        }
        _ => return Ok(expr),
    };
    Ok(expr.literal(value))
}
