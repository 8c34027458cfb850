//! Finds the fastest of some variants on a machine whose speed drifts.
//!
//! A time means something only beside one taken at the same moment. So challengers run in
//! short heats between two samples of the baseline, and are ranked by their ratio to it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use crate::statistics::{Summary, median, median_upper_bound};
use crate::variant::Variant;

/// Challengers between two samples of the baseline.
const HEAT: usize = 4;
/// The share of the time that goes to the heats. The final gets the rest.
const HEATS_SHARE: f64 = 0.7;
/// A challenger this much slower than the leader is dropped, whatever its rank.
const HOPELESS: f64 = 1.5;
/// Beyond these, more samples no longer change the outcome, and the time is handed back.
const MAX_ROUNDS: usize = 24;
const MAX_PAIRS: usize = 100;
/// The fewest samples that a reported time rests on.
const MIN_SAMPLES: usize = 5;
/// A challenger must take less than this share of the baseline's time.
const WORTHWHILE: f64 = 0.99;

/// What a measurement was taken for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Heat,
    Final,
    Alone,
}

/// The samples of one variant in one stage of a search.
pub struct Measurement {
    pub variant: Variant,
    pub phase: Phase,
    pub time: Summary,
    /// The median ratio of its time to the baseline's at the same moment.
    pub relative: f64,
}

/// Times variants on one problem.
pub trait Stopwatch {
    /// Microseconds a call, over calls that last about `length` together.
    fn sample(&mut self, variant: Variant, length: Duration) -> Result<f64>;
    /// The time that all samples have taken.
    fn spent(&self) -> Duration;
    /// Keeps the measurements of a stage.
    fn record(&mut self, measurements: &[Measurement]) -> Result<()>;
}

pub struct Outcome {
    pub winner: Variant,
    pub time: Summary,
    /// The baseline's median, from the same moments as `time`.
    pub baseline_us: f64,
    /// Candidates that the time did not reach.
    pub untimed: usize,
}

/// Searches until the stopwatch has spent `allowance`. The first candidate is the baseline,
/// which wins unless another is clearly faster.
pub fn fastest(
    stopwatch: &mut impl Stopwatch,
    candidates: &[Variant],
    allowance: Duration,
) -> Result<Outcome> {
    let (&baseline, others) = candidates.split_first().expect("there is a candidate");
    // Short enough for a large field to have several rounds.
    let samples = (8 * candidates.len() as u32).max(300);
    let length = (allowance / samples).clamp(Duration::from_millis(1), Duration::from_millis(20));
    if others.is_empty() {
        return time_alone(stopwatch, baseline, allowance.min(length * MAX_ROUNDS as u32));
    }
    // The first calls pay for growing the scratch.
    stopwatch.sample(baseline, length)?;
    let mut race = Race { stopwatch, baseline, length, random: fastrand::Rng::with_seed(0) };
    let (challenger, untimed) = race.heats(others, allowance.mul_f64(HEATS_SHARE))?;
    Ok(Outcome { untimed, ..race.final_pairs(challenger, allowance)? })
}

/// Times one variant until the stopwatch has spent `allowance`.
pub fn time_alone(
    stopwatch: &mut impl Stopwatch,
    variant: Variant,
    allowance: Duration,
) -> Result<Outcome> {
    let length = (allowance / 16).min(Duration::from_millis(100));
    stopwatch.sample(variant, length)?;
    let mut samples = Vec::new();
    while samples.len() < MIN_SAMPLES || stopwatch.spent() < allowance {
        samples.push(stopwatch.sample(variant, length)?);
    }
    let time = Summary::of(&samples);
    stopwatch.record(&[Measurement { variant, phase: Phase::Alone, time, relative: 1.0 }])?;
    Ok(Outcome { winner: variant, time, baseline_us: time.median, untimed: 0 })
}

struct Race<'a, S> {
    stopwatch: &'a mut S,
    baseline: Variant,
    length: Duration,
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

