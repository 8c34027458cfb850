//! Codes that share a field without owning bits of it, as five base-3 digits share a byte.
//!
//! `value` spells them `TABLE[field][place]`. Each such look-up becomes a code of its own, in a
//! byte past the end of the block, so that the later stages see nothing but bits. So does the
//! entry of a vector codebook, which `codebooks` takes further.

use std::collections::HashSet;

use super::codebooks;
use crate::front::formula::errors::bail;
use crate::front::formula::evaluate::Evaluator;
use crate::front::formula::expr::{Expr, Formula, Kind, Origin};
use crate::front::formula::scope::{Bit, Element, Field, Scope, Source};
use crate::ir::formula::{Evaluate, Table, Variable};
use crate::ir::types::{Number, Type};

const MAX_SHARED_BITS: u32 = 12;

/// The digits that one table gives.
pub(super) struct Digits {
    /// The byte of weight 0.
    pub first_byte: usize,
    /// How many values a digit takes.
    pub base: usize,
    /// For each value of a shared field, the digit in each place.
    pub rows: Vec<Vec<u8>>,
    /// Each shared element, and the weight that reads each of its places.
    pub shared: Vec<(Element, Vec<Option<usize>>)>,
    /// The first look-up.
    pub origin: Origin,
}

impl Digits {
    /// Only then can weights be stored and rounded one by one. Otherwise it is a codebook.
    pub fn has_every_combination(&self) -> bool {
        let needed = self.base.checked_pow(self.rows[0].len() as u32);
        needed.is_some_and(|needed| {
            needed <= self.rows.len() && needed == self.rows.iter().collect::<HashSet<_>>().len()
        })
    }

    /// For each weight, which of the shared elements it reads, and which place.
    pub fn reads(&self, block: usize) -> Vec<(usize, usize)> {
        let mut reads = vec![(0, 0); block];
        for (index, (_, weights)) in self.shared.iter().enumerate() {
            for (place, weight) in weights.iter().enumerate() {
                weight.inspect(|&weight| reads[weight] = (index, place));
            }
        }
        reads
    }
}

/// `value` with a code in the place of every digit.
pub(super) fn expand(
    scope: &mut Scope,
    block: usize,
    value: &Formula,
) -> syn::Result<(Formula, Vec<Digits>)> {
    let (mut body, mut expanded) = (value.body.clone(), Vec::new());
    while let Some(lookup) = body.find(&|part| is_digit(scope, value, part)).cloned() {
        let Kind::Table(table) = lookup.kind else { unreachable!("a digit is a look-up") };
        let mut reads = Vec::new();
        for i in 0..block {
            let position = [i];
            let evaluator = Evaluator::new(scope).at(value, &position);
            collect(&evaluator, &body, table, i, &mut reads)?;
        }
        if let Some(i) = (0..block).find(|&i| reads.get(i).is_none_or(|read| read.weight != i)) {
            bail!(lookup.origin, "weight {i} reads no digit of this table, but every weight must");
        }
        let digits = declare(scope, &lookup, &reads)?;
        replace(&mut body, table, scope.fields.len() - 1, scope.tables.len() - 1);
        expanded.push(digits);
    }
    let mut value = Formula { variables: value.variables.clone(), body };
    if !expanded.iter().all(Digits::has_every_combination) {
        codebooks::absorb_shifts(scope, block, &mut value, &mut expanded)?;
    }
    Ok((value, expanded))
}

/// Whether it is `TABLE[field][place]`, where the place changes within a run of weights that could
/// not be a group: the field changes with every weight, or the place does.
fn is_digit(scope: &Scope, value: &Formula, expr: &Expr) -> bool {
    let Some((mention, place)) = parts(expr) else { return false };
    let changes = |index: &Expr| {
        let at = |i| Evaluator::new(scope).at(value, &[i]).integer(index).ok();
        at(0) != at(1)
    };
    !place.is_constant() && (changes(place) || mention.operands.first().is_some_and(changes))
}

