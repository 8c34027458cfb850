//! The best scale and offset for a run of weights, as if both could be stored exactly.
//!
//! Each start stretches the levels over the run's range, rounds the weights, and then corrects the
//! line by least squares. The corrected line with the least error wins.

use nibblesmith_dsl::ir::encoding::Values;

use super::choice::Choice;
use super::grid::{Group, Line, Moments};
use super::lanes::{Floats, each, for_lanes, greater, lesser, ratio, select};
use super::plan::{Plan, Shift};

/// The least and the greatest weight.
#[derive(Clone, Copy, Default)]
pub(super) struct Bounds {
    pub low: Floats,
    pub high: Floats,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Fit {
    pub line: Line,
    /// The level whose weight should stay as it is when the scale is rounded.
    pub pivot: Floats,
}

/// The sums of a run's last round, and the scale that they were taken under.
#[derive(Clone, Copy)]
pub(super) struct LastRound {
    pub moments: Moments,
    pub scale: Floats,
}

/// The lines from which the fit of each run starts.
pub(super) struct Search {
    starts: Vec<Start>,
    /// How many lines are measured and corrected: the starts', and then the best so far again.
    /// With 0, the first start's line stands.
    rounds: usize,
    /// Whether the last round's sums give the loss. With few levels, a run's bounds do not.
    keeps_last_round: bool,
}

/// The scale is the least that holds the weights within two ends. It is the greatest of three
/// products, with the run's greatest weight, its least, and their distance.
struct Start {
    per_high: f32,
    per_low: f32,
    per_width: f32,
    /// Halfway between the ends.
    middle: f32,
    /// -1 to send the largest weight to the end that is nearer to 0.
    mirror: f32,
    /// The least and the greatest level that it may make decode to 0.
    zeros: [f32; 2],
}

impl Bounds {
    #[inline(always)]
    pub fn union(&self, other: &Self) -> Self {
        Self {
            low: each!(l => lesser(self.low[l], other.low[l])),
            high: each!(l => greater(self.high[l], other.high[l])),
        }
    }
}

/// Makes errors comparable, whatever the magnitude of the weights and even where a scale is 0.
pub(super) struct Gauge {
    /// One over the largest magnitude.
    unit: Floats,
    /// A scale that is as good as 0.
    negligible: Floats,
}

impl Gauge {
    #[inline(always)]
    pub fn new(plan: &Plan, bounds: &Bounds) -> Self {
        let [least, most] = plan.grid.ends();
        let share = 1.0 / (1_048_576.0 * greater(most, -least));
        let peak = each!(l => greater(greater(bounds.high[l], -bounds.low[l]), f32::MIN_POSITIVE));
        Self {
            unit: each!(l => 1.0 / peak[l]),
            negligible: each!(l => greater(peak[l] * share, f32::MIN_POSITIVE)),
        }
    }

    /// The scale of `line`, but never 0.
    #[inline(always)]
    fn scale(&self, line: &Line) -> Floats {
        let size = each!(l => greater(line.scale[l].abs(), self.negligible[l]));
        each!(l => select(line.scale[l] < 0.0, -size[l], size[l]))
    }

