//! Finds the fastest of some variants on a machine whose speed drifts.
//!
//! A time means something only beside one taken at the same moment. So challengers run in
//! short heats between two samples of the baseline, and are ranked by their ratio to it.
//! The search sees the world only through a [`Stopwatch`], so it can be replayed.

mod guide;
pub mod hints;
pub mod prior;
mod race;
#[cfg(test)]
mod replay;
#[cfg(test)]
mod simulation;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use self::hints::Hints;
use self::race::Race;
use crate::base::statistics::Summary;
use crate::problem::variant::Variant;

/// The fewest samples that a reported time rests on.
const MIN_SAMPLES: usize = 5;
/// Beyond this, more samples no longer change the outcome, and the time is handed back.
const MAX_ROUNDS: usize = 24;

/// Which candidates get their turn when the time does not suffice for all.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Strategy {
    /// The most promising first, judging by similar problems and by the times so far
    Guided,
    /// In a shuffled order
    Random,
    /// All of them, equally often, even past the budget
    Exhaustive,
}

/// What earlier searches have left.
#[derive(Default)]
pub struct Knowledge {
    /// Ratios to the baseline on this very problem, which no finished search has weighed yet.
    pub pending: BTreeMap<Variant, Vec<f64>>,
    /// The last finished search of this problem.
    pub settled: Option<Outcome>,
    /// The ratio of each variant that `settled` has weighed.
    pub judged: BTreeMap<Variant, f64>,
    /// The lock file's variant, if it works.
    pub incumbent: Option<Variant>,
    pub hints: Hints,
    /// What is likely where no hint says otherwise.
    pub prior: Hints,
}

impl Knowledge {
    /// The last search's outcome, unless the lock file names another winner.
    fn undisputed(&self) -> Option<Outcome> {
        self.settled.filter(|settled| self.incumbent.is_none_or(|it| it == settled.winner))
    }

    /// The variants that go straight to the final. The first wins unless another beats it.
    fn seeds(&self) -> impl Iterator<Item = Variant> {
        self.incumbent.into_iter().chain(self.settled.map(|settled| settled.winner))
    }
}

/// What a measurement was taken for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Heat,
    Final,
    Alone,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Heat => "heat",
            Self::Final => "final",
            Self::Alone => "alone",
        }
    }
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
    /// The time besides samples that counts against the allowance.
    fn overhead(&self) -> Duration {
        Duration::ZERO
    }
    /// Whether `variant` is compiled and checked. If not, its first sample takes that time too.
    fn is_ready(&self, _variant: Variant) -> bool {
        true
    }
    /// Makes `variant` ready. `next` are likely to follow.
    fn prepare(&mut self, _variant: Variant, _next: &[Variant]) -> Result<()> {
        Ok(())
    }
    /// Keeps the measurements of a stage.
    fn record(&mut self, measurements: &[Measurement]) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Outcome {
    pub winner: Variant,
    pub time: Summary,
    /// The baseline's median, from the same moments as `time`.
    pub baseline_us: f64,
    /// Candidates that the time did not reach.
    pub untimed: usize,
}

/// Searches until samples and overhead have taken `allowance`. The first candidate is the
/// baseline. The incumbent, or else the baseline, wins unless another is clearly faster.
pub fn fastest(
    stopwatch: &mut impl Stopwatch,
    candidates: &[Variant],
    strategy: Strategy,
    knowledge: &Knowledge,
    allowance: Duration,
) -> Result<Outcome> {
    let (&baseline, others) = candidates.split_first().expect("there is a candidate");
    if let Some(settled) = knowledge.undisputed()
        && others.iter().all(|variant| knowledge.judged.contains_key(variant))
    {
        return Ok(settled);
    }
    // Idle cores compile ahead, so the likeliest to be needed go first.
    let guess = |it: &Variant| *knowledge.hints.get(it).or(knowledge.prior.get(it)).unwrap_or(&1.0);
    let mut likeliest = others.to_vec();
    likeliest.sort_by(|a, b| guess(a).total_cmp(&guess(b)));
    let next = Vec::from_iter(knowledge.seeds().chain(likeliest));
    for finalist in [baseline].into_iter().chain(knowledge.seeds()) {
        stopwatch.prepare(finalist, &next)?;
    }
    let left = allowance.saturating_sub(stopwatch.overhead());
    // Short enough for a large field to have several rounds.
    let samples = (8 * candidates.len() as u32).max(300);
    let samples = if strategy == Strategy::Exhaustive { 4 * samples } else { samples };
    let length = (left / samples).clamp(Duration::from_millis(1), Duration::from_millis(20));
    if others.is_empty() {
        return time_alone(stopwatch, baseline, left.min(length * MAX_ROUNDS as u32));
    }
    Race::new(stopwatch, baseline, length, knowledge, allowance).run(candidates, strategy)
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
