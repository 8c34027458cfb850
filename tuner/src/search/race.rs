//! The three parts of a search: screening, heats and the final.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::guide::Guide;
use super::{Knowledge, MAX_ROUNDS, MIN_SAMPLES, Measurement, Outcome, Phase, Stopwatch, Strategy};
use crate::base::lists::distinct;
use crate::base::statistics::{Summary, lower_median, median, median_upper_bound};
use crate::problem::variant::Variant;

/// Challengers between two samples of the baseline.
const HEAT: usize = 4;
/// The shares of the time after which screening and the heats end. The final gets the rest.
const SCREENING_END: f64 = 0.4;
const EXHAUSTIVE_END: f64 = 0.6;
const HEATS_END: f64 = 0.7;
/// The share of the allowance by which compiling and checking must be over.
const PREPARING_END: f64 = 0.7;
/// With fewer rounds, one disturbed sample would be the end of a candidate.
const SCREENING_ROUNDS: usize = 2;
/// A challenger this much slower than the leader is dropped, whatever its rank.
const HOPELESS: f64 = 1.5;
/// A challenger this much slower than an earlier search's winner gets no final.
const OUTCLASSED: f64 = 1.1;
const MAX_FINAL_ROUNDS: usize = 100;
/// A challenger must take less than this share of the time of the variant that it replaces.
const WORTHWHILE: f64 = 0.99;

pub struct Race<'a, S> {
    stopwatch: &'a mut S,
    baseline: Variant,
    /// The baseline and the seeds, which the best challenger will join.
    finalists: Vec<Variant>,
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
        let (mut ratios, random) = (knowledge.pending.clone(), fastrand::Rng::with_seed(0));
        let finalists = distinct([baseline].into_iter().chain(knowledge.seeds()));
        ratios.retain(|variant, _| !finalists.contains(variant));
        Self {
            stopwatch,
            baseline,
            finalists,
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
        let final_laps = (self.finalists.len() + 1) * (MIN_SAMPLES + 1);
        self.last_call = allowance.saturating_sub(lap * final_laps as u32);
        let untimed = self.screen(candidates, strategy, lap)?;
        let challenger = self.heats(self.end(HEATS_END))?;
        let is_unthreatened = |settled: &Outcome| {
            let limit = OUTCLASSED * settled.time.median / settled.baseline_us;
            challenger.is_none_or(|challenger| self.score(challenger) > limit)
        };
        let outcome = match self.knowledge.undisputed().filter(is_unthreatened) {
            Some(settled) => settled,
            None => self.decide(challenger)?,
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
        waiting.retain(|it| !self.finalists.contains(it));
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

    /// Halves the field until one is left. `None` if there are no challengers.
    fn heats(&mut self, deadline: Duration) -> Result<Option<Variant>> {
        let mut field = Vec::from_iter(self.ratios.keys().copied());
        // Screening is too rough to choose among a few.
        let mut places = field.len().div_ceil(2).max(HEAT);
        loop {
            field.sort_by(|a, b| self.score(*a).total_cmp(&self.score(*b)));
            field.truncate(places);
            let Some(&leader) = field.first() else { return Ok(None) };
            let limit = HOPELESS * self.score(leader);
            field.retain(|variant| self.score(*variant) <= limit);
            let now = self.now();
            if field.len() == 1 || now >= deadline {
                return Ok(Some(leader));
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

    /// The final. Its samples are fresh, since the luck that helped the challenger is in its old ones.
    fn decide(&mut self, challenger: Option<Variant>) -> Result<Outcome> {
        let field = Vec::from_iter(self.finalists.iter().copied().chain(challenger));
        let mut times = vec![Vec::new(); field.len()];
        let start = self.now();
        for round in 0..MAX_FINAL_ROUNDS {
            let now = self.now();
            if round >= MIN_SAMPLES && now + (now - start) / round as u32 > self.allowance {
                break;
            }
            for turn in 0..field.len() {
                // Reversing every other round cancels a steady drift.
                let at = if round % 2 == 0 { turn } else { field.len() - 1 - turn };
                times[at].push(self.sample(field[at])?);
            }
        }
        let ratios =
            |a: usize, b: usize| Vec::from_iter(times[a].iter().zip(&times[b]).map(|(a, b)| a / b));
        let beats = |a, b| {
            let ratios = ratios(a, b);
            median_upper_bound(&ratios) < 1.0 && median(&ratios) < WORTHWHILE
        };
        let seed = self.knowledge.seeds().next();
        let holder = field.iter().position(|variant| Some(*variant) == seed).unwrap_or(0);
        let contest = |best, at| if beats(at, holder) && beats(at, best) { at } else { best };
        let best = (0..field.len()).fold(holder, contest);
        let measurements = Vec::from_iter(field.iter().enumerate().map(|(at, variant)| {
            Laps { times: times[at].clone(), ratios: ratios(at, 0) }
                .measurement(*variant, Phase::Final)
        }));
        self.stopwatch.record(&measurements)?;
        let Measurement { variant: winner, time, relative, .. } = measurements[best];
        // From the paired ratio: under drift, two medians may come from different moments.
        Ok(Outcome { winner, time, baseline_us: time.median / relative, untimed: 0 })
    }
}
