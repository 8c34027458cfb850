//! Loops that measure what the CPU can do at most.

pub mod bandwidth;
#[cfg(target_arch = "x86_64")]
pub mod peak;
mod together;
