//! Vector codebooks: tables of which a field picks a whole row, for several weights.
//!
//! `digits` gives each weight's entry a code of its own, so that the other stages see only codes.
//! This module then says which stored bits those codes come from. Once a scheme has a codebook,
//! every part of its code is one: a row of signs is a codebook whose index is the row itself.

use super::digits::{self, Digits, Read};
use super::levels::Levels;
use super::specialize::Context;
use crate::front::formula::errors::bail;
use crate::front::formula::evaluate::Evaluator;
use crate::front::formula::expr::{Expr, Formula, Kind, Op};
use crate::front::formula::scope::{Bit, Element, Scope};
use crate::ir::formula::form::{Parts, terms};
use crate::ir::numerics::{Codebook, QUAD};
use crate::ir::types::Type;

/// The widest field of a group that may become part of the code.
const MAX_SHIFT_BITS: u32 = 2;

/// Two such indices make the widest one of a quad.
const MAX_PAIR_BITS: u32 = 6;

/// A codebook, and the stored bits of each index into it, lowest first.
pub(super) struct Stored {
    pub codebook: Codebook,
    pub indices: Vec<Vec<Bit>>,
}

/// Makes a part of the code of each narrow field that shifts a group's levels by a float. As a
/// float zero it would take 16 bits, and rule out integer kernels.
pub(super) fn absorb_shifts(
    scope: &mut Scope,
    block: usize,
    value: &mut Formula,
    all: &mut Vec<Digits>,
) -> syn::Result<()> {
    loop {
        let context = Context { scope, block, value };
        let Some((mention, field)) = shift(&context, &value.body) else { return Ok(()) };
        let (mention, group) = (mention.clone(), context.group(mention, 1)?);
        let read = |weight| {
            let element = Evaluator::new(scope).at(value, &[weight]).element(field, &mention)?;
            Ok(Read { weight, element, place: weight % group, lookup: &mention })
        };
        let reads = (0..block).map(read).collect::<syn::Result<Vec<_>>>()?;
        let (name, base) = (scope.fields[field].name.clone(), 1 << scope.fields[field].ty.width());
        let rows = (0..base).map(|pattern| vec![pattern as u8; group]).collect();
        all.push(digits::add_field(scope, name, base, rows, &reads)?);
        replace(&mut value.body, &mention, &digits::code(scope.fields.len() - 1, &mention));
    }
}

/// A mention of such a field, and the field.
fn shift<'a>(context: &Context, expr: &'a Expr) -> Option<(&'a Expr, usize)> {
    let in_term = |term: &'a Expr| {
        let is_field = |part: &Expr| matches!(part.kind, Kind::Field(_));
        let mention = term.find(&is_field).filter(|_| term.is_float)?;
        let Kind::Field(field) = mention.kind else { return None };
        let is_narrow = matches!(context.scope.fields[field].ty, Type::Unsigned(..=MAX_SHIFT_BITS));
        let is_alone = term.find(&|part| is_field(part) && part != mention).is_none();
        (is_narrow && is_alone).then_some((mention, field))
    };
    if matches!(expr.kind, Kind::Binary(Op::Add | Op::Subtract)) {
        let (coded, shared): (Vec<_>, Vec<_>) =
            terms(expr).into_iter().map(|(_, term)| term).partition(|term| context.has_code(term));
        if !coded.is_empty() && coded.iter().all(|term| context.is_level(term)) {
            return shared.into_iter().find_map(in_term);
        }
    }
    expr.operands.iter().find_map(|operand| shift(context, operand))
}

pub(super) fn replace(expr: &mut Expr, old: &Expr, new: &Expr) {
    match expr == old {
        true => *expr = new.clone(),
        false => expr.operands.iter_mut().for_each(|part| replace(part, old, new)),
    }
}

