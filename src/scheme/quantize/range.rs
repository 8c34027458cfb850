//! The weights that a scheme can hold, and the error for one that lies far outside.

use nibblesmith_dsl::ir::encoding::{Encoding, Parameter, Term};

use super::batch::MAX_WEIGHT;
use super::choice::Choice;
use super::lanes::Floats;
use crate::{Error, Result};

/// The parameters whose ends are tried in every combination. Any others only widen the range a little.
const MAX_COMBINED: usize = 8;

/// The least and the greatest value of something.
type Ends = [f64; 2];

const NOTHING: Ends = [f64::INFINITY, f64::NEG_INFINITY];

/// The least and the greatest weight.
#[derive(Clone, Copy)]
pub(crate) struct Range([f32; 2]);

impl Range {
    /// Refuses only what is not finite.
    pub const FINITE: Self = Self([f32::MIN, f32::MAX]);

    /// A weight is linear in each parameter, so it is extreme where they all are. The parameters are tried
    /// together, since the scale and the offset may share one.
    pub(super) fn of(encoding: &Encoding) -> Self {
        let of_sets = Vec::from_iter(encoding.values.iter().map(|values| {
            let nearest = |end| Choice::nearest(values, &Floats::splat(end)).value[0];
            [f32::MIN, f32::MAX].map(nearest).map(f64::from)
        }));
        let of_parameter = |parameter: &Parameter| {
            parameter.slots.iter().map(|slot| of_sets[slot.values]).fold(NOTHING, union)
        };
        let parameters = Vec::from_iter(encoding.parameters.iter().map(of_parameter));
        let levels = &encoding.levels.values;
        let levels = [levels[0], levels[levels.len() - 1]].map(f64::from);

        // Each bit of `corner` picks an end of one parameter.
        let weights = |corner: usize| {
            let parameter = |index: usize| match index < MAX_COMBINED {
                true => [parameters[index][corner >> index & 1]; 2],
                false => parameters[index],
            };
            let product = |Term { constant, parameters }: &Term| {
                parameters.iter().copied().map(parameter).fold([f64::from(*constant); 2], times)
            };
            let [low, high] = encoding.zero.map_or([0.0; 2], parameter);
            let scaled = times(product(&encoding.scale), plus(levels, [-high, -low]));
            encoding.offset.iter().map(product).fold(scaled, plus)
        };
        let ends = (0..1 << parameters.len().min(MAX_COMBINED)).map(weights).fold(NOTHING, union);
        let most = if encoding.plain().is_some() { f32::MAX } else { MAX_WEIGHT };
        Self(ends.map(|end| (end as f32).clamp(-most, most)))
    }

    /// The largest magnitude that is taken. Weights between the range and this saturate.
    pub fn limit(self) -> f32 {
        (2.0 * self.0[0].abs().max(self.0[1].abs())).min(f32::MAX)
    }

    /// Names the first weight from index `start` on that is beyond the limit. Rows have `k`.
    pub fn check(self, scheme: &str, weights: &[f32], k: usize, start: usize) -> Result<()> {
        let ([least, most], limit) = (self.0, self.limit());
        let is_refused = |&at: &usize| !(-limit..=limit).contains(&weights[at]);
        let Some(at) = (start..weights.len()).find(is_refused) else { return Ok(()) };
        let (row, column, weight) = (at / k, at % k, weights[at]);
        let reason = match weight.is_finite() {
            true => format!("{scheme} holds weights from {least:?} to {most:?}"),
            false => format!("{scheme} takes finite weights"),
        };
        Err(Error::new(format!("the weight in row {row}, column {column} is {weight:?}; {reason}")))
    }
}

/// The largest magnitude. It is not finite if any weight is not.
#[inline(always)]
pub(crate) fn peak(weights: &[f32]) -> f32 {
    // As integers, NaN and infinity are the largest magnitudes.
    f32::from_bits(weights.iter().fold(0, |peak, weight| peak.max(weight.abs().to_bits())))
}

fn union([a, b]: Ends, [c, d]: Ends) -> Ends {
    [a.min(c), b.max(d)]
}

fn plus([a, b]: Ends, [c, d]: Ends) -> Ends {
    [a + c, b + d]
}

fn times([a, b]: Ends, [c, d]: Ends) -> Ends {
    [a * c, a * d, b * c, b * d].map(|corner| [corner; 2]).into_iter().fold(NOTHING, union)
}
