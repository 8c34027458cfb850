//! Chooses the next case and its allowance, when the time may not suffice for all.
//!
//! It plans anew before each case, with its estimates corrected by what the earlier ones took.

use std::collections::BTreeSet;
use std::time::Duration;

/// The least sampling that makes a search worth its set-up, in seconds and in calls.
const LEAST_SAMPLING: f64 = 0.3;
const LEAST_CALLS: f64 = 30.0;
/// The turns of compiling that new tiles need: the default's, and the first challengers'.
const LEAST_PREPARATIONS: f64 = 2.0;
/// An estimate counts as much as this many seconds of evidence.
const TRUST: f64 = 0.05;

/// How much is known of a case already. The least known go first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// The lock file has no entry for the case.
    Untuned,
    /// It has an entry, which this database did not give.
    Locked,
    /// It was searched on a busy machine.
    Disturbed,
    Searched,
}

/// The seconds that the steps of a case take.
#[derive(Clone, Copy, Default)]
pub struct Costs {
    /// Reading, quantizing, packing and copying its weights.
    pub loading: f64,
    /// Compiling and checking a candidate.
    pub preparing: f64,
    pub call: f64,
}

/// A case, as the plan sees it.
#[derive(Clone, Copy)]
pub struct Job {
    pub standing: Standing,
    pub importance: f64,
    /// Its part of the time that is left over once every chosen job has what it needs.
    pub share: f64,
    /// Equal for jobs that have the same weights.
    pub weights: usize,
    /// Equal for jobs that have the same candidates.
    pub tiles: usize,
    pub estimate: Costs,
}

pub struct Plan {
    jobs: Vec<Job>,
    /// The jobs that have not had their turn, the most urgent first.
    waiting: Vec<usize>,
    loaded: Option<usize>,
    compiled: BTreeSet<usize>,
    has_result: bool,
    loading: Correction,
    preparing: Correction,
    calling: Correction,
}

/// The sums of some steps' estimates, and of what the steps took.
#[derive(Default)]
struct Correction {
    estimated: f64,
    taken: f64,
}

impl Correction {
    fn learn(&mut self, estimated: f64, taken: f64) {
        // A step that was not needed, or not reached, says nothing.
        if taken > 0.0 {
            (self.estimated, self.taken) = (self.estimated + estimated, self.taken + taken);
        }
    }

    fn apply(&self, estimate: f64) -> f64 {
        estimate * (self.taken + TRUST) / (self.estimated + TRUST)
    }
}

impl Plan {
    pub fn new(jobs: Vec<Job>) -> Self {
        let mut waiting = Vec::from_iter(0..jobs.len());
        waiting.sort_by(|&a, &b| {
            let (a, b) = (jobs[a], jobs[b]);
            a.standing.cmp(&b.standing).then(b.importance.total_cmp(&a.importance))
        });
        let (loaded, compiled, has_result, loading, preparing, calling) = Default::default();
        Self { jobs, waiting, loaded, compiled, has_result, loading, preparing, calling }
    }

    /// The jobs without a result in the database that will not fit into `left`.
    pub fn shortfall(&self, left: Duration) -> Vec<usize> {
        let chosen = BTreeSet::from_iter(self.choose(left).into_iter().map(|(job, _)| job));
        let is_missed =
            |job: &usize| !chosen.contains(job) && self.jobs[*job].standing <= Standing::Locked;
        self.waiting.iter().copied().filter(is_missed).collect()
    }

    /// The least that all waiting jobs would take.
    pub fn need(&self) -> Duration {
        seconds(self.choose(Duration::MAX).iter().map(|(_, need)| need).sum())
    }

    /// The job to do now and its allowance. `None` if no other fits into `left`.
    pub fn next(&mut self, left: Duration) -> Option<(usize, Duration)> {
        let chosen = self.choose(left);
        let is_loaded = |(job, _): &&(usize, f64)| Some(self.jobs[*job].weights) == self.loaded;
        let (job, allowance) = match chosen.iter().find(is_loaded).or(chosen.first()) {
            Some(&(job, need)) => {
                let spare = left.as_secs_f64() - chosen.iter().map(|(_, need)| need).sum::<f64>();
                let shares: f64 = chosen.iter().map(|(job, _)| self.jobs[*job].share).sum();
                (job, seconds(need + spare * self.jobs[job].share / shares))
            }
            None if self.has_result || left.is_zero() => return None,
            // The estimates may be too cautious, and there is nothing to lose.
            None => {
                let key =
                    |job: usize| (self.jobs[job].standing, seconds(self.need_of(job, true, true)));
                (self.waiting.iter().copied().min_by_key(|job| key(*job))?, left)
            }
        };
        self.waiting.retain(|other| *other != job);
        Some((job, allowance))
    }

    /// The most urgent job that waits, whether or not it fits.
    pub fn next_overdue(&mut self) -> Option<usize> {
        (!self.waiting.is_empty()).then(|| self.waiting.remove(0))
    }

