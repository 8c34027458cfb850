//! From `value` to numerics, the reader that fills their record, and the encoding.

use super::codebooks::{self, Stored};
use super::computed::Hashed;
use super::digits::Digits;
use super::encode::{Codes, encode};
use super::factor::LoweredFactor;
use super::form::Form;
use super::levels::Levels;
use super::parities;
use super::reader::{Batch, Calculation, Expansion, Gather, Reader, Word};
use super::series::Series;
use super::specialize::Context;
use crate::front::formula::errors::bail;
use crate::front::formula::evaluate::Evaluator;
use crate::front::formula::expr::{Expr, Formula, Op};
use crate::front::formula::scope::Scope;
use crate::ir::encoding::Encoding;
use crate::ir::formula::Evaluate;
use crate::ir::formula::form::Parts;
use crate::ir::numerics::{Decoding, Float, Map, Numerics, QUAD};
use crate::ir::record::RecordLayout;
use crate::ir::types::{Number, power_of_two};

/// `value` is `written` with codes in the place of its `digits` and of what is `hashed`.
pub(super) fn lower(
    scope: &Scope,
    block: usize,
    [written, value]: [&Formula; 2],
    (digits, mut hashed): (&[Digits], Option<Hashed>),
    write_if: Option<&Expr>,
) -> syn::Result<(Numerics, Reader, Encoding)> {
    let context = &Context { scope, block, value };
    let mut users = context.check_variation()?;
    parities::check(context, &users, !digits.is_empty())?;
    if !context.has_code(&value.body) {
        bail!(
            value.body.origin,
            "no field here changes with every weight; index the codes with `i`, as in `q[i]`"
        );
    }
    let mut form = Form::of(context, &value.body)?;
    let conditions = write_if.into_iter().flat_map(Expr::conditions);
    let (on_codes, on_groups): (Vec<_>, Vec<_>) =
        conditions.partition(|condition| context.has_code(condition));
    let levels = match (&mut hashed, on_codes.first()) {
        (None, _) => Levels::new(context, &form.level, &on_codes)?,
        (Some(hashed), None) => hashed.levels(context, &form.level)?,
        (_, Some(condition)) => bail!(condition.origin, "no code of a hash can be ruled out"),
    };
    let map = choose_map(context, &levels, &mut form)?;
    let mut zero = form.zero.as_ref().map(|zero| Series::new(context, zero)).transpose()?;
    let float_zero = zero.as_mut().filter(|zero| zero.range.is_none());
    let float_zero = float_zero
        .map(|zero| Float { group: zero.group, format: zero.choose_format(context, None).0 });
    let scale = LoweredFactor::scale(context, form.scale.clone(), float_zero.is_none())?;
    let offset = match &form.offset[..] {
        [only] => Some(only.clone()),
        _ => form.total_offset().map(|sum| context.factors((false, &sum))),
    };
    let offset = offset.map(|term| LoweredFactor::offset(context, term)).transpose()?;

    let mut numerics = Numerics {
        zero: zero.as_ref().and_then(Series::small),
        float_zero,
        gain: scale.gain,
        offset: offset.as_ref().map(|offset| offset.factor),
        ..Numerics::new(block, levels.values.len().ilog2(), map, scale.factor)
    };
    let codebooks = codebooks::of(context, &levels, digits, numerics.finest_group())?;
    if let (Some(condition), [_, ..]) = (on_codes.first(), &codebooks[..]) {
        bail!(condition.origin, "a codebook's rows are written whole, so no code can be ruled out");
    }
    let codes = match (digits, &codebooks[..]) {
        ([digits, ..], _) if hashed.is_some() => {
            bail!(
                digits.origin,
                "a weight's code comes from a hash or from a table's row, not both"
            )
        }
        _ if hashed.is_some() => {
            let hashed = hashed.as_ref().expect("it was just seen");
            numerics.decoding = Decoding::Computed(hashed.computed.clone());
            users.extend(hashed.elements.iter().map(|&element| (element, (0, false))));
            Codes::Hashed(hashed)
        }
        ([], _) => Codes::Stored,
        (digits, []) => Codes::Digits(digits),
        (_, codebooks) => {
            let tables = codebooks.iter().map(|stored| stored.codebook.clone());
            numerics.decoding = Decoding::Codebooks(tables.collect());
            Codes::Codebooks(codebooks)
        }
    };
    numerics.validate().map_err(|rule| syn::Error::new_spanned(&value.body.origin, rule))?;
    let shared = digits.iter().flat_map(|digits| &digits.shared);
    users.extend(shared.map(|&(element, _)| (element, (0, false))));
    Context { value: written, ..*context }.check_coverage(&users)?;

    let layout = RecordLayout::new(&numerics);
    let mut reader = Reader::new(scope.block_bytes, layout.words, Vec::new());
    match codes {
        Codes::Stored => {}
        Codes::Digits(all) => reader.expansions.extend(all.iter().map(|it| expansion(context, it))),
        Codes::Hashed(hashed) => reader.batches.push(hashed.batch(scope, layout.states.start)),
        Codes::Codebooks(all) => reader.batches.push(index_batch(scope, all, &layout)),
    }
    if numerics.decoding.is_stored() {
        reader.batches.push(code_batch(scope, &levels));
    }
    if let Some((zero, part)) = zero.zip(layout.zero.or(layout.float_zero)) {
        reader.batches.extend(zero.into_batches(context, part.first));
    }
    for (factor, parts) in [(scale, layout.scale)].into_iter().chain(offset.zip(layout.offset)) {
        reader.batches.extend(factor.into_batches(context, parts));
    }
    let encoding = encode(context, &numerics, &form, &levels, codes, &on_groups)?;
    Ok((numerics, reader, encoding))
}

