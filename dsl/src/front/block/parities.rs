//! Codes whose bits are exclusive ors of stored bits. Solving those equations for the stored bits
//! gives what to write. Where there are more equations than stored bits, each spare one is a parity
//! that the codes always have.

use std::collections::{BTreeMap, BTreeSet};

use super::specialize::Context;
use super::variation::Users;
use crate::front::formula::errors::bail;
use crate::front::formula::scope::{Bit, Element, Source};
use crate::ir::encoding::Parity;

/// A weight, and a place in its code.
pub(super) type CodeBit = (usize, usize);

pub(super) struct Solution {
    /// The stored bits that setting each bit of a code flips. Some bits flip none.
    pub flips: BTreeMap<CodeBit, Vec<usize>>,
    pub parities: Vec<Parity>,
}

/// The exclusive or of `stored` equals that of `codes`, before any inversion.
#[derive(Clone)]
struct Equation {
    stored: BTreeSet<usize>,
    codes: BTreeSet<CodeBit>,
}

impl Equation {
    fn add(&mut self, other: &Self) {
        (self.stored, self.codes) = (&self.stored ^ &other.stored, &self.codes ^ &other.codes);
    }
}

pub(super) fn has_xor(values: &[Vec<Bit>]) -> bool {
    values.iter().flatten().any(|bit| matches!(bit, Bit::Xor { .. }))
}

/// Only the codes of a scheme without digits can be solved for.
pub(super) fn check(context: &Context, users: &Users, has_digits: bool) -> syn::Result<()> {
    for (field, declared) in context.scope.fields.iter().enumerate() {
        let Source::Unpacked { formula, bits } = &declared.source else { continue };
        let user = users.get(&Element { field, index: 0 });
        if user.is_some_and(|&(_, is_code)| has_digits || !is_code) && has_xor(bits) {
            bail!(
                formula.body.origin,
                "`{}` has an exclusive or of stored bits, which only the codes of a scheme \
                 without digits or codebooks can have",
                declared.name
            );
        }
    }
    Ok(())
}

/// Gaussian elimination. `codes` has the bits of each weight.
pub(super) fn solve(codes: &[Vec<Bit>]) -> Solution {
    let (mut pivots, mut parities) = (BTreeMap::<usize, Equation>::new(), Vec::new());
    for (weight, code) in codes.iter().enumerate() {
        for (place, bit) in
            code.iter().enumerate().filter(|(_, bit)| !matches!(bit, Bit::Constant(_)))
        {
            let mut equation =
                Equation { stored: bit.sources().collect(), codes: [(weight, place)].into() };
            while let Some(known) = equation.stored.first().and_then(|first| pivots.get(first)) {
                equation.add(known);
            }
            match equation.stored.first() {
                Some(&first) => _ = pivots.insert(first, equation),
                None => parities.push(parity(codes, &equation.codes)),
            }
        }
    }
    // From the last stored bit down. One that starts no equation stays 0.
    let mut solved = BTreeMap::<usize, BTreeSet<CodeBit>>::new();
    for (first, equation) in pivots.into_iter().rev() {
        let later = equation.stored.iter().filter_map(|at| solved.get(at));
        let sum = later.fold(equation.codes.clone(), |sum, other| &sum ^ other);
        solved.insert(first, sum);
    }
    let mut flips = BTreeMap::<_, Vec<_>>::new();
    for (at, code_bits) in solved {
        code_bits.into_iter().for_each(|bit| flips.entry(bit).or_default().push(at));
    }
    Solution { flips, parities }
}

fn parity(codes: &[Vec<Bit>], bits: &BTreeSet<CodeBit>) -> Parity {
    let (mut masks, mut is_odd) = (BTreeMap::<usize, u32>::new(), 0);
    for &(weight, place) in bits {
        *masks.entry(weight).or_default() |= 1 << place;
        is_odd ^= u32::from(codes[weight][place].is_inverted());
    }
    Parity { masks: masks.into_iter().collect(), remainder: is_odd }
}
