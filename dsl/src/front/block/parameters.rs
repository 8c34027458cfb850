//! The values that each factor of a group can take, and the bits that choose among them.

use std::collections::HashMap;

use super::encode::Blank;
use super::specialize::{Context, Residual};
use crate::front::formula::evaluate::{Datum, Evaluator};
use crate::front::formula::expr::{Expr, Kind, Op};
use crate::front::formula::scope::{Bit, Element};
use crate::ir::encoding::{Parameter, Slot, Table, Values};
use crate::ir::formula::Evaluate;
use crate::ir::numerics::QUAD;
use crate::ir::types::{Number, Type};

const MAX_TABLE_BITS: usize = 12;

/// Every integer up to this is an `f32`.
const MAX_INTEGER: i128 = 1 << 24;

/// For each input, its type, and for each of its bits the value that it is held at, if any.
type Inputs = Vec<(Type, Vec<Option<bool>>)>;

/// A parameter for each of `factors`, and the sets of values that their slots refer to.
pub(super) fn parameters(
    context: &Context,
    factors: &[Expr],
    blank: &mut Blank,
) -> syn::Result<(Vec<Parameter>, Vec<Values>)> {
    let mut tabulator = Tabulator { context, tables: Vec::new(), sets: Vec::new() };
    let (mut drafts, mut readers) = (Vec::new(), HashMap::<(Element, usize), usize>::new());
    for factor in factors {
        let (group, mut slots) = (context.group(factor, QUAD)?, Vec::<Draft>::new());
        for number in 0..context.block / group {
            let residual = context.specialize(factor, number * group)?;
            if let Some(slot) = slots.iter_mut().find(|slot| slot.residual == residual) {
                slot.groups.push(number);
                continue;
            }
            let inputs = tabulator.bits_that_matter(&residual)?;
            for (input, place) in free_bits(&inputs) {
                *readers.entry((residual.inputs[input], place)).or_default() += 1;
            }
            slots.push(Draft { residual, inputs, groups: vec![number] });
        }
        drafts.push((group, slots));
    }

    let mut parameters = Vec::new();
    for (group, slots) in drafts {
        let slots = slots.into_iter().map(|draft| tabulator.slot(draft, &readers, blank));
        parameters.push(Parameter { group, slots: slots.collect::<syn::Result<_>>()? });
    }
    Ok((parameters, tabulator.sets.into_iter().map(|(_, values)| values).collect()))
}

/// A slot before it is known which of its bits others read too.
struct Draft {
    residual: Residual,
    inputs: Inputs,
    groups: Vec<usize>,
}

/// Remembers its results, since most slots of a parameter are alike.
struct Tabulator<'a> {
    context: &'a Context<'a>,
    tables: Vec<((Expr, Inputs), Vec<f32>)>,
    sets: Vec<((Expr, Inputs), Values)>,
}

