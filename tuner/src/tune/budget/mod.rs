//! Divides the time of a run among cases.

pub mod estimate;
pub mod plan;

use std::time::Duration;

use super::model::Model;
use crate::target::case::Case;

/// The part of a model's budget that follows its time. The rest keeps rare matmuls from starving.
const BY_USE: f64 = 0.8;

pub struct Budget {
    total: Duration,
    /// Each case's part of the time.
    pub shares: Vec<f64>,
    /// Decides which cases go first.
    pub importance: Vec<f64>,
}

impl Budget {
    pub fn new(total: Duration, cases: &[Case], model: Option<&Model>) -> Self {
        // Large problems need more time, but fewer of their long calls make a steady sample.
        let needs = cases.iter().map(|case| case.cost().sqrt());
        let all: f64 = needs.clone().sum();
        let mut shares = Vec::from_iter(needs.map(|need| need / all));
        for (share, used) in shares.iter_mut().zip(model.map_or(Vec::new(), |it| it.shares(cases)))
        {
            *share += BY_USE * (used - *share);
        }
        let importance = if model.is_some() { shares.clone() } else { estimate::importance(cases) };
        Self { total, shares, importance }
    }

    /// For a run that takes all cases in order. What earlier cases have left, or overdrawn, is
    /// divided among this and the later ones.
    pub fn allowance(&self, index: usize, spent: Duration) -> Duration {
        let share = self.shares[index] / self.shares[index..].iter().sum::<f64>();
        Duration::try_from_secs_f64(self.total.saturating_sub(spent).as_secs_f64() * share)
            .unwrap_or_default()
    }
}
