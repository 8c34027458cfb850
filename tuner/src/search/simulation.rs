//! Tests of the search on a simulated machine.

use super::*;

const ALLOWANCE: Duration = Duration::from_secs(2);

/// A machine whose speed swings by a factor of two, with noise and stalls on top.
struct Simulated {
    /// The true time of the variant whose depth is the index.
    costs: Vec<f64>,
    samples: Vec<usize>,
    spent: Duration,
    random: fastrand::Rng,
    /// What compiling and checking one variant takes.
    preparing: Duration,
    ready: Vec<Variant>,
}

impl Simulated {
    fn new(costs: &[f64], seed: u64) -> Self {
        Self {
            costs: costs.to_vec(),
            samples: vec![0; costs.len()],
            spent: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            preparing: Duration::ZERO,
            ready: Vec::new(),
        }
    }
}

impl Stopwatch for Simulated {
    fn sample(&mut self, variant: Variant, length: Duration) -> Result<f64> {
        self.prepare(variant, &[])?;
        let drift = 1.5 + 0.5 * (3.0 * self.spent.as_secs_f64()).sin();
        let stall = if self.random.u8(..20) == 0 { 2.0 } else { 1.0 };
        let time = self.costs[depth(variant)] * drift * stall * (1.0 + 0.04 * self.random.f64());
        self.samples[depth(variant)] += 1;
        self.spent += length.max(Duration::from_secs_f64(time / 1e6));
        Ok(time)
    }

    fn spent(&self) -> Duration {
        self.spent
    }

    fn overhead(&self) -> Duration {
        self.preparing * self.ready.len() as u32
    }

    fn is_ready(&self, variant: Variant) -> bool {
        self.preparing.is_zero() || self.ready.contains(&variant)
    }

    fn prepare(&mut self, variant: Variant, _: &[Variant]) -> Result<()> {
        if !self.is_ready(variant) {
            self.ready.push(variant);
        }
        Ok(())
    }

    fn record(&mut self, _: &[Measurement]) -> Result<()> {
        Ok(())
    }
}

fn depth(variant: Variant) -> usize {
    variant.cpu().unwrap().depth
}

fn variant(depth: usize) -> Variant {
    format!("avx2_1x16_direct_k{depth}").parse().unwrap()
}

fn search(costs: &[f64], seed: u64) -> (Outcome, Simulated) {
    search_with(costs, seed, Strategy::Guided, &Knowledge::default())
}

