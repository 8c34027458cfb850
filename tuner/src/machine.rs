//! What this machine offers.

use std::fs;

use anyhow::{Result, ensure};
use nibblesmith::internal::{active_isa, default_threads, missing_features};
use nibblesmith_dsl::variant::Isa;
use sysinfo::System;

use crate::cli::distinct;

const BUSY_PERCENT: f32 = 25.0;

/// Why this CPU cannot run `isa`, if it cannot.
pub fn obstacle(isa: Isa) -> Option<String> {
    let missing = missing_features(isa);
    (!missing.is_empty()).then(|| format!("this CPU lacks {}", missing.join(", ")))
}

/// The sets asked for, which must all run here, or else the one that programs would use.
pub fn isas(asked: &[Isa]) -> Result<Vec<Isa>> {
    for isa in asked {
        let obstacle = obstacle(*isa);
        ensure!(obstacle.is_none(), "cannot run {isa}: {}", obstacle.unwrap_or_default());
    }
    Ok(if asked.is_empty() { vec![active_isa()?] } else { distinct(asked.iter().copied()) })
}

/// The counts asked for, or else the one that programs would use.
pub fn threads(asked: &[usize]) -> Result<Vec<usize>> {
    Ok(if asked.is_empty() { vec![default_threads()?] } else { distinct(asked.iter().copied()) })
}

/// The memory that this process may use, in bytes, where the system tells.
pub fn memory() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let total = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    (total > 0).then_some(total)
}

/// Enough MiB of weights that none are still cached when their turn comes again.
pub fn uncached_weight_mib() -> u64 {
    let wanted = (0..8).filter_map(cache_kib).max().map_or(256, |kib| (4 * kib / 1024).max(64));
    wanted.min(memory().map_or(u64::MAX, |bytes| (bytes >> 20) / 4))
}

/// The size of a core's second-level cache, where the system tells.
pub fn second_level_bytes() -> Option<u64> {
    let index = (0..8).find(|index| cache_property(*index, "level").as_deref() == Some("2"))?;
    Some(cache_kib(index)? << 10)
}

/// How much of all processors other programs take, if that is enough to disturb a timing.
pub fn busy_percent() -> Option<f32> {
    let mut system = System::new();
    system.refresh_cpu_usage();
    // Sooner than its minimum, the system would give the same counters again.
    std::thread::sleep(sysinfo::MINIMUM_CPU_UPDATE_INTERVAL.mul_f32(1.05));
    system.refresh_cpu_usage();
    Some(system.global_cpu_usage()).filter(|percent| *percent >= BUSY_PERCENT)
}

fn cache_kib(index: usize) -> Option<u64> {
    cache_property(index, "size")?.strip_suffix('K')?.parse().ok()
}

fn cache_property(index: usize, name: &str) -> Option<String> {
    let path = format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}");
    Some(fs::read_to_string(path).ok()?.trim().into())
}