    /// The moments under `line`, and what a miss of 1 adds to the error.
    #[inline(always)]
    pub fn measure(&self, plan: &Plan, run: Group, line: &Line) -> (Moments, Floats) {
        let scale = self.scale(line);
        let inverse = each!(l => 1.0 / scale[l]);
        let offset = (plan.shift != Shift::None).then_some(&line.offset);
        let cost = each!(l => scale[l] * self.unit[l] * (scale[l] * self.unit[l]));
        (plan.grid.moments(run, &inverse, offset), cost)
    }
}

impl Search {
    /// The effort goes where it gains the most. Many even levels under a float scale gain little
    /// from a search, and take so little time without one that it would be most of the whole.
    pub fn new(plan: &Plan, is_weighted: bool) -> Self {
        let is_float = |values: &Values| matches!(values, Values::Float(_));
        let is_even = plan.grid.is_linear && plan.encoding.values.iter().all(is_float);
        let is_quick = is_even && !is_weighted;
        let (levels, has_codebooks) = (plan.grid.levels.len(), plan.grid.codebooks.is_some());
        let both = |overshoots: &[f32]| overshoots.iter().map(|&by| [by; 2]).collect();
        let zeros = fine_zeros(plan);
        let (overshoots, repeats): (Vec<_>, _) = match plan.shift {
            // A computed codebook starts from the spread of the weights, which needs little correction.
            _ if plan.grid.indices.is_some() => (both(&[0.0]), 0),
            Shift::None if has_sparse_scales(plan) => return Self::unmeasured(plan),
            // A round costs far more with codebooks, and a table's neighbours take three already.
            _ if has_codebooks && !plan.rough_slots.is_empty() => (both(&[0.4]), 0),
            _ if has_codebooks => (both(&[0.0, 0.4, 0.8]), 1),
            Shift::Offset if is_quick && levels > 8 => return Self::unmeasured(plan),
            // Six and seven bits are rare enough to afford three starts, which take 2% off the error.
            Shift::None if is_quick && (33..=128).contains(&levels) => (both(&[0.0, 0.5, -0.5]), 1),
            Shift::None if is_quick && levels > 8 || levels <= 2 => (both(&[0.0]), 0),
            _ if is_quick => (both(&[0.0, 0.5, 1.0]), 1),
            Shift::None if is_even && levels > 128 => (both(&[0.0, 0.6, -0.6]), 0),
            Shift::None if is_even && levels <= 4 => (both(&[0.0, 0.3, 0.6, 0.9, -0.4]), 2),
            _ if plan.shift == Shift::None || zeros.len() > 1 => {
                (both(&[0.0, 0.2, -0.2, 0.4, -0.4, 0.6, -0.6, 0.9, -0.9]), 2)
            }
            _ => {
                let ends = [0.0, 0.35, -0.35, 0.7];
                (ends.iter().flat_map(|&low| ends.map(|high| [low, high])).collect(), 2)
            }
        };
        let mirrors = if plan.sign.is_none() && !is_quick { &[1.0, -1.0][..] } else { &[1.0] };
        let mut starts = Vec::new();
        for (&mirror, &zeros) in
            mirrors.iter().flat_map(|it| zeros.iter().map(move |zeros| (it, zeros)))
        {
            starts.extend(
                overshoots.iter().map(|&overshoot| Start::new(plan, overshoot, mirror, zeros)),
            );
        }
        let is_only_scaled = plan.shift == Shift::None && plan.bias == 0.0 && !has_codebooks;
        Self {
            rounds: starts.len() + repeats,
            starts,
            keeps_last_round: levels <= 4 && is_only_scaled && !is_weighted,
        }
    }

    fn unmeasured(plan: &Plan) -> Self {
        Self {
            starts: vec![Start::new(plan, [0.0; 2], 1.0, plan.zeros)],
            rounds: 0,
            keeps_last_round: false,
        }
    }

