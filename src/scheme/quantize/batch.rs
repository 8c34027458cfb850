//! Quantizes a block in each lane: fits its runs, picks what to store, and rounds its weights.

pub(crate) mod stepwise;

use std::cell::RefCell;

use nibblesmith_dsl::ir::encoding::Values;

use super::choice::Choice;
use super::codebooks::Scratch;
use super::fit::{Bounds, Fit, Gauge, LastRound, Search};
use super::grid::{Group, Line};
use super::lanes::{
    Floats, LANES, Lanes, Words, each, for_lanes, greater, lesser, ratio, select, sign,
};
use super::loss::{Estimate, Tally};
use super::plan::{Chain, Plan, Shift};
use super::writer::Writer;

/// 2^112. Weights saturate here, which leaves room for a level times a scale to stay finite.
pub(super) const MAX_WEIGHT: f32 = f32::from_bits((127 + 112) << 23);

pub(super) struct Batch<'a> {
    plan: &'a Plan,
    search: &'a Search,
    /// The largest magnitude that is taken.
    limit: f32,
    weights: Vec<Floats>,
    /// Empty if all weights count alike.
    importance: Vec<Floats>,
    /// These four have an entry for each cell.
    bounds: Vec<Bounds>,
    fits: Vec<Fit>,
    last_rounds: Vec<Option<LastRound>>,
    wanted: Vec<Floats>,
    /// An entry for each slot.
    chosen: Vec<Choice>,
    /// What the grid gives: codes, or codebook indices.
    codes: Vec<Words>,
    scratch: RefCell<Scratch>,
    writer: Writer<'a>,
    tally: Tally,
    /// What the weights decode to, if that is asked for in place of the tally.
    decoded: Option<Vec<Floats>>,
}

/// A weight is NaN, or beyond the limit.
pub(super) struct OutOfRange;

impl<'a> Batch<'a> {
    pub fn new(plan: &'a Plan, search: &'a Search, limit: f32, decodes: bool) -> Self {
        let (block, cells) = (plan.encoding.block, plan.encoding.block / plan.cell);
        Self {
            plan,
            search,
            limit,
            weights: vec![Floats::default(); block],
            importance: Vec::new(),
            bounds: vec![Bounds::default(); cells],
            fits: vec![Fit::default(); cells],
            last_rounds: vec![None; cells],
            wanted: vec![Floats::default(); cells],
            chosen: vec![Choice::default(); plan.slots.len()],
            codes: vec![Words::default(); plan.encoding.codes.len()],
            scratch: RefCell::default(),
            writer: Writer::new(plan),
            tally: Tally::default(),
            decoded: decodes.then(|| Vec::with_capacity(block)),
        }
    }

    /// Sets the importance of each lane's weights, which is positive.
    pub fn weigh(&mut self, importance: &[f32]) {
        self.importance.resize(self.weights.len(), Floats::default());
        super::lanes::transpose(self.plan.vectors, importance, &mut self.importance);
    }

    /// Takes a block for each lane, and writes as many as `bytes` has room for.
    pub fn quantize(&mut self, blocks: &[f32], bytes: &mut [u8]) -> Result<(), OutOfRange> {
        let plan = self.plan;
        super::lanes::transpose(plan.vectors, blocks, &mut self.weights);
        plan.vectors.run_up_to_avx2(
            #[inline(always)]
            || {
                self.survey()?;
                self.fit();
                self.choose();
                self.refine();
                self.round();
                Ok(())
            },
        )?;
        self.writer.write(&self.codes, &self.chosen, bytes);
        Ok(())
    }

    /// The estimated loss of all blocks so far. It is empty if the batch decodes them instead.
    pub fn estimate(&self) -> Estimate {
        self.tally.total()
    }

    /// The last blocks, one after another, if it decodes.
    pub fn decoded(&self) -> impl Iterator<Item = f32> {
        let weights = self.decoded.as_deref().unwrap_or_default();
        (0..LANES).flat_map(move |lane| weights.iter().map(move |x| x[lane] + self.plan.bias))
    }

    /// Gives each weight its code, and keeps track of what that loses.
    #[inline(always)]
    fn round(&mut self) {
        let (plan, mut tally) = (self.plan, self.tally);
        let (mut codes, mut decoded) = (std::mem::take(&mut self.codes), self.decoded.take());
        decoded.iter_mut().for_each(Vec::clear);
        let per_cell = codes.len() / self.fits.len();
        for (cell, codes) in codes.chunks_exact_mut(per_cell).enumerate() {
            let (run, line) =
                (self.run(cell * plan.cell, plan.cell), self.line(&plan.offset, cell));
            let foreseen = match &self.last_rounds[cell] {
                Some(last) => Tally::from_round(last, &line),
                None => Tally::from_bounds(plan, &self.bounds[cell], &line),
            };
            if let Some(all) = &mut decoded {
                plan.grid.codes(run, &line, codes, (), |(), _, decoded| all.push(*decoded));
            } else if let Some(own) = foreseen {
                plan.grid.codes(
                    run,
                    &line,
                    codes,
                    (),
                    #[inline(always)]
                    |(), _, _| (),
                );
                tally.add(&own);
            } else {
                let bias = plan.bias;
                let own = plan.grid.codes(
                    run,
                    &line,
                    codes,
                    Tally::default(),
                    #[inline(always)]
                    move |own, x, decoded| own.with(x, decoded, bias),
                );
                tally.add(&own);
            }
        }
        (self.codes, self.decoded, self.tally) = (codes, decoded, tally);
    }

