//! Quantizes to a trellis: scales from the spread of the weights, and then each ring by a search.

use std::sync::{Mutex, OnceLock, PoisonError};

use half::{bf16, f16};
use nibblesmith_dsl::ir::formula::{Kind, Op};
use nibblesmith_dsl::ir::numerics::FloatFormat::{Bf16, F16, F32};
use nibblesmith_dsl::ir::numerics::{Computed, Trellis};
use nibblesmith_dsl::ir::record::PANEL;
use nibblesmith_dsl::ir::tensor::Expr;
use nibblesmith_dsl::ir::types::Type;

use super::parameters::Roles;
use super::sets::Sets;
use super::steered::{Steer, Steps};
use super::{SEARCH, with_tensors, write};
use crate::scheme::moves::vectors;
use crate::scheme::quantize::{Column, Target, Viterbi};
use crate::scheme::tensor::bound::Bound;
use crate::scheme::tensor::evaluate::Evaluator;
use crate::scheme::tensor::groups::Groups;
use crate::scheme::tensor::rings::Rings;
use crate::scheme::tensor::stored::Stored;
use crate::scheme::tensor::value::Value;
use crate::sys::error::ensure;
use crate::sys::memory;
use crate::sys::plain::{bytes, bytes_mut};
use crate::sys::pool::Pool;
use crate::{Error, ErrorKind, Result};

/// For each width, how much wider than Gaussian weights the levels are best spread. More bits afford
/// more levels in the tails.
const SPREADS: [f64; 8] = [0.9, 1.02, 1.08, 1.14, 1.17, 1.2, 1.24, 1.28];

/// What a weight without importance counts for, beside its tile's most important one.
const LEAST_IMPORTANCE: f32 = 1.0 / 1024.0;

/// The weights of a matrix, and perhaps the importance of its columns.
type Weights<'a> = (&'a [f32], Option<&'a [f32]>);

/// Fills in `tensors`, and a float field of the scale that was left 0. The matrix is not empty.
pub(super) fn quantize(
    bound: &mut Bound,
    computed: &Computed,
    (groups, roles): (&Groups, &Roles),
    weights: Weights,
    steer: Option<Steer>,
    tensors: &mut [Option<Vec<u8>>],
) -> Result<()> {
    let trellis = computed.trellis().expect("a tensor scheme computes only from a trellis");
    let viterbi = Viterbi::new(&bound.cases[0].numerics, computed, trellis.width(), vectors())?;
    let squares: f64 = viterbi.levels().iter().map(|&level| f64::from(level).powi(2)).sum();
    let spread = (squares / viterbi.levels().len() as f64).sqrt() / SPREADS[trellis.width() - 1];
    choose_scales(bound, (groups, roles), weights.0, spread, tensors)?;

    let rings = Rings::new(bound, trellis)?;
    let words = {
        let mut scaled =
            Bound::new(bound.declaration, &with_tensors(&bound.values, tensors), bound.whole)?;
        scaled.check()?;
        search(&scaled, trellis, &viterbi, groups, weights, steer)?
    };
    let bytes = tensors[rings.member].as_mut().expect("what is chosen has a blank tensor");
    let starts = rings.rows.iter().step_by(trellis.rows());
    let starts = starts.flat_map(|(down, _)| rings.tiles.iter().map(move |across| down + across));
    for (start, ring) in starts.zip(words.chunks(trellis.ring_words())) {
        let stored = bytes[start..].as_chunks_mut().0.iter_mut();
        stored.zip(ring.iter().rev()).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
    }
    Ok(())
}

