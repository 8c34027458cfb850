//! What follows from a scheme's encoding before any weight is seen.

use std::cmp::Reverse;
use std::ops::Range;

use nibblesmith_dsl::gcd;
use nibblesmith_dsl::ir::encoding::{CodeWriter, Encoding, Term, Values};

use super::choice::ends;
use super::grid::Grid;
use crate::sys::vectors::Vectors;

/// A finer factor that can exceed this is a float in all but name, and is planned to be near 1.
const MAX_REACH: f32 = 65536.0;

pub(super) struct Plan {
    pub encoding: Encoding,
    pub vectors: Vectors,
    pub grid: Grid,
    /// The longest run of weights in which no parameter changes.
    pub cell: usize,
    /// The cells that are fitted together: those that share a shift, or without one a scale.
    pub runs: Vec<Range<usize>>,
    /// Whether the scale changes within a run.
    pub splits_runs: bool,
    /// The constant terms of the offset, which are taken off the weights first.
    pub bias: f32,
    pub scale: Chain,
    /// The other terms. The last has the finest groups.
    pub offset: Vec<Chain>,
    pub shift: Shift,
    /// Whether a shift can have any value, and not only those of a zero's table.
    pub shifts_freely: bool,
    /// The least and the greatest `-offset / scale`, which is the level that decodes to 0.
    pub zeros: [f32; 2],
    /// The sign of the scale, unless each run can gain by choosing its own.
    pub sign: Option<f32>,
    /// The slots of all parameters, one parameter after the other.
    pub slots: Vec<Slot>,
    pub parameters: Vec<Parameter>,
    /// The slots with a table that no finer parameter follows.
    pub rough_slots: Vec<usize>,
}

/// What moves a group's levels up or down.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shift {
    None,
    /// This parameter, and no offset.
    Zero(usize),
    Offset,
}

pub(super) struct Parameter {
    pub slots: Range<usize>,
    pub slot_of_cell: Vec<usize>,
}

pub(super) struct Slot {
    pub cells: Vec<usize>,
    pub values: usize,
}

/// A term with its parameters in the order in which they are chosen: the coarse ones first.
pub(super) struct Chain {
    pub constant: f32,
    pub links: Vec<Link>,
}

pub(super) struct Link {
    pub parameter: usize,
    /// Whether an earlier term chooses it.
    pub is_taken: bool,
    /// The most that the later parameters can multiply it by.
    pub reach: f32,
    /// If the offset has this parameter too, how large it must be for an offset of 1. Otherwise 0.
    pub per_offset: f32,
}