    /// Takes note of what a job's steps took. It gave a result if it has the time of a call.
    pub fn learn(&mut self, job: usize, taken: Costs) {
        let Job { weights, tiles, estimate, .. } = self.jobs[job];
        self.loading.learn(estimate.loading, taken.loading);
        if self.compiled.insert(tiles) {
            self.preparing.learn(estimate.preparing, taken.preparing);
        }
        self.calling.learn(LEAST_CALLS * estimate.call, LEAST_CALLS * taken.call);
        self.loaded = Some(weights);
        self.has_result |= taken.call > 0.0;
    }

    /// The most urgent jobs that fit into `left` together, each with the seconds that it needs.
    fn choose(&self, left: Duration) -> Vec<(usize, f64)> {
        let (mut loaded, mut compiled) = (BTreeSet::from_iter(self.loaded), self.compiled.clone());
        let (mut left, mut chosen) = (left.as_secs_f64(), Vec::new());
        for &job in &self.waiting {
            let Job { weights, tiles, .. } = self.jobs[job];
            let need = self.need_of(job, !loaded.contains(&weights), !compiled.contains(&tiles));
            if need <= left {
                left -= need;
                loaded.insert(weights);
                compiled.insert(tiles);
                chosen.push((job, need));
            }
        }
        chosen
    }

    fn need_of(&self, job: usize, must_load: bool, must_compile: bool) -> f64 {
        let Costs { loading, preparing, call } = self.jobs[job].estimate;
        let loading = if must_load { self.loading.apply(loading) } else { 0.0 };
        // Even with known tiles, it tries a new one.
        let turns = if must_compile { LEAST_PREPARATIONS } else { 1.0 };
        loading
            + turns * self.preparing.apply(preparing)
            + self.calling.apply(LEAST_CALLS * call).max(LEAST_SAMPLING)
    }
}

fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Kernels of five sizes each. The later a kernel, the more it matters.
    fn jobs(kernels: usize) -> Vec<Job> {
        let job = |at: usize| Job {
            standing: Standing::Untuned,
            importance: (at / 5) as f64,
            share: 1.0,
            weights: at / 5,
            tiles: at,
            estimate: Costs { loading: 0.3, preparing: 0.5, call: 1e-3 * (1 << (at % 5)) as f64 },
        };
        (0..5 * kernels).map(job).collect()
    }

    /// Runs a plan on a machine that takes `slowness` times the estimates. A search takes its
    /// allowance, or else the least that it can. Returns the finished jobs and the time.
    fn simulate(jobs: &[Job], budget: f64, slowness: f64) -> (Vec<usize>, f64) {
        let (mut plan, mut finished, mut now) =
            (Plan::new(jobs.to_vec()), Vec::<usize>::new(), 0.0);
        while let Some((job, allowance)) = plan.next(seconds(budget - now)) {
            let Costs { loading, preparing, call } = jobs[job].estimate;
            let is_loaded =
                finished.last().is_some_and(|last| jobs[*last].weights == jobs[job].weights);
            let taken = Costs {
                loading: if is_loaded { 0.0 } else { slowness * loading },
                preparing: slowness * preparing,
                call: slowness * call,
            };
            now += allowance
                .as_secs_f64()
                .max(taken.loading + 2.0 * taken.preparing + 14.0 * taken.call);
            plan.learn(job, taken);
            finished.push(job);
        }
        (finished, now)
    }

    #[test]
    fn the_budget_is_used_and_kept_however_wrong_the_estimates_are() {
        for slowness in [0.1, 1.0, 3.0, 10.0] {
            for (kernels, budget) in [(51, 60.0), (5, 60.0), (51, 20.0), (1, 600.0)] {
                let (_, taken) = simulate(&jobs(kernels), budget, slowness);
                assert!(taken <= 1.01 * budget, "{slowness} {kernels}: {taken} of {budget}");
                // What is left is too little for one more job.
                assert!(
                    budget - taken < 2.0 * slowness + 0.5,
                    "{slowness} {kernels}: {taken} of {budget}"
                );
            }
        }
    }

    #[test]
    fn the_most_important_go_first_and_the_forecast_names_the_others() {
        let jobs = jobs(51);
        let (finished, _) = simulate(&jobs, 60.0, 1.0);
        assert_eq!(finished[..10], [250, 251, 252, 253, 254, 245, 246, 247, 248, 249]);
        let mut all = [Plan::new(jobs).shortfall(seconds(60.0)), finished].concat();
        all.sort();
        assert_eq!(all, Vec::from_iter(0..255));
    }

    #[test]
    fn each_run_goes_on_with_the_rest() {
        let mut jobs = jobs(51);
        for _ in 0..7 {
            for job in simulate(&jobs, 60.0, 1.0).0 {
                jobs[job].standing = Standing::Searched;
            }
        }
        assert!(jobs.iter().all(|job| job.standing == Standing::Searched));
    }

    #[test]
    fn a_job_that_cannot_fit_does_not_hold_up_the_others() {
        let mut jobs = jobs(2);
        jobs[5..].iter_mut().for_each(|job| job.estimate.loading = 100.0);
        assert_eq!(simulate(&jobs, 60.0, 1.0).0, [0, 1, 2, 3, 4]);
        assert_eq!(
            simulate(&jobs, 1.0, 0.1).0[0],
            0,
            "the cheapest is tried, though none should fit"
        );
    }
}