impl Tabulator<'_> {
    /// Holds the bits that change nothing, such as the upper four in `s[g] & 15`.
    fn bits_that_matter(&mut self, residual: &Residual) -> syn::Result<Inputs> {
        let scope = self.context.scope;
        let held = |bit| if let Bit::Constant(value) = bit { Some(value) } else { None };
        let input = |&element| {
            (scope.type_of(element), scope.bits(element).into_iter().map(held).collect())
        };
        let mut inputs: Inputs = residual.inputs.iter().map(input).collect();
        let free = free_bits(&inputs);
        if free.len() <= MAX_TABLE_BITS && !matches!(residual.expr.kind, Kind::Read(_)) {
            let table = self.table(&residual.expr, &inputs)?;
            for (bit, (input, place)) in free.into_iter().enumerate() {
                let stays = |at: usize| table[at].to_bits() == table[at ^ 1 << bit].to_bits();
                if (0..table.len()).all(stays) {
                    inputs[input].1[place] = Some(false);
                }
            }
        }
        Ok(inputs)
    }

    fn slot(
        &mut self,
        Draft { residual, mut inputs, groups }: Draft,
        readers: &HashMap<(Element, usize), usize>,
        blank: &mut Blank,
    ) -> syn::Result<Slot> {
        let (scope, own) = (self.context.scope, free_bits(&inputs));
        let is_in_header = |&(input, place): &(usize, usize)| {
            scope.is_in_header(scope.bits(residual.inputs[input])[place])
        };
        let is_the_rows = own.iter().all(is_in_header);
        for bit @ &(input, place) in &own {
            // No choice for one reader, or for one block, could suit the others.
            if readers[&(residual.inputs[input], place)] > 1 || !is_the_rows && is_in_header(bit) {
                inputs[input].1[place] = Some(inputs[input].0.one() >> place & 1 == 1);
            }
        }
        let whole = whole_field(&residual.expr, &inputs);
        if whole.is_none() {
            keep_highest_bits(&mut inputs);
        }

        let mut pattern = Vec::new();
        for (input, place) in own {
            let bit = scope.bits(residual.inputs[input])[place];
            match inputs[input].1[place] {
                Some(value) => blank.set(bit, value),
                None => pattern.push(bit),
            }
        }
        let key = (residual.expr, inputs);
        let known = self.sets.iter().position(|(other, _)| *other == key);
        if known.is_none() {
            let values = match whole {
                Some(values) => values,
                None => {
                    Values::Table(Table::new(self.table(&key.0, &key.1)?.iter().copied().zip(0..)))
                }
            };
            self.sets.push((key, values));
        }
        let values = known.unwrap_or(self.sets.len() - 1);
        Ok(Slot { groups, values, moves: blank.moves(&pattern) })
    }

    /// The value of `expr` for every pattern of the free bits.
    fn table(&mut self, expr: &Expr, inputs: &Inputs) -> syn::Result<&[f32]> {
        let key = (expr.clone(), inputs.clone());
        if let Some(known) = self.tables.iter().position(|(other, _)| *other == key) {
            return Ok(&self.tables[known].1);
        }
        let free = free_bits(inputs);
        let held = inputs.iter().map(|(_, bits)| {
            bits.iter().rev().fold(0, |word, bit| word << 1 | u64::from(*bit == Some(true)))
        });
        let held: Vec<u64> = held.collect();
        let entry = |pattern: u64| {
            let mut words = held.clone();
            for (bit, &(input, place)) in free.iter().enumerate() {
                words[input] |= (pattern >> bit & 1) << place;
            }
            let data = |datum| {
                let Datum::Input(input) = datum else { unreachable!("only inputs are left") };
                inputs[input].0.value(words[input])
            };
            Evaluator::new(self.context.scope).with_data(&data).number(expr).map(Number::to_f32)
        };
        self.tables.push((key, (0..1 << free.len()).map(entry).collect::<syn::Result<_>>()?));
        Ok(&self.tables[self.tables.len() - 1].1)
    }
}

/// The input and the place of each bit that is not held, in the order of a pattern's bits.
fn free_bits(inputs: &Inputs) -> Vec<(usize, usize)> {
    let places = inputs.iter().enumerate().flat_map(|(input, (_, bits))| {
        (0..bits.len()).filter(|&place| bits[place].is_none()).map(move |place| (input, place))
    });
    places.collect()
}

/// The values of a field that is too wide for a table, if `expr` is that field or its reciprocal.
fn whole_field(expr: &Expr, inputs: &Inputs) -> Option<Values> {
    let [(ty, bits)] = &inputs[..] else { return None };
    if !(MAX_TABLE_BITS + 1..=32).contains(&bits.len()) || bits.iter().any(Option::is_some) {
        return None;
    }
    let operands: Vec<Kind> = expr.operands.iter().map(|operand| operand.kind).collect();
    let is_reciprocal = expr.kind == Kind::Binary(Op::FloatDivide)
        && operands == [Kind::Literal(Number::Float(1.0)), Kind::Read(0)];
    match (expr.kind, *ty) {
        (Kind::Read(_), Type::Float(format)) => Some(Values::Float(format)),
        (_, Type::Float(format)) if is_reciprocal => Some(Values::Reciprocal(format)),
        (Kind::Read(_), _) => ty.range().map(|(min, max)| {
            Values::Integer(min.max(-MAX_INTEGER) as i32, max.min(MAX_INTEGER) as i32)
        }),
        _ => None,
    }
}

/// Leaves as many bits free as a table can have: those of the narrowest inputs, from the top.
fn keep_highest_bits(inputs: &mut Inputs) {
    let mut by_width: Vec<_> = inputs.iter_mut().collect();
    by_width.sort_by_key(|(_, bits)| bits.iter().filter(|bit| bit.is_none()).count());
    let mut left = MAX_TABLE_BITS;
    for (ty, bits) in by_width {
        let held = if left == 0 { ty.one() } else { 0 };
        for (place, bit) in bits.iter_mut().enumerate().rev().filter(|(_, bit)| bit.is_none()) {
            match left {
                0 => *bit = Some(held >> place & 1 == 1),
                _ => left -= 1,
            }
        }
    }
}