fn parts(expr: &Expr) -> Option<(&Expr, &Expr)> {
    match (expr.kind, &expr.operands[..]) {
        (Kind::Table(_), [mention @ Expr { kind: Kind::Field(_), .. }, place]) => {
            (!place.reads_data()).then_some((mention, place))
        }
        _ => None,
    }
}

/// One weight's look-up.
pub(super) struct Read<'a> {
    pub weight: usize,
    pub element: Element,
    pub place: usize,
    pub lookup: &'a Expr,
}

fn collect<'a>(
    evaluator: &Evaluator,
    expr: &'a Expr,
    table: usize,
    weight: usize,
    reads: &mut Vec<Read<'a>>,
) -> syn::Result<()> {
    if expr.kind == Kind::If && !expr.operands[0].reads_data() {
        return collect(evaluator, evaluator.branch(expr)?, table, weight, reads);
    }
    let Some((mention, place)) = parts(expr).filter(|_| expr.kind == Kind::Table(table)) else {
        let mut operands = expr.operands.iter();
        return operands.try_for_each(|part| collect(evaluator, part, table, weight, reads));
    };
    let Kind::Field(field) = mention.kind else { unreachable!("the first index is a field") };
    let Table { name, shape, .. } = &evaluator.scope.tables[table];
    let (element, place) =
        (evaluator.element(field, mention)?, evaluator.index(place, name, shape[1])?);
    match reads.last().filter(|last| last.weight == weight) {
        None => reads.push(Read { weight, element, place, lookup: expr }),
        Some(last) if (last.element, last.place) == (element, place) => {}
        Some(_) => bail!(expr.origin, "weight {weight} reads two digits of `{name}`; give it one"),
    }
    Ok(())
}

/// Adds a field for the digits and a table of their values, and gives the shared bits to it.
fn declare(scope: &mut Scope, lookup: &Expr, reads: &[Read]) -> syn::Result<Digits> {
    let Kind::Table(table) = lookup.kind else { unreachable!("a digit is a look-up") };
    let Table { name, is_float, shape, entries } = &scope.tables[table];
    let (name, is_float, places) = (name.clone(), *is_float, shape[1]);
    let Kind::Field(first) = lookup.operands[0].kind else { unreachable!("it is a field") };
    let ty = scope.fields[first].ty;
    let is_usable = matches!(ty, Type::Unsigned(..=MAX_SHARED_BITS)) && 1 << ty.width() <= shape[0];
    if !is_usable || reads.iter().any(|read| scope.type_of(read.element) != ty) {
        bail!(
            lookup.operands[0].origin,
            "fields that pick a row have one type, `u1` to `u{MAX_SHARED_BITS}`, \
             and `{name}` needs a row for each of its values"
        );
    }

    let entries = &entries[..places << ty.width()];
    let order = |a: &Number, b: &Number| match (a, b) {
        (Number::Integer(a), Number::Integer(b)) => a.cmp(b),
        _ => a.to_f32().total_cmp(&b.to_f32()),
    };
    let mut values: Vec<Number> = Vec::new();
    for entry in entries {
        if let Err(place) = values.binary_search_by(|value| order(value, entry)) {
            values.insert(place, *entry);
        }
        if values.len() > 256 {
            break;
        }
    }
    let base = values.len();
    if !(2..=256).contains(&base) {
        let has = if base == 1 { "only one" } else { "more" };
        bail!(
            lookup.origin,
            "a table whose row serves several weights holds 2 to 256 different values, \
             so that each is a code; `{name}` has {has}"
        );
    }
    let digit = |entry| values.partition_point(|value| order(value, entry).is_lt()) as u8;
    let rows = entries.chunks(places).map(|row| row.iter().map(digit).collect()).collect();
    let digits = add_field(scope, name.clone(), base, rows, reads)?;
    let entries = padded(values, base.next_power_of_two(), digits.has_every_combination());
    scope.tables.push(Table { name, is_float, shape: vec![entries.len()], entries });
    Ok(digits)
}