    /// Finds the bounds of each cell.
    #[inline(always)]
    fn survey(&mut self) -> Result<(), OutOfRange> {
        let (mut bias, mut limit) = (self.plan.bias, self.limit);
        loop {
            // As integers, NaN and infinity are the largest magnitudes.
            let mut peaks = Lanes::splat(0);
            for (index, bounds) in self.bounds.iter_mut().enumerate() {
                let cell = &self.weights[index * self.plan.cell..][..self.plan.cell];
                let (mut low, mut high) = (cell[0], cell[0]);
                for x in cell {
                    for_lanes!(l => {
                        (low[l], high[l]) = (lesser(low[l], x[l]), greater(high[l], x[l]));
                        let magnitude = x[l].to_bits() as i32 & i32::MAX;
                        peaks[l] = select(magnitude > peaks[l], magnitude, peaks[l]);
                    });
                }
                *bounds = Bounds { low, high };
            }
            let peak = f32::from_bits(peaks.0.into_iter().fold(0, i32::max) as u32);
            if peak.is_nan() || peak > limit {
                return Err(OutOfRange);
            }
            if peak <= MAX_WEIGHT && bias == 0.0 {
                return Ok(());
            }
            for x in &mut self.weights {
                *x = each!(l => lesser(greater(x[l] - bias, -MAX_WEIGHT), MAX_WEIGHT));
            }
            (bias, limit) = (0.0, MAX_WEIGHT);
        }
    }

