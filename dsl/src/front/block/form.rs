//! Where a block scheme puts what a group adds to its levels: in the zero, or in the offset.

use super::series::Series;
use super::specialize::Context;
use crate::front::formula::expr::{Expr, Kind, Op, Origin};
use crate::ir::formula::form::{self, Parts, Term, terms, total};

pub(super) type Form = form::Form<Origin>;
pub(super) type Product = form::Product<Origin>;

impl Parts<Origin> for Context<'_> {
    type Error = syn::Error;

    fn has_code(&self, expr: &Expr) -> bool {
        expr.find(&|part| self.is_code(part)).is_some()
    }

    fn is_fixed(&self, expr: &Expr) -> bool {
        expr.is_constant()
    }

    /// Every one, since each may have a group length of its own, and integers are stored apart.
    fn factors(&self, (is_negated, term): Term<Origin>) -> Product {
        let mut product = Product { is_negated, factors: Vec::new() };
        append(&mut product, Op::Multiply, term);
        product
    }

    /// The zero is a float, or an integer whose range fits a byte.
    fn level_and_zero(&self, sum: &Expr, is_scaled: bool) -> syn::Result<Option<Form>> {
        if self.is_level(sum) {
            return Ok(Some(Form::bare(sum.clone())));
        }
        let (levels, shared): (Vec<_>, Vec<_>) =
            terms(sum).into_iter().partition(|(_, term)| self.is_level(term));
        // `z - q` becomes `-(q - z)`.
        let is_negated = levels.iter().find(|(_, term)| self.has_code(term)).is_some_and(|it| it.0);
        let mut form = Form::bare(total(&levels, is_negated).expect("the sum has a code"));
        form.scale.is_negated = is_negated;
        let zero = total(&shared, !is_negated).expect("the sum is not a level");
        match shared.iter().find(|(_, term)| term.is_float) {
            Some(_) if is_scaled => form.zero = Some(zero),
            None if Series::new(self, &zero)?.small().is_some() => form.zero = Some(zero),
            _ => form.offset.extend(shared.into_iter().map(|term| self.factors(term))),
        }
        Ok(Some(form))
    }
}

fn append(product: &mut Product, op: Op, expr: &Expr) {
    match (expr.kind, &expr.operands[..]) {
        (Kind::Negate, [inner]) => {
            product.is_negated ^= true;
            append(product, op, inner);
        }
        (Kind::Binary(inner @ (Op::Multiply | Op::FloatDivide)), [left, right])
            if op == Op::Multiply =>
        {
            append(product, op, left);
            append(product, inner, right);
        }
        _ => product.factors.push((op, expr.clone())),
    }
}
