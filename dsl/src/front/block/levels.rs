//! The code of each weight, and the level of each code.

use super::specialize::{Context, Residual};
use crate::front::formula::errors::bail;
use crate::front::formula::expr::Expr;
use crate::front::formula::scope::{Bit, Scope, Source};
use crate::ir::numerics::{Map, QUAD};
use crate::ir::types::{Type, power_of_two};

const MAX_CODE_BITS: u32 = u8::BITS;

pub(super) struct Levels {
    /// The bits of each weight's code, lowest first.
    pub codes: Vec<Vec<Bit>>,
    /// The level of each code.
    pub values: Vec<f32>,
    /// The codes that every weight can store, and that `write_if` allows.
    pub writable: Vec<u8>,
}

impl Levels {
    pub fn new(context: &Context, level: &Expr, conditions: &[&Expr]) -> syn::Result<Self> {
        let residuals = (0..context.block).map(|i| context.specialize(level, i));
        let residuals = residuals.collect::<syn::Result<Vec<_>>>()?;
        let (first, types) = (&residuals[0], context.input_types(&residuals[0]));
        if let Some(i) = residuals
            .iter()
            .position(|other| other.expr != first.expr || context.input_types(other) != types)
        {
            bail!(
                level.origin,
                "weights 0 and {i} get their levels by different formulas, but a scheme has one \
                 map from code to level; pick each code's bits in an `#[unpack]` formula"
            );
        }
        let width: u32 = types.iter().map(|ty| ty.width()).sum();
        if !(1..=MAX_CODE_BITS).contains(&width) {
            let plain = match types[..] {
                [Type::Float(_)] => ", or declare one plain float with `block = 1`",
                _ => "",
            };
            bail!(
                level.origin,
                "the code of a weight has {width} bits here; use 1 to {MAX_CODE_BITS} in all{plain}"
            );
        }

        // The field that is written last may hold the low bits, as in `16 * high + low`.
        let mut inputs: Vec<(usize, Type)> = types.into_iter().enumerate().collect();
        let mut values = tabulate(context, &first.expr, &inputs)?;
        let reversed: Vec<_> = inputs.iter().rev().copied().collect();
        let alternative = tabulate(context, &first.expr, &reversed)?;
        if alternative.is_sorted() {
            (inputs, values) = (reversed, alternative);
        }
        let codes = residuals.iter().map(|residual| {
            let field_bits = |&(input, ty): &(usize, Type)| {
                let mut bits = context.scope.bits(residual.inputs[input]);
                if let (Type::Signed(_), Some(top)) = (ty, bits.last_mut()) {
                    *top = top.inverted();
                }
                bits
            };
            inputs.iter().flat_map(field_bits).collect()
        });
        let codes: Vec<Vec<Bit>> = codes.collect();

        if codes.iter().flatten().any(|&bit| context.scope.is_in_header(bit)) {
            bail!(level.origin, "a code cannot lie in the row's header, which all blocks share");
        }

        let mut writable = storable(context.scope, &codes, first, &inputs);
        for condition in conditions {
            let holds = tabulate(context, &on_code(context, condition, &residuals)?, &inputs)?;
            writable.retain(|&code| holds[usize::from(code)] != 0.0);
            if writable.is_empty() {
                bail!(condition.origin, "this leaves no code to write");
            }
        }
        // The search gives each weight any code, and so cannot choose a table for a group.
        if first.inputs.iter().any(|input| residuals[1].inputs.contains(input)) {
            writable.clear();
        }
        Ok(Self { codes, values, writable })
    }

    /// The bits of a word that has the codes of four weights, one in each byte.
    pub fn quad(&self, quad: usize) -> Vec<Bit> {
        let byte = |code: &Vec<Bit>| {
            let mut byte = code.clone();
            byte.resize(8, Bit::Constant(false));
            byte
        };
        self.codes[quad * QUAD..][..QUAD].iter().flat_map(byte).collect()
    }

    /// An integer map, and the power of two by which it exceeds the levels: 0 if that will do.
    pub fn scaled_integers(&self) -> Option<(Map, i32)> {
        let mut exponents = [0].into_iter().chain(-126..=126);
        let map = |exponent| Map::of_integers(&self.values, power_of_two(exponent));
        exponents.find_map(|exponent| Some((map(exponent)?, exponent)))
    }
}

/// The codes that agree with every constant bit, and have no digit beyond its base.
fn storable(
    scope: &Scope,
    codes: &[Vec<Bit>],
    first: &Residual,
    inputs: &[(usize, Type)],
) -> Vec<u8> {
    let mut storable: Vec<u8> = (0..1 << codes[0].len()).map(|code| code as u8).collect();
    for (place, bit) in codes.iter().flat_map(|code| code.iter().enumerate()) {
        if let Bit::Constant(value) = *bit {
            storable.retain(|code| code >> place & 1 == u8::from(value));
        }
    }
    let mut place = 0;
    for &(input, ty) in inputs {
        if let Source::Digits { base, .. } = scope.fields[first.inputs[input].field].source {
            storable.retain(|&code| usize::from(code >> place) % (1 << ty.width()) < base);
        }
        place += ty.width();
    }
    storable
}

/// `condition` as an expression of the inputs of the level.
fn on_code(context: &Context, condition: &Expr, levels: &[Residual]) -> syn::Result<Expr> {
    let at = |i: usize| context.specialize_after(levels[i].inputs.clone(), condition, i);
    let first = at(0)?.expr;
    for (i, level) in levels.iter().enumerate() {
        let residual = at(i)?;
        if residual.inputs != level.inputs || residual.expr != first {
            bail!(
                condition.origin,
                "a condition on a code is the same for every weight, and reads nothing else; \
                 join several with `&&`"
            );
        }
    }
    Ok(first)
}

/// Codes have the top bit of each signed field flipped, so that they rise with its value.
fn tabulate(context: &Context, level: &Expr, inputs: &[(usize, Type)]) -> syn::Result<Vec<f32>> {
    let values = context.tabulate(level, inputs)?;
    let flipped = inputs.iter().rev().fold(0, |flipped, &(_, ty)| {
        flipped << ty.width() | usize::from(matches!(ty, Type::Signed(_))) << (ty.width() - 1)
    });
    Ok((0..values.len()).map(|code| values[code ^ flipped].to_f32()).collect())
}
