//! Codebooks that are computed: several weights share an index, and `byte_sum` of its hash is the code.
//!
//! As with digits, that sum becomes a field of its own past the end of the block, so that the other
//! stages see only codes. This module then says which stored bits those codes come from.

use super::digits;
use super::levels::Levels;
use super::reader::{Batch, Calculation, Gather, Word};
use super::specialize::{Context, Residual};
use crate::front::formula::errors::bail;
use crate::front::formula::evaluate::{Datum, Evaluator};
use crate::front::formula::expr::{Expr, Formula, Kind, Op, Origin};
use crate::front::formula::scope::{Bit, Element, Field, Scope, Source};
use crate::ir::formula::Evaluate;
use crate::ir::numerics::computed::BATCH;
use crate::ir::numerics::{Computed, Hash, States, Sum};
use crate::ir::types::{Number, Type};

/// The most bits that several indices may have in common. The quantizer tries each of their values.
const MAX_SHARED_BITS: u32 = 2;

/// A computed decoding, and the stored bits that it reads.
pub(super) struct Hashed {
    pub computed: Computed,
    /// The bits of each index, lowest first.
    pub indices: Vec<Vec<Bit>>,
    /// The sign of each weight, if they have any.
    pub signs: Vec<Bit>,
    /// What the indices are made of.
    pub elements: Vec<Element>,
    /// The field that stands for the sum.
    field: usize,
    origin: Origin,
}

/// `value` with a code in the place of its `byte_sum`, if it has one.
pub(super) fn expand(
    scope: &mut Scope,
    block: usize,
    value: &Formula,
) -> syn::Result<Option<(Formula, Hashed)>> {
    let is_sum = |it: &Expr| matches!(it.kind, Kind::ByteSum | Kind::HalfSum) && it.reads_data();
    let Some(sum) = value.body.find(&is_sum) else { return Ok(None) };
    if let Some(other) = value.body.find(&|part| is_sum(part) && part != sum) {
        bail!(other.origin, "this is a second hash, but a weight has one");
    }
    let context = Context { scope, block, value };
    let (mut hashes, mut states, mut elements) = (Vec::new(), Vec::<Vec<Bit>>::new(), Vec::new());
    for i in 0..block {
        let residual = context.specialize(&sum.operands[0], i)?;
        let index = index_of(&residual.expr, residual.inputs.len());
        hashes.push(Hash::of(&residual.expr, index)?);
        states.push(index_bits(&context, index, &residual)?);
        elements.extend(residual.inputs);
    }
    let weights = states.iter().take_while(|bits| **bits == states[0]).count();
    let is_regular = (0..block).all(|i| states[i] == states[i - i % weights])
        && states.iter().all(|bits| bits.len() == states[0].len());
    let hash = Hash::in_turn(&Vec::from_iter(&hashes)).filter(|_| is_regular);
    let Some(hash) = hash else {
        bail!(sum.origin, "every index serves as many weights, and is hashed in the same way");
    };
    if weights == 1 {
        bail!(sum.origin, "each weight hashes a state of its own here. {}", super::TRELLIS);
    }
    let state_bits = states[0].len() as u32;
    let computed = Computed { state_bits, states: States::Indices(weights), hash, sum: Sum::Code };
    if sum.kind == Kind::HalfSum || computed.greatest_byte_sum() > 255 {
        bail!(
            sum.origin,
            "in a block scheme, a hash gives a code of 8 bits: use `byte_sum`, and mask the bytes, as \
             `& 0x3f3f3f3f` does. Only a trellis may have wider levels"
        );
    }
    computed.check().map_err(|rule| syn::Error::new_spanned(&sum.origin, rule))?;

    let (field, first_byte) = (scope.fields.len(), scope.expanded_bytes());
    let width = computed.greatest_byte_sum().max(1).ilog2() + 1;
    let bits = (first_byte..first_byte + block).map(|byte| {
        (0..width as usize).map(|bit| Bit::Stored { at: 8 * byte + bit, inverted: false }).collect()
    });
    let source =
        Source::Digits { bits: bits.collect(), base: computed.greatest_byte_sum() as usize + 1 };
    let (name, ty) = ("byte_sum".into(), Type::Unsigned(width));
    scope.fields.push(Field { name, ty, length: Some(block), source });
    scope.owners.resize(8 * (first_byte + block), None);
    let mut body = value.body.clone();
    super::codebooks::replace(&mut body, sum, &digits::code(field, sum));
    let (indices, origin) = (states.into_iter().step_by(weights).collect(), sum.origin.clone());
    let hashed = Hashed { computed, indices, signs: Vec::new(), elements, field, origin };
    Ok(Some((Formula { variables: value.variables.clone(), body }, hashed)))
}

