//! From `value` to numerics, the reader that fills their record, and the encoding.

use super::digits::Digits;
use super::encode::encode;
use super::evaluate::Evaluator;
use super::expr::{Expr, Formula, Op};
use super::form::{Form, Product};
use super::levels::Levels;
use super::reader::{Batch, Calculation, Expansion, Gather, Reader, Word};
use super::scope::Scope;
use super::series::Series;
use super::specialize::Context;
use super::types::{Number, power_of_two};
use crate::encoding::Encoding;
use crate::numerics::{Factor, Float, Map, Numerics, QUAD};
use crate::record::{FactorParts, RecordLayout};

pub(super) fn lower(
    scope: &Scope,
    block: usize,
    value: &Formula,
    digits: &[Digits],
    write_if: Option<&Expr>,
) -> syn::Result<(Numerics, Reader, Encoding)> {
    let context = &Context { scope, block, value };
    let users = context.check_variation()?;
    let mut form = Form::of(context)?;
    let conditions = write_if.into_iter().flat_map(Expr::conditions);
    let (on_codes, on_groups): (Vec<_>, Vec<_>) =
        conditions.partition(|condition| context.has_code(condition));
    let levels = Levels::new(context, &form.level, &on_codes)?;
    let map = choose_map(context, &levels, &mut form)?;
    let zero = form.zero.as_ref().map(|zero| Series::new(context, zero)).transpose()?;
    let scale = LoweredFactor::new(context, form.scale.clone())?;
    let offset = single_term(form.offset.clone()).map(|term| LoweredFactor::new(context, term));
    let offset = offset.transpose()?;

    let numerics = Numerics {
        zero: zero.as_ref().and_then(Series::small),
        offset: offset.as_ref().map(|offset| offset.factor),
        ..Numerics::new(block, levels.values.len().ilog2(), map, scale.factor)
    };
    numerics.validate().map_err(|rule| syn::Error::new_spanned(&value.body.origin, rule))?;
    context.check_coverage(&users)?;

    let layout = RecordLayout::new(&numerics);
    let mut batches = vec![code_batch(scope, &levels)];
    if let Some((zero, part)) = zero.zip(layout.zero) {
        batches.extend(zero.into_batches(context, part.first));
    }
    for (factor, parts) in [(scale, layout.scale)].into_iter().chain(offset.zip(layout.offset)) {
        batches.extend(factor.into_batches(context, parts));
    }
    let expansions = digits.iter().map(|digits| expansion(context, digits)).collect();
    let encoding = encode(context, &numerics, &form, &levels, digits, &on_groups)?;
    Ok((numerics, Reader { words: layout.words, expansions, batches }, encoding))
}

fn expansion(context: &Context, digits: &Digits) -> Expansion {
    let (scope, mut reads) = (context.scope, vec![(0, 0); context.block]);
    for (index, (_, weights)) in digits.shared.iter().enumerate() {
        for (place, weight) in weights.iter().enumerate() {
            weight.inspect(|&weight| reads[weight] = (index, place));
        }
    }
    let gather = |(element, _): &(_, _)| Gather::new(&scope.bits(*element), scope.block_bytes);
    let shared = digits.shared.iter().map(gather).collect();
    Expansion { rows: digits.rows.clone(), shared, digits: reads }
}

/// Prefers an integer map, for which it may move constants between the level and the scale.
fn choose_map(context: &Context, levels: &Levels, form: &mut Form) -> syn::Result<Map> {
    let is_integer_constant =
        |(op, factor): &(Op, Expr)| *op == Op::Multiply && !factor.is_float && factor.is_constant();
    let mut multiplier = 1.0;
    for (_, constant) in form.scale.factors.iter().filter(|factor| is_integer_constant(factor)) {
        multiplier *= Evaluator::new(context.scope).integer(constant)? as f64;
    }
    if let (None, Some(map)) = (&form.zero, levels.integers(multiplier)) {
        form.scale.factors.retain(|factor| !is_integer_constant(factor));
        return Ok(map);
    }

    let floats = || Map::Floats(levels.values.clone());
    let Some((map, exponent)) = levels.scaled_integers() else { return Ok(floats()) };
    if exponent == 0 {
        return Ok(map);
    }
    let literal = |value| Expr::literal(value, &form.level.origin);
    if let Some(zero) = &mut form.zero {
        if !(1..8).contains(&exponent) {
            return Ok(floats());
        }
        let scaled = zero.clone().then(Op::Multiply, literal(Number::Integer(1 << exponent)));
        if Series::new(context, &scaled)?.small().is_none() {
            return Ok(floats());
        }
        *zero = scaled;
    }
    form.scale.factors.push((Op::Multiply, literal(Number::Float(power_of_two(-exponent) as f32))));
    Ok(map)
}

/// Several terms become one factor, their sum.
fn single_term(mut terms: Vec<Product>) -> Option<Product> {
    if terms.len() <= 1 {
        return terms.pop();
    }
    let terms = terms.into_iter().filter_map(Product::into_expr);
    terms.reduce(|sum, term| sum.then(Op::Add, term)).map(|sum| Product::of(&sum, false))
}

fn code_batch(scope: &Scope, levels: &Levels) -> Batch {
    let words = (0..levels.codes.len() / QUAD).map(|index| Word {
        index,
        inputs: vec![Gather::new(&levels.quad(index), scope.expanded_bytes())],
    });
    Batch { calculation: Calculation::Copy { flip: 0 }, words: words.collect() }
}

struct LoweredFactor {
    factor: Factor,
    float: Series,
    small: Option<Series>,
}

impl LoweredFactor {
    fn new(context: &Context, mut product: Product) -> syn::Result<Self> {
        let small = take_small(context, &mut product)?;
        // A leading 1.0 makes the whole product a float, and changes no value.
        if !matches!(product.factors.first(), Some((_, first)) if first.is_float) {
            let one = Expr::literal(Number::Float(1.0), &context.value.body.origin);
            product.factors.insert(0, (Op::Multiply, one));
        }
        let mut float = Series::new(context, &product.into_expr().expect("it has a factor"))?;
        let factor = Factor {
            float: Float { group: float.group, format: float.choose_format(context) },
            small: small.as_ref().and_then(Series::small),
        };
        Ok(Self { factor, float, small })
    }

    fn into_batches(self, context: &Context, parts: FactorParts) -> Vec<Batch> {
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
