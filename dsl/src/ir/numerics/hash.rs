//! Hashes: arithmetic on 32-bit words that wraps, which scatters the bits of a state.

use std::fmt::{self, Display};

use crate::ir::formula::{Expr, Kind, Mistake, Op, refuse};
use crate::ir::types::Number;

/// The most operations and operands in a hash. Kernels evaluate it for every weight.
const MAX_LENGTH: usize = 63;

/// The operators of a hash, with their names in the text of numerics, and their signs.
const OPERATORS: [(Op, &str, &str); 7] = [
    (Op::Add, "plus", "+"),
    (Op::Multiply, "times", "*"),
    (Op::And, "and", "&"),
    (Op::Or, "or", "|"),
    (Op::Xor, "xor", "^"),
    (Op::ShiftLeft, "left", "<<"),
    (Op::ShiftRight, "right", ">>"),
];

/// A word that is calculated from a state.
#[derive(Clone, Debug, PartialEq)]
pub enum Hash {
    /// The state itself.
    State,
    /// Consecutive weights take these in turn.
    Constant(Vec<u32>),
    /// `+`, `*`, `&`, `|`, `^`, `<<` or `>>`. Only the second operand may be a constant, and that of
    /// a shift is one number below 32.
    Binary(Op, Box<[Hash; 2]>),
}

impl Hash {
    /// The lowest 32 bits of `expr`, whose constants have been folded.
    pub fn of<O: Clone>(expr: &Expr<O>, state: &Expr<O>) -> Result<Self, Mistake<O>> {
        let operand = |index: usize| Self::of(&expr.operands[index], state);
        let negated = |hash| match hash {
            Self::Constant(all) => Self::Constant(vec![all[0].wrapping_neg()]),
            hash => hash.then(Op::Multiply, Self::Constant(vec![u32::MAX])),
        };
        Ok(match expr.kind {
            _ if expr == state => Self::State,
            Kind::Literal(Number::Integer(value)) => Self::Constant(vec![value as u32]),
            Kind::Negate => negated(operand(0)?),
            Kind::Binary(Op::Subtract) => operand(0)?.then(Op::Add, negated(operand(1)?)),
            Kind::Binary(op @ (Op::ShiftLeft | Op::ShiftRight)) => {
                let [shifted, distance] = [&expr.operands[0], &expr.operands[1]];
                if !matches!(distance.as_integer(), Some(0..32)) {
                    refuse!(distance, "a hash shifts by a constant from 0 to 31");
                }
                if op == Op::ShiftRight && !fits_word(shifted, state) {
                    refuse!(shifted, "a hash has 32 bits; mask this with `& 0xffffffff` first");
                }
                operand(0)?.then(op, operand(1)?)
            }
            Kind::Binary(op) if OPERATORS.iter().any(|known| known.0 == op) => {
                operand(0)?.then(op, operand(1)?)
            }
            _ => refuse!(
                expr,
                "a hash is made of one index or state, constants, `+`, `-`, `*`, `&`, `|`, `^`, `<<` \
                 and `>>`"
            ),
        })
    }

    /// `self op other`.
    pub fn then(self, op: Op, other: Self) -> Self {
        let swaps = matches!(self, Self::Constant(_));
        Self::Binary(op, Box::new(if swaps { [other, self] } else { [self, other] }))
    }

    /// One hash for consecutive weights, whose own differ at most in their constants.
    pub fn in_turn(each: &[&Self]) -> Option<Self> {
        Some(match each.first()? {
            Self::State => each.iter().all(|hash| **hash == Self::State).then_some(Self::State)?,
            Self::Constant(_) => {
                let value = |hash: &&Self| match hash {
                    Self::Constant(all) => Some(all[0]),
                    _ => None,
                };
                let mut all = each.iter().map(value).collect::<Option<Vec<_>>>()?;
                while all[..all.len() / 2] == all[all.len() / 2..] {
                    all.truncate(all.len() / 2);
                }
                Self::Constant(all)
            }
            Self::Binary(op, _) => {
                let side = |side: usize| {
                    let operands = each.iter().map(|hash| match hash {
                        Self::Binary(own, operands) if own == op => Some(&operands[side]),
                        _ => None,
                    });
                    Self::in_turn(&operands.collect::<Option<Vec<_>>>()?)
                };
                Self::Binary(*op, Box::new([side(0)?, side(1)?]))
            }
        })
    }

    /// Its value for the states of consecutive weights, from weight `first` on.
    pub fn apply<const N: usize>(&self, states: &[u32; N], first: usize) -> [u32; N] {
        let (op, [left, right]) = match self {
            Self::State => return *states,
            Self::Constant(all) => {
                return std::array::from_fn(|i| all[(first + i) & (all.len() - 1)]);
            }
            Self::Binary(op, operands) => (op, &**operands),
        };
        let (mut values, others) = (left.apply(states, first), right.apply(states, first));
        let pairs = values.iter_mut().zip(others);
        match op {
            Op::Add => pairs.for_each(|(a, b)| *a = a.wrapping_add(b)),
            Op::Multiply => pairs.for_each(|(a, b)| *a = a.wrapping_mul(b)),
            Op::And => pairs.for_each(|(a, b)| *a &= b),
            Op::Or => pairs.for_each(|(a, b)| *a |= b),
            Op::Xor => pairs.for_each(|(a, b)| *a ^= b),
            Op::ShiftLeft => pairs.for_each(|(a, b)| *a <<= b),
            _ => pairs.for_each(|(a, b)| *a >>= b),
        }
        values
    }