impl Plan {
    pub fn new(mut encoding: Encoding, vectors: Vectors) -> Self {
        let bias = absorb_fixed_terms(&mut encoding);
        let grid = Grid::new(&mut encoding, vectors);
        let groups: Vec<usize> =
            encoding.parameters.iter().map(|parameter| parameter.group).collect();
        let block = encoding.block;
        let finest = |parameters: &[usize]| {
            parameters.iter().map(|&parameter| groups[parameter]).fold(block, gcd)
        };
        nibblesmith_dsl::sort_by_key(&mut encoding.offset, |term| {
            Reverse(finest(&term.parameters))
        });
        let cell = groups.iter().copied().fold(block, gcd);
        let scale_group = finest(&encoding.scale.parameters);
        let (shift, run) = match (encoding.offset.last(), encoding.zero) {
            (Some(term), _) => {
                let own: Vec<_> = own_parameters(&encoding, term).collect();
                (Shift::Offset, finest(if own.is_empty() { &term.parameters } else { &own }))
            }
            (None, Some(zero)) => (Shift::Zero(zero), finest(&[zero])),
            (None, None) => (Shift::None, scale_group),
        };

        let [_, most] =
            product_ends(&encoding, encoding.scale.constant, &encoding.scale.parameters);
        let usual_sign = if most > 0.0 { 1.0 } else { -1.0 };
        let zeros = match shift {
            Shift::None => [0.0; 2],
            Shift::Zero(parameter) => match parameter_ends(&encoding, parameter) {
                [_, f32::INFINITY] => float_zeros(grid.ends()),
                ends => ends,
            },
            Shift::Offset => offset_zeros(&encoding, grid.ends(), usual_sign),
        };
        let mut mirrored = grid.levels.iter().zip(grid.levels.iter().rev());
        let shifts_freely = match shift {
            Shift::None => false,
            Shift::Zero(parameter) => parameter_ends(&encoding, parameter)[1].is_infinite(),
            Shift::Offset => true,
        };
        let gains_by_sign = !shifts_freely
            && (mirrored.any(|(low, high)| low + high != zeros[0] + zeros[1])
                || grid.indices.as_ref().is_some_and(|indices| !indices.is_symmetric))
            && has_free_sign(&encoding, &encoding.scale.parameters, run);

        let (slots, parameters) = slots(&encoding, cell);
        let mut taken = vec![false; parameters.len()];
        let scale = chain(&encoding, &encoding.scale, &mut taken, gains_by_sign);
        let offset = encoding.offset.iter().map(|term| chain(&encoding, term, &mut taken, true));
        let offset: Vec<Chain> = offset.collect();
        let last = [&scale].into_iter().chain(&offset).filter_map(|term| term.links.last());
        let last =
            last.filter(|link| !link.is_taken).map(|link| link.parameter).chain(encoding.zero);
        let has_table =
            |&slot: &usize| matches!(encoding.values[slots[slot].values], Values::Table(_));
        let rough_slots = last
            .flat_map(|parameter| parameters[parameter].slots.clone())
            .filter(has_table)
            .collect();
        Self {
            encoding,
            vectors,
            grid,
            cell,
            runs: (0..block).step_by(run).map(|first| first / cell..(first + run) / cell).collect(),
            splits_runs: !scale_group.is_multiple_of(run),
            bias,
            scale,
            offset,
            shift,
            shifts_freely,
            zeros,
            sign: (!gains_by_sign).then_some(usual_sign),
            rough_slots,
            slots,
            parameters,
        }
    }

    #[inline(always)]
    pub fn values(&self, slot: usize) -> &Values {
        &self.encoding.values[self.slots[slot].values]
    }
}

/// Removes the terms of the offset that leave no choice. A multiple of the scale moves the levels,
/// and the sum of the constants is returned.
fn absorb_fixed_terms(encoding: &mut Encoding) -> f32 {
    let Encoding { scale, offset, levels, writer, .. } = encoding;
    let map = match writer {
        CodeWriter::Codebooks(_, map) | CodeWriter::Computed(_, map) => &mut map[..],
        _ => &mut [],
    };
    let mut bias = 0.0;
    offset.retain(|Term { constant, parameters }| {
        let has_the_scales_parameters = parameters.len() == scale.parameters.len()
            && parameters.iter().all(|parameter| scale.parameters.contains(parameter));
        if parameters.is_empty() {
            bias += constant;
        } else if has_the_scales_parameters && (constant / scale.constant).is_finite() {
            levels
                .values
                .iter_mut()
                .chain(&mut *map)
                .for_each(|level| *level += constant / scale.constant);
        } else {
            return true;
        }
        false
    });
    bias
}

/// The parameters of `term` that are not also factors of the scale.
fn own_parameters(encoding: &Encoding, term: &Term) -> impl Iterator<Item = usize> {
    term.parameters
        .iter()
        .copied()
        .filter(|parameter| !encoding.scale.parameters.contains(parameter))
}

fn parameter_ends(encoding: &Encoding, parameter: usize) -> [f32; 2] {
    ends(&encoding.values[encoding.parameters[parameter].slots[0].values])
}

fn product_ends(encoding: &Encoding, constant: f32, parameters: &[usize]) -> [f32; 2] {
    parameters.iter().fold([constant; 2], |[a, b], &parameter| {
        let [c, d] = parameter_ends(encoding, parameter);
        // `min` and `max` pass over the NaN of 0 times infinity.
        let corners = [a * c, a * d, b * c, b * d].into_iter();
        [corners.clone().fold(f32::MAX, f32::min), corners.fold(f32::MIN, f32::max)]
    })
}

/// Whether each run of weights can give the product of `parameters` either sign.
fn has_free_sign(encoding: &Encoding, parameters: &[usize], run: usize) -> bool {
    parameters.iter().any(|&index| {
        let (parameter, [least, most]) =
            (&encoding.parameters[index], parameter_ends(encoding, index));
        let is_private = parameter.slots.iter().all(|slot| slot.groups.len() == 1);
        least < 0.0 && most > 0.0 && run.is_multiple_of(parameter.group) && is_private
    })
}

