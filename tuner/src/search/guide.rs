//! Guesses which candidates are fast: a Gaussian process over the logarithm of their time,
//! in which variants with like names have like times.

use std::collections::HashSet;

use super::hints::Hints;
use crate::problem::variant::{Traits, Variant};

/// Standard deviations of a first guess and of a measurement.
const DOUBT: f64 = 0.1;
const NOISE: f64 = 0.02;
/// How many deviations of hope a candidate is given.
const OPTIMISM: f64 = 0.5;
/// Without hints or a prior, a variant is taken to be this much slower for each step from the default.
const SLOPE: f64 = 0.05;
/// How slow a very slow variant is says nothing more about its neighbours.
const SLOWEST: f64 = 2.0;

#[derive(Clone)]
pub struct Guide<'a> {
    candidates: &'a [Variant],
    means: Vec<f64>,
    covariances: Vec<Vec<f64>>,
}

impl<'a> Guide<'a> {
    /// The first candidate is the baseline.
    pub fn new(candidates: &'a [Variant], hints: &Hints, prior: &Hints) -> Self {
        let traits = Vec::from_iter(candidates.iter().map(|variant| variant.traits()));
        let hinted = Vec::from_iter(
            hints.iter().map(|(variant, ratio)| (variant.traits(), ratio.min(SLOWEST).ln())),
        );
        // Another kind than the default's would come last, so the first of each counts as a default too.
        let mut kinds = HashSet::new();
        let firsts = traits.iter().zip(candidates).filter(|(_, it)| kinds.insert(it.kind()));
        let firsts = Vec::from_iter(firsts.map(|(traits, _)| traits));
        let steps =
            |own: &Traits| firsts.iter().map(|first| own.distance(first)).fold(f64::MAX, f64::min);
        let first_guess = |(own, variant): (&Traits, &Variant)| {
            let unhinted = prior.get(variant).map(|ratio| ratio.min(SLOWEST).ln());
            let mut weights = 0.01;
            let mut sum = weights * unhinted.unwrap_or(SLOPE * steps(own));
            for (other, hint) in &hinted {
                if own == other {
                    return *hint;
                }
                let weight = (-4.0 * own.distance(other)).exp();
                (sum, weights) = (sum + weight * hint, weights + weight);
            }
            sum / weights
        };
        let row = |a: &Traits| {
            Vec::from_iter(traits.iter().map(|b| DOUBT * DOUBT * (-a.distance(b)).exp()))
        };
        let (means, covariances) = (
            traits.iter().zip(candidates).map(first_guess).collect(),
            traits.iter().map(row).collect(),
        );
        let mut guide = Self { candidates, means, covariances };
        guide.observe(candidates[0], 1.0);
        guide
    }

    pub fn observe(&mut self, variant: Variant, ratio: f64) {
        self.condition(self.index(variant), ratio.min(SLOWEST).ln());
    }

    /// Up to `count` of `waiting`, the most promising first.
    pub fn suggest(&self, waiting: &[Variant], count: usize) -> Vec<Variant> {
        let mut left = Vec::from_iter(waiting.iter().map(|variant| self.index(*variant)));
        let (mut belief, mut chosen) = (self.clone(), Vec::new());
        while chosen.len() < count {
            let hope = |at: usize| belief.means[at] - OPTIMISM * belief.covariances[at][at].sqrt();
            let best = left.iter().copied().min_by(|a, b| hope(*a).total_cmp(&hope(*b)));
            let Some(best) = best else { break };
            left.retain(|at| *at != best);
            chosen.push(self.candidates[best]);
            // As if it had met the guess, so that the next choice is not its twin.
            belief.condition(best, belief.means[best]);
        }
        chosen
    }

    fn index(&self, variant: Variant) -> usize {
        self.candidates.iter().position(|it| *it == variant).expect("it is a candidate")
    }

    fn condition(&mut self, at: usize, value: f64) {
        let (shared, surprise) = (self.covariances[at].clone(), value - self.means[at]);
        for ((mean, row), own) in self.means.iter_mut().zip(&mut self.covariances).zip(&shared) {
            let gain = own / (shared[at] + NOISE * NOISE);
            *mean += gain * surprise;
            row.iter_mut().zip(&shared).for_each(|(entry, other)| *entry -= gain * other);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_of_each_kind_is_tried_before_the_neighbours_of_the_default() {
        let names = [
            "mma_m64_p2_w4_s3_k1",
            "mma_m64_p2_w4_s4_k1",
            "wgmma_m128_p1_g2_s4_c1_k1",
            "wgmma_m128_p2_g2_s4_c1_k1",
            "mma_scaled_m64_p2_w4_s3_k1",
            "mma_scaled_m64_p2_w4_s2_k1",
            "mma_float_m64_p2_w4_s3_k1",
        ];
        let all: [Variant; 7] = names.map(|name| format!("cuda-bf16_{name}").parse().unwrap());
        let guide = Guide::new(&all, &Hints::default(), &Hints::default());
        assert_eq!(guide.suggest(&all[1..], 3), [all[2], all[4], all[6]]);
    }
}
