//! Looking a GPU call up in lock files.

use nibblesmith_dsl::gpu::{Problem, Target, Variant};

use super::GpuKernel;
use crate::Result;
use crate::spec::lookup::{ratio, related};
use crate::sys::settings;

/// A split of K suits only a matrix of about the size that it was tuned for.
const FARTHEST: f32 = 2.0;

/// The M and the variant of the entries that can apply to one matrix, the most fitting first.
#[derive(Clone)]
pub struct Winners(Vec<(usize, Variant)>);

impl Winners {
    /// From the lock file of the run, and then that of the build.
    pub fn of(
        kernel: &GpuKernel,
        target: &Target,
        fingerprint: &str,
        [n, k]: [usize; 2],
    ) -> Result<Self> {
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
        found.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        Ok(Self(found.into_iter().map(|(_, _, m, variant)| (m, variant)).collect()))
    }

    /// The first winner whose M rounds up to the same power of two, or with the very same M.
    pub fn nearest(&self, problem: &Problem) -> Option<Variant> {
        let (m, regime) = (problem.shape[0], |m: usize| m.min(256).next_power_of_two());
        let find = |matches: &dyn Fn(usize) -> bool| {
            self.0.iter().find(|(tuned, variant)| matches(*tuned) && problem.allows(*variant))
        };
        let winner =
            find(&|tuned| tuned == m).or_else(|| find(&|tuned| regime(tuned) == regime(m)));
        winner.map(|(_, variant)| *variant)
    }
}
