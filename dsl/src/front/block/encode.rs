//! From the form of `value` to the scheme's encoding: the bit map, run backwards.

use std::collections::BTreeMap;

use super::codebooks::Stored;
use super::computed::Hashed;
use super::digits;
use super::form::{Form, Product};
use super::levels::Levels;
use super::parameters::parameters;
use super::parities::{self, Solution};
use super::specialize::Context;
use crate::front::formula::errors::bail;
use crate::front::formula::evaluate::Evaluator;
use crate::front::formula::expr::{Expr, Kind, Op};
use crate::front::formula::scope::{Bit, Element, Scope};
use crate::ir::encoding::{
    CodeWriter, CodebookWriter, Digits, Encoding, IndexWriter, Move, Shared, Table, Term,
};
use crate::ir::formula::Evaluate;
use crate::ir::numerics::{Numerics, QUAD};
use crate::ir::types::Number;

/// The block before any pattern is written.
pub(super) struct Blank(Vec<u32>);

impl Blank {
    pub fn set(&mut self, bit: Bit, value: bool) {
        if let Bit::Stored { at, inverted } = bit {
            self.0[at / 32] |= u32::from(value != inverted) << (at % 32);
        }
    }

    /// What writes a pattern to `bits`, lowest first. It also makes them read as 0.
    pub fn moves(&mut self, bits: &[Bit]) -> Vec<Move> {
        let places = bits.iter().enumerate();
        self.flipping(
            places.flat_map(|(place, &bit)| bit.sources().map(move |at| (place, bit, at))),
        )
    }

    /// The same for codes that have exclusive ors: the moves of each quad.
    fn solved_moves(&mut self, codes: &[Vec<Bit>], solution: &Solution) -> Vec<Vec<Move>> {
        let quad = |first: usize| {
            let own = solution.flips.range((first, 0)..(first + QUAD, 0));
            self.flipping(own.flat_map(|(&(weight, place), all)| {
                all.iter().map(move |&at| (8 * (weight - first) + place, codes[weight][place], at))
            }))
        };
        (0..codes.len()).step_by(QUAD).map(quad).collect()
    }

    /// Each of `flips` is a place in a pattern, how it is read, and a stored bit that it flips.
    fn flipping(&mut self, flips: impl Iterator<Item = (usize, Bit, usize)>) -> Vec<Move> {
        let mut masks = BTreeMap::<(usize, i32), u32>::new();
        for (place, bit, at) in flips {
            self.0[at / 32] ^= u32::from(bit.is_inverted()) << (at % 32);
            let distance = (at % 32) as i32 - place as i32;
            *masks.entry((at / 32, distance)).or_default() |= 1 << (at % 32);
        }
        let moves = masks.into_iter().map(|((word, distance), mask)| {
            let (left, right) = (distance.max(0) as u32, (-distance).max(0) as u32);
            Move { word, left, right, mask }
        });
        moves.collect()
    }
}