/// Gives each set of weights the scale at which levels of the RMS `spread` match theirs.
fn choose_scales(
    bound: &mut Bound,
    (groups, roles): (&Groups, &Roles),
    weights: &[f32],
    spread: f64,
    tensors: &mut [Option<Vec<u8>>],
) -> Result<()> {
    let (form, k) = (bound.form, bound.k);
    let whole = form
        .gain
        .iter()
        .cloned()
        .fold(form.scale.clone().into_float(), |scale, gain| scale.then(Op::Multiply, gain));
    let is_free = |&member: &usize| {
        bound.values[member] == Value::Float(0.0)
            && whole.has(&[], &|it| it == Kind::Scalar(member))
    };
    let free = (0..bound.values.len()).find(is_free);
    let square = |&weight: &f32| f64::from(weight) * f64::from(weight);
    // A value for which the scale is `wanted`, given the scales for 1 and for 2.
    let solve = |wanted: f64, [one, two]: [f32; 2]| {
        let ratio = (wanted / f64::from(one.abs())).clamp(1e-30, 1e30);
        (if two.abs() < one.abs() { 1.0 / ratio } else { ratio }) as f32
    };
    let stored = match roles.shared {
        [None, None, None] => {
            let Some(member) = free else { return Ok(()) };
            let mut at = |value| {
                bound.values[member] = Value::Float(value);
                Evaluator::once(bound).floats(&whole).map(|values| values[0])
            };
            let rms = (weights.iter().map(square).sum::<f64>() / weights.len() as f64).sqrt();
            bound.values[member] = Value::Float(solve(rms / spread, [at(1.0)?, at(2.0)?]));
            return Ok(());
        }
        [Some(read), None, None] => Some((read, bound.type_of(read))),
        _ => None,
    };
    let Some((read, Type::Float(format @ (F16 | Bf16 | F32)))) = stored else {
        return Err(ErrorKind::Unsupported.error(
            "it can be read but not written: beside a trellis, the quantizer chooses only a scale that \
             is an `f16`, a `bf16` or an `f32`",
        ));
    };
    free.into_iter().for_each(|member| bound.values[member] = Value::Float(1.0));
    let pattern = |value: f32| match format {
        F16 => f16::from_f32(value.min(f16::MAX.into())).to_bits().into(),
        Bf16 => bf16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    };
    let units = Evaluator::tabulate(bound, &whole, read, &[1.0, 2.0].map(|it| pattern(it).into()))?;
    let (sets, cells) = (Sets::new(bound, groups, roles)?, &groups.cells);
    let mut sums = memory::collect(std::iter::repeat_n((0.0, 0), bound.n * cells.len()), SEARCH)?;
    for (row, weights) in weights.chunks(k).enumerate() {
        for (cell, columns) in cells.iter().enumerate() {
            let (sum, count) = &mut sums[sets.of(row, cell)];
            *sum += columns.iter().map(|&column| square(&weights[column as usize])).sum::<f64>();
            *count += columns.len();
        }
    }
    let scale = |row, cell| {
        let (sum, count) = sums[sets.of(row, cell)];
        pattern(solve((sum / count as f64).sqrt() / spread, [units[0], units[1]]))
    };
    write(bound, read, &groups.representatives(), scale, tensors)
}