/// The codebooks that make up the codes of `levels`, from the lowest bits up. None unless one of `all`
/// lacks some combination of its values. `finest_group` weights share their scale, zero and offset.
pub(super) fn of(
    context: &Context,
    levels: &Levels,
    all: &[Digits],
    finest_group: usize,
) -> syn::Result<Vec<Stored>> {
    if all.iter().all(Digits::has_every_combination) {
        return Ok(Vec::new());
    }
    let (mut codebooks, mut place) = (Vec::new(), 0);
    while let Some(&bit) = levels.codes[0].get(place) {
        let starts_here =
            |digits: &&Digits| bit == Bit::Stored { at: 8 * digits.first_byte, inverted: false };
        let stored = match all.iter().find(starts_here) {
            Some(digits) => of_table(context, digits, finest_group)?,
            None => of_plane(context, levels, place, finest_group)?,
        };
        place += stored.codebook.width as usize;
        codebooks.push(stored);
    }
    Ok(codebooks)
}

fn of_table(context: &Context, digits: &Digits, finest_group: usize) -> syn::Result<Stored> {
    let reads = digits.reads(context.block);
    let dimension = reads.iter().take_while(|(shared, _)| *shared == 0).count();
    let is_regular = |i: usize| reads[i] == (i / dimension, reads[i % dimension].1);
    // Kernels take whole quads, so two neighbouring indices of pairs become one.
    let (index_bits, joined) = (digits.rows.len().ilog2(), if dimension == 2 { 2 } else { 1 });
    if !(joined * dimension).is_multiple_of(QUAD)
        || !context.block.is_multiple_of(dimension)
        || !(0..context.block).all(is_regular)
    {
        bail!(
            digits.origin,
            "the rows of this table lack some combination of its values, so it is a codebook; \
             each index must then serve a run of 2, 4, 8, 12, ... weights in the same way, \
             as in `GRID[ix[i / 8]][i % 8]`"
        );
    }
    if joined == 2 && index_bits > MAX_PAIR_BITS {
        bail!(
            digits.origin,
            "the index of a pair has at most {MAX_PAIR_BITS} bits, not {index_bits}"
        );
    }
    if !finest_group.is_multiple_of(dimension) {
        bail!(
            digits.origin,
            "an index serves {dimension} weights here, but the scale, zero or offset changes every \
             {finest_group}; a codebook's row must lie within one group"
        );
    }
    let columns = &reads[..dimension];
    let count = digits.rows.len();
    let rows = (0..count.pow(joined as u32))
        .flat_map(|index| [index % count, index / count].into_iter().take(joined));
    let entries =
        rows.flat_map(|row| columns.iter().map(move |&(_, place)| digits.rows[row][place]));
    let codebook = Codebook {
        dimension: joined * dimension,
        index_bits: joined as u32 * index_bits,
        width: digits.base.next_power_of_two().ilog2(),
        entries: entries.collect(),
    };
    let bits = |(element, _): &(Element, _)| context.scope.bits(*element);
    let indices = digits.shared.chunks(joined).map(|run| run.iter().flat_map(bits).collect());
    Ok(Stored { codebook, indices: indices.collect() })
}

/// For a bit of the code that each weight stores itself.
fn of_plane(
    context: &Context,
    levels: &Levels,
    place: usize,
    finest_group: usize,
) -> syn::Result<Stored> {
    let bits: Vec<Bit> = levels.codes.iter().map(|code| code[place]).collect();
    if bits.iter().any(|bit| matches!(bit, Bit::Constant(_))) {
        bail!(
            context.value.body.origin,
            "a code beside a codebook cannot have constant bits; unpack it to a narrower type"
        );
    }
    let dimension = if finest_group.is_multiple_of(8) { 8 } else { QUAD };
    let row = |index: u32| (0..dimension).map(move |bit| (index >> bit & 1) as u8);
    let entries = (0..1 << dimension).flat_map(row).collect();
    let codebook = Codebook { dimension, index_bits: dimension as u32, width: 1, entries };
    Ok(Stored { codebook, indices: bits.chunks(dimension).map(<[Bit]>::to_vec).collect() })
}
