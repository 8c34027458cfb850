use nibblesmith::Kernel;
use nibblesmith::formats::{Q4_0, Q4K};

#[derive(Kernel)]
#[kernel(weights = Q4_0)]
#[tiling(m = [1, 7], n = 48)]
struct NoSuchTile;

#[derive(Kernel)]
#[kernel(weights = Q4_0)]
#[tiling(m = [1, 12], n = 64)]
struct TooManySums;

#[derive(Kernel)]
#[kernel(weights = Q4K)]
#[tiling(k = [64, 256, 20000])]
struct NoSuchDepth;

// Only AVX2 has 5 rows, only AVX-512 has 12, and only Q4_0 has this depth.
#[derive(Kernel)]
#[kernel(weights = [Q4K, Q4_0], backends = [wgsl])]
#[tiling(m = [1, 5, 12], n = [16, 64], k = 64)]
struct LegalSomewhere;

fn main() {}