    /// `first_cell` is where the run starts. Only some searches set `last`.
    pub fn fit(
        &self,
        plan: &Plan,
        run: Group,
        first_cell: usize,
        bounds: &Bounds,
        last: &mut Option<LastRound>,
    ) -> Fit {
        plan.vectors.run_up_to_avx2(
            #[inline(always)]
            || {
                let reach = plan.grid.indices.as_ref().map(|indices| {
                    indices.reach(run, bounds, plan.grid.ends(), plan.shift != Shift::None)
                });
                let bounds = reach.as_ref().unwrap_or(bounds);
                let sign = preferred_sign(plan, bounds);
                let mut first = self.starts[0].line(plan, first_cell, bounds, &sign);
                if let (Some(codebooks), Shift::None) = (&plan.grid.codebooks, plan.shift) {
                    aim_at_flat_rows(codebooks.flat, bounds, &sign, &mut first);
                }
                let mut best = Fit { line: first, pivot: Floats::splat(self.starts[0].middle) };
                if self.rounds == 0 {
                    return best;
                }
                let total = match run.importance {
                    None => Floats::splat(run.weights.len() as f32),
                    Some(all) => {
                        let mut total = Floats::splat(0.0);
                        for one in all {
                            total = each!(l => total[l] + one[l]);
                        }
                        total
                    }
                };
                let (gauge, mut least_error) = (Gauge::new(plan, bounds), Floats::splat(f32::INFINITY));
                for round in 0..self.rounds {
                    let line = match self.starts.get(round) {
                        Some(start) if round > 0 => start.line(plan, first_cell, bounds, &sign),
                        _ => best.line,
                    };
                    let (moments, cost) = gauge.measure(plan, run, &line);
                    if self.keeps_last_round {
                        *last = Some(LastRound { moments, scale: gauge.scale(&line) });
                    }
                    let (fit, miss) = correct(plan, &line, &moments, &total);
                    for_lanes!(l => {
                        let error = cost[l] * miss[l];
                        let is_better = error < least_error[l];
                        least_error[l] = select(is_better, error, least_error[l]);
                        best.line.scale[l] = select(is_better, fit.line.scale[l], best.line.scale[l]);
                        best.line.offset[l] = select(is_better, fit.line.offset[l], best.line.offset[l]);
                        best.pivot[l] = select(is_better, fit.pivot[l], best.pivot[l]);
                    });
                }
                best
            },
        )
    }
}

/// A codebook may have no row that is all its outer level. So a run that is nearly constant gets
/// the scale for one of the `flat` levels, which do fill a row.
#[inline(never)]
fn aim_at_flat_rows([least, most]: [f32; 2], bounds: &Bounds, sign: &Floats, line: &mut Line) {
    for_lanes!(l => {
        let middle = 0.5 * (bounds.low[l] + bounds.high[l]);
        let level = select(middle * sign[l] < 0.0, least, most);
        if bounds.high[l] - bounds.low[l] < 0.125 * middle.abs() && level != 0.0 {
            line.scale[l] = middle / level;
        }
    });
}

/// The ranges of the zero to start from. A zero of two values that moves the levels by less than a gap
/// does not fit them to a run's bounds. It gives a second table, so each value gets starts of its own.
fn fine_zeros(plan: &Plan) -> Vec<[f32; 2]> {
    let is_fine = plan.grid.half_gap.is_none_or(|half| plan.zeros[1] - plan.zeros[0] < 2.0 * half);
    if let Shift::Zero(parameter) = plan.shift
        && let Values::Table(table) = plan.values(plan.parameters[parameter].slots.start)
        && table.values.len() == 2
        && is_fine
    {
        return table.values.iter().map(|&zero| [zero; 2]).collect();
    }
    vec![plan.zeros]
}

/// Whether scales are a factor of 2 or more apart, so that only those beside the first fit matter.
fn has_sparse_scales(plan: &Plan) -> bool {
    let finest = plan
        .scale
        .links
        .last()
        .map(|link| plan.values(plan.parameters[link.parameter].slots.start));
    let Some(Values::Table(table)) = finest else { return false };
    table.values.windows(2).all(|pair| pair[0] > 0.0 && pair[1] >= 2.0 * pair[0])
}

/// The sign that sends the largest weight to the end of the levels that is further from 0.
#[inline(always)]
fn preferred_sign(plan: &Plan, bounds: &Bounds) -> Floats {
    if let Some(sign) = plan.sign {
        return Floats::splat(sign);
    }
    let [least, most] = plan.grid.ends();
    let far = if least + most >= plan.zeros[0] + plan.zeros[1] { 1.0 } else { -1.0 };
    each!(l => select(bounds.high[l] >= -bounds.low[l], far, -far))
}

impl Start {
    /// The ends lie beyond the outer levels by `overshoot` times the gap to the next level.
    fn new(plan: &Plan, overshoot: [f32; 2], mirror: f32, zeros: [f32; 2]) -> Self {
        let (levels, [least, most]) = (&plan.grid.levels, plan.grid.ends());
        let gaps = match &plan.grid.codebooks {
            // Codebooks offer each weight only some of the levels.
            Some(codebooks) => [(most - least) / codebooks.choices; 2],
            None => [
                levels.get(1).map_or(0.0, |next| next - least),
                most - levels[levels.len().saturating_sub(2)],
            ],
        };
        let (low, high) = (least - overshoot[0] * gaps[0], most + overshoot[1] * gaps[1]);
        // A side that no level lies on asks nothing of the scale.
        let per = |usual: f32, moved: f32| match usual > 0.0 {
            true => 1.0 / greater(moved, 0.5 * usual),
            false => 0.0,
        };
        let [least_zero, most_zero] = zeros;
        Self {
            per_high: per(most - least_zero, high - least_zero),
            per_low: -per(most_zero - least, most_zero - low),
            per_width: if least_zero < most_zero { per(most - least, high - low) } else { 0.0 },
            middle: 0.5 * (low + high),
            mirror,
            zeros,
        }
    }

