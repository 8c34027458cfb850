//! Rearranges `value` into `scale * (level - zero) + offset`.

use super::{Expr, Kind, Mistake, Op, refuse};
use crate::ir::types::Number;

/// The parts of a weight's formula.
pub struct Form<O> {
    /// Multiplies the level, less the zero.
    pub scale: Product<O>,
    /// A formula of the code.
    pub level: Expr<O>,
    /// What a group subtracts from the level.
    pub zero: Option<Expr<O>>,
    /// The terms of the offset.
    pub offset: Vec<Product<O>>,
}

/// Factors, and a sign.
#[derive(Clone)]
pub struct Product<O> {
    /// Whether the sign is minus.
    pub is_negated: bool,
    /// In written order, each with `Multiply` or `FloatDivide`.
    pub factors: Vec<(Op, Expr<O>)>,
}

/// Whether a term of a sum is subtracted, and the term.
pub type Term<'a, O> = (bool, &'a Expr<O>);

/// What block schemes and tensor schemes each decide for themselves.
pub trait Parts<O: Clone> {
    /// Why a formula has no form.
    type Error: From<Mistake<O>>;

    /// Whether `expr` reads a value that changes with every weight.
    fn has_code(&self, expr: &Expr<O>) -> bool;

    /// Whether `expr`, which has no code, may be a part of the map from code to level.
    fn is_fixed(&self, expr: &Expr<O>) -> bool;

    /// The factors of a term.
    fn factors(&self, term: Term<O>) -> Product<O>;

    /// The form of `sum` as a level less a zero, or `None` to read it as a product and an offset.
    /// `is_scaled` tells whether something further out multiplies it.
    fn level_and_zero(
        &self,
        sum: &Expr<O>,
        is_scaled: bool,
    ) -> Result<Option<Form<O>>, Self::Error>;

    /// Whether `expr` is made of codes and of what is fixed alone.
    fn is_level(&self, expr: &Expr<O>) -> bool {
        if expr.is_arithmetic() {
            return expr.operands.iter().all(|operand| self.is_level(operand));
        }
        self.has_code(expr) || self.is_fixed(expr)
    }
}

impl<O: Clone> Product<O> {
    /// Multiplies the factors out from left to right. `None` if there are none.
    pub fn into_expr(self) -> Option<Expr<O>> {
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

impl<O: Clone> Form<O> {
    /// The form of `value`, which has a code.
    pub fn of<P: Parts<O>>(parts: &P, value: &Expr<O>) -> Result<Self, P::Error> {
        Self::product(parts, parts.factors((false, value)), false)
    }

    /// A level and nothing else.
    pub fn bare(level: Expr<O>) -> Self {
        let scale = Product { is_negated: false, factors: Vec::new() };
        Self { scale, level, zero: None, offset: Vec::new() }
    }

    /// The terms of the offset, added up.
    pub fn total_offset(&self) -> Option<Expr<O>> {
        let terms = self.offset.iter().cloned().filter_map(Product::into_expr);
        terms.reduce(|sum, term| sum.then(Op::Add, term))
    }

    fn product<P: Parts<O>>(
        parts: &P,
        product: Product<O>,
        is_scaled: bool,
    ) -> Result<Self, P::Error> {
        let has_code = |(_, factor): &(Op, Expr<O>)| parts.has_code(factor);
        let place = product.factors.iter().position(has_code).expect("the term has a code");
        let (coded, shared): (Vec<_>, Vec<_>) = product.factors.into_iter().partition(has_code);
        let outer = Product { is_negated: product.is_negated, factors: shared };
        let inner = match &coded[..] {
            [(Op::Multiply, sum @ Expr { kind: Kind::Binary(Op::Add | Op::Subtract), .. })] => {
                Self::sum(parts, sum, is_scaled || !outer.factors.is_empty())?
            }
            _ => {
                if let Some((_, mixed)) = coded.iter().find(|(_, factor)| !parts.is_level(factor)) {
                    refuse!(
                        mixed,
                        "this mixes a code with a group's field, so it can only be multiplied by \
                         fields of groups; write `value` as `scale * (level - zero) + offset`"
                    );
                }
                let level = Product { is_negated: false, factors: coded }.into_expr();
                Self::bare(level.expect("the term has a code"))
            }
        };
        let offset = inner.offset.into_iter().map(|term| outer.around(place, term)).collect();
        Ok(Self { scale: outer.around(place, inner.scale), offset, ..inner })
    }

    fn sum<P: Parts<O>>(parts: &P, sum: &Expr<O>, is_scaled: bool) -> Result<Self, P::Error> {
        let (coded, shared): (Vec<_>, Vec<_>) =
            terms(sum).into_iter().partition(|(_, term)| parts.has_code(term));
        if coded.iter().all(|(_, term)| parts.is_level(term))
            && let Some(form) = parts.level_and_zero(sum, is_scaled)?
        {
            return Ok(form);
        }
        if let Some((_, second)) = coded.get(1) {
            refuse!(
                second,
                "this is a second term with a code, but a weight has one scale; \
                 add the codes first, as in `d * (low[i] + 16 * high[i])`"
            );
        }
        let mut form = Self::product(parts, parts.factors(coded[0]), is_scaled)?;
        form.offset.extend(shared.into_iter().map(|term| parts.factors(term)));
        Ok(form)
    }
}

/// What `sum` adds and subtracts, in written order.
pub fn terms<O>(sum: &Expr<O>) -> Vec<Term<'_, O>> {
    let signed = |expr, is_subtracted: bool| {
        terms(expr).into_iter().map(move |(sign, term)| (sign != is_subtracted, term))
    };
    match (sum.kind, &sum.operands[..]) {
        (Kind::Negate, [inner]) => signed(inner, true).collect(),
        (Kind::Binary(op @ (Op::Add | Op::Subtract)), [left, right]) => {
            signed(left, false).chain(signed(right, op == Op::Subtract)).collect()
        }
        _ => vec![(false, sum)],
    }
}

/// The sum of `terms`, or with `is_negated` its opposite. `None` if there are none.
pub fn total<O: Clone>(terms: &[Term<O>], is_negated: bool) -> Option<Expr<O>> {
    let signed = terms.iter().map(|&(sign, term)| term.clone().negated_if(sign != is_negated));
    signed.reduce(|sum, term| sum.then(Op::Add, term))
}
