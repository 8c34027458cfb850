//! Rearranges `value` into `scale * (level - zero) + offset`.

use super::errors::bail;
use super::expr::{Expr, Kind, Op};
use super::series::Series;
use super::specialize::Context;
use super::types::Number;

pub(super) struct Form {
    pub scale: Product,
    /// Made of codes and constants.
    pub level: Expr,
    /// For each group, a float, or an integer whose range fits a byte.
    pub zero: Option<Expr>,
    /// The terms of the offset.
    pub offset: Vec<Product>,
}

#[derive(Clone, Default)]
pub(super) struct Product {
    pub is_negated: bool,
    /// In written order, each with `Multiply` or `FloatDivide`.
    pub factors: Vec<(Op, Expr)>,
}

/// A term of a sum, and whether it is subtracted.
pub(super) type Term<'a> = (bool, &'a Expr);

impl Product {
    pub fn of(expr: &Expr, is_negated: bool) -> Self {
        let mut product = Self { is_negated, factors: Vec::new() };
        product.append(Op::Multiply, expr);
        product
    }

    fn append(&mut self, op: Op, expr: &Expr) {
        match (expr.kind, &expr.operands[..]) {
            (Kind::Negate, [inner]) => {
                self.is_negated ^= true;
                self.append(op, inner);
            }
            (Kind::Binary(inner @ (Op::Multiply | Op::FloatDivide)), [left, right])
                if op == Op::Multiply =>
            {
                self.append(op, left);
                self.append(inner, right);
            }
            _ => self.factors.push((op, expr.clone())),
        }
    }

    /// Multiplies the factors out from left to right. `None` if there are none.
    pub fn into_expr(self) -> Option<Expr> {
        let mut factors = self.factors.into_iter();
        let first = match factors.next()? {
            (Op::Multiply, first) => first,
            (op, first) => Expr::literal(Number::Float(1.0), &first.origin).then(op, first),
        };
        let product = factors.fold(first, |product, (op, factor)| product.then(op, factor));
        Some(product.negated_if(self.is_negated))
    }

    /// `self` with `inner` in the place of the factor that was removed at `place`.
    fn around(&self, place: usize, inner: Self) -> Self {
        let mut factors = self.factors.clone();
        factors.splice(place..place, inner.factors);
        Self { is_negated: self.is_negated != inner.is_negated, factors }
    }
}

impl Form {
    pub fn of(context: &Context) -> syn::Result<Self> {
        let value = &context.value.body;
        if !context.has_code(value) {
            bail!(
                value.origin,
                "no field here changes with every weight; index the codes with `i`, as in `q[i]`"
            );
        }
        Self::product(context, Product::of(value, false), false)
    }

    fn bare(level: Expr) -> Self {
        Self { scale: Product::default(), level, zero: None, offset: Vec::new() }
    }

    /// `is_scaled` tells whether something further out multiplies `product`.
    fn product(context: &Context, product: Product, is_scaled: bool) -> syn::Result<Self> {
        let has_code = |(_, factor): &(Op, Expr)| context.has_code(factor);
        let place = product.factors.iter().position(has_code).expect("the term has a code");
        let (coded, shared): (Vec<_>, Vec<_>) = product.factors.into_iter().partition(has_code);
        let outer = Product { is_negated: product.is_negated, factors: shared };
        let inner = match (coded.iter().find(|(_, factor)| !context.is_level(factor)), &coded[..]) {
            (None, _) => {
                let level = Product { is_negated: false, factors: coded }.into_expr();
                Self::bare(level.expect("the term has a code"))
            }
            (Some(_), [(Op::Multiply, sum)]) => {
                Self::sum(context, sum, is_scaled || !outer.factors.is_empty())?
            }
            (Some((_, mixed)), _) => bail!(
                mixed.origin,
                "this mixes a code with a group's field, so it can only be multiplied by fields \
                 of groups; write `value` as `scale * (level - zero) + offset`"
            ),
        };
        let offset = inner.offset.into_iter().map(|term| outer.around(place, term)).collect();
        Ok(Self { scale: outer.around(place, inner.scale), offset, ..inner })
    }

    fn sum(context: &Context, sum: &Expr, is_scaled: bool) -> syn::Result<Self> {
        let mut terms = Vec::new();
        flatten(sum, false, &mut terms);
        let (coded, shared): (Vec<Term>, Vec<Term>) =
            terms.iter().partition(|(_, term)| context.has_code(term));
        if coded.iter().all(|(_, term)| context.is_level(term)) {
            return Self::shifted_level(context, &terms, coded[0].0, is_scaled);
        }
        if let Some((_, second)) = coded.get(1) {
            bail!(
                second.origin,
                "this is a second term with a code, but a weight has one scale; \
                 add the codes first, as in `d * (low[i] + 16 * high[i])`"
            );
        }
        let product = |(is_subtracted, term): Term| Product::of(term, is_subtracted);
        let mut form = Self::product(context, product(coded[0]), is_scaled)?;
        form.offset.extend(shared.into_iter().map(product));
        Ok(form)
    }

    /// A sum in which no field scales the codes. `is_negated` turns `z - q` into `-(q - z)`.
    fn shifted_level(
        context: &Context,
        terms: &[Term],
        is_negated: bool,
        is_scaled: bool,
    ) -> syn::Result<Self> {
        let (levels, shared): (Vec<Term>, Vec<Term>) =
            terms.iter().partition(|(_, term)| context.is_level(term));
        let mut form = Self::bare(total(&levels, is_negated).expect("the sum has a code"));
        form.scale.is_negated = is_negated;
        let zero = total(&shared, !is_negated).expect("the sum is not a level");
        match shared.iter().find(|(_, term)| term.is_float) {
            Some(_) if is_scaled => form.zero = Some(zero),
            None if Series::new(context, &zero)?.small().is_some() => form.zero = Some(zero),
            _ => form.offset.extend(shared.iter().map(|&(sign, term)| Product::of(term, sign))),
        }
        Ok(form)
    }
}

pub(super) fn flatten<'a>(expr: &'a Expr, is_subtracted: bool, terms: &mut Vec<Term<'a>>) {
    match (expr.kind, &expr.operands[..]) {
        (Kind::Negate, [inner]) => flatten(inner, !is_subtracted, terms),
        (Kind::Binary(op @ (Op::Add | Op::Subtract)), [left, right]) => {
            flatten(left, is_subtracted, terms);
            flatten(right, is_subtracted != (op == Op::Subtract), terms);
        }
        _ => terms.push((is_subtracted, expr)),
    }
}

fn total(terms: &[Term], is_negated: bool) -> Option<Expr> {
    let signed = terms.iter().map(|&(sign, term)| term.clone().negated_if(sign != is_negated));
    signed.reduce(|sum, term| sum.then(Op::Add, term))
}