/// The first of the smallest parts of `hash` that read all of its `inputs`.
fn index_of(hash: &Expr, inputs: usize) -> &Expr {
    let reads = |part: &Expr, input| part.find(&|inner| inner.kind == Kind::Read(input)).is_some();
    let inner = hash.operands.iter().find(|part| (0..inputs).all(|input| reads(part, input)));
    inner.map_or(hash, |part| index_of(part, inputs))
}

/// The stored bits of `index`, which must put its fields side by side.
fn index_bits(context: &Context, index: &Expr, residual: &Residual) -> syn::Result<Vec<Bit>> {
    let only_moves = |part: &Expr| match (part.kind, &part.operands[..]) {
        (Kind::Read(_) | Kind::Literal(_), _) => true,
        (Kind::Binary(Op::Or | Op::Add), [a, b]) => a.reads_data() && b.reads_data(),
        (Kind::Binary(Op::Multiply), [a, b]) => a.reads_data() != b.reads_data(),
        (Kind::Binary(Op::ShiftLeft), [_, distance]) => !distance.reads_data(),
        _ => false,
    };
    let types = context.input_types(residual);
    let is_unsigned = types.iter().all(|ty| matches!(ty, Type::Unsigned(_)));
    let mut places = Vec::new();
    if is_unsigned && index.find(&|part| !only_moves(part)).is_none() {
        for (input, &element) in residual.inputs.iter().enumerate() {
            let one =
                |datum| Number::Integer(matches!(datum, Datum::Input(it) if it == input).into());
            let worth = Evaluator::new(context.scope).with_data(&one).integer(index)?;
            places.push((worth, element));
        }
    }
    places.sort_unstable_by_key(|place| place.0);
    let mut bits = Vec::new();
    for (worth, element) in places {
        if Some(worth) != 1i128.checked_shl(bits.len() as u32) {
            bits.clear();
            break;
        }
        bits.extend(context.scope.bits(element));
    }
    let is_free =
        |&bit: &Bit| matches!(bit, Bit::Stored { .. }) && !context.scope.is_in_header(bit);
    if bits.is_empty() || !bits.iter().all(is_free) {
        bail!(
            index.origin,
            "a hash reads one index: an unsigned field of the block without constant bits, or several \
             side by side, as in `(low[i / 4] | high[i / 32] << 15)`"
        );
    }
    Ok(bits)
}

