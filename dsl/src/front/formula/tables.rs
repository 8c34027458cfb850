//! `#[table]`: constants that are listed, computed or included.

use super::attributes::Definition;
use super::errors::bail;
use super::evaluate::Evaluator;
use super::expr::Formula;
use super::resolve::{self, Need, Place};
use super::scope::Scope;
use crate::ir::formula::{Evaluate, Table};
use crate::ir::numerics::FloatFormat;
use crate::ir::types::{Number, Type};

const MAX_ENTRIES: usize = 1 << 16;

/// Adds a table to `scope`. A wrong one is added too, with made-up entries, if its shape is known.
pub(crate) fn declare(scope: &mut Scope, definition: &Definition) -> syn::Result<()> {
    let name = scope.fresh_name(&definition.name)?;
    let (ty, shape) = resolve::array_type(&definition.ty, MAX_ENTRIES)?;
    if !matches!(shape.len(), 1 | 2) {
        bail!(definition.ty, "a table has one or two dimensions: `[i8; 16]` or `[[i8; 8]; 256]`");
    }
    let count: u64 = shape.iter().map(|&length| length as u64).product();
    if count > MAX_ENTRIES as u64 {
        bail!(definition.ty, "`{name}` has {count} entries; keep a table within {MAX_ENTRIES}");
    }
    let Some(ty) = ty.filter(|&ty| !ty.is_float() || ty == Type::Float(FloatFormat::F32)) else {
        bail!(definition.ty, "a table holds integers, such as `i8`, or `f32`");
    };
    let mut entries = Vec::new();
    let result = match resolve::peel(&definition.formula) {
        syn::Expr::Call(call) if is_include(call) => {
            scope.files.entries(call, ty, count as usize).map(|included| entries = included)
        }
        formula => Filler { scope, ty, entries: &mut entries }.fill(formula, &shape),
    };
    entries.resize(count as usize, ty.value(0));
    scope.tables.push(Table { name, is_float: ty.is_float(), shape, entries });
    result
}

struct Filler<'a> {
    scope: &'a Scope,
    ty: Type,
    entries: &'a mut Vec<Number>,
}

impl Filler<'_> {
    fn fill(&mut self, syntax: &syn::Expr, shape: &[usize]) -> syn::Result<()> {
        match (resolve::peel(syntax), shape) {
            (syn::Expr::Array(list), [length, inner @ ..]) => {
                let listed = list.elems.len();
                if listed != *length {
                    bail!(list, "this lists {listed} entries, but the type says {length}");
                }
                list.elems.iter().try_for_each(|entry| self.fill(entry, inner))
            }
            (syn::Expr::Closure(_), _) | (_, []) => self.compute(syntax, shape),
            _ => bail!(
                syntax,
                "list the entries, `[1, 2, ...]`, compute them, `|j| ...`, \
                 or read all from a file, `include(\"table.txt\")`"
            ),
        }
    }

    fn compute(&mut self, syntax: &syn::Expr, shape: &[usize]) -> syn::Result<()> {
        let need = if self.ty.is_float() { Need::Number } else { Need::Integer };
        let formula = resolve::closure(self.scope, Place::Table, shape.len(), syntax, need)?;
        (0..shape.iter().product()).try_for_each(|entry| match *shape {
            [_, columns] => self.push(&formula, &[entry / columns, entry % columns]),
            _ => self.push(&formula, &[entry]),
        })
    }

    fn push(&mut self, formula: &Formula, indices: &[usize]) -> syn::Result<()> {
        let evaluator = Evaluator::new(self.scope).at(formula, indices);
        let value = evaluator.number(&formula.body)?;
        self.entries.push(match self.ty.range() {
            None => Number::Float(value.to_f32()),
            Some((min, max)) if (min..=max).contains(&value.integer()) => value,
            Some((min, max)) => {
                let (value, ty) = (value.integer(), self.ty);
                let message = format!("{value} is outside `{ty}`, {min} to {max}; widen the type");
                return Err(evaluator.error(&formula.body, message));
            }
        });
        Ok(())
    }
}

fn is_include(call: &syn::ExprCall) -> bool {
    matches!(&*call.func, syn::Expr::Path(function) if function.path.is_ident("include"))
}