/// The words of every ring, row of tiles by row of tiles.
fn search(
    bound: &Bound,
    trellis: &Trellis,
    viterbi: &Viterbi,
    groups: &Groups,
    (weights, importance): Weights,
    steer: Option<Steer>,
) -> Result<Vec<u32>> {
    let (&Bound { n, k, form, .. }, cells) = (bound, groups.representatives());
    let stored = |expr: Option<&Expr>| expr.map(|it| Stored::floats(bound, &cells, it)).transpose();
    let [scales, zeros, offsets] =
        [stored(Some(&form.scale))?, stored(form.zero.as_ref())?, stored(form.offset.as_ref())?];
    let gain = form.gain.as_ref().map(|gain| Evaluator::once(bound).floats(gain)).transpose()?;
    let gain = gain.map_or(1.0, |values| values[0]);
    ensure!(gain.is_finite(), "every scale is multiplied by {gain}, so no weight can be stored");
    let mut cell_of = memory::zeroed::<u32>(k, SEARCH)?;
    for (cell, columns) in (0..).zip(&groups.cells) {
        columns.iter().for_each(|&column| cell_of[column as usize] = cell);
    }
    let reach = 8.0 * viterbi.levels().iter().fold(0.0, |peak, level| level.abs().max(peak));
    let unit = f64::from(reach).max(1e-30).powi(-2);
    let line = |row: usize, column: usize| {
        let value = |all: &Option<Stored>| {
            all.as_ref().map_or(0.0, |all| f32::from_bits(all.get(row, cell_of[column] as usize)))
        };
        [value(&scales) * gain, value(&zeros), value(&offsets)]
    };
    // The weight's level, and what a miss of 1 costs.
    let target = |row: usize, column: usize, weight: f32| {
        let [scale, zero, offset] = line(row, column);
        let level = (weight - offset) / scale + zero;
        let cost = f64::from(scale).powi(2) * importance.map_or(1.0, |all| all[column].into());
        if level.is_nan() || !cost.is_finite() {
            (0.0, 0.0)
        } else {
            (level.clamp(-reach, reach), cost)
        }
    };

    let (tile_rows, tile_columns, width) = (trellis.rows(), trellis.columns(), trellis.width());
    let (across, count) = (k.div_ceil(tile_columns), tile_rows * tile_columns);
    // The memory of searches that are over, for the next.
    let spare = Mutex::new(Vec::new());
    let spare = || spare.lock().unwrap_or_else(PoisonError::into_inner);
    // Fills the ring of the tile that starts at a row and a column, and returns its states.
    let find = |[top, left]: [usize; 2], weight: &dyn Fn(usize, usize) -> f32, ring: &mut [u32]| {
        let (mut targets, mut costs) = (vec![Target::default(); count], vec![None; count]);
        for row in top..n.min(top + tile_rows) {
            for column in left..k.min(left + tile_columns) {
                let at = trellis.start(row, column) / width;
                let (level, cost) = target(row, column, weight(row, column));
                (targets[at].level, costs[at]) = (level, Some(cost));
            }
        }
        let most = costs.iter().flatten().fold(0.0, |most, cost| cost.max(most));
        for (target, cost) in targets.iter_mut().zip(costs) {
            let share = cost.map_or(0.0, |cost| (cost / most).max(LEAST_IMPORTANCE.into()));
            target.importance = (share * unit) as f32;
        }
        let paths = spare().pop();
        let mut paths = paths.map_or_else(|| viterbi.paths(count), Ok)?;
        let states = viterbi.search(&targets, &mut paths);
        spare().push(paths);
        for (at, state) in states.iter().enumerate() {
            let bits = *state as u32 & ((1 << width) - 1);
            Trellis::merge(ring, trellis.first % width + at * width, [bits].into_iter());
        }
        Ok::<_, Error>(states)
    };

    let mut words = memory::zeroed(n.div_ceil(tile_rows) * across * trellis.ring_words(), SEARCH)?;
    if let Some(steer) = steer {
        let ring_bytes = trellis.ring_bits / 8;
        let round = |[first, left]: [usize; 2], span: &mut [Column], rings: &mut [u8]| {
            for (top, rings) in
                (first..).step_by(tile_rows).zip(rings.chunks_mut(across * ring_bytes))
            {
                let mut ring = vec![0; trellis.ring_words()];
                let states =
                    find([top, left], &|row, column| span[column - left][row - first], &mut ring)?;
                rings[left / tile_columns * ring_bytes..][..ring_bytes]
                    .copy_from_slice(bytes(&ring));
                for row in top..n.min(top + tile_rows) {
                    for (column, weights) in (left..).zip(&mut *span) {
                        let level = viterbi.levels()[states[trellis.start(row, column) / width]];
                        let [scale, zero, offset] = line(row, column);
                        weights[row - first] = scale * (level - zero) + offset;
                    }
                }
            }
            Ok(())
        };
        let panel_bytes = PANEL / tile_rows * across * ring_bytes;
        steer(&Steps { panel_bytes, round: &round }, bytes_mut(&mut words))?;
        return Ok(words);
    }
    let rings = memory::collect(words.chunks_mut(trellis.ring_words()).map(Mutex::new), SEARCH)?;
    let failure = OnceLock::new();
    Pool::global().for_each(rings.len(), &|_, tile| {
        let corner = [tile / across * tile_rows, tile % across * tile_columns];
        let ring = &mut rings[tile].lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = find(corner, &|row, column| weights[row * k + column], ring) {
            failure.get_or_init(|| error);
        }
    });
    drop(rings);
    failure.into_inner().map_or(Ok(words), Err)
}