impl<S: Stopwatch> Race<'_, S> {
    fn sample(&mut self, variant: Variant) -> Result<f64> {
        self.stopwatch.sample(variant, self.length)
    }

    /// Halves the field until one is left. Also returns how many never ran.
    fn heats(&mut self, challengers: &[Variant], deadline: Duration) -> Result<(Variant, usize)> {
        let mut field = challengers.to_vec();
        self.random.shuffle(&mut field);
        // If time runs out, those most like the baseline have had their turn.
        field.sort_by_key(|variant| !variant.resembles(self.baseline));
        let mut ratios: BTreeMap<Variant, Vec<f64>> = BTreeMap::new();
        while field.len() > 1 {
            let now = self.stopwatch.spent();
            let stages_left = field.len().next_power_of_two().ilog2();
            let stage_end = now + deadline.saturating_sub(now) / stages_left;
            for (variant, laps) in self.stage(&mut field, stage_end, deadline)? {
                ratios.entry(variant).or_default().extend(laps.ratios);
            }
            let score = |variant: &Variant| ratios.get(variant).map_or(f64::MAX, |all| median(all));
            field.sort_by(|a, b| score(a).total_cmp(&score(b)));
            let out_of_time = self.stopwatch.spent() >= deadline;
            field.truncate(if out_of_time { 1 } else { field.len().div_ceil(2) });
            let limit = HOPELESS * score(&field[0]);
            field.retain(|variant| score(variant) <= limit);
        }
        let ran = |variant: &&Variant| ratios.contains_key(variant) || **variant == field[0];
        Ok((field[0], challengers.len() - challengers.iter().filter(ran).count()))
    }

    /// Runs whole rounds until `stage_end`, but stops within a round at `deadline`.
    fn stage(
        &mut self,
        field: &mut [Variant],
        stage_end: Duration,
        deadline: Duration,
    ) -> Result<BTreeMap<Variant, Laps>> {
        let mut laps: BTreeMap<Variant, Laps> = BTreeMap::new();
        let mut baseline = Laps::default();
        let mut before = self.sample(self.baseline)?;
        baseline.push(before, before);
        'rounds: for _ in 0..MAX_ROUNDS {
            for heat in field.chunks(HEAT) {
                let times: Vec<f64> =
                    heat.iter().map(|variant| self.sample(*variant)).collect::<Result<_>>()?;
                let after = self.sample(self.baseline)?;
                baseline.push(after, after);
                for (variant, time) in heat.iter().zip(times) {
                    // A disturbance only ever adds time, so the lesser is the truer.
                    laps.entry(*variant).or_default().push(time, before.min(after));
                }
                before = after;
                if self.stopwatch.spent() >= deadline {
                    break 'rounds;
                }
            }
            if self.stopwatch.spent() >= stage_end {
                break;
            }
            self.random.shuffle(field);
        }
        let all = laps.iter().chain([(&self.baseline, &baseline)]);
        let measurements = all.map(|(variant, laps)| laps.measurement(*variant, Phase::Heat));
        self.stopwatch.record(&measurements.collect::<Vec<_>>())?;
        Ok(laps)
    }

    /// Decides on fresh samples, since the luck that helped the challenger here is in its old ones.
    fn final_pairs(&mut self, challenger: Variant, deadline: Duration) -> Result<Outcome> {
        let (mut held, mut challenged) = (Laps::default(), Laps::default());
        for pair in 0..MAX_PAIRS {
            if pair >= MIN_SAMPLES && self.stopwatch.spent() >= deadline {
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

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine whose speed swings by a factor of two, with noise and stalls on top.
    struct Simulated {
        /// The true time of the variant whose depth is the index.
        costs: Vec<f64>,
        samples: Vec<usize>,
        spent: Duration,
        random: fastrand::Rng,
    }

    impl Stopwatch for Simulated {
        fn sample(&mut self, variant: Variant, length: Duration) -> Result<f64> {
            let drift = 1.5 + 0.5 * (3.0 * self.spent.as_secs_f64()).sin();
            let stall = if self.random.u8(..20) == 0 { 2.0 } else { 1.0 };
            let time =
                self.costs[depth(variant)] * drift * stall * (1.0 + 0.04 * self.random.f64());
            self.samples[depth(variant)] += 1;
            self.spent += length.max(Duration::from_secs_f64(time / 1e6));
            Ok(time)
        }

        fn spent(&self) -> Duration {
            self.spent
        }

        fn record(&mut self, _: &[Measurement]) -> Result<()> {
            Ok(())
        }
    }

    fn depth(variant: Variant) -> usize {
        variant.cpu().unwrap().depth
    }

    fn search(costs: &[f64], seed: u64) -> (Outcome, Simulated) {
        let variant = |depth| Variant::Cpu(format!("avx2_1x16_direct_k{depth}").parse().unwrap());
        let candidates: Vec<Variant> = (0..costs.len()).map(variant).collect();
        let mut machine = Simulated {
            costs: costs.to_vec(),
            samples: vec![0; costs.len()],
            spent: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
        };
        (fastest(&mut machine, &candidates, Duration::from_secs(2)).unwrap(), machine)
    }

    #[test]
    fn the_fastest_wins_despite_drift_and_the_slow_are_dropped_early() {
        let mut costs = vec![100.0; 16];
        (costs[7], costs[9]) = (85.0, 300.0);
        for seed in 0..20 {
            let (outcome, machine) = search(&costs, seed);
            assert_eq!(depth(outcome.winner), 7);
            assert!((outcome.time.median / outcome.baseline_us - 0.85).abs() < 0.03);
            assert!(machine.samples[9] * 10 < machine.samples[7]);
            assert!(machine.spent < Duration::from_millis(2100));
        }
    }

    #[test]
    fn noise_does_not_unseat_the_baseline() {
        let unseated = (0..100).filter(|seed| depth(search(&[100.0; 12], *seed).0.winner) != 0);
        assert!(unseated.count() <= 3);
    }

    #[test]
    fn candidates_that_the_time_does_not_reach_are_counted() {
        let (outcome, machine) = search(&[50_000.0; 40], 0);
        assert!(outcome.untimed > 0);
        assert_eq!(outcome.untimed, machine.samples.iter().filter(|count| **count == 0).count());
    }
}