/// What a block holds of its codes.
#[derive(Clone, Copy)]
pub(super) enum Codes<'a> {
    Stored,
    Digits(&'a [digits::Digits]),
    Codebooks(&'a [Stored]),
    Hashed(&'a Hashed),
}

/// `conditions` are those of `write_if` that are about groups.
pub(super) fn encode(
    context: &Context,
    numerics: &Numerics,
    form: &Form,
    levels: &Levels,
    source: Codes,
    conditions: &[&Expr],
) -> syn::Result<Encoding> {
    let scope = context.scope;
    let mut factors = Vec::new();
    let scale = term(context, &form.scale, &mut factors)?;
    let offset = form.offset.iter().map(|product| term(context, product, &mut factors));
    let offset = offset.collect::<syn::Result<_>>()?;
    let zero = form.zero.as_ref().map(|_| factors.len());
    factors.extend(form.zero.clone());
    conditions.iter().try_for_each(|condition| restrict(&mut factors, condition))?;

    let mut blank = Blank(vec![0; scope.expanded_bytes().div_ceil(4)]);
    let (parameters, values) = parameters(context, &factors, &mut blank)?;
    let quads = |blank: &mut Blank| {
        (0..context.block / QUAD).map(|quad| blank.moves(&levels.quad(quad))).collect()
    };
    let (codes, writer) = match source {
        Codes::Stored if parities::has_xor(&levels.codes) => {
            let solution = parities::solve(&levels.codes);
            (
                blank.solved_moves(&levels.codes, &solution),
                CodeWriter::WithParities(solution.parities),
            )
        }
        Codes::Stored => (quads(&mut blank), CodeWriter::Stored),
        Codes::Digits(all) => {
            let codes = quads(&mut blank);
            let digits = all.iter().map(|digits| invert(scope, digits, &mut blank));
            (codes, CodeWriter::Digits(digits.collect()))
        }
        Codes::Hashed(hashed) => {
            blank.0.truncate(scope.block_bytes.div_ceil(4));
            let (shared_bits, sharing) = hashed.shared(numerics.finest_group())?;
            let signs = hashed.signs.len() / hashed.indices.len();
            let moves = hashed.indices.iter().enumerate().map(|(index, bits)| {
                let mut bits = [bits, &hashed.signs[index * signs..][..signs]].concat();
                for (place, bit) in bits.iter_mut().enumerate() {
                    if shared_bits >> place & 1 == 1 && index % sharing != 0 {
                        *bit = Bit::Constant(false);
                    }
                }
                blank.moves(&bits)
            });
            let levels = (0..1 << numerics.code_bits).map(|code| numerics.level(code)).collect();
            let writer = IndexWriter { computed: hashed.computed.clone(), shared_bits, sharing };
            (moves.collect(), CodeWriter::Computed(writer, levels))
        }
        Codes::Codebooks(all) => {
            blank.0.truncate(scope.block_bytes.div_ceil(4));
            let writer = |Stored { codebook, indices }: &Stored| CodebookWriter {
                codebook: codebook.clone(),
                indices: indices.iter().map(|bits| blank.moves(bits)).collect(),
            };
            let levels = (0..1 << numerics.code_bits).map(|code| numerics.level(code)).collect();
            (Vec::new(), CodeWriter::Codebooks(all.iter().map(writer).collect(), levels))
        }
    };
    let writable = levels.writable.iter().map(|&code| (numerics.level(code.into()), code.into()));
    Ok(Encoding {
        block: context.block,
        block_bytes: scope.block_bytes,
        header_bytes: scope.header_bytes,
        blank: blank.0,
        levels: Table::new(writable),
        codes,
        writer,
        values,
        parameters,
        scale,
        zero,
        offset,
    })
}

/// Adds the factors of `product` to `factors`, unless an earlier term has them too.
fn term(context: &Context, product: &Product, factors: &mut Vec<Expr>) -> syn::Result<Term> {
    let (mut constant, mut own) = (if product.is_negated { -1.0 } else { 1.0 }, Vec::<Expr>::new());
    for (op, factor) in &product.factors {
        let factor = match op {
            Op::Multiply => factor.clone(),
            _ => Expr::literal(Number::Float(1.0), &factor.origin).then(*op, factor.clone()),
        };
        if factor.is_constant() {
            constant *= Evaluator::new(context.scope).number(&factor)?.to_f32();
            continue;
        }
        // Factors that read one value, as in `s * s`, can only be chosen together.
        let inputs = |expr| context.specialize(expr, 0).map(|residual| residual.inputs);
        let (read, mut twin) = (inputs(&factor)?, None);
        for (place, other) in own.iter().enumerate() {
            if inputs(other)?.iter().any(|input| read.contains(input)) {
                twin = Some(place);
            }
        }
        match twin {
            Some(place) => own[place] = own[place].clone().into_float().then(Op::Multiply, factor),
            None => own.push(factor),
        }
    }
    let parameters = own.into_iter().map(|factor| {
        factors.iter().position(|known| *known == factor).unwrap_or_else(|| {
            factors.push(factor);
            factors.len() - 1
        })
    });
    Ok(Term { constant, parameters: parameters.collect() })
}

/// Makes the factor that `condition` is about infinite wherever it fails, which is never chosen.
fn restrict(factors: &mut [Expr], condition: &Expr) -> syn::Result<()> {
    let is_about = |factor: &&mut Expr| {
        let is_foreign = |mention: &Expr| {
            matches!(mention.kind, Kind::Field(_)) && factor.find(&|part| part == mention).is_none()
        };
        condition.reads_data() && condition.find(&is_foreign).is_none()
    };
    let Some(factor) = factors.iter_mut().find(is_about) else {
        bail!(
            condition.origin,
            "a condition is about a weight's code or about one factor of its group, and indexes \
             their fields as `value` does; join several with `&&`"
        );
    };
    let never = Expr::literal(Number::Float(f32::INFINITY), &condition.origin);
    let operands = vec![condition.clone(), factor.clone().into_float(), never];
    *factor = Expr { kind: Kind::If, operands, is_float: true, origin: condition.origin.clone() };
    Ok(())
}

fn invert(scope: &Scope, digits: &digits::Digits, blank: &mut Blank) -> Digits {
    let worth = |place: usize| digits.base.pow(place as u32);
    let mut patterns = vec![0; worth(digits.rows[0].len())];
    // Backwards, so that the least pattern of a combination is the one that stays.
    for (pattern, row) in digits.rows.iter().enumerate().rev() {
        let number =
            row.iter().rev().fold(0, |number, &digit| number * digits.base + digit as usize);
        patterns[number] = pattern as u32;
    }
    let shared = |(element, weights): &(Element, Vec<Option<usize>>)| {
        let digit = |(place, weight): (usize, &Option<usize>)| {
            Some((digits.first_byte + (*weight)?, worth(place) as u32))
        };
        Shared {
            digits: weights.iter().enumerate().filter_map(digit).collect(),
            moves: blank.moves(&scope.bits(*element)),
        }
    };
    Digits { patterns, shared: digits.shared.iter().map(shared).collect() }
}