    /// The bits that may be set, for states of this width.
    pub fn possible_bits(&self, state_bits: u32) -> u32 {
        let (op, [a, b]) = match self {
            Self::State => return (1 << state_bits) - 1,
            Self::Constant(all) => return all.iter().fold(0, |bits, one| bits | one),
            Self::Binary(op, operands) => {
                (op, operands.each_ref().map(|operand| operand.possible_bits(state_bits)))
            }
        };
        match op {
            Op::And => a & b,
            Op::Or | Op::Xor => a | b,
            Op::ShiftLeft => a << b,
            Op::ShiftRight => a >> b,
            _ => u32::MAX,
        }
    }

    /// The weights after which its constants repeat.
    pub fn period(&self) -> usize {
        match self {
            Self::State => 1,
            Self::Constant(all) => all.len(),
            Self::Binary(_, operands) => operands[0].period().max(operands[1].period()),
        }
    }

    /// Its operations and operands.
    fn len(&self) -> usize {
        let Self::Binary(_, operands) = self else { return 1 };
        1 + operands[0].len() + operands[1].len()
    }

    /// As source code, given that of a constant and of an operation.
    pub fn spell(
        &self,
        state: &str,
        constant: &dyn Fn(&[u32]) -> String,
        binary: &dyn Fn(Op, String, &Self, String) -> String,
    ) -> String {
        match self {
            Self::State => state.into(),
            Self::Constant(all) => constant(all),
            Self::Binary(op, operands) => {
                let [left, right] = operands.each_ref().map(|it| it.spell(state, constant, binary));
                binary(*op, left, &operands[1], right)
            }
        }
    }

    /// With the signs that Rust, C and WGSL share, and brackets around every operation.
    pub fn infix(&self, state: &str, constant: &dyn Fn(&[u32]) -> String) -> String {
        self.spell(state, constant, &|op, left, _, right| {
            let sign = OPERATORS.iter().find(|known| known.0 == op).map_or("?", |known| known.2);
            format!("({left} {sign} {right})")
        })
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        if self.len() > MAX_LENGTH {
            return Err(format!("a hash has at most {} operations", MAX_LENGTH / 2));
        }
        let is_valid = match self {
            Self::State => true,
            Self::Constant(_) => false,
            Self::Binary(op, operands) => {
                let is_shift = matches!(op, Op::ShiftLeft | Op::ShiftRight);
                operands[0].validate()?;
                match &operands[1] {
                    Self::Constant(all) if is_shift => matches!(all[..], [..32]),
                    Self::Constant(all) => all.len().is_power_of_two(),
                    other => other.validate().map(|()| !is_shift)?,
                }
            }
        };
        is_valid.then_some(()).ok_or("a hash shifts every weight's state by one constant".into())
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        fn take<'a>(words: &mut impl Iterator<Item = &'a str>) -> Option<Hash> {
            let word = words.next()?;
            let Some(&(op, ..)) = OPERATORS.iter().find(|known| known.1 == word) else {
                let values = word.split('/').map(|digits| u32::from_str_radix(digits, 16).ok());
                let constant = values.collect::<Option<_>>().map(Hash::Constant);
                return if word == "s" { Some(Hash::State) } else { constant };
            };
            Some(Hash::Binary(op, Box::new([take(words)?, take(words)?])))
        }
        let mut words = text.splitn(MAX_LENGTH, ',');
        take(&mut words).filter(|_| words.next().is_none())
    }
}

/// Whether `expr` lies in `0..2^32` without wrapping, as `>>` needs: formulas do not wrap.
fn fits_word<O: Clone>(expr: &Expr<O>, state: &Expr<O>) -> bool {
    let fits = |index: usize| fits_word(&expr.operands[index], state);
    match expr.kind {
        _ if expr == state => true,
        Kind::Binary(Op::And) => fits(0) || fits(1),
        Kind::Binary(Op::Or | Op::Xor) => fits(0) && fits(1),
        Kind::Binary(Op::ShiftRight) => fits(0),
        _ => expr.as_integer().is_some_and(|value| u32::try_from(value).is_ok()),
    }
}

/// Operators come before their operands, and constants are hexadecimal: `and,times,s,cbac1fed,ff`.
impl Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let constant =
            |all: &[u32]| Vec::from_iter(all.iter().map(|value| format!("{value:x}"))).join("/");
        f.write_str(&self.spell("s", &constant, &|op, left, _, right| {
            let name = OPERATORS.iter().find(|known| known.0 == op).map_or("?", |known| known.1);
            format!("{name},{left},{right}")
        }))
    }
}
