//! Loops that measure what the CPU can do at most.

pub mod bandwidth;
#[cfg(target_arch = "x86_64")]
pub mod peak;
pub mod together;

use nibblesmith_dsl::cpu::variant::Isa;

/// The GFLOP/s of `isa` in 8-bit integers and in `f32`.
#[cfg(target_arch = "x86_64")]
pub fn peaks(isa: Isa, threads: usize) -> Option<[f64; 2]> {
    Some(peak::Peak::of(isa)?.map(|peak| peak.gflops(threads)))
}

/// No roof is better than one that is too low, as a loop in plain Rust would give.
#[cfg(not(target_arch = "x86_64"))]
pub fn peaks(_: Isa, _: usize) -> Option<[f64; 2]> {
    None
}
