//! The variants of launches that read more than one matrix: several products, a gate with its up
//! projection, or experts. Each follows from the default of a plain product of a like size.

use super::cuda::{self, MMA_ROWS, OLDEST_CAPABILITY};
use super::{Arithmetic, Backend, Config, Family, Problem, Target, Variant, wgsl};
use crate::lock::Device;

/// The most products in one launch. Each has code and static shared memory of its own.
pub const MAX_PRODUCTS: usize = 4;

/// The most experts in a stack. Sorting keeps a count for each in shared memory.
pub const MAX_EXPERTS: usize = 2048;

/// The device as these launches see it. Only the families that every device runs can take part in
/// them, and they keep some shared memory for more tables of levels, or for a route.
fn modest(target: &Target) -> Target {
    let kept = match target.backend {
        Backend::Cuda => (MAX_PRODUCTS - 1) * (1024 + 16),
        Backend::Wgsl => 16,
    };
    Target {
        device: Device { microarchitecture: String::new(), name: String::new() },
        compute_capability: target.compute_capability.map(|_| OLDEST_CAPABILITY),
        shared_bytes: target.shared_bytes.saturating_sub(kept),
        ..*target
    }
}

/// Whether the family of `variant` can read more than one matrix.
pub fn can_share(problem: &Problem, variant: Variant) -> bool {
    let family = variant.config.family();
    !problem.has_codes() && family.runs_on(&modest(problem.target)) && has_exact_weights(family)
}

fn has_exact_weights(family: &dyn Family) -> bool {
    family.arithmetic() != Arithmetic::Scaled
}

/// Whether `variant` gives the right answer in such a launch.
pub fn allows(problem: &Problem, variant: Variant) -> bool {
    Problem { target: &modest(problem.target), ..*problem }.allows(variant)
        && can_share(problem, variant)
}

/// For matrices whose rows add up to the problem's N.
pub fn default(problem: &Problem) -> Variant {
    Problem { target: &modest(problem.target), ..*problem }.default_among(has_exact_weights)
}

/// For M choices among `count` experts of N rows. A tile of one row reads its own choice, and
/// taller tiles take the choices sorted by expert.
pub fn default_for_experts(problem: &Problem, count: usize) -> Variant {
    let [choices, n, k] = problem.shape;
    // While choices are no more than experts, few repeat, and those that do find their weights in L2.
    let rows = match problem.target.backend {
        _ if choices <= count => 1,
        // Routing is uneven, and a second tile reads the weights again.
        Backend::Cuda if choices < 48 * count => (choices * 3 / 2 / count).clamp(MMA_ROWS, 32),
        _ => choices.div_ceil(count),
    };
    let shape = [rows, n.saturating_mul(choices.min(count).max(1)), k];
    let mut variant = default(&Problem { shape, ..*problem });
    // Experts have short rows, for which a block's least warps would be too many.
    if let Config::Cuda(cuda::Config { tile: cuda::Tile::Gemv(tile), .. }) = &mut variant.config
        && k <= 4 * problem.layout.chunk
    {
        tile.warps = 2;
    }
    unsplit(variant)
}

/// The same tile, with all of K in each block.
pub fn unsplit(variant: Variant) -> Variant {
    let config = match variant.config {
        Config::Cuda(config) => Config::Cuda(cuda::Config { split: 1, ..config }),
        Config::Wgsl(config) => Config::Wgsl(wgsl::Config { split: 1, ..config }),
    };
    Variant { config, ..variant }
}