    #[inline(always)]
    fn run(&self, first: usize, length: usize) -> Group<'_> {
        let range = first..first + length;
        Group {
            weights: &self.weights[range.clone()],
            importance: self.importance.get(range),
            scratch: &self.scratch,
        }
    }

    #[inline(always)]
    fn union(&self, cells: impl IntoIterator<Item = usize>) -> Bounds {
        let mut union = Bounds { low: Floats::splat(f32::MAX), high: Floats::splat(f32::MIN) };
        for cell in cells {
            union = union.union(&self.bounds[cell]);
        }
        union
    }

    #[inline(always)]
    fn fit(&mut self) {
        let (plan, mut last_rounds) = (self.plan, std::mem::take(&mut self.last_rounds));
        for cells in &plan.runs {
            let run = self.run(cells.start * plan.cell, cells.len() * plan.cell);
            let (bounds, last) = (self.union(cells.clone()), &mut last_rounds[cells.start]);
            let fit = self.search.fit(plan, run, cells.start, &bounds, last);
            for cell in cells.clone() {
                self.fits[cell] = fit;
                if plan.splits_runs {
                    narrow(plan, &mut self.fits[cell], &self.bounds[cell]);
                }
            }
        }
        self.last_rounds = last_rounds;
    }

    /// Picks what is nearest to the fits: the scale first, then the shift that suits it.
    #[inline(always)]
    fn choose(&mut self) {
        let plan = self.plan;
        for (wanted, fit) in self.wanted.iter_mut().zip(&self.fits) {
            *wanted = fit.line.scale;
        }
        self.solve(&plan.scale);
        if plan.shift == Shift::None {
            return;
        }
        // One term does the shifting. Any others, and a zero beside an offset, start out at nothing.
        for slot in
            plan.encoding.zero.map_or(0..0, |parameter| plan.parameters[parameter].slots.clone())
        {
            let zero = match plan.shift {
                Shift::Offset => Floats::splat(0.0),
                _ => self.fits[plan.slots[slot].cells[0]].pivot,
            };
            self.chosen[slot] = Choice::nearest(plan.values(slot), &zero);
        }
        let Some((last, others)) = plan.offset.split_last() else { return };
        for term in others {
            self.wanted.fill(Floats::splat(0.0));
            self.solve(term);
        }
        for cell in 0..self.fits.len() {
            let (so_far, Fit { line, pivot }) = (self.line(others, cell), &self.fits[cell]);
            let moved = each!(l => (line.scale[l] - so_far.scale[l]) * pivot[l]);
            self.wanted[cell] = each!(l => line.offset[l] + moved[l] - so_far.offset[l]);
        }
        self.solve(last);
    }

    /// Brings the product of a term near to `wanted`, parameter by parameter.
    #[inline(always)]
    fn solve(&mut self, term: &Chain) {
        let plan = self.plan;
        if term.constant != 1.0 {
            for wanted in &mut self.wanted {
                *wanted = each!(l => ratio(wanted[l], term.constant));
            }
        }
        for (place, link) in term.links.iter().enumerate() {
            let (parameter, is_last) =
                (&plan.parameters[link.parameter], place + 1 == term.links.len());
            for slot in if link.is_taken { 0..0 } else { parameter.slots.clone() } {
                let (cells, values) = (&plan.slots[slot].cells, plan.values(slot));
                let mut need = self.wanted[cells[0]];
                for &cell in &cells[1..] {
                    let other = &self.wanted[cell];
                    need = each!(l => select(other[l].abs() > need[l].abs(), other[l], need[l]));
                }
                if is_last {
                    self.chosen[slot] = Choice::nearest(values, &need);
                    continue;
                }
                need = each!(l => ratio(need[l], link.reach));
                for &cell in if link.per_offset > 0.0 { &cells[..] } else { &[] } {
                    let least = each!(l => self.fits[cell].line.offset[l].abs() * link.per_offset);
                    need = each!(l => greater(least[l], need[l].abs()) * sign(need[l]));
                }
                self.chosen[slot] = Choice::covering(values, &need);
            }
            if !is_last {
                for (wanted, &slot) in self.wanted.iter_mut().zip(&parameter.slot_of_cell) {
                    *wanted = each!(l => ratio(wanted[l], self.chosen[slot].value[l]));
                }
            }
        }
    }

    /// A table has so few values that the nearest to the fit is often not the best. Tries the two
    /// beside it.
    #[inline(always)]
    fn refine(&mut self) {
        let plan = self.plan;
        for &slot in &plan.rough_slots {
            let Values::Table(table) = plan.values(slot) else { continue };
            let cells = &plan.slots[slot].cells;
            let (gauge, start) =
                (Gauge::new(plan, &self.union(cells.iter().copied())), self.chosen[slot]);
            let (mut best, mut least_error) = (start, Floats::splat(f32::INFINITY));
            for steps in [0, -1, 1] {
                self.chosen[slot] = start.moved(table, steps);
                let mut error = Floats::splat(0.0);
                for &cell in cells {
                    let run = self.run(cell * plan.cell, plan.cell);
                    let (sums, cost) = gauge.measure(plan, run, &self.line(&plan.offset, cell));
                    error = each!(l => error[l] + cost[l] * sums.miss_squared[l]);
                }
                best.improve(&mut least_error, &self.chosen[slot], &error);
            }
            self.chosen[slot] = best;
        }
    }

    /// What has been chosen for a cell, with these terms of the offset.
    #[inline(always)]
    fn line(&self, terms: &[Chain], cell: usize) -> Line {
        let (scale, mut offset) = (self.product(&self.plan.scale, cell), Floats::splat(0.0));
        for term in terms {
            let product = self.product(term, cell);
            offset = each!(l => offset[l] + product[l]);
        }
        if let Some(parameter) = self.plan.encoding.zero {
            let zero = self.value(parameter, cell);
            offset = each!(l => offset[l] - scale[l] * zero[l]);
        }
        Line { scale, offset }
    }

    #[inline(always)]
    fn product(&self, term: &Chain, cell: usize) -> Floats {
        let mut product = Floats::splat(term.constant);
        for link in &term.links {
            let factor = self.value(link.parameter, cell);
            product = each!(l => product[l] * factor[l]);
        }
        product
    }

    #[inline(always)]
    fn value(&self, parameter: usize, cell: usize) -> &Floats {
        &self.chosen[self.plan.parameters[parameter].slot_of_cell[cell]].value
    }
}

/// For a cell that has a scale of its own within a run: as much of the run's as its weights need.
#[inline(never)]
fn narrow(plan: &Plan, fit: &mut Fit, bounds: &Bounds) {
    let (run, [least, most]) = (*fit, plan.grid.ends());
    for_lanes!(l => {
        // A zero stays as it is, and so does an offset.
        let zero = if plan.shift == Shift::Offset { 0.0 } else { run.pivot[l] };
        let (scale, base) = (run.line.scale[l], run.line.offset[l] + run.line.scale[l] * zero);
        let share = |weight: f32| {
            let level = ratio(weight - base, scale);
            ratio(level, if level < 0.0 { least - zero } else { most - zero })
        };
        let share = lesser(greater(greater(share(bounds.low[l]), share(bounds.high[l])), 0.0), 1.0);
        fit.line.scale[l] = scale * share;
        fit.line.offset[l] = base - scale * share * zero;
        fit.pivot[l] = zero;
    });
}
