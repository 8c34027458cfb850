//! The three parts of a search: screening, heats and the final.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::guide::Guide;
use super::{Knowledge, MAX_ROUNDS, MIN_SAMPLES, Measurement, Outcome, Phase, Stopwatch, Strategy};
use crate::statistics::{Summary, lower_median, median, median_upper_bound};
use crate::variant::Variant;

/// Challengers between two samples of the baseline.
const HEAT: usize = 4;
/// The shares of the time after which screening and the heats end. The final gets the rest.
const SCREENING_END: f64 = 0.4;
const EXHAUSTIVE_END: f64 = 0.6;
const HEATS_END: f64 = 0.7;
/// The share of the allowance by which compiling and checking must be over.
const PREPARING_END: f64 = 0.7;
/// With fewer, one disturbed sample would be the end of a candidate.
const SCREENING_ROUNDS: usize = 2;
/// A challenger this much slower than the leader is dropped, whatever its rank.
const HOPELESS: f64 = 1.5;
/// A challenger this much slower than an earlier search's winner gets no final.
const OUTCLASSED: f64 = 1.1;
const MAX_PAIRS: usize = 100;
/// A challenger must take less than this share of the time of the variant that it replaces.
const WORTHWHILE: f64 = 0.99;

pub struct Race<'a, S> {
    stopwatch: &'a mut S,
    baseline: Variant,
    length: Duration,
    knowledge: &'a Knowledge,
    allowance: Duration,
    /// The latest start of the shortest final.
    last_call: Duration,
    longest_preparation: Duration,
    /// Every challenger's ratios to the baseline so far.
    ratios: BTreeMap<Variant, Vec<f64>>,
    random: fastrand::Rng,
}

/// A variant's samples, and the ratio of each to the baseline.
#[derive(Default)]
struct Laps {
    times: Vec<f64>,
    ratios: Vec<f64>,
}

impl Laps {
    fn push(&mut self, time: f64, baseline: f64) {
        self.times.push(time);
        self.ratios.push(time / baseline);
    }

    fn measurement(&self, variant: Variant, phase: Phase) -> Measurement {
        Measurement {
            variant,
            phase,
            time: Summary::of(&self.times),
            relative: median(&self.ratios),
        }
    }
}

impl<'a, S: Stopwatch> Race<'a, S> {
    pub fn new(
        stopwatch: &'a mut S,
        baseline: Variant,
        length: Duration,
        knowledge: &'a Knowledge,
        allowance: Duration,
    ) -> Self {
        let (ratios, random) = (knowledge.pending.clone(), fastrand::Rng::with_seed(0));
        Self {
            stopwatch,
            baseline,
            length,
            knowledge,
            allowance,
            last_call: allowance,
            longest_preparation: Duration::ZERO,
            ratios,
            random,
        }
    }

    pub fn run(mut self, candidates: &[Variant], strategy: Strategy) -> Result<Outcome> {
        let allowance = self.allowance;
        // The first calls pay for growing the scratch.
        let start = self.stopwatch.spent();
        self.sample(self.baseline)?;
        let lap = (self.stopwatch.spent() - start).max(self.length);
        // With long calls, the shortest final needs more than its share.
        self.last_call = allowance.saturating_sub(lap * 2 * (MIN_SAMPLES as u32 + 1));
        let untimed = self.screen(candidates, strategy, lap)?;
        let challenger = self.heats(self.end(HEATS_END))?;
        let relative = |outcome: &Outcome| outcome.time.median / outcome.baseline_us;
        let outcome = match self.knowledge.settled.filter(|settled| settled.winner != challenger) {
            None => self.final_pairs(challenger, allowance)?,
            Some(settled) if self.score(challenger) > OUTCLASSED * relative(&settled) => settled,
            Some(settled) => {
                let new = self.final_pairs(challenger, allowance)?;
                let is_better = relative(&new) < WORTHWHILE * relative(&settled);
                if is_better && new.winner == challenger { new } else { settled }
            }
        };
        Ok(Outcome { untimed, ..outcome })
    }

