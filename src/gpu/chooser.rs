//! Which variant of a product runs: a winner from a lock file, or the default.

use nibblesmith_dsl::gpu::{Element, Family, Problem, Variant, joint};
use nibblesmith_dsl::sort_by;

use super::matrix::DeviceMatrix;
use crate::Result;
use crate::spec::lookup::{ratio, related};
use crate::sys::settings;

/// A split-K suits only a matrix of about the size that it was tuned for.
const FARTHEST: f32 = 2.0;

/// Picks the variant for each call on one matrix.
#[derive(Clone)]
pub(super) enum Chooser {
    Winners {
        /// The M and the variant of the lock entries that can apply, the most fitting first.
        winners: Vec<(usize, Variant)>,
        /// Whether the operation can run a tile.
        accepts: fn(&dyn Family) -> bool,
    },
    /// The tuner's candidate, for every call.
    Forced(Variant),
}

impl Chooser {
    /// Finds `fingerprint` in the lock file that was read at run time, and then in that of the build.
    pub fn new(matrix: &DeviceMatrix, fingerprint: &str) -> Result<Self> {
        let &DeviceMatrix { ref kernel, ref target, n, k, .. } = matrix;
        let chosen = settings::run_time_lock()?;
        let locks: Vec<_> = chosen.as_deref().into_iter().chain([&kernel.lock]).collect();
        let usable = |variant: Variant| kernel.has_body(&variant.config.body());
        let mut found: Vec<_> = related(&locks, &target.device, fingerprint)
            .filter_map(|(rank, entry)| {
                let [m, tuned_n, tuned_k] = entry.shape;
                let distance = ratio(n, tuned_n) * ratio(k, tuned_k);
                let variant = entry.variant.parse().ok().filter(|variant| usable(*variant))?;
                (distance <= FARTHEST).then_some((rank, distance, m, variant))
            })
            .collect();
        sort_by(&mut found, |a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let winners = found.into_iter().map(|(_, _, m, variant)| (m, variant)).collect();
        Ok(Self::Winners { winners, accepts: |_| true })
    }

    /// Without the winners and defaults that a convolution cannot run.
    pub fn convolving(mut self) -> Self {
        if let Self::Winners { winners, accepts } = &mut self {
            *accepts = |family| family.convolves();
            winners.retain(|(_, variant)| accepts(variant.config.family()));
        }
        self
    }

    /// The variant that runs, and whether it was chosen rather than the default.
    pub fn choose(&self, problem: &Problem) -> (Variant, bool) {
        match self {
            Self::Winners { winners, accepts } => match nearest(winners, problem) {
                Some(winner) => (winner, true),
                None => (problem.default_among(*accepts), false),
            },
            Self::Forced(variant) => (*variant, true),
        }
    }

    /// The variant of one launch on several matrices, which have `n` rows in all. Winners do not
    /// apply, since the tuner times only plain products.
    pub fn for_joint(&self, matrix: &DeviceMatrix, input: Element, [m, n]: [usize; 2]) -> Variant {
        let problem = Problem { shape: [m, n, matrix.places], ..matrix.problem(m, input) };
        self.forced().unwrap_or_else(|| joint::default(&problem))
    }

    /// The same for `m` choices among `count` experts.
    pub fn for_experts(
        &self,
        matrix: &DeviceMatrix,
        input: Element,
        [m, n]: [usize; 2],
        count: usize,
    ) -> Variant {
        let problem = Problem { shape: [m, n, matrix.places], ..matrix.problem(m, input) };
        self.forced().unwrap_or_else(|| joint::default_for_experts(&problem, count))
    }

    /// Whether a plain product takes a family that cannot share a launch. It is chosen for sizes
    /// at which its speed is worth more than a launch.
    pub fn stands_alone(&self, matrix: &DeviceMatrix, m: usize, input: Element) -> bool {
        let problem = matrix.problem(m, input);
        !joint::can_share(&problem, self.choose(&problem).0)
    }

    fn forced(&self) -> Option<Variant> {
        if let Self::Forced(variant) = self { Some(*variant) } else { None }
    }
}

/// The first winner with the very same M, or else whose M rounds up to the same power of two.
fn nearest(winners: &[(usize, Variant)], problem: &Problem) -> Option<Variant> {
    let (m, regime) = (problem.shape[0], |m: usize| m.min(256).next_power_of_two());
    let find = |matches: &dyn Fn(usize) -> bool| {
        winners.iter().find(|(tuned, variant)| matches(*tuned) && problem.allows(*variant))
    };
    let winner = find(&|tuned| tuned == m).or_else(|| find(&|tuned| regime(tuned) == regime(m)));
    winner.map(|(_, variant)| *variant)
}