fn search_with(
    costs: &[f64],
    seed: u64,
    strategy: Strategy,
    knowledge: &Knowledge,
) -> (Outcome, Simulated) {
    let candidates: Vec<Variant> = (0..costs.len()).map(variant).collect();
    let mut machine = Simulated::new(costs, seed);
    (fastest(&mut machine, &candidates, strategy, knowledge, ALLOWANCE).unwrap(), machine)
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

#[test]
fn the_allowance_is_kept_to_a_tenth_whatever_a_call_takes() {
    for strategy in [Strategy::Guided, Strategy::Random] {
        for call_us in [10.0, 3e3, 2e4, 5e4] {
            for (seed, count) in [2, 15, 200].into_iter().enumerate() {
                let costs =
                    Vec::from_iter((0..count).map(|at| call_us * (1.0 + (at % 4) as f64 / 10.0)));
                let (_, machine) =
                    search_with(&costs, seed as u64, strategy, &Knowledge::default());
                assert!(machine.spent <= ALLOWANCE.mul_f64(1.1), "{call_us} {:?}", machine.spent);
            }
        }
    }
}

#[test]
fn compiling_counts_and_goes_only_as_far_as_the_allowance() {
    let candidates = Vec::from_iter((0..200).map(variant));
    for strategy in [Strategy::Guided, Strategy::Random] {
        for call_us in [10.0, 3e3, 2e4] {
            for (preparing_ms, at_least) in [(10, 8), (100, 5), (400, 3), (800, 2), (5000, 2)] {
                let preparing = Duration::from_millis(preparing_ms);
                let mut machine = Simulated { preparing, ..Simulated::new(&[call_us; 200], 0) };
                fastest(&mut machine, &candidates, strategy, &Knowledge::default(), ALLOWANCE)
                    .unwrap();
                let (taken, count) = (machine.spent + machine.overhead(), machine.ready.len());
                let what = format!("{call_us} {preparing:?}: {count} in {taken:?}");
                assert!(count >= at_least, "{what}");
                assert!(taken <= ALLOWANCE.mul_f64(1.1) || count == 2, "{what}");
            }
        }
    }
}

#[test]
fn an_exhaustive_search_times_everything_even_past_the_allowance() {
    let (outcome, machine) =
        search_with(&[50_000.0; 40], 0, Strategy::Exhaustive, &Knowledge::default());
    assert_eq!(outcome.untimed, 0);
    assert!(machine.samples.iter().all(|count| *count >= 2));
}

#[test]
fn a_new_candidate_wins_only_if_it_beats_the_old_winner() {
    let old = [100.0, 80.0, 120.0];
    let knowledge = Knowledge {
        settled: Some(search(&old, 0).0),
        judged: [(variant(1), 0.8), (variant(2), 1.2)].into(),
        ..Knowledge::default()
    };
    assert_eq!(search_with(&old, 1, Strategy::Guided, &knowledge).1.spent, Duration::ZERO);
    for (cost, winner) in [(70.0, 3), (84.0, 1), (200.0, 1)] {
        let costs = [&old[..], &[cost]].concat();
        let (outcome, machine) = search_with(&costs, 1, Strategy::Guided, &knowledge);
        assert_eq!((depth(outcome.winner), machine.samples[2]), (winner, 0));
        assert_eq!(machine.samples[1] > 0, cost < 100.0);
    }
}

#[test]
fn the_incumbent_is_replaced_only_by_a_variant_that_beats_it() {
    // Calls so long that most candidates get no turn.
    let mut costs = vec![50_000.0; 40];
    for strategy in [Strategy::Guided, Strategy::Random, Strategy::Exhaustive] {
        for (cost, stays) in [(30_000.0, true), (50_000.0, true), (200_000.0, false)] {
            costs[39] = cost;
            let knowledge = Knowledge { incumbent: Some(variant(39)), ..Knowledge::default() };
            let (outcome, machine) = search_with(&costs, 2, strategy, &knowledge);
            assert_eq!(depth(outcome.winner) == 39, stays, "{strategy:?} {cost}");
            assert!(machine.samples[39] >= MIN_SAMPLES);
        }
    }
}

#[test]
fn a_winner_from_the_database_must_beat_the_incumbent_too() {
    let knowledge = Knowledge {
        settled: Some(search(&[100.0, 80.0, 120.0], 0).0),
        judged: [(variant(1), 0.8), (variant(2), 1.2)].into(),
        incumbent: Some(variant(2)),
        ..Knowledge::default()
    };
    for (cost, winner) in [(60.0, 2), (80.0, 2), (120.0, 1)] {
        let (outcome, _) = search_with(&[100.0, 80.0, cost], 1, Strategy::Guided, &knowledge);
        assert_eq!(depth(outcome.winner), winner);
    }
}

#[test]
fn a_resumed_search_does_not_time_again_what_it_had_found_slow() {
    let pending = [(variant(1), vec![2.0; 2]), (variant(2), vec![0.8; 2])].into();
    let knowledge = Knowledge { pending, ..Knowledge::default() };
    let (outcome, machine) =
        search_with(&[100.0, 200.0, 80.0, 95.0], 0, Strategy::Guided, &knowledge);
    assert_eq!((depth(outcome.winner), machine.samples[1]), (2, 0));
    assert!(machine.samples[3] > 0);
}