    fn now(&self) -> Duration {
        self.stopwatch.spent() + self.stopwatch.overhead()
    }

    /// When samples will have had `share` of the time that the overhead so far leaves them.
    fn end(&self, share: f64) -> Duration {
        let overhead = self.stopwatch.overhead();
        (overhead + self.allowance.saturating_sub(overhead).mul_f64(share)).min(self.last_call)
    }

    fn can_afford(&self, variant: Variant) -> bool {
        let deadline = self.allowance.mul_f64(PREPARING_END).min(self.last_call);
        self.stopwatch.is_ready(variant) || self.now() + self.longest_preparation < deadline
    }

    /// Makes the first of `heat` ready, and as many others as the time allows. Returns those.
    fn prepare(&mut self, heat: &[Variant], waiting: &[Variant]) -> Result<Vec<Variant>> {
        let (next, mut ready) = ([heat, waiting].concat(), Vec::new());
        for &variant in heat {
            if ready.is_empty() || self.can_afford(variant) {
                let start = self.now();
                self.stopwatch.prepare(variant, &next)?;
                self.longest_preparation = self.longest_preparation.max(self.now() - start);
                ready.push(variant);
            }
        }
        Ok(ready)
    }

    fn sample(&mut self, variant: Variant) -> Result<f64> {
        self.stopwatch.sample(variant, self.length)
    }

    fn score(&self, variant: Variant) -> f64 {
        lower_median(&self.ratios[&variant])
    }

    /// Gives candidates that have never run their first samples. Returns how many it left.
    fn screen(
        &mut self,
        candidates: &[Variant],
        strategy: Strategy,
        lap: Duration,
    ) -> Result<usize> {
        let Knowledge { judged, hints, prior, .. } = self.knowledge;
        let mut waiting = candidates[1..].to_vec();
        waiting.retain(|it| !self.ratios.contains_key(it) && !judged.contains_key(it));
        self.random.shuffle(&mut waiting);
        let mut guide = Guide::new(candidates, hints, prior);
        judged.iter().for_each(|(variant, ratio)| guide.observe(*variant, *ratio));
        self.ratios.keys().for_each(|variant| guide.observe(*variant, self.score(*variant)));
        let rounds = match strategy {
            Strategy::Exhaustive => {
                let round = lap * (waiting.len() + waiting.len().div_ceil(HEAT)).max(1) as u32;
                let rounds = self.end(EXHAUSTIVE_END).div_duration_f64(round) as usize;
                rounds.clamp(SCREENING_ROUNDS, MAX_ROUNDS)
            }
            _ => SCREENING_ROUNDS,
        };
        let deadline = |race: &Self| match strategy {
            Strategy::Exhaustive => Duration::MAX,
            _ => race.end(SCREENING_END),
        };
        // One challenger runs whatever the time, so that repeating a command always gets further.
        while self.ratios.is_empty() || self.now() < deadline(self) {
            let mut open = waiting.clone();
            open.retain(|variant| self.ratios.is_empty() || self.can_afford(*variant));
            if open.is_empty() {
                break;
            }
            let heat = match strategy {
                Strategy::Guided => guide.suggest(&open, HEAT),
                _ => open[..HEAT.min(open.len())].to_vec(),
            };
            let mut heat = self.prepare(&heat, &open)?;
            self.stage(&mut heat, rounds, deadline(self), deadline(self))?;
            for variant in heat.into_iter().filter(|variant| self.ratios.contains_key(variant)) {
                guide.observe(variant, self.score(variant));
                waiting.retain(|other| *other != variant);
            }
        }
        Ok(waiting.len())
    }