/// Adds a field with a digit for each of `reads`, and gives the shared bits to it.
pub(super) fn add_field(
    scope: &mut Scope,
    name: String,
    base: usize,
    rows: Vec<Vec<u8>>,
    reads: &[Read],
) -> syn::Result<Digits> {
    let (field, first_byte, block) = (scope.fields.len(), scope.expanded_bytes(), reads.len());
    let width = base.next_power_of_two().ilog2();
    let bits = (first_byte..first_byte + block).map(|byte| {
        (0..width as usize).map(|bit| Bit::Stored { at: 8 * byte + bit, inverted: false }).collect()
    });
    let source = Source::Digits { bits: bits.collect(), base };
    scope.fields.push(Field { name, ty: Type::Unsigned(width), length: Some(block), source });
    scope.owners.resize(8 * (first_byte + block), None);
    let shared = share(scope, field, rows[0].len(), reads)?;
    Ok(Digits { first_byte, base, rows, shared, origin: reads[0].lookup.origin.clone() })
}

/// Sorts the reads by shared element, and marks the bits of each as taken.
fn share(
    scope: &mut Scope,
    field: usize,
    places: usize,
    reads: &[Read],
) -> syn::Result<Vec<(Element, Vec<Option<usize>>)>> {
    let mut shared: Vec<(Element, Vec<Option<usize>>)> = Vec::new();
    for &Read { weight, element, place, lookup } in reads {
        let known = shared.iter().position(|(other, _)| *other == element);
        if known.is_none() {
            for bit in scope.bits(element) {
                let Bit::Stored { at, .. } = bit else {
                    bail!(
                        lookup.origin,
                        "a field that picks a row cannot have constant bits, or an exclusive or"
                    );
                };
                if scope.is_in_header(bit) {
                    bail!(lookup.origin, "an index cannot lie in the header that all blocks share");
                }
                if let Some(owner) = scope.owners[at].replace(Element { field, index: weight })
                    && owner != element
                {
                    bail!(
                        lookup.origin,
                        "{} is read twice; give the digits a field of their own",
                        scope.bit_name(at)
                    );
                }
            }
            shared.push((element, vec![None; places]));
        }
        let index = known.unwrap_or(shared.len() - 1);
        if let Some(first) = shared[index].1[place].replace(weight) {
            bail!(
                lookup.origin,
                "digit {place} of `{}` is read twice, by weights {first} and {weight}; \
                 give each weight a digit of its own",
                scope.element_name(element)
            );
        }
    }
    Ok(shared)
}

/// Gives the codes that never occur a value. With `counts_on`, consecutive integers stay linear.
fn padded(mut values: Vec<Number>, length: usize, counts_on: bool) -> Vec<Number> {
    let next = |value| match value {
        Number::Integer(value) => Number::Integer(value + 1),
        float => float,
    };
    let is_linear = counts_on && values.windows(2).all(|pair| pair[1] == next(pair[0]));
    while values.len() < length {
        let last = values[values.len() - 1];
        values.push(if is_linear { next(last) } else { last });
    }
    values
}

/// Turns each `table[..][..]` into `values[field[i]]`.
fn replace(expr: &mut Expr, table: usize, field: usize, values: usize) {
    if expr.kind != Kind::Table(table) || parts(expr).is_none() {
        return expr.operands.iter_mut().for_each(|part| replace(part, table, field, values));
    }
    expr.operands = vec![code(field, expr)];
    expr.kind = Kind::Table(values);
}

/// `field[i]`, in the place of `replaced`.
pub(super) fn code(field: usize, replaced: &Expr) -> Expr {
    let node =
        |kind, operands| Expr { kind, operands, is_float: false, origin: replaced.origin.clone() };
    node(Kind::Field(field), vec![node(Kind::Variable(Variable::Parameter(0)), Vec::new())])
}