fn expansion(context: &Context, digits: &Digits) -> Expansion {
    let scope = context.scope;
    let gather = |(element, _): &(_, _)| Gather::new(&scope.bits(*element), scope.block_bytes);
    let shared = digits.shared.iter().map(gather).collect();
    Expansion { rows: digits.rows.clone(), shared, digits: digits.reads(context.block) }
}

fn index_batch(scope: &Scope, codebooks: &[Stored], layout: &RecordLayout) -> Batch {
    let mut words = Vec::new();
    for (Stored { indices, .. }, part) in codebooks.iter().zip(&layout.indices) {
        for (index, bits) in (part.first..).zip(indices) {
            words.push(Word { index, inputs: vec![Gather::new(bits, scope.block_bytes)] });
        }
    }
    Batch { calculation: Calculation::Copy { flip: 0 }, words }
}

/// Prefers an integer map, for which it may move constants between the level and the scale.
fn choose_map(context: &Context, levels: &Levels, form: &mut Form) -> syn::Result<Map> {
    let is_integer_constant =
        |(op, factor): &(Op, Expr)| *op == Op::Multiply && !factor.is_float && factor.is_constant();
    let mut multiplier = 1.0;
    for (_, constant) in form.scale.factors.iter().filter(|factor| is_integer_constant(factor)) {
        multiplier *= Evaluator::new(context.scope).integer(constant)? as f64;
    }
    if let (None, Some(map)) = (&form.zero, Map::of_integers(&levels.values, multiplier)) {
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
        let factor = match exponent {
            _ if zero.is_float => Number::Float(power_of_two(exponent) as f32),
            1..8 => Number::Integer(1 << exponent),
            _ => return Ok(floats()),
        };
        let scaled = zero.clone().then(Op::Multiply, literal(factor));
        if !scaled.is_float && Series::new(context, &scaled)?.small().is_none() {
            return Ok(floats());
        }
        *zero = scaled;
    }
    form.scale.factors.push((Op::Multiply, literal(Number::Float(power_of_two(-exponent) as f32))));
    Ok(map)
}

fn code_batch(scope: &Scope, levels: &Levels) -> Batch {
    let words = (0..levels.codes.len() / QUAD).map(|index| Word {
        index,
        inputs: vec![Gather::new(&levels.quad(index), scope.expanded_bytes())],
    });
    Batch { calculation: Calculation::Copy { flip: 0 }, words: words.collect() }
}