    /// Halves the field until one is left.
    fn heats(&mut self, deadline: Duration) -> Result<Variant> {
        let mut field = Vec::from_iter(self.ratios.keys().copied());
        // Screening is too rough to choose among a few.
        let mut places = field.len().div_ceil(2).max(HEAT);
        loop {
            field.sort_by(|a, b| self.score(*a).total_cmp(&self.score(*b)));
            field.truncate(places);
            let limit = HOPELESS * self.score(field[0]);
            field.retain(|variant| self.score(*variant) <= limit);
            let now = self.now();
            if field.len() == 1 || now >= deadline {
                return Ok(field[0]);
            }
            let stages_left = field.len().next_power_of_two().ilog2();
            self.stage(&mut field, MAX_ROUNDS, now + (deadline - now) / stages_left, deadline)?;
            places = field.len().div_ceil(2);
        }
    }

    /// Runs whole rounds until `stage_end`, but stops within a round at `deadline`.
    fn stage(
        &mut self,
        field: &mut [Variant],
        rounds: usize,
        stage_end: Duration,
        deadline: Duration,
    ) -> Result<()> {
        let mut laps: BTreeMap<Variant, Laps> = BTreeMap::new();
        let mut before = self.sample(self.baseline)?;
        'rounds: for _ in 0..rounds {
            for heat in field.chunks(HEAT) {
                let mut times = Vec::new();
                for variant in heat {
                    if times.is_empty() || self.now() < deadline {
                        times.push(self.sample(*variant)?);
                    }
                }
                let after = self.sample(self.baseline)?;
                laps.entry(self.baseline).or_default().push(after, after);
                for (variant, time) in heat.iter().zip(times) {
                    // A disturbance only ever adds time, so the lesser is the truer.
                    laps.entry(*variant).or_default().push(time, before.min(after));
                }
                before = after;
                if self.now() >= deadline {
                    break 'rounds;
                }
            }
            if self.now() >= stage_end {
                break;
            }
            self.random.shuffle(field);
        }
        self.record(laps)
    }

    fn record(&mut self, laps: BTreeMap<Variant, Laps>) -> Result<()> {
        let measurements = Vec::from_iter(
            laps.iter().map(|(variant, laps)| laps.measurement(*variant, Phase::Heat)),
        );
        for (variant, laps) in laps.into_iter().filter(|(variant, _)| *variant != self.baseline) {
            self.ratios.entry(variant).or_default().extend(laps.ratios);
        }
        if measurements.is_empty() { Ok(()) } else { self.stopwatch.record(&measurements) }
    }

    /// Decides on fresh samples, since the luck that helped the challenger here is in its old ones.
    fn final_pairs(&mut self, challenger: Variant, deadline: Duration) -> Result<Outcome> {
        let (mut held, mut challenged) = (Laps::default(), Laps::default());
        let start = self.now();
        for pair in 0..MAX_PAIRS {
            let now = self.now();
            if pair >= MIN_SAMPLES && now + (now - start) / pair as u32 > deadline {
                break;
            }
            // Taking turns to go first cancels a steady drift.
            let (baseline_time, challenger_time) = if pair % 2 == 0 {
                (self.sample(self.baseline)?, self.sample(challenger)?)
            } else {
                let first = self.sample(challenger)?;
                (self.sample(self.baseline)?, first)
            };
            held.push(baseline_time, baseline_time);
            challenged.push(challenger_time, baseline_time);
        }
        let is_clear = median_upper_bound(&challenged.ratios) < 1.0;
        let held = held.measurement(self.baseline, Phase::Final);
        let challenged = challenged.measurement(challenger, Phase::Final);
        let best = if is_clear && challenged.relative < WORTHWHILE { &challenged } else { &held };
        let outcome = Outcome {
            winner: best.variant,
            time: best.time,
            // From the paired ratio: under drift, two medians may come from different moments.
            baseline_us: best.time.median / best.relative,
            untimed: 0,
        };
        self.stopwatch.record(&[held, challenged])?;
        Ok(outcome)
    }
}