/// A float zero stays near the levels: a constant group then has a scale, and no zero is so large
/// that rounding it loses a level.
fn float_zeros([least, most]: [f32; 2]) -> [f32; 2] {
    [least - 2.0 * (most - least), most + 2.0 * (most - least)]
}

/// The levels that the offset can make decode to 0, for a scale of the sign `sign`.
fn offset_zeros(encoding: &Encoding, levels: [f32; 2], sign: f32) -> [f32; 2] {
    let term = &encoding.offset[encoding.offset.len() - 1];
    let own: Vec<usize> = own_parameters(encoding, term).collect();
    let shared = term.parameters.len() - own.len();
    let constant = -term.constant / if shared > 0 { encoding.scale.constant } else { sign };
    let [least, most] = product_ends(encoding, constant, &own);
    let run =
        own.iter().map(|&parameter| encoding.parameters[parameter].group).fold(encoding.block, gcd);
    let sides = if has_free_sign(encoding, &own, run) {
        [f32::NEG_INFINITY, f32::INFINITY]
    } else if most > 0.0 && (least >= 0.0 || levels[0] + levels[1] >= 0.0) {
        [0.0, f32::INFINITY]
    } else {
        [f32::NEG_INFINITY, 0.0]
    };
    if shared == 0 {
        return sides;
    }
    // An offset that vanishes with the scale cannot hold a constant group, unless 0 is in range.
    let [least, most] =
        if shared == encoding.scale.parameters.len() { [least, most] } else { sides };
    levels.map(|level| level.max(least.max(sides[0])).min(most.min(sides[1])))
}

fn slots(encoding: &Encoding, cell: usize) -> (Vec<Slot>, Vec<Parameter>) {
    let (mut slots, mut parameters) = (Vec::new(), Vec::new());
    for parameter in &encoding.parameters {
        let (first, length) = (slots.len(), parameter.group / cell);
        let mut slot_of_cell = vec![0; encoding.block / cell];
        for slot in &parameter.slots {
            let cells = slot.groups.iter().flat_map(|group| group * length..(group + 1) * length);
            cells.clone().for_each(|cell| slot_of_cell[cell] = slots.len());
            slots.push(Slot { cells: cells.collect(), values: slot.values });
        }
        parameters.push(Parameter { slots: first..slots.len(), slot_of_cell });
    }
    (slots, parameters)
}

/// With `is_signed`, the largest group is planned to take the end of a range that is further from
/// 0, as -32 is of a 6-bit integer.
fn chain(encoding: &Encoding, term: &Term, taken: &mut [bool], is_signed: bool) -> Chain {
    let mut parameters = term.parameters.clone();
    nibblesmith_dsl::sort_by_key(&mut parameters, |&parameter| {
        let ([least, most], group) =
            (parameter_ends(encoding, parameter), encoding.parameters[parameter].group);
        (!taken[parameter], least < most, Reverse(group), most.is_infinite())
    });
    let reach = |parameter| {
        let [least, most] = parameter_ends(encoding, parameter);
        let end = if most <= 0.0 || is_signed && -least > most { least } else { most };
        if end.abs() <= MAX_REACH { end } else { 1f32.copysign(end) }
    };
    let per_offset = |parameter| {
        let term = encoding.offset.last()?;
        let own: Vec<usize> = own_parameters(encoding, term).collect();
        let [least, most] = product_ends(encoding, term.constant, &own);
        let is_the_shared_one =
            own.len() + 1 == term.parameters.len() && term.parameters.contains(&parameter);
        Some(1.0 / most.max(-least)).filter(|ratio| is_the_shared_one && ratio.is_finite())
    };
    let links = parameters.iter().enumerate().map(|(place, &parameter)| Link {
        parameter,
        is_taken: std::mem::replace(&mut taken[parameter], true),
        reach: parameters[place + 1..].iter().map(|&later| reach(later)).product(),
        per_offset: per_offset(parameter).unwrap_or(0.0),
    });
    Chain { constant: term.constant, links: links.collect() }
}