impl Hashed {
    /// The levels of the codes. Beside the sum, `level` may read only a sign.
    pub fn levels(&mut self, context: &Context, level: &Expr) -> syn::Result<Levels> {
        let first = context.specialize(level, 0)?;
        let sum = first.inputs.iter().position(|input| input.field == self.field);
        let types = context.input_types(&first);
        let signs = "beside a hash, a level reads at most a sign bit, and is then the magnitude of \
                     the sum less an integer: `abs(byte_sum(hash) - 126) * (1 - 2 * sign[i])`";
        let (sum, sign) = match (sum, &types[..]) {
            (Some(_), [_]) => return Levels::new(context, level, &[]),
            (Some(sum), [_, _]) if types[1 - sum] == Type::Unsigned(1) => (sum, 1 - sum),
            _ => bail!(level.origin, "{signs}"),
        };
        let values = context.tabulate(&first.expr, &[(sign, types[sign]), (sum, types[sum])])?;
        let values = Vec::from_iter(values.into_iter().map(Number::to_f32));
        let (pairs, at_zero) = (values.as_chunks::<2>().0, values[0]);
        let mirrors = |(code, pair): (usize, &[f32; 2])| {
            let level = (code as f32 - at_zero.abs()).abs().copysign(at_zero);
            *pair == [level, -level]
        };
        let middle = at_zero.abs() as u8;
        if f32::from(middle) != at_zero.abs() || !pairs.iter().enumerate().all(mirrors) {
            bail!(level.origin, "{signs}");
        }
        for i in 0..context.block {
            let own = context.specialize(level, i)?;
            match context.scope.bits(own.inputs[sign.min(own.inputs.len() - 1)])[..] {
                [bit @ Bit::Stored { .. }]
                    if own.expr == first.expr && !context.scope.is_in_header(bit) =>
                {
                    self.signs.push(if at_zero < 0.0 { bit.inverted() } else { bit });
                }
                _ => bail!(level.origin, "{signs}"),
            }
        }
        self.computed.sum = Sum::SignedCode(middle);
        self.computed.check().map_err(|rule| syn::Error::new_spanned(&level.origin, rule))?;
        let codes = (2 * usize::from(middle) + 1).next_power_of_two();
        let values = (0..codes).map(|code| code as f32 - f32::from(middle)).collect();
        Ok(Levels { codes: Vec::new(), values, writable: (0..=2 * middle).collect() })
    }

    /// The bits that consecutive indices have in common, and how many indices do. Those lie within
    /// a group of `finest_group` weights.
    pub fn shared(&self, finest_group: usize) -> syn::Result<(u32, usize)> {
        let States::Indices(weights) = self.computed.states else { unreachable!("it has indices") };
        let (first, mut mask, mut count) = (&self.indices[0], 0u32, 1);
        for (place, bit) in first.iter().enumerate() {
            let run = self.indices.iter().take_while(|bits| bits[place] == *bit).count();
            (mask, count) = (mask | u32::from(run > 1) << place, count.max(run));
        }
        let mut own = Vec::new();
        for (index, bits) in self.indices.iter().enumerate() {
            for (place, &bit) in bits.iter().enumerate() {
                let leader = if mask >> place & 1 == 1 { index - index % count } else { index };
                match bit {
                    Bit::Stored { at, .. } if leader == index => own.push(at),
                    _ if bit == self.indices[leader][place] => {}
                    _ => mask = u32::MAX,
                }
            }
        }
        own.sort_unstable();
        if own.windows(2).any(|pair| pair[0] == pair[1])
            || mask.count_ones() > MAX_SHARED_BITS
            || !finest_group.is_multiple_of(count * weights)
        {
            bail!(
                self.origin,
                "a hashed index lies within one group, and has bits of its own, but for up to \
                 {MAX_SHARED_BITS} that it shares with its neighbours in that group"
            );
        }
        Ok((mask, count))
    }

    /// Copies the indices and the signs into a record, from word `first` on.
    pub fn batch(&self, scope: &Scope, first: usize) -> Batch {
        let mut bits = self.indices.concat();
        bits.resize(bits.len().next_multiple_of(32), Bit::Constant(false));
        for signs in self.signs.chunks(BATCH) {
            let word = bits.len();
            bits.extend(signs);
            signs
                .iter()
                .enumerate()
                .for_each(|(i, &sign)| bits[word + Computed::sign_bit(i)] = sign);
        }
        let word =
            |(index, bits)| Word { index, inputs: vec![Gather::new(bits, scope.block_bytes)] };
        let words = (first..).zip(bits.chunks(32)).map(word).collect();
        Batch { calculation: Calculation::Copy { flip: 0 }, words }
    }
}