    #[inline(always)]
    fn line(&self, plan: &Plan, cell: usize, bounds: &Bounds, sign: &Floats) -> Line {
        let (mut line, [least_zero, most_zero]) = (Line::default(), self.zeros);
        for_lanes!(l => {
            let sign = sign[l] * self.mirror;
            let (a, b) = (sign * bounds.low[l], sign * bounds.high[l]);
            let (low, high) = (lesser(a, b), greater(a, b));
            let sides = greater(high * self.per_high, low * self.per_low);
            let scale = greater(sides, (high - low) * self.per_width);
            let centred = 0.5 * (low + high) - scale * self.middle;
            let offset = lesser(-scale * least_zero, greater(-scale * most_zero, centred));
            (line.scale[l], line.offset[l]) = (sign * scale, sign * offset);
        });
        if let Shift::Zero(parameter) = plan.shift {
            let values = plan.values(plan.parameters[parameter].slot_of_cell[cell]);
            let zero = Choice::nearest(values, &each!(l => ratio(-line.offset[l], line.scale[l])));
            line.offset = each!(l => -line.scale[l] * zero.value[l]);
        }
        line
    }
}

/// The least-squares line for the same levels, and the sum of squared misses that it leaves.
#[inline(always)]
fn correct(plan: &Plan, line: &Line, sums: &Moments, total: &Floats) -> (Fit, Floats) {
    let (mut fit, mut left) = (Fit::default(), Floats::default());
    if plan.shift == Shift::None {
        for_lanes!(l => {
            let growth = ratio(sums.miss_level[l], sums.level_squared[l]);
            fit.line.scale[l] = line.scale[l] * (1.0 + growth);
            left[l] = sums.miss_squared[l] - growth * sums.miss_level[l];
        });
        return (fit, left);
    }

    // Turning the line about `pivot` is all that a zero allows.
    let turn = |l: usize, pivot: f32| {
        let along = sums.miss_level[l] - pivot * sums.miss[l];
        let spread = sums.level_squared[l] - pivot * (2.0 * sums.level[l] - pivot * total[l]);
        // With all weights on one level, `spread` is rounding noise.
        let growth = select(spread > 1e-4 * sums.level_squared[l], along / spread, 0.0);
        (growth, sums.miss_squared[l] - growth * along)
    };
    for_lanes!(l => {
        let zero = ratio(-line.offset[l], line.scale[l]);
        let growth;
        (growth, left[l]) = turn(l, zero);
        fit.line.scale[l] = line.scale[l] * (1.0 + growth);
        fit.line.offset[l] = line.offset[l] * (1.0 + growth);
        fit.pivot[l] = zero;
    });
    if plan.shifts_freely {
        let ([least_zero, most_zero], sign) = (plan.zeros, plan.sign.unwrap_or(1.0));
        for_lanes!(l => {
            let (mean, rise) = (sums.level[l] / total[l], sums.miss[l] / total[l]);
            let (growth, turned) = turn(l, mean);
            let scale = line.scale[l] * (1.0 + growth);
            let offset = line.offset[l] + line.scale[l] * (rise - growth * mean);
            let beyond = (-offset * sign < scale * sign * least_zero)
                | (-offset * sign > scale * sign * most_zero);
            fit.line.scale[l] = select(beyond, fit.line.scale[l], scale);
            fit.line.offset[l] = select(beyond, fit.line.offset[l], offset);
            let pivot = if plan.shift == Shift::Offset { mean } else { ratio(-offset, scale) };
            fit.pivot[l] = select(beyond, fit.pivot[l], pivot);
            left[l] = select(beyond, left[l], turned - rise * sums.miss[l]);
        });
    }
    (fit, left)
}
