//! A scale or an offset, as a float in the narrowest format times a small integer.

use super::form::Product;
use super::reader::Batch;
use super::series::Series;
use super::specialize::Context;
use crate::front::formula::evaluate::Evaluator;
use crate::front::formula::expr::{Expr, Op};
use crate::ir::formula::Evaluate;
use crate::ir::numerics::{Factor, Float, FloatFormat, Gain, QUAD};
use crate::ir::record::FactorParts;
use crate::ir::types::Number;

pub(super) struct LoweredFactor {
    pub factor: Factor,
    pub gain: Gain,
    float: Series,
    small: Option<Series>,
}

impl LoweredFactor {
    /// Its constants become a gain where that lets the float be narrower.
    pub fn scale(
        context: &Context,
        mut product: Product,
        may_have_small: bool,
    ) -> syn::Result<Self> {
        let small = if may_have_small { take_small(context, &mut product)? } else { None };
        let (rest, constant) = without_constants(context, &product)?;
        if let Some(constant) = constant.filter(|_| !rest.factors.is_empty()) {
            let mut float = float(context, rest)?;
            if let Some(format) = float.copy().filter(|format| format.bytes() < 4) {
                return Ok(Self::new(float, (format, constant), small));
            }
        }
        let mut float = float(context, product)?;
        let format = float.choose_format(context, Some(constant.unwrap_or(1.0)));
        Ok(Self::new(float, format, small))
    }

    pub fn offset(context: &Context, mut product: Product) -> syn::Result<Self> {
        let small = take_small(context, &mut product)?;
        let mut float = float(context, product)?;
        let format = float.choose_format(context, None);
        Ok(Self::new(float, format, small))
    }

    fn new(float: Series, (format, gain): (FloatFormat, f32), small: Option<Series>) -> Self {
        let factor = Factor {
            float: Float { group: float.group, format },
            small: small.as_ref().and_then(Series::small),
        };
        let gain = if gain == 1.0 { Gain::One } else { Gain::Fixed(gain) };
        Self { factor, gain, float, small }
    }

    pub fn into_batches(self, context: &Context, parts: FactorParts) -> Vec<Batch> {
        let mut batches = self.float.into_batches(context, parts.float.first);
        if let Some((small, part)) = self.small.zip(parts.small) {
            batches.extend(small.into_batches(context, part.first));
        }
        batches
    }
}

/// Removes as many integer factors as fit a byte together. Those with the shortest groups go
/// first, since as floats they would take the most room.
fn take_small(context: &Context, product: &mut Product) -> syn::Result<Option<Series>> {
    let mut candidates = Vec::new();
    for (place, (op, factor)) in product.factors.iter().enumerate() {
        if *op == Op::Multiply && !factor.is_float && !factor.is_constant() {
            candidates.push((context.group(factor, QUAD)?, place));
        }
    }
    candidates.sort_unstable();
    let (mut small, mut taken): (Option<(Expr, Series)>, _) = (None, Vec::new());
    for (_, place) in candidates {
        let factor = product.factors[place].1.clone();
        let joined = match &small {
            Some((earlier, _)) => earlier.clone().then(Op::Multiply, factor),
            None => factor,
        };
        let series = Series::new(context, &joined)?;
        if series.small().is_some() {
            small = Some((joined, series));
            taken.push(place);
        }
    }
    taken.sort_unstable();
    for place in taken.into_iter().rev() {
        product.factors.remove(place);
    }
    Ok(small.map(|(_, series)| series))
}

fn float(context: &Context, mut product: Product) -> syn::Result<Series> {
    // A leading 1.0 makes the whole product a float, and changes no value.
    if !matches!(product.factors.first(), Some((_, first)) if first.is_float) {
        let one = Expr::literal(Number::Float(1.0), &context.value.body.origin);
        product.factors.insert(0, (Op::Multiply, one));
    }
    Series::new(context, &product.into_expr().expect("it has a factor"))
}

/// The factors that vary, and the product of the others, if multiplying by it rounds as they do:
/// all are powers of two, except for one that is no divisor.
fn without_constants(context: &Context, product: &Product) -> syn::Result<(Product, Option<f32>)> {
    let (constants, factors): (Vec<_>, Vec<_>) =
        product.factors.iter().cloned().partition(|(_, factor)| factor.is_constant());
    let (mut total, mut roundings) = (1.0, 0);
    for (op, factor) in constants {
        let value = Evaluator::new(context.scope).number(&factor)?.to_f32();
        let is_power_of_two = value.to_bits() << 9 == 0;
        total = if op == Op::Multiply { total * value } else { total / value };
        roundings += if is_power_of_two {
            0
        } else if op == Op::Multiply {
            1
        } else {
            2
        };
    }
    let constant = (roundings <= 1 && total.is_normal()).then_some(total);
    Ok((Product { is_negated: product.is_negated, factors }, constant))
}
